from dataclasses import replace

import numpy as np
import pytest

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import SceneObject
from sg_retrieval.datasets.annotation_reader import load_gallery
from sg_retrieval.datasets.annotations import Annotations, deserialize_graph, serialize_graph
from sg_retrieval.datasets.load import load_training_dataset
from sg_retrieval.datasets.splits import TEST, TRAIN, VALIDATION, Splits
from tests.datasets.writers import GRAPH, build_record, load_source, write_lines


@pytest.fixture
def records(directory):
    records = [build_record(f"{index}.jpg") for index in range(8)]
    records[0]["objects"][0]["name"] = "old man"
    records[1]["relationships"] = []
    del records[2]["relationships"]
    write_lines(directory, records)
    return records


def load_training_annotations(directory, **options):
    _, annotations = load_training_dataset(str(directory), directory.parent / "work", **options)
    digest = annotations.save(path := directory.parent / "annotations.h5")
    assert Annotations.load(path).save(path) == digest
    return Annotations.load(path)


def test_load_training_dataset_keeps_labels_as_written(directory, records):
    assert load_source(directory).photos[0].graph.objects[0].name == "man"
    annotations = load_training_annotations(directory)
    assert annotations.graphs[0].objects[0].name == "old man"
    assert (annotations.splits.folds, set(annotations.splits.roles[0])) == (1, {TRAIN, VALIDATION})


def test_has_relationship_labels_distinguishes_missing_key_from_empty_list(directory, records):
    annotations = load_training_annotations(directory)
    assert [annotations.has_relationship_labels(index) for index in range(4)] == [True, True, False, True]


def test_load_training_dataset_records_exhaustive_names(directory, records):
    sparse, exhaustive = (load_training_annotations(directory, exhaustive=value) for value in (False, True))
    assert (sparse.exhaustive_names, exhaustive.exhaustive_names) == (
        (),
        ("boat", "man", "old man", "traffic light"),
    )
    assert sparse.save(directory / "sparse.h5") != exhaustive.save(directory / "exhaustive.h5")


def test_save_writes_and_digests_every_batch_of_graphs(directory, records, monkeypatch):
    annotations, path = load_training_annotations(directory), directory / "batched.h5"
    monkeypatch.setattr("sg_retrieval.datasets.annotations.GRAPH_BATCH_SIZE", 3)
    digest = annotations.save(path)
    assert Annotations.load(path).graphs == annotations.graphs
    for index, graph in enumerate(annotations.graphs):
        graphs = list(annotations.graphs)
        graphs[index] = replace(graph, caption="edited")
        assert replace(annotations, graphs=tuple(graphs)).save(path) != digest


def test_load_gallery_returns_only_test_photos_with_their_folds(directory, records):
    roles = np.full((2, 8), TRAIN, np.int8)
    roles[[1, 0, 1], [0, 2, 5]] = TEST
    annotations = replace(load_training_annotations(directory), splits=Splits(roles))
    annotations.save(path := directory / "folds.h5")
    gallery = load_gallery(path)
    assert gallery.ids == ("0.jpg", "2.jpg", "5.jpg")
    assert gallery.graphs == tuple(annotations.graphs[index] for index in (0, 2, 5))
    np.testing.assert_array_equal(gallery.boxes, [annotations.boxes[index] for index in (0, 2, 5)])
    assert (gallery.splits.gallery.tolist(), gallery.splits.gallery_folds.tolist()) == ([0, 1, 2], [1, 0, 1])
    assert gallery.photos_without_relationship_labels == {1}


def test_load_training_dataset_holds_out_test_split(directory, records):
    write_lines(
        directory, [record | {"split": "train" if index else "test"} for index, record in enumerate(records)]
    )
    annotations = load_training_annotations(directory)
    assert [annotations.ids[index] for index in annotations.splits.get_photo_indices(0, TEST)] == ["0.jpg"]


def test_load_training_dataset_skips_evaluated_photos(directory, records):
    hashes = [photo.content_hash for photo in load_source(directory).photos]
    assert load_training_annotations(directory, excluded_hashes=hashes[:2]).ids == tuple(
        record["photo"] for record in records[2:]
    )
    with pytest.raises(InputError, match="every photo is also in the evaluated dataset"):
        load_training_annotations(directory, excluded_hashes=hashes)


def test_serialize_graph_round_trips_query_fields():
    query_object = SceneObject("cat", (), ("red",), True, 2, 3, ("left",), alternative_to=0)
    graph = replace(
        GRAPH, objects=(*GRAPH.objects, query_object), caption="text", negated_captions=("blurry",)
    )
    assert deserialize_graph(serialize_graph(graph)) == graph
