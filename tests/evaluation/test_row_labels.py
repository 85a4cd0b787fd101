import json

import pytest

from sg_retrieval.datasets.demo import PHOTO_SIDE, write_demo
from sg_retrieval.pipeline import stages, table1
from sg_retrieval.pipeline.plan import Run
from tests.datasets import writers
from tests.workflows import ROOT


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """The same scenes in the directories `own` and `scene_graphs`, each in that format."""
    directory = tmp_path_factory.mktemp("datasets")
    write_demo(directory / "own", photos=20)
    records = list(map(json.loads, (directory / "own/annotations.jsonl").read_text().splitlines()))
    size = {"width": PHOTO_SIDE, "height": PHOTO_SIDE}
    writers.write_scene_graphs(
        directory / "scene_graphs",
        [record | size | {"photo": f"{n}.jpg"} for n, record in enumerate(records)],
    )
    for path in (directory / "scene_graphs").rglob("*.jpg"):
        path.write_bytes((directory / f"own/photos/scene_{int(path.stem):04}.jpg").read_bytes())
    return directory


@pytest.mark.parametrize(
    ("dataset", "preset", "expected_notes", "expected_published"),
    [
        ("scene_graphs", "modern", [True, False], True),
        ("scene_graphs", "classic", [False], True),
        ("own", "modern", [False, False], False),
    ],
)
def test_note_and_published_rows_depend_on_dataset(
    datasets, monkeypatch, dataset, preset, expected_notes, expected_published
):
    monkeypatch.chdir(datasets)
    plan = Run(ROOT / "config", {"dataset": str(datasets / dataset), "preset": preset}).plan
    labels = map(table1.get_row_labels, stages.list_methods(plan))
    assert ["trained on Visual Genome" in row.get("note", "") for row in labels] == expected_notes
    assert table1.has_published_results(plan) == expected_published
