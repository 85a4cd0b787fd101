"""`export`, `extract` and `search --like`, through the command line with the fake model."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools.coco import COCO

from sg_retrieval.datasets.load import load_dataset
from sg_retrieval.search.export import RECORD_FILE
from tests.search.fake_model import COLORS, draw_album, draw_photo, write_pack


@pytest.fixture
def run_on_index(command, tmp_path):
    draw_album(tmp_path / "photos")
    draw_photo(tmp_path / "photos" / "=1+1 é.png", cat=[(2, 2)])
    assert command("index", "photos", "--index", "index", "--model", write_pack(tmp_path))[0] == 0
    return lambda *arguments: command(*arguments, "--index", "index")


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_search_like_prints_graph_and_accepts_box(run_on_index, tmp_path):
    draw_photo(tmp_path / "new.png", dog=[(2, 1)], sofa=[(2, 2)])
    _, output, errors = run_on_index("search", "--like", "new.png", "--paths")
    assert errors == "Query: [dog] on [sofa]\n"
    assert output.splitlines()[0].endswith("/dog on sofa.png")
    assert run_on_index("search", "--like", "new.png", "--box", "[40, 20, 20, 10]")[2] == "Query: [sofa]\n"
    assert "four numbers" in run_on_index("search", "--like", "new.png", "--box", "1,2")[2]
    assert "needs --like" in run_on_index("search", "dog", "--box", "1,2,3,4")[2]


def test_extract_prints_dataset_and_reports_unreadable_photo(run_on_index, command, tmp_path, monkeypatch):
    monkeypatch.setattr("sg_retrieval.search.model.DEFAULT_PACK", tmp_path / "pack.h5")
    (tmp_path / "broken.jpg").touch()
    status, output, _ = command("extract", "broken.jpg", "photos", "--probabilities")
    assert status == "Error: Photos without a graph: 1 of 5."
    assert output == run_on_index("extract", "photos", "--probabilities")[1]
    (tmp_path / "photos" / "annotations.jsonl").write_text(output)
    assert command("check", "photos", "--work", "work")[0] == 0
    photos = {photo.id: photo for photo in load_dataset("photos", tmp_path / "work").photos}
    assert len(photos) == 4
    graph, boxes = photos["dog on sofa.png"].graph, photos["dog on sofa.png"].boxes
    (edge,) = graph.relationships
    assert graph.get_triplet(edge) == ("dog", "on", "sofa")
    assert boxes[[edge.subject, edge.object]].tolist() == [[20, 10, 20, 10], [20, 20, 20, 10]]


def test_export_coco_has_upright_images_and_every_instance(run_on_index, command, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    with Image.open(draw_photo(tmp_path / "upright.png", cat=[(1, 0)])) as image:
        image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photos" / "rotated.png", exif=exif)
    command("index", "photos", "--index", "index")
    assert run_on_index("export", "cat", "--format", "coco", "-o", "out")[0] == 0
    coco = COCO("out/annotations.json")
    annotations = coco.loadAnns(coco.getAnnIds(catIds=coco.getCatIds(catNms=["cat"])))
    assert (len(coco.imgs), len(annotations)) == (3, 4)
    assert len(coco.loadRes(annotations).anns) == 4
    for annotation in annotations:
        x, y, width, height = annotation["bbox"]
        record = coco.imgs[annotation["image_id"]]
        with Image.open(Path("out/images", record["file_name"])) as image:
            assert image.size == (record["width"], record["height"])
            assert image.getpixel((x + width / 2, y + height / 2)) == pytest.approx(COLORS["cat"], abs=30)


def test_export_dataset_loads_after_move(run_on_index, tmp_path):
    run_on_index("export", "dog on a sofa", "-o", "out")
    shutil.rmtree("photos")
    (photo,) = load_dataset(str(Path("out").rename("moved")), tmp_path / "work").photos
    assert (photo.id, photo.boxes.tolist()) == ("dog on sofa.png", [[20, 10, 20, 10], [20, 20, 20, 10]])
    assert list(map(photo.graph.get_triplet, photo.graph.relationships)) == [("dog", "on", "sofa")]


def test_export_csv_keeps_formula_as_text_and_never_overwrites(run_on_index):
    run_on_index("export", "cat", "-o", "cats.csv")
    rows = read_rows("cats.csv")
    assert sorted(row["id"] for row in rows) == ["'=1+1 é.png", "two cats.png", "two cats.png"]
    assert "is not overwritten" in run_on_index("export", "dog", "-o", "cats.csv")[0]
    assert read_rows("cats.csv") == rows
    assert run_on_index("export", "cat", "--format", "csv")[1] == Path("cats.csv").read_bytes().decode()


def test_export_crops_skips_deleted_photo(run_on_index, caplog):
    Path("photos/=1+1 é.png").unlink()
    assert run_on_index("export", "cat", "--format", "crops", "-o", "out")[2].endswith("photos 1, boxes 2.\n")
    assert "It was not exported." in caplog.text
    crops = [np.array(Image.open(Path("out", row["crop"]))) for row in read_rows("out/boxes.csv")]
    np.testing.assert_allclose(crops, np.broadcast_to(COLORS["cat"], (2, 10, 20, 3)), atol=3)


def test_export_replaces_only_its_own_unchanged_files(run_on_index):
    run_on_index("export", "cat", "--format", "crops", "-o", "out")
    edited, *_ = Path("out/cat").iterdir()
    for path in (edited, Path("out/notes.txt")):
        path.write_text("mine")
    before = read_files("out")
    assert "is not overwritten" in run_on_index("export", "cat", "--format", "crops", "-o", "out")[0]
    assert read_files("out") == before
    assert run_on_index("export", "dog", "--format", "csv", "-o", "out")[0] == 0
    assert {path.name for path in read_files("out")} == {RECORD_FILE, "boxes.csv", "notes.txt", edited.name}
    assert json.loads(Path("out", RECORD_FILE).read_text())["format_version"] == 1


def test_export_refuses_to_overwrite_originals(run_on_index):
    before = read_files("photos")
    assert "is not overwritten" in run_on_index("export", "cat", "-o", ".")[0]
    assert read_files("photos") == before


def test_export_without_match_writes_nothing(run_on_index):
    assert "nothing was written" in run_on_index("export", "cat on a sofa", "-o", "out")[0]
    assert not Path("out").exists()
