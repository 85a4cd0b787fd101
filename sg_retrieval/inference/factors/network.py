"""The NETWORK edge form: a ReLU network with one hidden layer over a pair's geometry, with a clipped output.

A parameter row is a header followed by one block per hidden unit: its output weight, its bias and its input
weights. The caller has already conditioned these on the relationship's words.
"""

import numpy as np
from jaxtyping import Float, Float32

from sg_retrieval.core.jit import inline_kernel, jit, kernel
from sg_retrieval.inference.factors.pair_geometry import compute_axis_features, compute_geometry_features
from sg_retrieval.inference.simd import (
    LANES,
    BoxVectors,
    Vector,
    load,
    load_boxes,
    load_pairs,
    log2,
    multiply_add,
    pack_pair_columns,
    splat,
    store,
)

UPPER_BOUND, LOWER_BOUND, BIAS, HEADER_SIZE = range(4)
PAIR_FEATURE_COUNT = 16
BLOCK_SIZE = 2 + PAIR_FEATURE_COUNT


def pack_networks(
    input_weights: Float[np.ndarray, "units features"],
    hidden_biases: Float[np.ndarray, "edges units"],
    output_weights: Float[np.ndarray, "edges units"],
    biases: Float[np.ndarray, " edges"],
    bounds: tuple[float, float],
) -> Float32[np.ndarray, "edges parameters"]:
    """Return `Query.edge_parameters`. All edges share `input_weights` and the (min, max) score `bounds`."""
    edge_count, unit_count = hidden_biases.shape
    rows = np.empty((edge_count, HEADER_SIZE + unit_count * BLOCK_SIZE), np.float32)
    rows[:, LOWER_BOUND], rows[:, UPPER_BOUND] = bounds
    rows[:, BIAS] = biases
    tiled_weights = np.broadcast_to(input_weights, (edge_count, unit_count, PAIR_FEATURE_COUNT))
    blocks = np.dstack([output_weights, hidden_biases, tiled_weights])
    rows[:, HEADER_SIZE:] = blocks.reshape(edge_count, unit_count * BLOCK_SIZE)
    return rows


inline_kernel(compute_axis_features)
inline_kernel(compute_geometry_features)


@inline_kernel
def _compute_features(subjects: BoxVectors, objects: BoxVectors) -> tuple[Vector, ...]:
    return compute_geometry_features(subjects, objects, max, min, log2)


@kernel
def add_network_scores(
    parameters: np.ndarray,
    fixed_box: np.ndarray,
    fixed_is_subject: bool,
    columns: np.ndarray,
    count: int,
    totals: np.ndarray,
) -> None:
    """Implement `pairwise.add_edge_scores` for one row of network `parameters`."""
    for start in range(0, count, LANES):
        subjects, objects = load_pairs(fixed_box, fixed_is_subject, columns, start)
        features = _compute_features(subjects, objects)
        score = splat(parameters[BIAS])
        for block in range(HEADER_SIZE, len(parameters) - BLOCK_SIZE + 1, BLOCK_SIZE):
            hidden = splat(parameters[block + 1])
            for index in range(PAIR_FEATURE_COUNT):
                hidden = multiply_add(features[index], parameters[block + 2 + index], hidden)
            score = multiply_add(max(hidden, 0.0), parameters[block], score)
        clipped = min(max(score, parameters[LOWER_BOUND]), parameters[UPPER_BOUND])
        store(totals, start, load(totals, start) + clipped)


@jit
def _fill_features(subjects: np.ndarray, objects: np.ndarray, output: np.ndarray) -> None:
    for start in range(0, output.shape[1], LANES):
        features = _compute_features(load_boxes(subjects, start), load_boxes(objects, start))
        for index in range(PAIR_FEATURE_COUNT):
            store(output[index], start, features[index])


def compute_pair_features(
    subjects: Float[np.ndarray, "pairs 4"], objects: Float[np.ndarray, "pairs 4"]
) -> Float32[np.ndarray, "pairs features"]:
    """Return the network's input for each pair of boxes, given in fractions of the photo's size."""
    subject_columns, object_columns = pack_pair_columns(subjects, objects)
    features = np.empty((PAIR_FEATURE_COUNT, subject_columns.shape[1]), np.float32)
    _fill_features(subject_columns, object_columns, features)
    return np.ascontiguousarray(features.T[: len(subjects)])
