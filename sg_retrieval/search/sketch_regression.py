"""Estimates of a linear model of a box's features from the logits of the vocabulary's names.

The coordinates of a `FeatureBasis` are white, so the product of two models' weights is their covariance.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int64, UInt8

from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.instances import build_name_context
from sg_retrieval.models.open_vocabulary.pack import OpenPotentials
from sg_retrieval.parsing.inflection import singularize
from sg_retrieval.search.codec import load_codec
from sg_retrieval.search.sketches import CODES_PER_NAT, LOGITS

MIN_VARIANCE = np.float32(1e-12)
NEIGHBOR_COUNT, NEIGHBOR_NOISE = 16, 0.3
"""A photo's best logits for this many names predict that for an unknown one. Each has this noise variance."""
UNLISTED_PENALTIES = (-3.0, -1.0), (1.0, 0.3)
"""Two best logits of a photo, and how far below each its unlisted boxes are estimated."""

type LogitTable = Float32[np.ndarray, "vocabulary 2"]
"""For each name, the intercept and the slope from a box's code for that name to an estimated logit."""


class NameModel(NamedTuple):
    """What the kernels need to estimate the code of a name's logit on a box."""

    covers: UInt8[np.ndarray, " vocabulary"]
    table: LogitTable
    """For a box that does not list the name."""
    penalties: Float32[np.ndarray, " codes"]
    """How far below its upper bound such a box is estimated, by the photo's best code."""
    is_known: bool
    """A box's last listed name then bounds this one."""


class LinearModels(NamedTuple):
    """Their weights on coordinates, and their logits for the mean box."""

    weights: Float32[np.ndarray, "models axes"]
    means: Float32[np.ndarray, " models"]
    variances: Float32[np.ndarray, " models"]

    def regress_model(self, target: LinearModels) -> tuple[np.ndarray, np.ndarray]:
        """Return the intercept and the slope that predict the one model of `target` from each of these."""
        slopes = self.weights @ target.weights[0] / self.variances
        return target.means - slopes * self.means, slopes


def encode_models(
    potentials: OpenPotentials, weights: np.ndarray, biases: np.ndarray | int = 0
) -> LinearModels:
    coordinates, means = load_codec(potentials.detector).encode_weights(weights.astype(np.float32))
    return LinearModels(coordinates, means + biases, np.vecdot(coordinates, coordinates) + MIN_VARIANCE)


@lru_cache(maxsize=1)
def encode_vocabulary(potentials: OpenPotentials) -> LinearModels:
    weights = potentials.vocabulary_weights
    return encode_models(potentials, weights[:, :-1], weights[:, -1])


def build_logit_table(intercepts: np.ndarray, slopes: np.ndarray) -> LogitTable:
    return np.column_stack([intercepts + slopes * LOGITS[0], slopes / CODES_PER_NAT]).astype(np.float32)


class SketchName:
    """One name of a query. It is known if it covers a name of the vocabulary, and then sketches list it."""

    def __init__(self, potentials: OpenPotentials, name: str, embeddings: TextEmbeddings) -> None:
        self._vocabulary = encode_vocabulary(potentials)
        weights = potentials.compute_name_weights([name], embeddings.get_phrase_vectors([name]))
        self.model = encode_models(potentials, weights[:, :-1], weights[:, -1])
        self.covers = build_name_context(name, potentials.vocabulary, np.zeros(0), True).covers
        self.is_known = bool(self.covers.any())
        self.is_same: Bool[np.ndarray, " vocabulary"] = np.zeros_like(self.covers)
        for row in np.flatnonzero(self.covers):
            self.is_same[row] = singularize(potentials.vocabulary[row]) == singularize(name)

    def build_model(self) -> NameModel:
        table = build_logit_table(*self._vocabulary.regress_model(self.model))
        penalties = CODES_PER_NAT * np.interp(LOGITS, *UNLISTED_PENALTIES).astype(np.float32)
        return NameModel(self.covers.view(np.uint8), table, penalties, self.is_known)

    def regress_best_logit(self) -> tuple[Int64[np.ndarray, " neighbors"], np.ndarray, float]:
        """Return rows of the vocabulary, and the linear model from their best logits to this name's."""
        weights, means, variances = self._vocabulary
        covariances = weights @ self.model.weights[0]
        rows = np.sort(np.argsort(-covariances / np.sqrt(variances))[:NEIGHBOR_COUNT])
        slopes = np.linalg.solve(
            weights[rows] @ weights[rows].T + NEIGHBOR_NOISE * np.eye(len(rows)), covariances[rows]
        )
        return rows, slopes.astype(np.float32), float(self.model.means[0] - slopes @ means[rows])
