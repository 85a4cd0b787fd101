"""Fitting all the open-vocabulary potentials, with only one chunk of photos in memory.

The photos are shuffled and divided into chunks, and every model learns from a chunk while it is in memory.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from sg_retrieval.config.schema import OpenVocabulary
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.datasets.annotation_reader import Scene
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.linear import SAMPLE_ROWS, fit_whitening
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.likelihood_ratio import SIMILARITY_SCALE
from sg_retrieval.models.open_vocabulary.pack import (
    COLORS,
    Classifiers,
    Detector,
    EmbeddingBasis,
    InstanceCalibrator,
    OpenPotentials,
)
from sg_retrieval.models.open_vocabulary.training.calibration import (
    collect_instances,
    fit_instance_calibrator,
)
from sg_retrieval.models.open_vocabulary.training.classifiers import AttributeTrainer, NameTrainer
from sg_retrieval.models.open_vocabulary.training.examples import (
    Examples,
    ObjectAssigner,
    convert_to_float32,
    gather_examples,
    select_training_boxes,
)
from sg_retrieval.models.open_vocabulary.training.labels import extend_vocabulary, sum_label_counts
from sg_retrieval.models.open_vocabulary.training.objectness import ObjectnessTrainer
from sg_retrieval.models.open_vocabulary.training.optimizer import Chunking
from sg_retrieval.models.open_vocabulary.training.pair_network import PairTrainer, fit_appearance_basis
from sg_retrieval.models.open_vocabulary.training.training_set import PhotoIndices, TrainingSet
from sg_retrieval.parsing.taxonomy import list_subtypes

MAX_CHUNK_BOXES = 480_000
"""5,000 photos of 96 boxes, whose features take 740 MB."""
MIN_CHUNK_LOADS = 6
"""Fewer chunks are read in several passes, since many epochs on one chunk erase what the others taught."""
WORD_AXES, PREDICATE_AXES = 96, 32
WHITENING = 0.4
CALIBRATION_FRACTION, MAX_CALIBRATION_PHOTOS = 0.25, 500
"""Of an exhaustive dataset. These photos calibrate the name classifiers, and so do not train them."""
LEARNT_COLOR_WEIGHT = 0.5
PSEUDOCOUNT = 2
"""Added to co-occurrence counts, so that one chance pairing has little effect."""

type Chunk = Sequence[PhotoIndices]
"""Some photos of each training set."""


class _ChunkLoader:
    """Reads photos and selects their boxes. The first read of a main photo also trains the selection."""

    def __init__(
        self,
        training_sets: Sequence[TrainingSet],
        main_order: PhotoIndices,
        untrained: Detector,
        embeddings: TextEmbeddings,
    ) -> None:
        self._training_sets = training_sets
        names = (name for training_set in training_sets for name in training_set.label_counts.names)
        self._assigner = ObjectAssigner(untrained, names, embeddings)
        self.objectness = ObjectnessTrainer(untrained, self._assigner, len(main_order))
        # No box can be selected before the first update, so these photos are read twice.
        first_photos = main_order[: self.objectness.chunk_size]
        for scene, photo in training_sets[0].iterate_photos(first_photos):
            self.objectness.add_photo(scene, photo)
        self._pending = np.ones(len(main_order), bool)
        self._pending[first_photos] = False

    def _iterate_selected(self, chunk: Chunk) -> Iterator[tuple[Scene, Regions]]:
        for source, (training_set, indices) in enumerate(zip(self._training_sets, chunk, strict=True)):
            for index, (scene, stored) in zip(indices, training_set.iterate_photos(indices), strict=True):
                photo = replace(stored, features=convert_to_float32(stored.features))
                if source == 0 and self._pending[index]:
                    self._pending[index] = False
                    self.objectness.add_photo(scene, photo)
                yield scene, select_training_boxes(self.objectness.detector, photo)

    def load_chunk(self, chunk: Chunk) -> Examples:
        sources = np.repeat(np.arange(len(chunk)), list(map(len, chunk)))
        return gather_examples(
            self._iterate_selected(chunk), sources, self.objectness.detector, self._assigner
        )


def _count_co_occurrences(graphs: Sequence[SceneGraph], names: Sequence[str]) -> np.ndarray:
    """Return the number of `graphs` that hold each two of `names`."""
    columns = {name: column for column, name in enumerate(names)}
    present = np.zeros((len(graphs), len(names)), np.float32)
    for row, graph in zip(present, graphs, strict=True):
        row[[columns[node.name] for node in graph.objects if node.name in columns]] = 1
    return present.T @ present


def _compute_co_occurrence_ratios(counts: np.ndarray, photo_count: int) -> np.ndarray:
    expected = np.outer(counts.diagonal(), counts.diagonal() / photo_count)
    ratios = np.log((counts + PSEUDOCOUNT) / (expected + PSEUDOCOUNT))
    np.fill_diagonal(ratios, 0)
    return ratios


def _compute_color_weights(
    detector: Detector, attributes: Classifiers, embeddings: TextEmbeddings
) -> np.ndarray:
    """OWL-ViT tells colors apart about as well as the sparse labels can teach, so the two are added."""
    vectors = embeddings.get_phrase_vectors(COLORS)
    zero_shot = np.pad(detector.compute_weights(vectors, shift=0), ((0, 0), (0, 1)))
    return (
        zero_shot + LEARNT_COLOR_WEIGHT * attributes.basis.encode_words(COLORS, vectors) @ attributes.weights
    )


def _create_trainers(
    examples: Examples,
    training_sets: Sequence[TrainingSet],
    detector: Detector,
    main_vocabulary: Vocabulary,
    embeddings: TextEmbeddings,
    mirror: bool,
    chunking: Chunking,
) -> tuple[NameTrainer, AttributeTrainer, PairTrainer]:
    """`examples` is the first chunk, a random sample that gives the whitening and the appearance basis."""
    label_counts = [training_set.label_counts for training_set in training_sets]
    vocabulary = extend_vocabulary(main_vocabulary, sum_label_counts(label_counts[1:]))
    names, attributes, predicates = (
        EmbeddingBasis.from_vectors(words, embeddings.get_phrase_vectors(words), axis_count)
        for words, axis_count in (
            (vocabulary.objects, WORD_AXES),
            (vocabulary.attributes, WORD_AXES),
            (vocabulary.predicates, PREDICATE_AXES),
        )
    )
    box_indices = np.flatnonzero(examples.is_valid)
    stride = max(1, len(box_indices) // SAMPLE_ROWS) | 1
    whitening = fit_whitening(examples.get_box_features(box_indices[::stride]).numpy(), WHITENING)
    return (
        NameTrainer(detector, names, whitening, embeddings, label_counts, chunking),
        AttributeTrainer(detector, attributes, whitening, embeddings, label_counts, chunking),
        PairTrainer(names, predicates, fit_appearance_basis(examples), embeddings, mirror, chunking),
    )


def _calibrate_potentials(
    potentials: OpenPotentials, held_out: Examples, mean_whole_photo: np.ndarray, embeddings: TextEmbeddings
) -> OpenPotentials:
    weights = SIMILARITY_SCALE * np.array(
        list(map(embeddings.get_caption_vector, potentials.names.basis.words))
    )
    weights = np.column_stack([weights, -weights @ mean_whole_photo])
    potentials = replace(potentials, whole_photo_weights=weights.astype(np.float16))
    parts = (
        collect_instances(potentials, held_out, np.flatnonzero(held_out.sources == source))
        for source in np.unique(held_out.sources)
    )
    return replace(
        potentials, instances=fit_instance_calibrator(*map(np.concatenate, zip(*parts, strict=True)))
    )


def _reduce_precision(potentials: OpenPotentials) -> OpenPotentials:
    """Keep the largest arrays in float16, since every index holds a copy of its pack."""
    names, attributes = (
        replace(part, weights=part.weights.astype(np.float16))
        for part in (potentials.names, potentials.attributes)
    )
    vectors = potentials.vocabulary_vectors.astype(np.float16)
    return replace(potentials, names=names, attributes=attributes, vocabulary_vectors=vectors)


def _sample_calibration_photos(training_set: TrainingSet) -> PhotoIndices:
    count = min(math.ceil(CALIBRATION_FRACTION * len(training_set)), MAX_CALIBRATION_PHOTOS)
    return torch.randperm(len(training_set))[: count * training_set.is_exhaustive].numpy()


def _split_chunks(training_sets: Sequence[TrainingSet], box_count: int) -> list[Chunk]:
    """Return the fewest random chunks that fit MAX_CHUNK_BOXES, each with an equal part of every set."""
    chunk_count = math.ceil(sum(map(len, training_sets)) * box_count / MAX_CHUNK_BOXES)
    orders = (torch.randperm(len(training_set)).numpy() for training_set in training_sets)
    return list(zip(*(np.array_split(order, chunk_count) for order in orders), strict=True))


def fit_potentials(
    training_sets: Sequence[TrainingSet],
    vocabulary: Vocabulary,
    embeddings: TextEmbeddings,
    text_to_box: np.ndarray,
    settings: OpenVocabulary,
    seed: int,
) -> OpenPotentials:
    """`vocabulary` is that of the main dataset, the first of `training_sets`, which alone selects boxes."""
    torch.manual_seed(seed)
    chunks = _split_chunks(training_sets, settings.boxes)
    chunking = Chunking(len(chunks), math.ceil(MIN_CHUNK_LOADS / len(chunks)) if len(chunks) > 1 else 1)
    held_out = list(map(_sample_calibration_photos, training_sets))
    untrained = Detector(
        text_to_box.astype(np.float16),
        embeddings.get_phrase_vectors(vocabulary.objects),
        # The features add a shift and the match to any name to the columns of `text_to_box`.
        np.zeros(text_to_box.shape[1] + 2, np.float32),
        settings.boxes,
    )
    loader = _ChunkLoader(
        training_sets, np.concatenate([chunk[0] for chunk in chunks]), untrained, embeddings
    )
    co_occurrences = np.zeros((len(vocabulary.objects),) * 2, np.float32)
    for index, chunk in enumerate(chunks * chunking.pass_count):
        examples = loader.load_chunk(chunk)
        if index == 0:
            mean_whole_photo = examples.whole_photos.mean(axis=0)
            name_trainer, attribute_trainer, pair_trainer = _create_trainers(
                examples, training_sets, untrained, vocabulary, embeddings, settings.mirror, chunking
            )
        if settings.classifiers:
            is_held_out = np.concatenate([np.isin(*pair) for pair in zip(chunk, held_out, strict=True)])
            name_trainer.fit_chunk(examples, np.flatnonzero(~is_held_out))
            attribute_trainer.fit_chunk(examples)
        has_relationships = np.concatenate(
            [part.has_relationships[photos] for part, photos in zip(training_sets, chunk, strict=True)]
        )
        pair_trainer.fit_chunk(
            examples, np.flatnonzero(has_relationships), name_trainer.compute_name_weights()
        )
        if index < len(chunks):
            co_occurrences += _count_co_occurrences(examples.graphs[: len(chunk[0])], vocabulary.objects)
        del examples  # Otherwise two chunks are in memory while the next one loads.

    detector = loader.objectness.detector
    names, attributes = name_trainer.export_classifiers(), attribute_trainer.export_classifiers()
    competing = tuple(dict.fromkeys([*names.basis.words, *list_subtypes()]))
    potentials = OpenPotentials(
        detector,
        names,
        attributes,
        pair_trainer.export_network(),
        _compute_co_occurrence_ratios(co_occurrences, len(training_sets[0])),
        competing,
        embeddings.get_phrase_vectors(competing),
        np.zeros((0, 0), np.float16),
        _compute_color_weights(detector, attributes, embeddings),
        InstanceCalibrator.build_prior(),
    )
    if any(map(len, held_out)):
        potentials = _calibrate_potentials(
            potentials, loader.load_chunk(held_out), mean_whole_photo, embeddings
        )
    return _reduce_precision(potentials)
