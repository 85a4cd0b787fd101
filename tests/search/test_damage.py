import json
import os

import h5py
import numpy as np
import pytest

from sg_retrieval import Index, InputError
from sg_retrieval.core import store
from sg_retrieval.search.builder import UpdateSummary, update_index
from sg_retrieval.search.segments import DERIVED_KIND, list_segment_files
from tests.search.fake_model import write_pack

QUERY = "dog on a sofa"


def edit_file(change):
    def edit(path):
        with h5py.File(path, "r+") as file:
            change(file)

    return edit


def replace_bytes(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new))


def fill_row(column, value, field=..., row=1):
    def fill(file):
        values = file[column][()]
        values[field][row] = np.array(value).astype(values[field].dtype)
        file[column][()] = values

    return edit_file(fill)


def get_scores(index):
    return {match.photo: match.score for match in index.search(QUERY)}


@pytest.mark.parametrize(
    ("corrupt_file", "damaged_count"),
    [
        *((fill_row("records", 1, field), 1) for field in ("content_hashes", "sizes", "boxes", "codes")),
        (fill_row("records", np.nan, "lows"), 1),
        (fill_row("records", 9999, "box_counts"), 1),
        (fill_row("checksums/records", 0), 1),
        (lambda path: os.truncate(path, 2000), 3),
        (edit_file(lambda file: file.attrs.pop("kind")), 3),
        (edit_file(lambda file: file.attrs.pop("format_version")), 3),
        (edit_file(lambda file: file.pop("records")), 3),
        (edit_file(lambda file: file.pop("checksums")), 3),
        (replace_bytes(b"steps", b"xxxxx"), 3),
        (replace_bytes(b"SNOD", b"xxxx"), 3),
        (replace_bytes(b"GCOL", b"xxxx"), 3),
    ],
)
def test_damaged_rows_are_refused_and_described_again(index, photos, caplog, corrupt_file, damaged_count):
    expected = get_scores(index)
    (segment,) = list_segment_files(index.folder)
    corrupt_file(segment)
    with pytest.raises(InputError, match="Index the photos again"):
        index.search(QUERY)
    assert update_index(photos, index.folder).described_count == damaged_count
    assert segment.name in caplog.text
    assert get_scores(index) == pytest.approx(expected)


def test_damaged_hash_column_costs_no_description(index, photos):
    expected = get_scores(index)
    fill_row("hash_values", 0, row=0)(*list_segment_files(index.folder))
    with pytest.raises(InputError, match="Index the photos again"):
        index.search(QUERY)
    assert update_index(photos, index.folder).described_count == 0
    assert get_scores(index) == expected


@pytest.mark.parametrize("pattern", ["segments/*.h5", "derived/*.h5", "catalogue/*.h5"])
def test_zeroed_sector_never_changes_results(index, photos, pattern):
    expected = get_scores(index)
    for start in range(0, next(index.folder.glob(pattern)).stat().st_size, 512):
        with next(index.folder.glob(pattern)).open("r+b") as file:
            file.seek(start)
            file.write(bytes(512))
        try:
            scores = get_scores(Index(index.folder))
        except InputError:
            update_index(photos, index.folder)
            scores = get_scores(Index(index.folder))
        assert scores == pytest.approx(expected)


@pytest.mark.parametrize("corrupt_file", [os.unlink, fill_row("summaries", np.nan, "presence")])
def test_search_recomputes_derived_arrays(index, described_photos, corrupt_file):
    expected = index.search(QUERY)
    (derived_file,) = index.folder.glob("derived/*")
    original = store.read_hdf5(derived_file, DERIVED_KIND)
    corrupt_file(derived_file)
    assert Index(index.folder).search(QUERY) == expected
    np.testing.assert_equal(store.read_hdf5(derived_file, DERIVED_KIND), original)
    assert len(described_photos) == 3


def test_newer_segment_format_is_kept(index, photos):
    (segment,) = list_segment_files(index.folder)
    edit_file(lambda file: file.attrs.modify("format_version", 99))(segment)
    with pytest.raises(InputError, match="format version 99"):
        update_index(photos, index.folder)
    assert segment.exists()


def test_newer_manifest_format_is_neither_read_nor_overwritten(index, photos):
    path = index.folder / "catalogue.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 5}))
    with pytest.raises(InputError, match="format version 5"):
        Index(index.folder)
    with pytest.raises(InputError, match="format version 5"):
        update_index(photos, index.folder)


def test_damaged_manifest_is_rebuilt_without_losing_descriptions(index, photos):
    (index.folder / "catalogue.json").write_text("{")
    with pytest.raises(InputError, match="is damaged"):
        Index(index.folder)
    (index.folder / "catalogue.json").unlink()
    assert update_index(photos, index.folder) == UpdateSummary(3, 0, 0, 0)


@pytest.mark.parametrize(
    "corrupt_file", [os.unlink, lambda path: os.truncate(path, 99), fill_row("potentials/co_occurrence", 7)]
)
def test_damaged_pack_is_restored_only_by_user(index, photos, pack, tmp_path, corrupt_file):
    expected = index.search(QUERY)
    corrupt_file(index.folder / "pack.h5")
    for open_index in (lambda: Index(index.folder), lambda: update_index(photos, index.folder)):
        with pytest.raises(InputError, match=r"pack.h5: is (missing|damaged).*--model"):
            open_index()
    with pytest.raises(InputError, match="selects other boxes"):
        update_index(photos, index.folder, write_pack(tmp_path / "other", box_capacity=18))
    assert update_index(photos, index.folder, pack).described_count == 0
    assert Index(index.folder).search(QUERY) == expected


def test_update_index_never_guesses_lost_pack(index, photos, pack):
    for name in ("catalogue.json", "pack.h5"):
        (index.folder / name).unlink()
    with pytest.raises(InputError, match="to identify their pack"):
        update_index(photos, index.folder)
    assert update_index(photos, index.folder, pack).described_count == 0
