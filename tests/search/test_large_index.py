"""Candidate selection and its sketches, with thresholds that make 60 photos a large index."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from sg_retrieval import Index
from sg_retrieval.core.photo_files import get_file_signature
from sg_retrieval.search import candidate_selection, ranking, segment_writer
from sg_retrieval.search.builder import update_index
from sg_retrieval.search.gallery import Gallery
from sg_retrieval.search.manifest import lock_index
from sg_retrieval.search.model import Model
from sg_retrieval.search.segments import Segment, list_segment_files
from tests.search.fake_model import draw_photo, install_fake_model, write_pack
from tests.search.test_building import read_files

# Only these differ from "a dog on a sofa, and a cat", all on the right.
EXCEPTIONS = {
    "a dog on the left": {"dog": [(0, 1)], "sofa": [(3, 2)], "cat": [(3, 3)]},
    "a sofa above a dog": {"dog": [(3, 2)], "sofa": [(3, 1)], "cat": [(3, 3)]},
    "three dogs": {"dog": [(3, 0), (3, 1), (2, 0)], "sofa": [(3, 2)], "cat": [(3, 3)]},
    "a dog and no cat": {"dog": [(3, 1)], "sofa": [(3, 2)]},
    "exactly two cats": {"dog": [(3, 1)], "sofa": [(3, 2)], "cat": [(3, 3), (2, 3)]},
}


def set_thresholds(monkeypatch):
    install_fake_model(monkeypatch.setattr)
    monkeypatch.setattr(segment_writer, "MERGE_THRESHOLDS", (4, 12, 24))
    monkeypatch.setattr(segment_writer, "MAX_UNSKETCHED_PHOTOS", 30)
    monkeypatch.setattr(candidate_selection, "THIRD_STAGE_FACTOR", 30)
    monkeypatch.setattr(ranking, "MAX_GROWTH", 1)


@pytest.fixture(scope="module")
def built_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("large")
    for shade in range(55):
        draw_photo(directory / "photos" / f"{shade}.png", shade, dog=[(3, 1)], sofa=[(3, 2)], cat=[(3, 3)])
    for text, cells in EXCEPTIONS.items():
        draw_photo(directory / "photos" / "exceptions" / f"{text}.png", 55, **cells)
    with pytest.MonkeyPatch.context() as monkeypatch:
        set_thresholds(monkeypatch)
        update_index(directory / "photos", directory / "index", write_pack(directory / "model"))
    return directory


@pytest.fixture
def large_index(built_directory, tmp_path, monkeypatch):
    set_thresholds(monkeypatch)
    shutil.copytree(built_directory, tmp_path, dirs_exist_ok=True)
    return Index(tmp_path / "index", shortlist=2)


def record_scored_photos(monkeypatch):
    read_indices, load_batch = [], Gallery.load_batch
    monkeypatch.setattr(
        Gallery,
        "load_batch",
        lambda gallery, indices: read_indices.extend(indices) or load_batch(gallery, indices),
    )
    return read_indices


@pytest.mark.parametrize(
    "text",
    [
        *EXCEPTIONS,
        "a sofa above a dog or a cat",
        "a sofa on a dog",
        "an animal on the left",
        "a puppy on the left",
    ],
)
def test_search_finds_exhaustive_best_photo_among_two_candidates(large_index, monkeypatch, text):
    expected = Index(large_index.folder, shortlist=None).search(text, top=1)
    assert text not in EXCEPTIONS or expected[0].path.stem == text
    read_indices = record_scored_photos(monkeypatch)
    assert large_index.search(text, top=1)[0].score == pytest.approx(expected[0].score, abs=1e-4)
    assert len(read_indices) == 2


@pytest.mark.parametrize(("best_rank", "scored_count"), [(0, 4), (1, 4), (2, 8), (3, 8)])
def test_shortlist_doubles_while_its_second_half_holds_best_photo(
    large_index, monkeypatch, best_rank, scored_count
):
    rank_candidates = candidate_selection.CandidateSelector.rank_candidates

    def move_best_photo(*arguments):
        best, *others = rank_candidates(*arguments)
        return np.insert(others, best_rank, best)

    monkeypatch.setattr(candidate_selection.CandidateSelector, "rank_candidates", move_best_photo)
    monkeypatch.setattr(ranking, "MAX_GROWTH", 8)
    monkeypatch.setattr(ranking, "MIN_BEST_COUNT", 1)
    read_indices = record_scored_photos(monkeypatch)
    assert Index(large_index.folder, shortlist=4).search("three dogs", top=1)[0].path.stem == "three dogs"
    assert len(set(read_indices)) == len(read_indices) == scored_count


def test_shortlist_stops_growing_at_its_limit(large_index, monkeypatch):
    monkeypatch.setattr(ranking, "MAX_GROWTH", 4)
    read_indices = record_scored_photos(monkeypatch)
    assert len(large_index.search("three dogs", top=2)) == 2
    assert len(read_indices) == 8


@pytest.mark.parametrize(
    "text", ["a dog on the left", "a sofa above a dog", "three dogs", "a dog and no cat"]
)
def test_early_stages_alone_find_position_direction_count_and_absence(large_index, monkeypatch, text):
    monkeypatch.setattr(candidate_selection, "THIRD_STAGE_FACTOR", 1)
    monkeypatch.setattr(candidate_selection, "MAX_THIRD_STAGE_GROWTH", 1)
    assert large_index.search(text, top=1)[0].path.stem == text


@pytest.mark.parametrize("text", ["three dogs", "a dog and no cat"])
def test_names_alone_choose_photos_whose_similarity_is_computed(large_index, monkeypatch, text):
    monkeypatch.setattr(candidate_selection, "SIMILARITY_FACTOR", 1)
    monkeypatch.setattr(candidate_selection, "MAX_SIMILARITY_GAIN", 0)
    assert large_index.search(text, top=1)[0].path.stem == text


@pytest.mark.parametrize(
    "arguments",
    [
        {"like": "exceptions/three dogs.png"},
        {"query": "no cat"},
        {"query": {"objects": ["dog"] * 3 + ["sofa"] * 10}},
    ],
)
def test_selection_accepts_example_and_graph_without_objects_or_with_many(large_index, arguments):
    expected = Index(large_index.folder, shortlist=None).search(top=1, **arguments)
    assert large_index.search(top=1, **arguments)[0].photo == expected[0].photo


def test_selection_skips_filtered_deleted_and_copied_photos(large_index, tmp_path):
    photos = tmp_path / "photos"
    (photos / "exceptions" / "a dog and no cat.png").unlink()
    shutil.copy(photos / "exceptions" / "three dogs.png", photos / "copy.png")
    update_index(photos, large_index.folder)
    assert large_index.search("a dog and no cat", top=1)[0].probability < 0.5
    assert large_index.search("three dogs", top=1)[0].photo == "copy.png"
    best = Index(large_index.folder, shortlist=1).search("three dogs", top=1, subdirectory="exceptions")[0]
    assert best.photo == "exceptions/three dogs.png"


def test_mapped_sketches_equal_those_that_are_read(large_index):
    model = Model(large_index.folder / "pack.h5")
    for path in list_segment_files(large_index.folder):
        mapped, copied = (Segment(path, model, map_sketches) for map_sketches in (True, False))
        np.testing.assert_equal(mapped.sketch_blocks, copied.sketch_blocks)
        assert str(mapped.sketches.path) in Path("/proc/self/maps").read_text()


def test_adding_photo_rewrites_no_large_segment(large_index, tmp_path):
    signatures = {path: get_file_signature(path) for path in large_index.folder.glob("[sd]*/*.h5")}
    draw_photo(tmp_path / "photos" / "new.png", cat=[(0, 0), (0, 1), (0, 2), (0, 3)])
    update_index(tmp_path / "photos", large_index.folder)
    assert len(signatures) == 3 * 3  # Segments of 24, 24 and 12 rows, with summaries and sketches.
    assert {path: get_file_signature(path) for path in signatures} == signatures
    assert large_index.search("four cats", top=1)[0].photo == "new.png"


@pytest.mark.parametrize("map_sketches", [False, True])
@pytest.mark.parametrize("is_locked", [False, True])
def test_damaged_sketches_are_recomputed(large_index, tmp_path, is_locked, map_sketches):
    large_index = Index(large_index.folder, shortlist=2, map_sketches=map_sketches)
    originals = {path: path.read_bytes() for path in large_index.folder.glob("derived/*.sketches*")}
    for path, content in originals.items():
        path.write_bytes(content[:-3000] + b"\x55" * 3000)
    if is_locked:
        with lock_index(large_index.folder):
            assert large_index.search("three dogs", top=1)[0].path.stem == "three dogs"
        update_index(tmp_path / "photos", large_index.folder, verify=True)
    else:
        assert large_index.search("three dogs", top=1)[0].path.stem == "three dogs"
    assert len(originals) == 3
    assert originals.items() <= read_files(large_index.folder).items()
