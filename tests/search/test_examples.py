"""Search by example, predicted graphs and matching instances, on a real `Index` with the fake model."""

import copy
import os
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.extraction import rank_triplets
from sg_retrieval import Index, InputError, PhotoGraph, Relationship, SceneGraph, SceneObject
from sg_retrieval.parsing.formatting import format_graph
from sg_retrieval.search.gallery import Gallery
from tests.search.fake_model import CELL_SIZE, draw_photo, extract_regions


def list_cells(instances):
    """Return the sorted name, column and row of each box."""
    return sorted(
        (node.name, round(x / CELL_SIZE[0]), round(y / CELL_SIZE[1]))
        for node, (x, y, *_) in zip(instances.graph.objects, instances.boxes, strict=True)
    )


@pytest.fixture
def build_index(tmp_path, pack):
    def build_from_cells(**cells_by_photo):
        for name, cells in cells_by_photo.items():
            draw_photo(tmp_path / "album" / f"{name}.png", **cells)
        return Index.build(tmp_path / "album", tmp_path / "album-index", pack)

    return build_from_cells


@pytest.mark.parametrize(("dog", "cat", "expected"), [(1, 2, "dog_first.png"), (2, 1, "cat_first.png")])
def test_search_like_finds_same_arrangement(build_index, tmp_path, dog, cat, expected):
    index = build_index(
        dog_first={"dog": [(1, 2)], "cat": [(2, 2)]},
        cat_first={"dog": [(2, 2)], "cat": [(1, 2)]},
        dog_alone={"dog": [(dog, 1)]},
    )
    first, second, _ = index.search(like=draw_photo(tmp_path / "new.png", dog=[(dog, 1)], cat=[(cat, 1)]))
    assert first.photo == expected
    assert first.score > second.score + 1


def test_read_example_reuses_stored_row(index, photos, described_photos, tmp_path):
    described_photos.clear()
    outside = (photos / "dog on sofa.png").copy(tmp_path / "copy.png")
    match = index.search("dog on sofa")[0]
    match.path.unlink()
    graphs = {index.read_example(photo).graph for photo in (match, match.photo, match.path, outside)}
    assert not described_photos
    new_file = draw_photo(tmp_path / "new.png", shade=1, dog=[(1, 1)], sofa=[(1, 2)])
    assert graphs == {index.read_example(new_file).graph}
    assert len(described_photos) == 1


def test_read_example_prefers_file_to_id_with_same_name(index, tmp_path, monkeypatch):
    monkeypatch.chdir(draw_photo(tmp_path / "two cats.png", dog=[(0, 1)]).parent)
    assert format_graph(index.read_example("two cats.png").graph) == "[dog: on the left]"


def test_search_like_compares_whole_photos_after_edit(build_index, tmp_path):
    index = build_index(
        with_cat={"dog": [(1, 1)], "cat": [(3, 3)]}, with_sofa={"dog": [(1, 1)], "sofa": [(3, 3)]}
    )
    for name in ("cat", "sofa"):
        example = index.read_example(draw_photo(tmp_path / "new.png", **{name: [(0, 0)]}))
        results = index.search(like=replace(example, graph=SceneGraph((SceneObject("dog"),))))
        assert results[0].photo == index.search("dog", like=example)[0].photo == f"with_{name}.png"
        assert results[0].score > results[1].score


def test_read_example_uses_only_object_in_box(index):
    example = index.read_example("dog on sofa.png", box=(21, 19, 18, 12))
    assert (example.graph, example.whole_photo) == (SceneGraph((SceneObject("sofa"),)), None)


@pytest.mark.parametrize(
    ("photo", "box", "message"),
    [
        ("missing.png", None, "neither a file nor"),
        (os.curdir, None, "is not a file"),
        (5, None, "has type int"),
        ("two cats.png", (1, 2, 3), "box is"),
        ("two cats.png", (0, 0, -5, 5), "box is"),
        ("two cats.png", (500, 500, 20, 10), "No object was detected"),
    ],
)
def test_read_example_rejects_invalid_arguments(index, photo, box, message):
    with pytest.raises(InputError, match=message):
        index.read_example(photo, box)


def test_extract_graph_predicts_objects_and_relationship(index, tmp_path):
    predicted = index.extract_graph(
        draw_photo(tmp_path / "new.png", dog=[(1, 1)], sofa=[(1, 2)], cat=[(3, 3)])
    )
    assert list_cells(predicted) == [("cat", 3, 3), ("dog", 1, 1), ("sofa", 1, 2)]
    assert list(map(predicted.graph.get_triplet, predicted.graph.relationships)) == [("dog", "on", "sofa")]
    assert index.extract_graph(draw_photo(tmp_path / "empty.png")).boxes == ()


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("dog", [("dog", 0, 0), ("dog", 1, 0), ("dog", 3, 3)]),
        ("two dogs", [("dog", 0, 0), ("dog", 1, 0), ("dog", 3, 3)]),
        ("dog on the right", [("dog", 3, 3)]),
        ("dog above a sofa", [("dog", 0, 0), ("dog", 1, 0), ("sofa", 0, 1)]),
        ("dog right of a sofa", [("dog", 1, 0), ("dog", 3, 3), ("sofa", 0, 1)]),
        ("dog not above a sofa", [("dog", 3, 3)]),
        ("dog below a sofa", [("dog", 3, 3), ("sofa", 0, 1)]),
        ("two dogs below a sofa", []),
        ("dog left of a sofa", []),
        ("cat or sofa", [("sofa", 0, 1)]),
    ],
)
def test_find_instances_requires_relationships(build_index, query, expected):
    index = build_index(photo={"dog": [(0, 0), (1, 0), (3, 3)], "sofa": [(0, 1)]})
    (instances,) = index.search(query).find_instances()
    assert list_cells(instances) == expected


def test_find_instances_lists_all_of_a_crowd(build_index):
    index = build_index(crowd={"cat": list(np.ndindex(4, 4))})
    assert len(index.search("cat").find_instances()[0].boxes) == 16


def test_find_instances_merges_nested_boxes_of_similar_size(build_index, monkeypatch):
    def extract_nested_regions(_, photo):
        regions = extract_regions(photo)
        regions.boxes[:3] = [[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.2], [0.25, 0.25, 0.1, 0.1]]
        regions.features[1:3] *= 0.9
        return regions

    monkeypatch.setattr("sg_retrieval.search.model.Model.extract_regions", extract_nested_regions)
    index = build_index(photo={"cat": [(0, 0), (1, 0), (2, 0)]})
    assert index.search("cat").find_instances()[0].boxes == ((0, 0, 40, 20), (20, 10, 8, 4))


def test_to_dataframe_has_one_row_per_box(index):
    table = copy.deepcopy(index.search("cat")).to_dataframe()
    assert sorted(table[["id", "name", "x", "y", "width", "height"]].to_numpy().tolist()) == [
        ["two cats.png", "cat", 0, 0, 20, 10],
        ["two cats.png", "cat", 60, 30, 20, 10],
    ]
    assert index.search("dog on sofa")[:1].to_dataframe()["relationships"].tolist() == ["on sofa #1", ""]
    assert list(index.search("cat")[:0].to_dataframe()) == list(table)


def test_search_uses_smaller_batches_for_large_graph(index, monkeypatch):
    graph = SceneGraph((SceneObject("dog", tuple(f"word{number}" for number in range(63))),))
    expected, sizes, load_batch = index.search(graph), [], Gallery.load_batch

    def record_size(gallery, indices, **options):
        sizes.append(len(indices))
        return load_batch(gallery, indices, **options)

    monkeypatch.setattr(Gallery, "load_batch", record_size)
    monkeypatch.setattr("sg_retrieval.search.ranking.MAX_BATCH_SIZE", 4)
    assert [match.score for match in index.search(graph)] == pytest.approx(
        [match.score for match in expected]
    )
    assert max(sizes) == 2
    index.search("dog")
    assert max(sizes) == 3


def test_rank_triplets_requires_names_predicate_and_boxes():
    def build_graph(names, *triplets):
        return SceneGraph(tuple(map(SceneObject, names)), tuple(Relationship(*row) for row in triplets))

    predicted = build_graph(["dog", "sofa"], (1, "under", 0), (0, "on", 1))
    photo = PhotoGraph(None, 100, 100, predicted, ((0, 0, 10, 10), (0, 10, 10, 10)), (), ())
    graph = build_graph(["dog", "sofa", "cat", "dog"], (0, "on", 1), (0, "in", 1), (2, "on", 1), (3, "on", 1))
    boxes = np.array([[0, 0, 10, 6], [0, 10, 10, 10], [0, 0, 10, 10], [0, 0, 10, 4]]) / 100
    assert rank_triplets(photo, graph, boxes).tolist() == [2, np.inf, np.inf, np.inf]
