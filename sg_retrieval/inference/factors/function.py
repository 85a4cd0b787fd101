"""The FUNCTION edge form: a Python function from arrays of box pairs to their log probabilities."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float32, Int64
from numpy.typing import ArrayLike

from sg_retrieval.core.cancellation import check_cancelled
from sg_retrieval.core.errors import InputError

type EdgeFunction = Callable[[Float32[np.ndarray, "pairs 4"], Float32[np.ndarray, "pairs 4"]], ArrayLike]
"""Maps subject boxes and object boxes to one score per pair. Solvers prune by assuming scores <= 0."""

# Amortizes the overhead of a call, while the function's temporary arrays still fit in the CPU cache.
MAX_PAIRS_PER_CALL = 16_384
MIN_SCORE = -1000.0
"""Replaces lower scores, including -inf, since solvers need finite edge scores."""


def pack_functions(functions: Sequence[EdgeFunction]) -> np.ndarray:
    """Return `Query.edge_parameters` for one function per edge."""
    return np.fromiter(functions, object, len(functions)).reshape(-1, 1)


def compute_function_scores(
    function: EdgeFunction,
    boxes: Float32[np.ndarray, "boxes 4"],
    subject_indices: Int64[np.ndarray, " pairs"],
    object_indices: Int64[np.ndarray, " pairs"],
) -> Float32[np.ndarray, " pairs"]:
    """Apply `function` to the pairs of rows of `boxes`, and raise `InputError` for an invalid result."""
    scores = np.empty(len(subject_indices), np.float32)
    for start in range(0, len(scores), MAX_PAIRS_PER_CALL):
        check_cancelled()
        rows = slice(start, start + MAX_PAIRS_PER_CALL)
        # NumPy is several times faster on the columns of a column-major array.
        subjects, objects = (
            np.asfortranarray(boxes.take(indices[rows], axis=0))
            for indices in (subject_indices, object_indices)
        )
        values = np.asarray(function(subjects, objects))
        if values.shape != (len(subjects),):
            raise InputError(f"{function} returned shape {values.shape}. Expected ({len(subjects)},).")
        if not (maximum := values.max()) <= 0:
            raise InputError(f"{function} returned {maximum:g}. Expected log probabilities, at most 0.")
        scores[rows] = np.maximum(values, MIN_SCORE, dtype=np.float32)
    return scores


def compute_function_table(
    function: EdgeFunction,
    subjects: Float32[np.ndarray, "subjects fields"],
    objects: Float32[np.ndarray, "objects fields"],
) -> Float32[np.ndarray, "subjects objects"]:
    """Implement `pairwise.compute_edge_table` for one `function`."""
    boxes = np.concatenate([subjects[:, :4], objects[:, :4]], dtype=np.float32)
    rows, columns = np.indices(shape := (len(subjects), len(objects))).reshape(2, -1)
    return compute_function_scores(function, boxes, rows, len(subjects) + columns).reshape(shape)
