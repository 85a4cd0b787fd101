"""Stages that score every query against the gallery, and rank the scores under each protocol."""

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.core.hashing import derive_seed
from sg_retrieval.datasets.annotation_reader import load_gallery
from sg_retrieval.evaluation.metrics import (
    compute_average_precision,
    compute_own_photo_ranks,
    compute_preference,
    compute_relevant_ranks,
)
from sg_retrieval.evaluation.queries import compute_gallery_digest, list_gallery_ids, load_queries
from sg_retrieval.inference.options import Inference
from sg_retrieval.models.linear import sigmoid
from sg_retrieval.models.loading import Model


def score_shard(
    queries: str,
    model: Model,
    regions: list[str],
    device: str,
    inference: Inference,
    threads: int,
    output: str,
) -> None:
    graphs = [query.graph for query in load_queries(queries)]
    scores = model.score_graphs(graphs, regions, inference, device, threads)
    probabilities = {"probabilities": sigmoid(scores)} if model.SCORES_ARE_LOG_ODDS else {}
    store.write_hdf5(output, "shard scores", scores=scores, **probabilities)


def gather_scores(annotations: str, queries: str, shards: list[str], output: str) -> None:
    """Join the matrices of `shards`, which are ordered by fold, into matrices in gallery order."""
    dataset = load_gallery(annotations)
    query_ids = tuple(query.id for query in load_queries(queries))
    matrices: dict[str, np.ndarray] = {}
    columns = np.argsort(dataset.splits.gallery_folds, kind="stable")
    for path in shards:
        for name, part in store.read_hdf5(path, "shard scores").items():
            if name not in matrices:
                matrices[name] = np.empty((len(query_ids), len(dataset.ids)), part.dtype)
            matrices[name][:, columns[: part.shape[1]]] = part
        columns = columns[part.shape[1] :]
    assert not len(columns), f"The shards lack {len(columns)} photos of the gallery."
    store.write_hdf5(
        output,
        "scores",
        **matrices,
        query_ids=query_ids,
        photo_ids=tuple(list_gallery_ids(dataset)),
        gallery_digest=compute_gallery_digest(dataset),
    )


def rank_full_gallery(scores: str, queries: str, output: str) -> None:
    """Rank the full gallery for every query."""
    stored = store.read_hdf5(scores, "scores")
    gallery_size = len(stored["photo_ids"])
    best_ranks, average_precisions, preferences = [], [], []
    for row, query in zip(stored["scores"], load_queries(queries), strict=True):
        ranks = compute_relevant_ranks(row, query.relevant, query.unjudged)
        best_ranks.append(ranks[0])
        average_precisions.append(compute_average_precision(ranks))
        preferences.append(compute_preference(ranks, gallery_size - len(ranks) - len(query.unjudged)))
    store.write_hdf5(
        output,
        "ranks",
        query_ids=stored["query_ids"],
        ranks=np.array(best_ranks, int),
        average_precisions=np.array(average_precisions),
        preferences=np.array(preferences),
        gallery=gallery_size,
    )


def _sample_indices(population_size: int, sample_size: int, *seed_parts: object) -> np.ndarray:
    generator = np.random.default_rng(derive_seed(*seed_parts))
    return np.sort(generator.permutation(population_size)[:sample_size])


def rank_small_gallery(scores: str, size: int, seed: int, output: str) -> None:
    """Sample a gallery of `size` photos, and rank it for each of its own photos' graphs."""
    matrix = store.read_hdf5(scores, "scores")["scores"]
    photos = _sample_indices(len(matrix), size, seed, "gallery")
    ranks = compute_own_photo_ranks(matrix[np.ix_(photos, photos)], np.arange(len(photos)))
    store.write_hdf5(output, "ranks", ranks=ranks, gallery=len(photos), photo_indices=photos)


def rank_repeat(ranks: str, repeat: int, size: int, seed: int, output: str) -> None:
    """Sample `size` queries, and keep their ranks in the full gallery."""
    stored = store.read_hdf5(ranks, "ranks")
    queries = _sample_indices(len(stored["ranks"]), size, seed, "repeat", repeat)
    store.write_hdf5(output, "ranks", ranks=stored["ranks"][queries], gallery=stored["gallery"])
