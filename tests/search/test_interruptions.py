import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sg_retrieval import Index
from sg_retrieval.search.builder import UpdateSummary, update_index
from sg_retrieval.search.segments import list_segment_files
from tests.search.blocking_command import DESCRIBED_BEFORE_BLOCKING
from tests.search.fake_model import draw_photo

PHOTO_COUNT = 12


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, "The index run ended early."
        time.sleep(0.02)


@pytest.fixture
def blocked_process(tmp_path, pack):
    """An index run in another process that has described the newest photos, 00.png to 04.png."""
    for number in range(PHOTO_COUNT):
        path = tmp_path / "photos" / f"{number:02}.png"
        draw_photo(path, number, taken=f"{2020 - number}:01:01 12:00:00", dog=[(0, 0)])
    arguments = ["index", tmp_path / "photos", "--index", tmp_path / "index", "--model", pack, "--threads=1"]
    command = [sys.executable, "-m", "tests.search.blocking_command", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=Path(__file__).parents[2]) as process:
        wait_until(lambda: len(list_segment_files(tmp_path / "index")) == DESCRIBED_BEFORE_BLOCKING, process)
        yield process
        process.kill()


def test_update_index_resumes_killed_run(blocked_process, tmp_path):
    index = Index(tmp_path / "index")
    blocked_process.kill()
    blocked_process.wait()
    partial_file = index.folder / "segments" / ".0123.partial.h5"
    partial_file.write_bytes(b"\x89HDF")
    assert {match.photo for match in index.search("dog")} == {f"{number:02}.png" for number in range(5)}
    assert update_index(tmp_path / "photos", index.folder) == UpdateSummary(PHOTO_COUNT, 7, 0, 0)
    assert len(index.search("dog", top=99)) == PHOTO_COUNT
    assert not partial_file.exists()


def test_update_index_waits_for_lock_while_searches_continue(blocked_process, tmp_path, caplog):
    index = Index(tmp_path / "index")
    with ThreadPoolExecutor() as pool:
        second_run = pool.submit(update_index, tmp_path / "photos", index.folder)
        try:
            wait_until(lambda: "another run is writing" in caplog.text or second_run.done(), blocked_process)
            assert len(index.search("dog")) == DESCRIBED_BEFORE_BLOCKING
        finally:
            blocked_process.stdin.close()
        assert second_run.result() == UpdateSummary(PHOTO_COUNT, 0, 0, 0)
    assert len(index) == PHOTO_COUNT
