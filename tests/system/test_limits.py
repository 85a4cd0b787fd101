"""Input at and past each stated limit, given to a command that has 2 GB and 10 s of processor time."""

import http.client
import json
import re
import subprocess
import sys
import zipfile

import pytest
from PIL import Image

from sg_retrieval.search.builder import update_index
from tests.datasets.writers import build_record, write_lines, write_records
from tests.search.fake_model import draw_album, install_fake_model, write_pack

pytestmark = pytest.mark.system

LIMITED_COMMAND = ["prlimit", f"--data={2 * 1024**3}", "--cpu=10", sys.executable, "-m", "sg_retrieval"]


def run_with_limits(*arguments):
    process = subprocess.run([*LIMITED_COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode in (0, 1) and "Traceback" not in process.stderr, process.stderr
    return process.stdout + process.stderr


def check_dataset(dataset):
    return run_with_limits("check", dataset, "--work", dataset.with_name("work"))


@pytest.fixture
def index(tmp_path, monkeypatch):
    install_fake_model(monkeypatch.setattr)
    update_index(draw_album(tmp_path / "photos"), tmp_path / "index", write_pack(tmp_path))
    return tmp_path / "index"


@pytest.mark.parametrize(("kind", "mode"), [("JPEG", "RGB"), ("PNG", "RGBA")])
def test_check_skips_photo_over_pixel_limit(tmp_path, kind, mode):
    names = {"under.jpg": (15_000, 14_000), "over.jpg": (15_000, 14_001)}
    write_records(tmp_path / "data", [build_record(name, width=None, height=None) for name in names])
    for name, size in names.items():
        Image.new(mode, size, "red").save(tmp_path / "data" / name, kind)
    report = check_dataset(tmp_path / "data")
    assert "over.jpg: has more than 210,000,000 pixels" in report
    assert "under.jpg" not in report


@pytest.mark.parametrize(
    ("graph", "limit"),
    [
        ({"objects": ["dog"] * 257}, "256"),
        ({"objects": ["dog", "cat"], "relationships": [[0, "on", 1]] * 1025}, "1,024"),
        ({"objects": ["dog"] * 10_000_000}, "larger than the limit"),
    ],
)
def test_search_refuses_graph_over_limit(index, tmp_path, graph, limit):
    (tmp_path / "graph.json").write_text(json.dumps(graph))
    assert limit in run_with_limits("search", "--index", index, "--graph", tmp_path / "graph.json")


def test_parse_refuses_sentence_over_limit():
    assert "1,000" in run_with_limits("parse", "a dog on " * 10_000)
    assert "more than 20 objects" in run_with_limits("parse", "999 dogs on 999 sofas")
    assert (
        len(json.loads(run_with_limits("parse", "10 dogs on 10 " + "red " * 240 + "sofas"))["objects"]) == 20
    )


def test_check_refuses_annotation_line_over_limit(tmp_path):
    write_lines(tmp_path / "data", [build_record()])
    with (tmp_path / "data/annotations.jsonl").open("r+b") as file:
        file.truncate(5 * 1024**3)
    assert "10,000,000" in check_dataset(tmp_path / "data")


@pytest.mark.parametrize(("members", "megabytes"), [(500_001, 0), (1, 3000)])
def test_check_refuses_archive_over_limit(tmp_path, members, megabytes):
    with zipfile.ZipFile(tmp_path / "data.zip", "w", zipfile.ZIP_ZSTANDARD) as archive:
        for number in range(members):
            with archive.open(f"{number}.jpg", "w", force_zip64=True) as member:
                member.writelines(bytes(10**6) for _ in range(megabytes))
    assert "the limit" in check_dataset(tmp_path / "data.zip")
    assert not list(tmp_path.glob("work/**/*.jpg"))


def test_serve_refuses_request_over_limit(index, monkeypatch):
    """The built-in server, with the fake model in place of the networks."""
    monkeypatch.setenv("SG_RETRIEVAL_TOKEN", "secret")
    script = (
        "from tests.search.fake_model import install_fake_model; install_fake_model(); "
        "from sg_retrieval.commands.cli import main; main()"
    )
    command = [*LIMITED_COMMAND[:-2], "-c", script, "serve", "--index", index, "--port", "0"]
    # Compiling the solver is not the request's cost.
    subprocess.run(
        [*LIMITED_COMMAND[3:-2], "-c", script, "search", "--index", index, "dog on sofa"], check=True
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            token_header = {"Authorization": "Bearer secret"}
            port = next(match[1] for line in server.stderr if (match := re.search(r"http://.*:(\d+)", line)))
            connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=10)
            connection.request("POST", "/api/search", b"{", {"Content-Length": str(10**10), **token_header})
            assert connection.getresponse().status == 413
        finally:
            server.terminate()
