import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
from PIL import Image

import sg_retrieval
from sg_retrieval.commands.cli import app
from sg_retrieval.commands.run import WORKFLOW, build_snakemake_arguments
from sg_retrieval.core.drawing import get_color
from sg_retrieval.web import serve
from tests.search.fake_model import draw_album, draw_photo, write_pack

COMMANDS = [command.name for command in app.registered_commands]


@pytest.fixture
def search(command, tmp_path):
    draw_album(tmp_path / "photos")
    (tmp_path / "photos" / "broken.jpg").touch()
    status, output, errors = command("index", "photos", "--index", "index", "--model", write_pack(tmp_path))
    assert (status, output) == (0, "")
    assert errors.endswith("Photos in index: 3 (3 newly described, 0 removed, 1 skipped).\n")
    return lambda *arguments: command("search", "--index", "index", *arguments)


def test_search_lists_matches_apart_from_nearest_photos(search, tmp_path):
    best = json.loads(search("a dog on a sofa", "--json")[1])["results"][0]
    _, output, errors = search("a dog on a sofa", "--top", 2)
    heading, boxes, separator, nearest, _ = output.splitlines()
    assert heading == f"  1. {best['probability']:6.0%}  {tmp_path}/photos/dog on sofa.png"
    assert re.fullmatch(r" +dog \d+% \[20, 10, 20, 10]; sofa \d+% \[20, 20, 20, 10]; on \d+%", boxes)
    assert (separator, errors) == ("Nearest other photos:", "Query: [dog] on [sofa]\n")
    assert nearest.endswith("trip/sofa on dog.png")


def test_search_says_when_no_photo_fits(search):
    lines = search("a dog on a sofa and a cat", "--top", 1)[1].splitlines()
    assert lines[0] == "No photo fits. The nearest are:"
    assert "cat not found" in lines[2]
    assert search("a dog on a sofa and a cat", "--min-probability", 0.5)[1] == ""


@pytest.mark.parametrize("solver", ["beam", "exact"])
def test_search_by_parsed_graph_equals_search_by_text(search, command, tmp_path, solver):
    (tmp_path / "query.json").write_text(command("parse", "Sofa on a dog")[1])
    by_graph = json.loads(search("--graph", "query.json", "--json", "--solver", solver)[1])
    assert by_graph == json.loads(search("Sofa on a dog", "--json", "--solver", solver)[1])
    assert by_graph["query"]["relationships"] == [{"subject": 0, "predicate": "on", "object": 1}]
    assert by_graph["results"][0]["photo"] == str(tmp_path / "photos" / "trip" / "sofa on dog.png")
    assert by_graph["results"][0]["boxes"] == [[40, 0, 20, 10], [40, 10, 20, 10]]


def test_search_notes_dropped_graph_elements(search, tmp_path):
    relationship = {"subject": 0, "predicate": "on", "object": 0, "negated": True}
    graph = {"objects": [{"name": "dog", "colour": "red"}], "relationships": [relationship]}
    (tmp_path / "query.json").write_text(json.dumps(graph))
    assert json.loads(search("--graph", "query.json", "--json")[1])["notes"] == [
        "Not used: unknown key (colour), unknown key (negated), "
        "relationship from an object to itself (dog on dog)."
    ]


def test_search_lists_and_draws_other_groundings(search, tmp_path):
    (best,) = json.loads(search("cat", "--top=1", "--groundings=2", "--json", "--draw=found")[1])["results"]
    (other,) = best["other_groundings"]
    assert sorted(best["boxes"] + other["boxes"]) == [[0, 0, 20, 10], [60, 30, 20, 10]]
    for name, grounding in (("01_two cats.jpg", best), ("01_two cats_2.jpg", other)):
        x, y, _, height = grounding["boxes"][0]
        edge = Image.open(tmp_path / "found" / name).getpixel((x + 1, y + height - 2))
        assert edge == pytest.approx(Image.new("RGB", (1, 1), get_color(0).fill).getpixel((0, 0)), abs=70)


def test_file_names_are_escaped_in_output(search, command, tmp_path):
    (tmp_path / "photos" / "two cats.png").rename(tmp_path / "photos" / "\x1b[2J\n.png")
    command("index", "photos", "--index", "index")
    assert search("cat")[1].splitlines()[0].endswith(r"/\x1b[2J\n.png")


def test_serve_passes_index_to_server(search, command, monkeypatch):
    served = []
    monkeypatch.setattr(serve, "serve", lambda index, *address, **_: served.append((len(index), *address)))
    command("serve", "--index", "index", "--port", 1234)
    assert served == [(3, "127.0.0.1", 1234)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["parse", "dog " * 300], "The text has 1,200 characters"),
        (["search", "./cat.jpg", "--index", "index"], "use --like PHOTO"),
        (["search", "dog", "--index", "index", "--after", "June"], "after is 'June'"),
        (["info", "--index", "nowhere\x1b"], r"nowhere\x1b: holds no index"),
        (["search", "dog", "--index", "nowhere"], "nowhere: holds no index"),
        (["search", "--graph", "missing.json", "--index", "index"], "missing.json: cannot be read"),
        (["search", "dog", "--index", "index", "--device", "gpu"], "Choose auto, cpu"),
        (["index", "photos", "--index", "pack.h5"], "File exists: 'pack.h5'"),
        (["index", "photos", "--index", "new", "--model", "photos/broken.jpg"], "cannot be read as Pack"),
        (["index", "photos", "--index", "index", "--networks", "a", "b"], "a: holds no config.json"),
    ],
)
def test_invalid_input_prints_error_without_traceback(search, command, arguments, message):
    status, output, _ = command(*arguments)
    assert status.startswith("Error: ")
    assert message in status
    assert output == ""


@pytest.mark.parametrize("query", [[], ["dog", "--graph", "query.json"]])
def test_search_takes_one_query(command, query):
    status, _, errors = command("search", "--index", "index", *query)
    assert status == 2
    assert "either TEXT or --graph" in errors


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_example(command, name):
    assert f"Example:\n    sg-retrieval {name} " in command(name, "--help")[1]


@pytest.mark.parametrize("arguments", [["--help"], ["parse", "a dog"]])
def test_help_and_parse_import_no_heavy_library(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "sg_retrieval", *arguments]
    timings = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.split("|")[-1].strip() for line in timings.splitlines()}
    assert loaded & {"typer", "numpy", "numba", "torch", "snakemake"} == {"typer"}


def test_search_modules_import_no_image_or_training_library():
    code = (
        "import sys, sg_retrieval.commands.cli, sg_retrieval.search.index,"
        "sg_retrieval.features.text_encoders, sg_retrieval.models.open_vocabulary.graph_encoder;"
        "print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not modules & {"torch", "transformers", "huggingface_hub", "PIL", "tqdm", "scipy.special"}


def test_public_names_are_importable():
    assert [getattr(sg_retrieval, name).__name__ for name in sg_retrieval.__all__] == sg_retrieval.__all__


def test_run_prefers_user_profile_to_built_in_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["--profile", "profiles/default", "--directory", "config"]
    assert build_snakemake_arguments(arguments)[2:] == [
        arguments[0],
        str(WORKFLOW / arguments[1]),
        *arguments[2:],
    ]
    (tmp_path / "profiles" / "default").mkdir(parents=True)
    assert build_snakemake_arguments(arguments)[2:] == arguments


def test_warnings_escape_file_names(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "\x1b[2J.jpg").symlink_to("nowhere")
    arguments = ["index", tmp_path / "photos", "--index", tmp_path / "index"]
    process = subprocess.run(
        [sys.executable, "-m", "sg_retrieval", *arguments], capture_output=True, text=True
    )
    assert process.stderr.startswith(rf"Warning: {tmp_path}/photos/\x1b[2J.jpg: cannot be read")


def test_version_matches_project_metadata(command):
    assert command("--version")[:2] == (0, f"sg-retrieval {version('sg-retrieval')}\n")


def test_index_defaults_to_user_data_directory(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    command("index", draw_album(tmp_path / "photos"), "--model", write_pack(tmp_path))
    assert command("search", "cat", "--top=1", "--paths")[1] == f"{tmp_path}/photos/two cats.png\n"
    assert sg_retrieval.Index().folder.is_relative_to(tmp_path)


def test_index_reports_size_that_prune_frees(search, command):
    arguments = "index", "photos", "--index", "index"
    kept = command(*arguments, "--exclude", "trip")[2]
    assert re.search(r"are gone: 1\. --prune would free [1-9]\d* KB", kept)
    assert "Erased descriptions of photos that are gone: 1 " in command(*arguments, "--prune")[2]
    assert "are gone" not in command(*arguments)[2]


def test_info_summarizes_index(search, command, tmp_path):
    dated = draw_photo(tmp_path / "photos" / "dated.png", taken="2021:06:05 14:30:00")
    shutil.copy(dated, dated.with_stem("copy"))
    command("index", "photos", "--index", "index", "--exclude", "trip")
    assert command("info", "--index", "index")[1].splitlines()[1:7] == [
        f"Photo directory:       {tmp_path / 'photos'}",
        "Searchable photos:     4 (3 distinct)",
        "With a capture date:   2, from 2021-06-05 to 2021-06-05",
        "Pending or unreadable: 1",
        "Prunable descriptions: 1",
        "Excluded:              trip",
    ]
    assert json.loads(command("info", "--index", "index", "--json")[1])["pack"] == "custom"


def test_search_filters_sorts_and_lists_copies(search, command, tmp_path):
    trip = tmp_path / "photos" / "trip"
    for year in (2019, 2020, 2021, 2022):
        draw_photo(trip / f"{year}.png", taken=f"{year}:06:05 14:30:00", dog=[(0, 0)])
    shutil.copy(trip / "2021.png", tmp_path / "photos" / "copy.png")
    command("index", "photos", "--index", "index")
    output = search("dog", "--after=2020", "--before=2022", "--subdirectory=trip", "--sort=date")[1]
    newer, _, copy, older, _ = output.splitlines()
    assert newer.endswith("trip/2021.png  (2021-06-05)")
    assert older.endswith("trip/2020.png  (2020-06-05)")
    assert copy.strip() == f"also {tmp_path}/photos/copy.png"


def test_null_separated_paths_are_exact(search, command, tmp_path):
    path = (tmp_path / "photos" / "two cats.png").rename(tmp_path / "photos" / "two\ncats.png")
    command("index", "photos", "--index", "index")
    assert search("cat", "--top=1", "-0")[1] == f"{path}\0"
    assert len(search("cat", "--paths")[1].splitlines()) == 3


def test_graph_is_read_from_standard_input(search):
    read_end, write_end = os.pipe()
    os.write(write_end, b'{"objects": ["cat"]}')
    original_input = os.dup(0)
    os.dup2(read_end, 0)
    os.close(write_end)
    try:
        assert search("--graph", "-", "--paths")[1].splitlines()[0].endswith("two cats.png")
    finally:
        os.dup2(original_input, 0)
        os.close(original_input)
        os.close(read_end)


def test_query_file_gives_one_json_line_per_query(search, tmp_path):
    (tmp_path / "queries.txt").write_bytes(b'\xef\xbb\xbfsofa on a dog\r\n\r\n{"objects": ["cat"]}')
    output = search("--queries=queries.txt", "--json", "--top=1", "--draw=drawings")[1]
    assert [json.loads(line)["results"][0]["id"] for line in output.splitlines()] == [
        "trip/sofa on dog.png",
        "two cats.png",
    ]
    assert (tmp_path / "drawings" / "line_3" / "01_two cats.jpg").exists()
    (tmp_path / "queries.txt").write_text("dog\n{")
    assert "queries.txt, line 2: the graph: is not valid JSON" in search("--queries=queries.txt")[0]


def test_draw_replaces_only_its_own_drawings(search, tmp_path):
    search("sofa on a dog", "--draw=drawings")
    (tmp_path / "drawings" / "holiday.jpg").touch()
    search("cat", "--top=1", "--draw=drawings")
    assert sorted(path.name for path in tmp_path.glob("drawings/*.jpg")) == ["01_two cats.jpg", "holiday.jpg"]
    (tmp_path / "drawings" / "01_two cats.jpg").write_bytes(b"edited")
    assert "holds 01_two cats.jpg" in search("cat", "--draw=drawings")[0]
    assert (tmp_path / "drawings" / "01_two cats.jpg").read_bytes() == b"edited"
