"""Indexes of format versions 1 and 2 must open whole, and survive any failure of their migration."""

import json
import os
import shutil
from datetime import datetime
from itertools import count
from pathlib import Path

import h5py
import numpy as np
import pytest

from sg_retrieval import Index, InputError
from sg_retrieval.search import codec
from sg_retrieval.search.builder import UpdateSummary, update_index
from sg_retrieval.search.manifest import lock_index
from sg_retrieval.search.model import DEFAULT_PACK, Model
from sg_retrieval.search.segment_writer import SegmentWriter
from sg_retrieval.search.segments import Segment, list_segment_files, open_segment_table
from tests.search.test_building import read_files
from tests.version1.test_fixtures import DATA, assert_recorded_results

INDEXES = {1: DATA / "built_in/index", 2: Path(__file__).with_name("data") / "index"}
PHOTOS = DATA / "built_in/photos"


@pytest.fixture(scope="module")
def model():
    return Model(DEFAULT_PACK)


@pytest.fixture(params=INDEXES)
def old_index(request, tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "extract_regions", lambda *_: pytest.fail("A photo was described again."))
    directory = shutil.copytree(INDEXES[request.param], tmp_path / "index")
    path = directory / "catalogue.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"photo_folder": str(PHOTOS)}))
    return directory


def read_descriptions(directory, model):
    segments = (Segment(path, model) for path in list_segment_files(directory))
    return {record.tobytes() for segment in segments for record in segment.read_records(segment.all_rows)}


def test_index_returns_same_results_while_unwritable_and_after_migration(old_index):
    with lock_index(old_index):
        files, index = read_files(old_index), Index(old_index)
        assert_recorded_results("built_in", index)
        expected = index.search("a red ball above a blue ball")
        assert read_files(old_index) == files
    assert expected[0].taken == datetime(2021, 6, 5, 14, 30)
    assert update_index(PHOTOS, old_index) == UpdateSummary(3, 0, 0, 0)
    (path,) = list_segment_files(old_index)
    assert (open_segment_table(path).version, len(list(old_index.glob("derived/*")))) == (3, 1)
    assert index.search("a red ball above a blue ball") == expected


@pytest.mark.parametrize(("target", "name"), [(os, "fsync"), (Path, "replace"), (Path, "unlink")])
def test_interrupted_migration_loses_no_description(old_index, model, tmp_path, monkeypatch, target, name):
    expected, function = read_descriptions(old_index, model), getattr(target, name)
    for failing_call in count():
        directory, calls = shutil.copytree(old_index, tmp_path / str(failing_call)), count()

        def fail_once(*arguments, calls=calls, failing_call=failing_call, **options):
            if next(calls) == failing_call:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(target, name, fail_once)
            try:
                SegmentWriter(directory, model)
                break
            except KeyboardInterrupt:
                pass
        assert read_descriptions(directory, model) == expected
        SegmentWriter(directory, model).compact_segments()
        assert [len(Segment(path, model).all_rows) for path in list_segment_files(directory)] == [3]
    assert failing_call >= 2
    assert read_descriptions(directory, model) == expected


def test_migration_drops_only_damaged_row(tmp_path, model):
    directory = shutil.copytree(INDEXES[2], tmp_path / "index")
    expected = read_descriptions(directory, model)
    with h5py.File(*list_segment_files(directory), "r+") as file:
        file["steps"][1, 5] = np.nan
    SegmentWriter(directory, model)
    assert len(read_descriptions(directory, model) & expected) == 2


def test_damaged_basis_file_never_deletes_segments(old_index, tmp_path, monkeypatch):
    (tmp_path / "basis.h5").write_bytes(b"damaged")
    monkeypatch.setattr(codec, "BASIS_FILE", tmp_path / "basis.h5")
    paths = list_segment_files(old_index)
    with pytest.raises(InputError, match=r"basis\.h5: cannot be read"):
        update_index(PHOTOS, old_index)
    assert list_segment_files(old_index) == paths
