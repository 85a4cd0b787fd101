"""A direct NumPy implementation of the study's beam search, with three edge-scoring strategies."""

from collections.abc import Callable

import numpy as np
from scipy.special import log_expit
from sklearn.mixture import GaussianMixture

from sg_retrieval.inference.factors import mixture
from sg_retrieval.inference.problem import Candidates, Query

BEAM_WIDTH = 5

# Maps box indices at one endpoint, and whether it is the subject, to their scores with every box.
type EdgeScorer = Callable[[np.ndarray, bool], np.ndarray]


def compute_geometry(subjects: np.ndarray, objects: np.ndarray) -> np.ndarray:
    size = subjects[..., 2:]
    return np.concatenate([(subjects[..., :2] - objects[..., :2]) / size, objects[..., 2:] / size], axis=-1)


class Relationship:
    """A row of `pack_mixture`, unpacked into a scikit-learn mixture and its calibrator."""

    def __init__(self, row: np.ndarray) -> None:
        count = int(row[mixture.COMPONENT_COUNT])
        blocks = row[mixture.HEADER_SIZE :].reshape(-1, mixture.BLOCK_SIZE)[:count].astype(float)
        affine = np.zeros((count, 4, 5))
        affine[:, *np.tril_indices(4, 1, 5)] = blocks[:, 1:] * np.sqrt(2 * mixture.LN2)
        shifts, whitening = affine[..., :1], affine[..., 1:]
        self.log_peaks = blocks[:, 0] * mixture.LN2
        self.slope, self.intercept = row[mixture.SLOPE], row[mixture.INTERCEPT] * mixture.LN2
        self.model = GaussianMixture(count)
        self.model.weights_ = np.exp(self.log_peaks) * (2 * np.pi) ** 2 / np.linalg.det(whitening)
        self.model.means_ = -np.linalg.solve(whitening, shifts)[..., 0]
        self.model.precisions_cholesky_ = whitening.mT

    def score_pairs(self, subjects: np.ndarray, objects: np.ndarray) -> np.ndarray:
        features = compute_geometry(subjects, objects)
        densities = self.model.score_samples(features.reshape(-1, 4)).reshape(features.shape[:-1])
        return log_expit(self.slope * densities + self.intercept)

    def score_pair(self, subject: np.ndarray, object_: np.ndarray) -> float:
        # scikit-learn's input validation would dominate the time, and overstate the speedups.
        offsets = compute_geometry(subject, object_) - self.model.means_
        distances = np.square(offsets[:, None] @ self.model.precisions_cholesky_).sum(axis=(1, 2))
        return log_expit(self.slope * np.logaddexp.reduce(self.log_peaks - distances / 2) + self.intercept)


def create_vectorized_scorer(relationship: Relationship, boxes: np.ndarray) -> EdgeScorer:
    """Score only the pairs that the beam needs, in one call. This is the baseline."""

    def compute_scores(box_indices: np.ndarray, are_subjects: bool) -> np.ndarray:
        endpoints = boxes[box_indices, None], boxes[None]
        return relationship.score_pairs(*(endpoints if are_subjects else endpoints[::-1]))

    return compute_scores


def create_table_scorer(relationship: Relationship, boxes: np.ndarray) -> EdgeScorer:
    """Score the whole M by M table, as the study describes it."""
    table = relationship.score_pairs(boxes[:, None], boxes[None])
    return lambda box_indices, are_subjects: (table if are_subjects else table.T)[box_indices]


def create_loop_scorer(relationship: Relationship, boxes: np.ndarray) -> EdgeScorer:
    """Score the pairs that the beam needs, one at a time."""

    def compute_scores(box_indices: np.ndarray, are_subjects: bool) -> np.ndarray:
        pairs = (
            (fixed, box) if are_subjects else (box, fixed) for fixed in boxes[box_indices] for box in boxes
        )
        return np.reshape([relationship.score_pair(*pair) for pair in pairs], (len(box_indices), len(boxes)))

    return compute_scores


type EdgeScorerFactory = Callable[[Relationship, np.ndarray], EdgeScorer]


def run_study_beam(
    query: Query, candidates: Candidates, photos: range, create_scorer: EdgeScorerFactory
) -> np.ndarray:
    """Return the score of each of `photos`. Like `solve`, it starts from precomputed label scores."""
    relationships = [Relationship(row) for row in query.edge_parameters]
    scores = []
    for photo in photos:
        box_slice = slice(*candidates.offsets[photo : photo + 2])
        boxes = candidates.boxes[box_slice, :4].astype(float)
        groundings, totals = np.empty((1, 0), int), np.zeros(1)
        for node in range(len(query.node_missing)):
            terms = query.node_terms[query.node_offsets[node] : query.node_offsets[node + 1]]
            extended = totals[:, None] + candidates.term_scores[terms, box_slice].sum(axis=0)
            for (subject, object_), relationship in zip(query.edges, relationships, strict=True):
                if max(subject, object_) == node:
                    extended += create_scorer(relationship, boxes)(
                        groundings[:, min(subject, object_)], object_ == node
                    )
            best = np.argsort(-extended, axis=None)[:BEAM_WIDTH]
            hypotheses, box_indices = np.divmod(best, len(boxes))
            groundings, totals = (
                np.column_stack([groundings[hypotheses], box_indices]),
                extended.ravel()[best],
            )
        scores.append(totals[0])
    return np.array(scores)
