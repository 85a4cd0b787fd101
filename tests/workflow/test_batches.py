"""How per-photo files are divided into jobs, and what a failed or interrupted job leaves."""

import math
import signal
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sg_retrieval.core.errors import InputError
from sg_retrieval.pipeline import batches


@given(st.integers(1, 5_000_000), st.none() | st.integers(1, 256))
def test_batch_count_is_bounded_and_occupies_all_local_cores(photo_count, core_count):
    parts = batches.split_evenly(range(photo_count), batches.compute_batch_size(photo_count, core_count))
    assert [part.start for part in parts] == [0, *(part.stop for part in parts[:-1])]
    assert parts[-1].stop == photo_count and max(map(len, parts)) - min(map(len, parts)) <= 1
    assert len(parts) <= 1000
    if core_count:
        assert len(parts) >= min(photo_count, 4 * core_count, 500)
    else:
        assert len(parts) <= math.ceil(photo_count / 250)


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("work/boxes/key").mkdir(parents=True)
    return [f"work/boxes/key/{number}.h5" for number in range(6)]


def create_planner():
    planner = batches.BatchPlanner({"boxes"}, is_forced=lambda directory: False)
    return lambda paths: planner.request_files(paths, get_batch_size=lambda fraction: 3)


def list_items(receipts):
    return [item for receipt in receipts for item in batches.read_request(receipt)[0]]


def run_batch(receipt, process_item=lambda path, is_forced: Path(path).touch()):
    batches.run_batch("boxes", process_item, receipt, Path("batch.log"), threads=1)


def test_each_missing_file_is_in_one_batch(paths):
    Path(paths[0]).touch()
    request_files = create_planner()
    first_receipts, second_receipts = request_files(paths[:4]), request_files(paths[3:] + paths[3:])
    assert list_items(first_receipts) == paths[1:4]
    assert list_items(second_receipts) == paths[1:]
    assert request_files(paths[:1]) == []


def test_deleted_files_are_written_again_despite_earlier_receipt(paths):
    (receipt,) = create_planner()(paths[:1])
    run_batch(receipt)
    assert Path(receipt).exists() and create_planner()(paths[:1]) == []
    Path(paths[0]).unlink()
    assert create_planner()(paths[:1]) == [receipt] and not Path(receipt).exists()


def test_interrupt_ends_batch_and_keeps_finished_files(paths, monkeypatch):
    monkeypatch.setattr(batches, "_is_interrupted", threading.Event())
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    batches.stop_batches_on_interrupt.__wrapped__()
    handle_interrupt = signal.signal(signal.SIGINT, previous_handler)

    def write_and_interrupt(path, is_forced):
        Path(path).touch()
        with pytest.raises(KeyboardInterrupt):
            handle_interrupt(signal.SIGINT, None)

    (receipt,) = create_planner()(paths[:3])
    with pytest.raises(InputError, match="interrupted"):
        run_batch(receipt, write_and_interrupt)
    assert not Path(receipt).exists()
    assert list_items(create_planner()(paths[:3])) == paths[1:3]
