"""The MIXTURE edge form: log sigmoid(slope * log GMM(geometry) + intercept), the study's Eq. 5.

A parameter row is a header followed by one block per component: its log peak density and the affine map that
whitens the geometry. Logarithms are stored in base 2, which is the fastest to compute.
"""

import math

import numpy as np
from jaxtyping import Float, Float32

from sg_retrieval.core.jit import inline_kernel, jit, kernel
from sg_retrieval.inference.simd import (
    LANES,
    BoxVectors,
    Vector,
    exp2,
    load,
    load_boxes,
    load_pairs,
    log2,
    multiply_add,
    pack_pair_columns,
    select_greater,
    splat,
    store,
)

UPPER_BOUND, SLOPE, INTERCEPT, COMPONENT_COUNT, HEADER_SIZE = range(5)
# The log peak density, then for each of the 4 whitened coordinates its offset and lower-triangular weights.
BLOCK_SIZE = 15
LN2 = math.log(2)
# Keeps the log density of a degenerate box finite.
MIN_LOG_DENSITY = -1e30


def pack_mixture(
    weights: Float[np.ndarray, " components"],
    means: Float[np.ndarray, "components 4"],
    covariances: Float[np.ndarray, "components 4 4"],
    slope: float,
    intercept: float,
    max_components: int,
) -> Float32[np.ndarray, " parameters"]:
    """Return one row of `Query.edge_parameters`.

    Args:
        weights, means, covariances: A Gaussian mixture over the relative geometry of a pair of boxes.
        slope, intercept: The Platt calibrator of its log density. `slope` must not be negative.
        max_components: The row is padded to this many components. Padding adds no scoring time.
    """
    is_positive = np.asarray(weights) > 0
    count = int(is_positive.sum())
    if not 1 <= count <= max_components:
        raise ValueError(f"weights has {count} positive components. Expected 1 to {max_components}.")
    if not slope >= 0:
        raise ValueError(f"slope must be at least 0, got {slope}.")
    weights, means, covariances = (
        np.asarray(array, float)[is_positive] for array in (weights, means, covariances)
    )

    whitening = np.linalg.inv(np.linalg.cholesky(covariances))
    log_peaks = np.log(weights) + np.linalg.slogdet(whitening)[1] - 2 * math.log(2 * math.pi)
    affine = np.concatenate([-whitening @ means[..., None], whitening], axis=2) / math.sqrt(2 * LN2)
    rows, columns = np.tril_indices(4, 1, 5)
    blocks = np.column_stack([log_peaks / LN2, affine[:, rows, columns]])

    # The density cannot exceed the sum of its components' peaks.
    upper_bound = -np.logaddexp(0, -(slope * np.logaddexp.reduce(log_peaks) + intercept))
    row = np.zeros(HEADER_SIZE + max_components * BLOCK_SIZE, np.float32)
    row[:HEADER_SIZE] = upper_bound, slope, intercept / LN2, count
    row[HEADER_SIZE : HEADER_SIZE + blocks.size] = blocks.ravel()
    return row


@inline_kernel
def _score_component(block: np.ndarray, x: Vector, y: Vector, width: Vector, height: Vector) -> Vector:
    a = multiply_add(x, block[2], block[1])
    b = multiply_add(y, block[5], multiply_add(x, block[4], block[3]))
    c = multiply_add(y, block[8], multiply_add(x, block[7], block[6]))
    c = multiply_add(width, block[9], c)
    d = multiply_add(y, block[12], multiply_add(x, block[11], block[10]))
    d = multiply_add(height, block[14], multiply_add(width, block[13], d))
    distance = multiply_add(d, d, multiply_add(c, c, multiply_add(b, b, a * a)))
    return max(block[0] - distance, MIN_LOG_DENSITY)


@inline_kernel
def _compute_log2_density(parameters: np.ndarray, subjects: BoxVectors, objects: BoxVectors) -> Vector:
    inverse_width, inverse_height = 1.0 / subjects[2], 1.0 / subjects[3]
    x, y = (subjects[0] - objects[0]) * inverse_width, (subjects[1] - objects[1]) * inverse_height
    width, height = objects[2] * inverse_width, objects[3] * inverse_height
    # Streaming log-sum-exp: the partial density is total * 2 ** peak, which avoids underflow.
    peak, total = _score_component(parameters[HEADER_SIZE:], x, y, width, height), splat(1.0)
    for component in range(1, int(parameters[COMPONENT_COUNT])):
        term = _score_component(parameters[HEADER_SIZE + component * BLOCK_SIZE :], x, y, width, height)
        new_peak = max(term, peak)
        ratio = exp2(min(term, peak) - new_peak)
        total = select_greater(term, peak, multiply_add(total, ratio, 1.0), total + ratio)
        peak = new_peak
    return peak + log2(total)


@kernel
def add_mixture_scores(
    parameters: np.ndarray,
    fixed_box: np.ndarray,
    fixed_is_subject: bool,
    columns: np.ndarray,
    count: int,
    totals: np.ndarray,
) -> None:
    """Implement `pairwise.add_edge_scores` for one row of mixture `parameters`."""
    if parameters[SLOPE] == 0:
        # Calibration gives many relationships a slope of 0, and so a constant score.
        for start in range(0, count, LANES):
            store(totals, start, load(totals, start) + parameters[UPPER_BOUND])
        return
    for start in range(0, count, LANES):
        subjects, objects = load_pairs(fixed_box, fixed_is_subject, columns, start)
        density = _compute_log2_density(parameters, subjects, objects)
        logit = multiply_add(density, parameters[SLOPE], parameters[INTERCEPT])
        score = (min(logit, 0.0) - log2(1.0 + exp2(min(logit, 0.0 - logit)))) * LN2
        # Clip, because rounding could exceed the upper bound that solvers use for pruning.
        store(totals, start, load(totals, start) + min(score, parameters[UPPER_BOUND]))


@jit
def _fill_log_densities(
    parameters: np.ndarray, subjects: np.ndarray, objects: np.ndarray, output: np.ndarray
) -> None:
    for start in range(0, len(output), LANES):
        density = _compute_log2_density(parameters, load_boxes(subjects, start), load_boxes(objects, start))
        store(output, start, density * LN2)


def compute_mixture_log_density(
    weights: Float[np.ndarray, " components"],
    means: Float[np.ndarray, "components 4"],
    covariances: Float[np.ndarray, "components 4 4"],
    subject_boxes: Float[np.ndarray, "pairs fields"],
    object_boxes: Float[np.ndarray, "pairs fields"],
) -> Float32[np.ndarray, " pairs"]:
    """Return the mixture's log density at each pair of boxes, using the same arithmetic as the solvers."""
    subjects, objects = pack_pair_columns(subject_boxes, object_boxes)
    densities = np.empty(subjects.shape[1], np.float32)
    parameters = pack_mixture(weights, means, covariances, slope=1, intercept=0, max_components=len(weights))
    _fill_log_densities(parameters, subjects, objects, densities)
    return densities[: len(subject_boxes)]
