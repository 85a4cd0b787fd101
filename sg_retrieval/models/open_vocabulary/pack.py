"""Everything that the open-vocabulary model has learnt, in one small file."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float, Float16, Float32

from sg_retrieval.core import store
from sg_retrieval.core.store import Layout
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.linear import sigmoid
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings, format_attribute_phrase
from sg_retrieval.models.open_vocabulary.instances import (
    INPUT_COUNT,
    LOGIT_INPUT,
    MARGIN_INPUT,
    list_covered_names,
)
from sg_retrieval.parsing.inflection import singularize

NEAR_COPY_IOU = 0.7
TOP_NAME_COUNT = 4
EVEN_ODDS_LOGIT = -2.0
"""Labels are sparse, so a box whose best name has this logit is real about half of the time."""
COLORS = (
    *("white", "black", "gray", "silver", "red", "orange", "yellow"),
    *("green", "blue", "purple", "pink", "brown", "tan"),
)


def get_color_index(attribute: str) -> int | None:
    color = "gray" if attribute == "grey" else attribute
    return COLORS.index(color) if color in COLORS else None


def _center_vectors(vectors: np.ndarray, mean: np.ndarray) -> np.ndarray:
    centered = vectors - mean
    return centered / np.maximum(np.linalg.norm(centered, axis=1, keepdims=True), 1e-6)


@dataclass(frozen=True, eq=False)
class EmbeddingBasis:
    """The words that training saw, and the directions in which their text vectors differ most.

    A word's parameters are its own, if it has any, plus those that it shares with similar words.
    """

    LAYOUT: ClassVar = Layout("WordSpace", words="words", mean="mean", axes="axes")

    words: tuple[str, ...]
    mean: Float32[np.ndarray, " text_width"]
    axes: Float32[np.ndarray, "text_width axes"]

    @classmethod
    def from_vectors(cls, words: Sequence[str], vectors: np.ndarray, axis_count: int) -> EmbeddingBasis:
        mean = vectors.sum(axis=0) / np.float32(max(len(vectors), 1))
        directions = np.linalg.svd(_center_vectors(vectors, mean), full_matrices=False).Vh
        return cls(tuple(words), mean, directions[:axis_count].T)

    @cached_property
    def rows(self) -> dict[str, int]:
        return {word: row for row, word in enumerate(self.words)}

    def project_vectors(self, vectors: np.ndarray) -> Float32[np.ndarray, "words axes"]:
        return _center_vectors(vectors, self.mean) @ self.axes

    def encode_words(self, words: Sequence[str], vectors: np.ndarray) -> Float32[np.ndarray, "words code"]:
        """Return each word's one-hot identity (zeros if unknown), its coordinates, and a constant 1."""
        identity = np.zeros((len(words), len(self.words)), np.float32)
        for index, word in enumerate(words):
            if word in self.rows:
                identity[index, self.rows[word]] = 1
        return np.hstack([identity, self.project_vectors(vectors), np.ones((len(words), 1), np.float32)])

    def build_penalties(self, own: float, similar: float, shared: float) -> Float32[np.ndarray, " code"]:
        """Return an L2 penalty for each element of a code."""
        return np.repeat(
            np.array([own, similar, shared], np.float32), [len(self.words), self.axes.shape[1], 1]
        )


@dataclass(frozen=True, eq=False)
class Detector:
    """OWL-ViT's match of text to boxes, and our choice of the boxes worth keeping."""

    LAYOUT: ClassVar = Layout(
        "Detector",
        text_to_box="text_to_box",
        name_vectors="name_vectors",
        objectness="objectness",
        box_count="boxes",
    )

    text_to_box: Float16[np.ndarray, "text_width states+1"]
    name_vectors: Float32[np.ndarray, "names text_width"]
    """Of the main dataset's names."""
    objectness: Float32[np.ndarray, " width"]
    box_count: int

    @cached_property
    def _text_to_box(self) -> np.ndarray:
        return self.text_to_box.astype(np.float32)

    def compute_weights(self, vectors: np.ndarray, shift: float = 1) -> Float32[np.ndarray, "texts width"]:
        """Return the weights that give OWL-ViT's logit. The difference of two logits has `shift` 0."""
        return np.hstack(
            [vectors @ self._text_to_box, np.tile(np.array([shift, 0], np.float32), (len(vectors), 1))]
        )

    @cached_property
    def _name_weights(self) -> Float32[np.ndarray, "names width"]:
        return self.compute_weights(self.name_vectors)

    def extend_features(self, features: np.ndarray) -> Float32[np.ndarray, "boxes width"]:
        """Append how well each box matches any of `name_vectors`."""
        features = features.astype(np.float32)
        any_name = np.exp(features @ self._name_weights[:, :-1].T).sum(axis=1)
        return np.column_stack([features, np.log(any_name + np.float32(1e-30))])

    def select_boxes(self, photo: Regions) -> Regions:
        """Return the boxes that most look like something that a person would name."""
        # Importing Numba takes longer than a short query does.
        from sg_retrieval.features.suppression import suppress_overlaps

        features = self.extend_features(photo.features)
        order = np.argsort(-(features @ self.objectness), kind="stable")
        kept = order[suppress_overlaps(photo.boxes[order], NEAR_COPY_IOU, self.box_count)]
        return Regions(photo.boxes[kept], features[kept].astype(np.float16), photo.whole_photo)


@dataclass(frozen=True, eq=False)
class Classifiers:
    """A linear model for any word, bias last, to which OWL-ViT's logits add with `gains`."""

    LAYOUT: ClassVar = Layout("Classifiers", basis="space", weights="weights", gains="gains")

    basis: EmbeddingBasis
    weights: Float[np.ndarray, "code width+1"]
    gains: Float32[np.ndarray, " matches"]

    @cached_property
    def _weights(self) -> np.ndarray:
        return self.weights.astype(np.float32)

    def compute_weights(
        self, words: Sequence[str], vectors: np.ndarray, *zero_shot_weights: np.ndarray
    ) -> Float32[np.ndarray, "words width+1"]:
        weights = self.basis.encode_words(words, vectors) @ self._weights
        weights[:, :-1] += np.tensordot(self.gains, zero_shot_weights, 1)
        return weights


@dataclass(frozen=True, eq=False)
class PairNetwork:
    """A log likelihood ratio of a pair's geometry. Words set the hidden biases, output weights and bias."""

    LAYOUT: ClassVar = Layout(
        "PairNetwork",
        predicates="predicates",
        predicate_vectors="predicate_vectors",
        input_weights="input_weights",
        conditioning="conditioning",
        appearance_basis="appearance_basis",
        appearance_conditioning="appearance_conditioning",
    )

    predicates: EmbeddingBasis
    predicate_vectors: Float32[np.ndarray, "predicates text_width"]
    input_weights: Float32[np.ndarray, "units features"]
    conditioning: Float32[np.ndarray, "code 2*units+1"]
    appearance_basis: Float32[np.ndarray, "axes width+1"]
    """From a box's features to its principal components."""
    appearance_conditioning: Float32[np.ndarray, "code 2*axes"]
    """From words to linear models of the subject's and the object's components, which add to the ratio."""


def encode_triplets(
    predicates: EmbeddingBasis, names: EmbeddingBasis, words: Sequence[str], vectors: Sequence[np.ndarray]
) -> Float32[np.ndarray, "triplets code"]:
    """`words` are the predicates, and `vectors` those of the subjects, the predicates and the objects."""
    subject_vectors, predicate_vectors, object_vectors = vectors
    ends = map(names.project_vectors, (subject_vectors, object_vectors))
    return np.hstack([predicates.encode_words(words, predicate_vectors), *ends])


def compute_attribute_matches(
    detector: Detector, basis: EmbeddingBasis, pairs: Sequence[tuple[str, str]], embeddings: TextEmbeddings
) -> tuple[np.ndarray, np.ndarray]:
    """Return weights for how much better a box fits "red car" than "car", and "red" than any attribute."""
    phrases = embeddings.get_phrase_vectors(format_attribute_phrase(*pair) for pair in pairs)
    added = phrases - embeddings.get_phrase_vectors(name for _, name in pairs)
    alone = embeddings.get_phrase_vectors(attribute for attribute, _ in pairs) - basis.mean
    return detector.compute_weights(added, shift=0), detector.compute_weights(alone, shift=0)


@dataclass(frozen=True, eq=False)
class InstanceCalibrator:
    """From an instance's inputs to the logit that it is real: a linear model plus one hidden layer."""

    LAYOUT: ClassVar = Layout(
        "InstanceCalibrator",
        linear="linear",
        hidden_weights="hidden_weights",
        output_weights="output_weights",
    )

    linear: Float32[np.ndarray, " inputs+1"]
    hidden_weights: Float32[np.ndarray, "inputs+1 units"]
    output_weights: Float32[np.ndarray, " units"]

    @classmethod
    def build_prior(cls) -> InstanceCalibrator:
        """Return the calibrator of a pack that has seen no exhaustive labels."""
        linear = np.zeros(INPUT_COUNT + 1, np.float32)
        linear[[LOGIT_INPUT, MARGIN_INPUT, -1]] = 2.4, 1.5, -2.0
        return cls(linear, np.zeros((INPUT_COUNT + 1, 0), np.float32), np.zeros(0, np.float32))

    def compute_logits(self, inputs: Float32[np.ndarray, "... inputs"]) -> Float32[np.ndarray, "..."]:
        rows = inputs.reshape(-1, INPUT_COUNT)
        hidden = np.maximum(rows @ self.hidden_weights[:-1] + self.hidden_weights[-1], 0)
        logits = rows @ self.linear[:-1] + self.linear[-1] + hidden @ self.output_weights
        return logits.reshape(inputs.shape[:-1])


@dataclass(frozen=True, eq=False)
class OpenPotentials:
    LAYOUT: ClassVar = Layout(
        "OpenPotentials",
        detector="detector",
        names="names",
        attributes="attributes",
        pairs="pairs",
        co_occurrence="co_occurrence",
        vocabulary="vocabulary",
        vocabulary_vectors="vocabulary_vectors",
        whole_photo_weights="whole_photo_weights",
        color_weights="color_weights",
        instances="instances",
    )

    detector: Detector
    names: Classifiers
    attributes: Classifiers
    pairs: PairNetwork
    co_occurrence: Float32[np.ndarray, "names names"]
    """The log of how much likelier one of the main dataset's names is in the photos that hold another."""
    vocabulary: tuple[str, ...]
    """The names that compete for a box, starting with those of the main dataset."""
    vocabulary_vectors: Float[np.ndarray, "vocabulary text_width"]
    whole_photo_weights: Float16[np.ndarray, "names whole_photo_width+1"]
    """From a photo's vector to its similarity to each trained name, in nats above an average photo's."""
    color_weights: Float32[np.ndarray, "colors width+1"]
    """To the logits of a softmax over `COLORS`. A pack of format version 1 has none."""
    instances: InstanceCalibrator

    @cached_property
    def _trained_names(self) -> frozenset[str]:
        return frozenset(map(singularize, self.names.basis.words))

    def covers_trained_name(self, name: str) -> bool:
        """Return whether training saw `name`, a synonym of it or one of its subtypes."""
        return not self._trained_names.isdisjoint(list_covered_names(name))

    def compute_whole_photo_logits(
        self, name: str, whole_photos: np.ndarray
    ) -> Float32[np.ndarray, " photos"]:
        """Return 0 for a name without `whole_photo_weights`, whose text vector would take too long."""
        row = self.names.basis.rows.get(name, len(self.whole_photo_weights))
        if row >= len(self.whole_photo_weights):
            return np.zeros(len(whole_photos), np.float32)
        weights = self.whole_photo_weights[row].astype(np.float32)
        return whole_photos @ weights[:-1] + weights[-1]

    def compute_name_weights(self, names: Sequence[str], vectors: np.ndarray) -> np.ndarray:
        """Return weights, bias last, for the logit that a box is the best one for an object of each name."""
        return self.names.compute_weights(names, vectors, self.detector.compute_weights(vectors))

    def compute_attribute_weights(
        self, pairs: Sequence[tuple[str, str]], embeddings: TextEmbeddings
    ) -> np.ndarray:
        """Return weights, bias last, for the logit that a box has each (attribute, name) of `pairs`."""
        words = [attribute for attribute, _ in pairs]
        matches = compute_attribute_matches(self.detector, self.attributes.basis, pairs, embeddings)
        return self.attributes.compute_weights(words, embeddings.get_phrase_vectors(words), *matches)

    @cached_property
    def _vocabulary_vectors(self) -> np.ndarray:
        return self.vocabulary_vectors.astype(np.float32)

    def compute_vocabulary_similarities(self, vector: np.ndarray) -> Float32[np.ndarray, " vocabulary"]:
        return self._vocabulary_vectors @ vector

    @cached_property
    def vocabulary_weights(self) -> Float32[np.ndarray, "vocabulary width+1"]:
        return self.compute_name_weights(self.vocabulary, self.vocabulary_vectors)

    def summarize_boxes(self, selected: Regions) -> dict[str, np.ndarray]:
        """Return what scoring needs of one photo whatever the query. A box axis is padded to `box_count`.

        `presence` is each name's probability at its best box.
        """
        weights = self.vocabulary_weights
        features = selected.features.astype(np.float32)
        logits = features @ weights[:, :-1].T + weights[:, -1]
        colors = features @ self.color_weights[:, :-1].T + self.color_weights[:, -1]
        colors -= np.logaddexp.reduce(colors, axis=1, keepdims=True)
        top = np.argpartition(-logits, min(TOP_NAME_COUNT, len(weights)) - 1, axis=1)[:, :TOP_NAME_COUNT]
        top = np.take_along_axis(top, np.argsort(-np.take_along_axis(logits, top, 1), axis=1), 1)
        top_logits = np.take_along_axis(logits, top, 1)
        padding = (0, self.detector.box_count - len(logits)), (0, 0)
        return {
            "presence": sigmoid(logits.max(axis=0)).astype(np.float16),
            "top_name_indices": np.pad(top, padding).astype(np.int16),
            "top_name_logits": np.pad(top_logits, padding).astype(np.float16),
            "color_log_probabilities": np.pad(colors, padding).astype(np.float16),
        }


@dataclass(frozen=True, eq=False)
class ScoreWeights:
    """How the terms of the likelihood ratio add up."""

    LAYOUT: ClassVar = Layout(
        "Balance",
        weights="weights",
        score_offset="typical",
        allow_missing="allow_missing",
        max_overlap="max_overlap",
    )

    weights: Float32[np.ndarray, "2 terms"]
    """For the shortest queries and for long ones, in the order of `score_terms.TERMS`."""
    score_offset: Float32[np.ndarray, " 4"]
    """From `score_terms.count_parts` of a query to the score of a typical true match."""
    allow_missing: bool
    max_overlap: float


def _migrate_version_1(values: dict[str, Any]) -> None:
    """Only its own names compete for a box, and what it has not learnt takes the prior."""
    potentials = values["potentials"]
    potentials["vocabulary"] = potentials["names"]["space"]["words"]
    potentials["vocabulary_vectors"] = potentials["detector"]["name_vectors"]
    potentials["whole_photo_weights"] = np.zeros((0, 0), np.float16)
    potentials["color_weights"] = potentials["names"]["weights"][:0]
    potentials["instances"] = store.encode_record(InstanceCalibrator.build_prior())
    predicates = potentials["pairs"]["predicates"]
    code_size = len(predicates["words"]) + predicates["axes"].shape[1] + 1
    potentials["pairs"]["appearance_basis"] = np.zeros(
        (0, potentials["names"]["weights"].shape[1]), np.float32
    )
    potentials["pairs"]["appearance_conditioning"] = np.zeros((code_size, 0), np.float32)


@dataclass(frozen=True, eq=False)
class Pack:
    LAYOUT: ClassVar = Layout(
        "Pack", _migrate_version_1, potentials="potentials", score_weights="balance", provenance="provenance"
    )

    potentials: OpenPotentials
    score_weights: ScoreWeights
    provenance: str
    """JSON: the settings and model revisions of the features, and what it was trained on."""
