import pytest
import typer
from PIL import Image, ImageDraw
from typer.testing import CliRunner

from sg_retrieval.commands.check import check
from tests.datasets.writers import WRITERS, build_record, write_lines, write_photo


def run_check(directory, *options):
    app = typer.Typer()
    app.command()(check)
    arguments = [directory, "--work", directory.parent / "work", *options]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def imperfect_dataset(directory):
    records = [build_record(f"{number}.jpg") for number in range(5)]
    for record in records:
        record["relationships"] *= 2
    records[0]["objects"][2]["name"] = "kite"
    write_lines(directory, records)
    write_photo(directory / "photos" / "3.jpg", size=(60, 40))
    (directory / "photos" / "line\nbreak.jpg").touch()
    return directory


def test_check_counts_used_repaired_and_skipped(imperfect_dataset):
    lines = [" ".join(line.split()) for line in run_check(imperfect_dataset).splitlines()]
    assert lines[:6] == [
        "Dataset: my data (JSON Lines)",
        "",
        "Used photos objects attributes relationships",
        "one split, cross-fitted 5 15 15 10",
        "within the vocabulary 5 14 15 9",
        "labels in the vocabulary 3 3 2",
    ]
    repaired, skipped = lines[: lines.index("Skipped")], lines[lines.index("Skipped") :]
    assert "repeated relationship counted once: 10" in repaired
    assert "and 7 more, which `sg-retrieval check --all` lists" in repaired
    assert {"kite (1 in all)", f"{imperfect_dataset}/photos/line\\nbreak.jpg"} <= set(skipped)


def test_check_all_lists_every_diagnostic(imperfect_dataset):
    assert run_check(imperfect_dataset, "--all").count(": man on boat") == 5


def test_check_draws_photo_with_transformed_boxes_first(tmp_path, imperfect_dataset):
    run_check(imperfect_dataset, "--draw", tmp_path / "drawn", "--count", 2)
    first, _ = sorted((tmp_path / "drawn").iterdir())
    assert first.name == "01_3.jpg"
    assert Image.open(first).entropy() > Image.open(imperfect_dataset / "photos" / "3.jpg").entropy() + 2


def test_check_distinguishes_photos_with_common_name_prefix(tmp_path, directory):
    write_lines(directory, [build_record(f"{'1' * length}.jpg") for length in range(1, 9)])
    write_photo(directory / "photos" / "11111111.jpg", size=(60, 40))
    run_check(directory, "--draw", tmp_path / "drawn", "--count", 1)
    assert [path.name for path in (tmp_path / "drawn").iterdir()] == ["01_11111111.jpg"]


def test_check_captions_boxes_with_names_only(tmp_path, directory, monkeypatch):
    captions = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda _, position, text, **style: captions.append(text))
    write_lines(directory, [build_record()])
    run_check(directory, "--draw", tmp_path / "drawn")
    assert [text.strip() for text in captions] == [
        scene_object["name"] for scene_object in build_record()["objects"]
    ]


@pytest.mark.parametrize("write_dataset", WRITERS)
def test_check_reports_overlap_with_detector_training_data(directory, write_dataset):
    write_dataset(directory, [build_record()])
    overlapping = ("scene_graphs", "vrd", "visual_genome", "gqa", "psg")
    expected = write_dataset.__name__.removeprefix("write_") in overlapping
    assert (
        "detector was trained on Visual Genome, which shares photos with my data" in run_check(directory)
    ) == expected
