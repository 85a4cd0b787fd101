"""The cache of a dataset's metadata and annotations, which planning writes."""

import subprocess
import sys

import pytest

from sg_retrieval.core.errors import InputError
from sg_retrieval.datasets.annotations import Annotations
from sg_retrieval.datasets.demo import write_demo
from sg_retrieval.pipeline import dataset
from sg_retrieval.pipeline.dataset import DatasetRequest, PlannedDataset

REQUEST = DatasetRequest("data", demo_seed=0, max_gallery=100)


@pytest.fixture
def annotation_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_demo(tmp_path / "data", photos=4) / "annotations.jsonl"


def test_unchanged_dataset_is_not_parsed_again(annotation_file, monkeypatch):
    PlannedDataset(REQUEST)
    monkeypatch.delattr(dataset, "load_dataset")
    assert len(Annotations.load(PlannedDataset(REQUEST).annotations_path).graphs) == 4


def test_changed_dataset_replaces_its_cached_files(annotation_file):
    old_path = PlannedDataset(REQUEST).annotations_path
    annotation_file.write_text(annotation_file.read_text().partition("\n")[2])
    new_path = PlannedDataset(REQUEST).annotations_path
    assert len(Annotations.load(new_path).graphs) == 3
    assert not old_path.exists() and len(list(new_path.parent.iterdir())) == 2


def test_subprocess_gives_same_annotations_and_errors(annotation_file, monkeypatch):
    expected = PlannedDataset(REQUEST)
    expected.annotations_path.unlink()
    monkeypatch.setattr(dataset, "MIN_SUBPROCESS_BYTES", 0)
    monkeypatch.delattr(dataset, "load_dataset")
    actual = PlannedDataset(REQUEST)
    assert (actual.metadata.annotations_digest, actual.photos) == (
        expected.metadata.annotations_digest,
        expected.photos,
    )
    assert len(Annotations.load(actual.annotations_path).graphs) == 4
    annotation_file.write_text("{damaged")
    with pytest.raises(InputError, match="line 1: is not valid JSON"):
        PlannedDataset(REQUEST)


def test_subprocess_does_not_run_script_without_main_guard_again(annotation_file, tmp_path):
    (tmp_path / "script.py").write_text(
        "from sg_retrieval.pipeline import dataset\n"
        "dataset.MIN_SUBPROCESS_BYTES = 0\n"
        f"print(len(dataset.PlannedDataset(dataset.{REQUEST!r}).photos))\n"
    )
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "4\n"
