"""`results/index`, with a fake backbone in place of the pretrained networks."""

import shutil
import subprocess
import sys

import pytest

from sg_retrieval import Index, InputError
from tests.search import fake_model
from tests.workflows import Workflow

LAUNCHER = """
from types import SimpleNamespace
from snakemake.cli import main
from sg_retrieval.features import extraction
from tests.search.fake_model import extract_regions

backbone = SimpleNamespace(min_side=None, describe=lambda photo, boxes: extract_regions(photo))
extraction._load_backbone = lambda weights, settings: backbone
main()
"""
PHOTO_IDS = {"dog on sofa.png", "trip/sofa on dog.png", "two cats.png"}


@pytest.fixture(scope="module")
def completed_index(tmp_path_factory):
    """The dataset does not exist, the pack is under results/, and the photo directory looks like a number."""
    settings = {"dataset": "absent", "photos": "2024_06", "pack": "results/pack.h5"}
    workflow = Workflow(tmp_path_factory.mktemp("index"), settings, launcher=("-c", LAUNCHER))
    photos = fake_model.draw_album(workflow.directory / "2024_06")
    (photos / "damaged.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(40))
    (workflow.directory / "results").mkdir()
    shutil.copy(fake_model.write_pack(workflow.directory), workflow.directory / "results")
    workflow.run("results/index")
    return workflow


def list_indexed_photos(workflow, monkeypatch):
    fake_model.install_fake_model(monkeypatch.setattr)
    return [match.photo for match in Index(workflow.directory / "results/index").search("dog on sofa")]


def test_index_needs_no_dataset_and_skips_damaged_photo(completed_index, monkeypatch):
    photo_ids = list_indexed_photos(completed_index, monkeypatch)
    assert set(photo_ids) == PHOTO_IDS and photo_ids[0] == "dog on sofa.png"
    assert (completed_index.directory / "results/pack.h5").exists()
    assert not (completed_index.directory / "work/datasets").exists()
    assert completed_index.plan_jobs("results/index", preset="paper") == {}


def test_index_follows_precision(completed_index):
    job_counts = completed_index.plan_jobs("results/index", features={"precision": "float32"})
    assert job_counts["extract_index_features"] == 4


def test_index_of_other_photos_is_refused(completed_index, monkeypatch):
    fake_model.draw_photo(completed_index.directory / "other/cat.png", cat=[(1, 1)])
    assert "Stage index failed" in completed_index.get_error("results/index", photos="other")
    assert set(list_indexed_photos(completed_index, monkeypatch)) == PHOTO_IDS


def test_index_follows_added_and_removed_photo(completed_index, monkeypatch):
    path = fake_model.draw_photo(completed_index.directory / "2024_06/new.png", dog=[(0, 0)])
    assert completed_index.run("results/index") == {"extract_index_features": 1, "build_index": 1}
    assert set(list_indexed_photos(completed_index, monkeypatch)) == {*PHOTO_IDS, "new.png"}
    path.unlink()
    assert completed_index.run("results/index") == {"build_index": 1}
    assert set(list_indexed_photos(completed_index, monkeypatch)) == PHOTO_IDS


def test_renamed_photo_is_hashed_but_not_described_again(completed_index, monkeypatch):
    def list_feature_files():
        paths = completed_index.directory.glob("work/index_features/*/*/*.h5")
        return {path: path.stat().st_mtime_ns for path in paths}

    feature_files, photos = list_feature_files(), completed_index.directory / "2024_06"
    (photos / "two cats.png").rename(photos / "cats.png")
    (photos / "broken link.png").symlink_to("absent.png")
    assert "broken link.png: cannot be read" in completed_index.run_process("results/index").stdout
    assert set(list_indexed_photos(completed_index, monkeypatch)) == PHOTO_IDS - {"two cats.png"} | {
        "cats.png"
    }
    assert list_feature_files() == feature_files


def test_index_is_repaired_after_search_reads_damage(completed_index, monkeypatch):
    # Its retry would rebuild the index anyway.
    (completed_index.directory / "2024_06/broken link.png").unlink(missing_ok=True)
    completed_index.run("results/index")
    expected = set(list_indexed_photos(completed_index, monkeypatch))
    (segment,) = completed_index.directory.glob("results/index/segments/*.h5")
    segment.write_bytes(b"damaged")
    with pytest.raises(InputError, match="Index the photos again"):
        list_indexed_photos(completed_index, monkeypatch)
    assert completed_index.run("results/index") == {"build_index": 1}
    assert set(list_indexed_photos(completed_index, monkeypatch)) == expected


def test_cache_keeps_features_of_index(completed_index):
    command = [sys.executable, "-m", "sg_retrieval", "cache", "--remove-unused"]
    subprocess.run(command, cwd=completed_index.directory, check=True)
    assert len(list(completed_index.directory.glob("work/index_features/*/*/*.h5"))) >= 4
