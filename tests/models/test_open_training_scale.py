"""The parts of training that bound its memory and time on a large dataset."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.datasets.annotation_reader import AnnotationReader
from sg_retrieval.datasets.annotations import Annotations
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.datasets.splits import TEST, TRAIN, VALIDATION, Splits
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.open_vocabulary.pack import Detector
from sg_retrieval.models.open_vocabulary.training import labels
from sg_retrieval.models.open_vocabulary.training.examples import select_training_boxes
from sg_retrieval.models.open_vocabulary.training.optimizer import Chunking, ChunkOptimizer, create_parameter
from sg_retrieval.models.open_vocabulary.training.training_set import (
    MAX_VALIDATION_PHOTOS,
    select_fold_photos,
)


@pytest.mark.parametrize("chunk_count", [1, 10])
def test_chunk_optimizer_matches_scikit_learn(chunk_count):
    rng, penalty = np.random.default_rng(0), 200
    inputs = rng.normal(size=(10_000, 3)).astype(np.float32)
    targets = (inputs @ [2, -1, 0] + rng.logistic(size=len(inputs)) > 0).astype(np.float32)
    torch.manual_seed(0)
    weights = create_parameter(3)
    optimizer = ChunkOptimizer(
        [(weights, penalty)], learning_rate=0.1, epochs=2, chunking=Chunking(chunk_count)
    )
    for chunk in torch.from_numpy(np.column_stack([inputs, targets])).chunk(chunk_count):
        optimizer.fit_chunk(
            lambda batch, chunk=chunk: torch.nn.functional.binary_cross_entropy_with_logits(
                chunk[batch, :-1] @ weights, chunk[batch, -1], reduction="sum"
            ),
            len(chunk),
            100,
        )
    expected = LogisticRegression(alpha=penalty, fit_intercept=False).fit(inputs, targets).coef_[0]
    assert weights.tolist() == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("photo_count", [100, 10_000])
def test_surplus_validation_photos_train(photo_count):
    rng = np.random.default_rng(0)
    is_test = np.arange(5)[:, None] == rng.integers(5, size=photo_count)
    is_validation = rng.random(photo_count) < 0.2
    splits = Splits(np.where(is_test, TEST, np.where(is_validation, VALIDATION, TRAIN)))
    sample = set(select_fold_photos(splits, splits.folds, 0).validation)
    assert len(sample) == min(is_validation.sum(), MAX_VALIDATION_PHOTOS)
    assert is_validation[list(sample)].all()
    for fold in range(splits.folds):
        training, validation = select_fold_photos(splits, fold, 0)
        assert sorted([*training, *validation]) == np.flatnonzero(~is_test[fold]).tolist()
        assert set(validation) == sample - set(np.flatnonzero(is_test[fold]))


def test_training_phrases_are_the_vocabulary_and_the_most_frequent(monkeypatch):
    monkeypatch.setattr(labels, "MAX_NAMES", 1)
    monkeypatch.setattr(labels, "MAX_ATTRIBUTE_PHRASES", 2)
    nodes = [
        *[SceneObject("cat", ("red", "unlisted"))] * 4,
        *[SceneObject("otter", ("red",))] * 3,
        *[SceneObject("dog", ("blue",))] * 2,
        SceneObject("dog", ("red",)),
    ]
    vocabulary, counts = (
        Vocabulary(("dog",), ("blue", "red"), ("on",)),
        labels.count_labels([SceneGraph(nodes)]),
    )
    expected = ["blue", "blue dog", "cat", "dog", "on", "red", "red cat"]
    assert labels.list_training_phrases(vocabulary, counts) == expected


def test_additional_dataset_adds_only_its_most_frequent_names(monkeypatch):
    monkeypatch.setattr(labels, "MAX_ADDED_LABELS", 2)
    counts = {"dog": 50, "otter": 10, "zebra": 30, "cat": 20}
    graphs = [SceneGraph((SceneObject(name),) * count) for name, count in counts.items()]
    extended = labels.extend_vocabulary(Vocabulary(("dog",), (), ()), labels.count_labels(graphs))
    assert extended.objects == ("dog", "cat", "zebra")


def test_training_selects_the_boxes_that_scoring_does():
    rng = np.random.default_rng(0)
    objectness = np.append(rng.normal(size=6), 0.3).astype(np.float32)
    detector = Detector(np.eye(4, 5, dtype=np.float16), np.eye(4, dtype=np.float32), objectness, 20)
    boxes = rng.uniform(0.05, 0.5, (120, 4)).astype(np.float32)
    photo = Regions(boxes, rng.normal(size=(120, 6)).astype(np.float16))
    assert (
        select_training_boxes(detector, photo).boxes.tolist() == detector.select_boxes(photo).boxes.tolist()
    )


def test_annotation_reader_returns_what_was_saved(tmp_path):
    graphs = (
        SceneGraph((SceneObject("dog", ("red",)), SceneObject("café")), (Relationship(0, "in", 1),)),
        SceneGraph(()),
        SceneGraph((SceneObject("cat"),)),
    )
    boxes = np.split(np.arange(12, dtype=np.float32).reshape(3, 4), [2, 2])
    vocabulary, roles = Vocabulary(("dog",), (), ("in",)), [[TRAIN, VALIDATION, TEST]]
    path = tmp_path / "annotations.h5"
    Annotations(("a", "b", "c"), graphs, boxes, Splits(np.int8(roles)), vocabulary, frozenset([2])).save(path)
    reader = AnnotationReader(path)
    assert [(graph, part.tolist()) for graph, part in reader.iterate_scenes([2, 0, 1])] == [
        (graphs[index], boxes[index].tolist()) for index in (2, 0, 1)
    ]
    assert (reader.vocabulary, reader.splits.roles.tolist(), reader.is_exhaustive) == (
        vocabulary,
        roles,
        False,
    )
    assert reader.has_relationship_labels.tolist() == [True, True, False]
