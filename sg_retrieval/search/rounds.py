"""Scoring the first photos of a cheap ranking with a better score, for as long as that pays."""

from collections.abc import Callable

import numpy as np

from sg_retrieval.search.gallery import Indices


def score_in_rounds(
    ranked: np.ndarray, count: int, best_count: int, score_photos: Callable[[Indices], np.ndarray]
) -> np.ndarray:
    """Return the scores of the first `count` photos of `ranked`, or of more.

    The count doubles while the second half of the scored photos holds one of the best `best_count`.
    """
    scores, start, stop = np.empty(len(ranked)), 0, count
    while start < len(ranked):
        ranks = start + np.argsort(ranked[start:stop])
        scores[ranks] = score_photos(ranked[ranks])
        if np.argsort(-scores[:stop], kind="stable")[:best_count].max() < stop // 2:
            break
        start, stop = stop, 2 * stop
    return scores[:stop]
