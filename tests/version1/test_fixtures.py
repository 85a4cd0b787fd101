"""Files that were stored in format version 1 must stay readable. generate.py wrote them."""

import json
import shutil
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path

import h5py
import pytest

from sg_retrieval import Index, InputError
from sg_retrieval.core import store
from sg_retrieval.core.hashing import compute_file_digest
from sg_retrieval.models.open_vocabulary.pack import Pack
from sg_retrieval.search import model
from sg_retrieval.search.builder import UpdateSummary, update_index
from sg_retrieval.search.manifest import lock_index, read_manifest
from sg_retrieval.search.segments import Segment, list_segment_files, open_segment_table
from tests.search.fake_model import install_fake_model, write_pack

DATA = Path(__file__).with_name("data")


def copy_index(name, directory):
    """Return the directories of the photos and of the index."""
    shutil.copytree(DATA / name, directory, dirs_exist_ok=True)
    path = directory / "index/catalogue.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"photo_folder": str(directory / "photos")}))
    return directory / "photos", directory / "index"


def assert_recorded_results(name, index):
    """The best photo and its boxes must be those that the release returned."""
    for query, expected in json.loads((DATA / name / "searches.json").read_text()).items():
        matches = index.search(query).to_dict()["results"]
        assert sorted(match["id"] for match in matches) == sorted(match["id"] for match in expected)
        assert (matches[0]["id"], matches[0]["boxes"]) == (expected[0]["id"], expected[0]["boxes"])


@pytest.fixture
def fake_index(tmp_path, monkeypatch):
    install_fake_model(monkeypatch.setattr)
    return copy_index("fake", tmp_path)


@pytest.fixture
def built_in_index(tmp_path, monkeypatch):
    monkeypatch.setattr(
        model.Model, "extract_regions", lambda *_: pytest.fail("A photo was described again.")
    )
    return copy_index("built_in", tmp_path)


def test_scores_file_is_read_completely():
    stored = store.read_hdf5(DATA / "scores.h5", "scores")
    assert stored["scores"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert stored["query_ids"] == ("a.jpg", "é.jpg")
    assert stored["photo_ids"] == ("a.jpg", "é.jpg", "trip/c.jpg")


def test_pack_is_read_completely():
    pack = store.load_record(DATA / "fake/index/pack.h5", Pack)
    assert pack.potentials.names.basis.words == ("dog", "sofa", "cat")
    assert pack.potentials.pairs.predicates.words == ("on", "under", "has")
    assert pack.potentials.detector.box_count == 20
    assert json.loads(pack.provenance)["features"]["photo_size"] == 64


def test_built_in_pack_keeps_box_selection_of_version_2_segments():
    """Segments record this digest, so a built-in pack that changes it needs a migration."""
    assert model.Model(model.DEFAULT_PACK).selection_digest == b"19328561681200f5"


def test_index_returns_recorded_results_before_and_after_update(fake_index, tmp_path):
    photos, directory = fake_index
    assert_recorded_results("fake", Index(directory))
    assert update_index(photos, directory, write_pack(tmp_path / "model")) == UpdateSummary(3, 0, 0, 0)
    assert [open_segment_table(path).version for path in list_segment_files(directory)] == [3]
    assert_recorded_results("fake", Index(directory))


def test_update_index_refuses_pack_with_other_objectness(fake_index, tmp_path):
    pack_file = write_pack(tmp_path / "model")
    with h5py.File(pack_file, "r+") as file:
        file["potentials/detector/objectness"][0] = 1
    with pytest.raises(InputError, match="selects other boxes"):
        update_index(*fake_index, pack_file)


def test_built_in_index_returns_recorded_results_with_real_networks(built_in_index):
    photos, directory = built_in_index
    index = Index(directory)
    assert_recorded_results("built_in", index)
    assert [match.photo for match in index.search("a green ball", before="2020")] == ["trip/blue above.jpg"]
    assert update_index(photos, directory) == UpdateSummary(3, 0, 0, 0)
    shutil.rmtree(photos)
    assert index.search("a red ball above a blue ball")[0].taken == datetime(2021, 6, 5, 14, 30)


@pytest.mark.parametrize("offset", range(0, 80_000, 9_000))
def test_zeroed_sector_is_detected_without_checksums(built_in_index, offset):
    directory = built_in_index[1]
    (path,) = list_segment_files(directory)
    with path.open("r+b") as file:
        file.seek(open_segment_table(path).columns["records"].offset + offset)
        file.write(bytes(512))
    assert list(Segment(path, model.Model(model.DEFAULT_PACK)).find_valid_rows()) == [1, 2]


@pytest.mark.parametrize("is_locked", [False, True])
def test_search_moves_index_to_current_built_in_pack(fake_index, tmp_path, monkeypatch, is_locked):
    photos, directory = fake_index
    old_digest, new_pack = read_manifest(directory).pack_digest, write_pack(tmp_path / "model", name_gain=0.5)
    monkeypatch.setattr(model, "RELEASED_PACK_DIGESTS", {old_digest})
    monkeypatch.setattr(model, "DEFAULT_PACK", new_pack)
    expected = Index.build(photos, tmp_path / "new").search("dog on a sofa")
    with lock_index(directory) if is_locked else nullcontext():
        assert Index(directory).search("dog on a sofa") == expected
    expected_digest = old_digest if is_locked else compute_file_digest(new_pack)
    assert (
        read_manifest(directory).pack_digest == compute_file_digest(directory / "pack.h5") == expected_digest
    )
    assert len(list(directory.glob("derived/*"))) == (not is_locked)
    assert update_index(photos, directory).described_count == 0
    assert read_manifest(directory).pack_digest == compute_file_digest(new_pack)
