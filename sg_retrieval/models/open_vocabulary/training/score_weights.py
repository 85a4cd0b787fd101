"""Learning the weights of the likelihood ratio, from how validation photos rank for their own graphs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import numpy as np

from sg_retrieval.config.schema import Weighting, Weights
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.solve import solve
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.likelihood_ratio import (
    TERMS,
    LikelihoodRatio,
    count_parts,
    interpolate_weights,
)
from sg_retrieval.models.open_vocabulary.pack import OpenPotentials, Pack, ScoreWeights
from sg_retrieval.models.open_vocabulary.photo_batch import PhotoBatch
from sg_retrieval.models.open_vocabulary.training.structured_svm import fit_structured_svm
from sg_retrieval.models.scorer import GRAPH_BATCH_SIZE
from sg_retrieval.models.training_queries import list_partial_graphs, sample_short_graphs

MARGIN = 4.0
NEGATIVES_PER_OBJECT = 10
"""A short query cannot beat every photo, so its negatives are split into small groups."""
# The weights depend on no solver setting, so that changing the solver refits nothing.
INFERENCE = Inference(solver="beam", beam_width=10)


class _TrainingQuery(NamedTuple):
    graph: SceneGraph
    photo: int
    matches: list[int]
    """Every photo that is annotated with `graph`, and so is no negative."""


def _build_queries(graphs: Sequence[SceneGraph], seed: int) -> list[_TrainingQuery]:
    partial_graphs = list(map(list_partial_graphs, graphs))
    queries = [_TrainingQuery(graph, photo, [photo]) for photo, graph in enumerate(graphs)]
    for photo, graph in enumerate(graphs):
        for part in sample_short_graphs(graph, seed):
            matches = [other for other, parts in enumerate(partial_graphs) if part in parts]
            queries.append(_TrainingQuery(part, photo, matches))
    return queries


def _compute_score_terms(model: LikelihoodRatio, queries: Sequence[_TrainingQuery]) -> list[np.ndarray]:
    """Return, for each query and photo, the short and the long fraction of the best grounding's terms."""
    tables = []
    for graphs in batched((query.graph for query in queries), GRAPH_BATCH_SIZE, strict=False):
        log_probabilities = model.compute_log_probabilities(graphs)
        for graph in graphs:
            problem = model.build_problem(graph, log_probabilities)
            best = solve(problem.query, problem.candidates, INFERENCE)
            terms = model.compute_score_terms(graph, log_probabilities, best.boxes, best.scores)
            tables.append(
                np.where(
                    np.isfinite(best.scores)[:, None], np.kron(interpolate_weights(graph), terms), np.nan
                )
            )
    return tables


def _compute_advantages(query: _TrainingQuery, terms: np.ndarray) -> list[np.ndarray]:
    gaps = terms[query.photo] - np.delete(terms, query.matches, axis=0)
    gaps = gaps[np.isfinite(gaps).all(axis=1)]
    return np.array_split(gaps, max(1, len(gaps) // (NEGATIVES_PER_OBJECT * len(query.graph.objects))))


def _to_row(weights: Weights) -> list[float]:
    return [1.0, *(getattr(weights, term) for term in TERMS[1:])]


def fit_score_weights(
    potentials: OpenPotentials,
    photos: PhotoBatch,
    graphs: Sequence[SceneGraph],
    embeddings: TextEmbeddings,
    settings: Weighting,
    seed: int,
) -> ScoreWeights:
    """Groundings are latent: they are found under the initial weights and then held fixed."""
    weights, queries = (
        np.array([_to_row(settings.short), _to_row(settings.long)]),
        _build_queries(graphs, seed),
    )
    initial = ScoreWeights(weights, np.zeros(4), settings.allow_missing, settings.max_overlap)
    tables = _compute_score_terms(LikelihoodRatio(Pack(potentials, initial, ""), photos, embeddings), queries)
    if settings.learn:
        advantages = [
            part for pair in zip(queries, tables, strict=True) for part in _compute_advantages(*pair)
        ]
        learnt = fit_structured_svm(advantages, weights.ravel(), MARGIN, settings.cost).reshape(weights.shape)
        # Only ratios rank photos, and a shared unit makes the scores of different folds comparable.
        weights = np.where(learnt[:, :1] > 0, learnt / np.maximum(learnt[:, :1], 1e-9), weights)
    true_scores = (
        np.array([terms[query.photo] for query, terms in zip(queries, tables, strict=True)]) @ weights.ravel()
    )
    is_feasible = np.isfinite(true_scores)
    part_counts = np.array([count_parts(query.graph) for query in queries])
    score_offset = np.linalg.lstsq(part_counts[is_feasible], true_scores[is_feasible])[0]
    return replace(initial, weights=weights, score_offset=score_offset)
