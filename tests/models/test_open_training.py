"""Training on generated features, in which the detector's own text match is noisy."""

import copy
import tracemalloc
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from sg_retrieval.config.schema import OpenVocabulary
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings, list_box_phrases
from sg_retrieval.models.open_vocabulary.pack import COLORS, InstanceCalibrator
from sg_retrieval.models.open_vocabulary.photo_batch import PhotoBatch
from sg_retrieval.models.open_vocabulary.probability import compute_conditional, compute_presence
from sg_retrieval.models.open_vocabulary.training import objectness
from sg_retrieval.models.open_vocabulary.training import potentials as training
from sg_retrieval.models.open_vocabulary.training.training_set import TrainingSet
from sg_retrieval.models.open_vocabulary.truth import TruthModel
from sg_retrieval.parsing.taxonomy import list_subtypes

NAMES, ATTRIBUTES, PREDICATES = ("dog", "sofa", "zebra"), ("red", "blue"), ("on", "under")
TEXT_WIDTH, BOX_COUNT = 8, 6
VOCABULARY = Vocabulary(NAMES[:2], ATTRIBUTES, PREDICATES)


def generate_photo(rng, names):
    """Return two objects, one on the other, among background boxes.

    The first columns hold a noisy text match. The next ones, which no text reads, hold the labels clearly.
    """
    chosen, colors = rng.choice(names, 2, replace=False).tolist(), rng.choice(ATTRIBUTES, 2).tolist()
    boxes = np.float32([[column / BOX_COUNT, 0.8, 0.1, 0.1] for column in range(BOX_COUNT)])
    boxes[:2, :2] = rng.uniform(0, 0.5, 2) + np.array([[0, 0], [0, 0.1]])
    features = rng.normal(0, 1, (BOX_COUNT, 2 * TEXT_WIDTH + 2))
    features[:, -2:] = 1, -4
    for box, (name, color) in enumerate(zip(chosen, colors, strict=True)):
        features[box, NAMES.index(name)] += 1
        features[box, [TEXT_WIDTH + NAMES.index(name), TEXT_WIDTH + 3 + ATTRIBUTES.index(color)]] += 5
    objects = tuple(SceneObject(name, (color,)) for name, color in zip(chosen, colors, strict=True))
    graph = SceneGraph(objects, (Relationship(0, "on", 1), Relationship(1, "under", 0)))
    return (graph, boxes[:2]), Regions(boxes, features.astype(np.float16), np.zeros(2, np.float16))


def generate_photos(seed, names, count=240):
    rng = np.random.default_rng(seed)
    return GeneratedPhotos(*zip(*(generate_photo(rng, names) for _ in range(count)), strict=True))


class GeneratedPhotos(NamedTuple):
    scenes: tuple
    regions: tuple

    def build_training_set(self, is_exhaustive=False):
        return TrainingSet(
            lambda indices: [self.scenes[index] for index in indices],
            self.regions.__getitem__,
            np.ones(len(self.scenes), bool),
            is_exhaustive,
        )


@pytest.fixture(scope="module")
def unseen():
    return generate_photos(2, NAMES)


@pytest.fixture(scope="module")
def embeddings(unseen):
    phrases = sorted({*list_box_phrases(graph for graph, _ in unseen.scenes), *list_subtypes(), *COLORS})
    axes = (*NAMES, *ATTRIBUTES, *PREDICATES)
    vectors = np.float32([[axis in phrase.split() for axis in axes] for phrase in phrases])
    return TextEmbeddings(
        tuple(phrases), np.pad(vectors, ((0, 0), (0, 1))), NAMES, np.zeros((3, 2), np.float32)
    )


def train_potentials(training_sets, embeddings, chunk_photos=1000, classifiers=True, vocabulary=VOCABULARY):
    text_to_box = np.eye(TEXT_WIDTH, 2 * TEXT_WIDTH + 1)
    settings = OpenVocabulary(boxes=BOX_COUNT, classifiers=classifiers, mirror=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "MAX_CHUNK_BOXES", chunk_photos * BOX_COUNT)
        patch.setattr(objectness, "MAX_CHUNK_PHOTOS", chunk_photos)
        return training.fit_potentials(training_sets, vocabulary, embeddings, text_to_box, settings, 0)


@pytest.fixture(scope="module")
def training_sets():
    """Only the additional dataset has zebras."""
    return [
        generate_photos(0, NAMES[:2]).build_training_set(),
        generate_photos(1, NAMES).build_training_set(is_exhaustive=True),
    ]


@pytest.fixture(scope="module", params=[1000, 100], ids=["one_chunk", "five_chunks"])
def trained(request, training_sets, embeddings):
    return train_potentials(training_sets, embeddings, chunk_photos=request.param)


@pytest.fixture(scope="module")
def untrained(training_sets, embeddings):
    return train_potentials(training_sets, embeddings, classifiers=False)


def compute_probabilities(potentials, unseen, embeddings, graph):
    photos = PhotoBatch.from_regions(potentials, unseen.regions)
    nodes, edges = TruthModel(potentials, photos, embeddings, [graph]).get_factors(graph)
    return compute_presence(nodes).prod(axis=0) * compute_conditional(nodes, edges)


@pytest.mark.parametrize("node", [SceneObject("dog"), SceneObject("zebra"), SceneObject("sofa", ("red",))])
def test_trained_classifiers_beat_untrained_ones(trained, untrained, unseen, embeddings, node):
    labels = [
        node in (*graph.objects, *(SceneObject(other.name) for other in graph.objects))
        for graph, _ in unseen.scenes
    ]
    before, after = (
        roc_auc_score(labels, compute_probabilities(potentials, unseen, embeddings, SceneGraph((node,))))
        for potentials in (untrained, trained)
    )
    assert before < 0.75
    assert after > 0.9


def test_pair_network_learns_direction(trained, unseen, embeddings):
    query = SceneGraph((SceneObject("dog"), SceneObject("sofa")), (Relationship(0, "on", 1),))
    names = np.array([[node.name for node in graph.objects] for graph, _ in unseen.scenes])
    has_both = (names != "zebra").all(axis=1)
    assert (
        roc_auc_score(
            names[has_both, 0] == "dog", compute_probabilities(trained, unseen, embeddings, query)[has_both]
        )
        > 0.95
    )


def test_exhaustive_labels_calibrate_better_than_prior(trained, unseen, embeddings):
    labels = [any(node.name == "zebra" for node in graph.objects) for graph, _ in unseen.scenes]
    calibrated, prior = (
        log_loss(
            labels, compute_probabilities(potentials, unseen, embeddings, SceneGraph((SceneObject("zebra"),)))
        )
        for potentials in (trained, replace(trained, instances=InstanceCalibrator.build_prior()))
    )
    assert calibrated < prior


def test_objectness_ranks_annotated_boxes_first(trained, unseen):
    is_annotated = [
        (trained.detector.select_boxes(photo).boxes[:2, 1] < 0.8).all() for photo in unseen.regions
    ]
    assert np.mean(is_annotated) > 0.9


def test_co_occurrence_counts_every_chunk(unseen, embeddings):
    vocabulary = replace(VOCABULARY, objects=NAMES)
    potentials = train_potentials([unseen.build_training_set()], embeddings, 100, False, vocabulary)
    has_dog, has_sofa = np.array(
        [[name in [node.name for node in graph.objects] for graph, _ in unseen.scenes] for name in NAMES[:2]]
    )
    expected = np.log((np.sum(has_dog & has_sofa) + 2) / (has_dog.sum() * has_sofa.mean() + 2))
    assert potentials.co_occurrence[0, 1] == pytest.approx(expected, abs=1e-5)


def test_memory_does_not_grow_with_photos_and_each_is_read(training_sets, embeddings):
    """A first run makes sure that imports and compilation precede the measurement."""
    train_potentials(training_sets[:1], embeddings)
    photos, peak_bytes = generate_photos(0, NAMES[:2], 100), {}
    for photo_count in (100, 600):
        read_counts = np.zeros(photo_count, int)

        def load_regions(index, read_counts=read_counts):
            read_counts[index] += 1
            return photos.regions[index % 100]

        training_set = TrainingSet(
            lambda indices: (copy.deepcopy(photos.scenes[index % 100]) for index in indices),
            load_regions,
            np.ones(photo_count, bool),
        )
        tracemalloc.start()
        train_potentials([training_set], embeddings, chunk_photos=100)
        peak_bytes[photo_count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert Counter(read_counts.tolist()) == Counter({2: 100, 1: photo_count - 100})
    assert peak_bytes[600] < 1.5 * peak_bytes[100]


def test_training_accepts_names_without_vectors_attributes_or_relationships(embeddings, unseen):
    photos = generate_photos(0, NAMES[:2], 60)
    scenes = [
        (SceneGraph((SceneObject(graph.objects[0].name), SceneObject(f"rare {index}"))), boxes)
        for index, (graph, boxes) in enumerate(photos.scenes)
    ]
    scenes[0] = SceneGraph(()), np.zeros((0, 4), np.float32)
    training_set = photos._replace(scenes=scenes).build_training_set()
    potentials = train_potentials([training_set], embeddings, 20, vocabulary=Vocabulary(NAMES[:2], (), ()))
    labels = [any(node.name == "dog" for node in graph.objects) for graph, _ in unseen.scenes]
    probabilities = compute_probabilities(potentials, unseen, embeddings, SceneGraph((SceneObject("dog"),)))
    assert roc_auc_score(labels, probabilities) > 0.8
