"""The compiled loops over sketches."""

import numpy as np
from jaxtyping import Float32, Int16, Int64, UInt8

from sg_retrieval.core.jit import jit, jit_inline
from sg_retrieval.inference.simd import prefetch
from sg_retrieval.models.open_vocabulary.instances import MAX_INSTANCE_IOU
from sg_retrieval.search.sketch_regression import LogitTable, NameModel
from sg_retrieval.search.sketches import CODES_PER_NAT

MAX_WEIGHT = 2047
"""With 4-bit codes, sums of products with weights up to this size fit in 32 bits."""
PREFETCH_DISTANCE, CACHE_LINE_SIZE = 6, 64
GRID_SIZE, SIZE_BINS = 16, 10
"""Bins of a box's center on each axis, and of its area. The last is half the photo or more."""
OFFSET_BINS, MAX_OFFSET = 12, 1.5
"""On one axis, the offset between the centers of two boxes, in units of the larger box's size."""
RATIO_BINS = 6
"""On one axis, the ratio of two boxes' sizes. A bin spans a factor of 2."""
LOG_SIZES = np.log2(np.arange(256).clip(0.5), dtype=np.float32)

type Names = Int16[np.ndarray, "photos boxes top"]
type Codes = UInt8[np.ndarray, "photos boxes top"]
type Boxes = UInt8[np.ndarray, "photos boxes 4"]
type Bytes = UInt8[np.ndarray, " selected"]
type Rows = Int64[np.ndarray, " selected"]


@jit_inline
def _prefetch_row(array: np.ndarray, rows: Rows, index: int) -> None:
    """Prefetch a row that a loop reaches soon after `index`, since scattered rows each miss the cache."""
    size = array.strides[0] // array.itemsize
    start = rows[min(index + PREFETCH_DISTANCE, len(rows) - 1)] * size
    for offset in range(0, size, CACHE_LINE_SIZE // array.itemsize):
        prefetch(array, start + offset)


@jit
def multiply_nibbles(
    codes: UInt8[np.ndarray, "photos half"],
    rows: Rows,
    vector: Float32[np.ndarray, " width"],
    lows: Float32[np.ndarray, " 2*half"],
    steps: Float32[np.ndarray, " 2*half"],
    products: Float32[np.ndarray, " selected"],
) -> None:
    """Fill `products` with `vector` times each of `rows`. Integer arithmetic keeps up with the memory."""
    half = codes.shape[1]
    bias, largest = 0.0, 1e-30
    for column in range(len(vector)):
        bias += vector[column] * lows[column]
        largest = max(largest, abs(vector[column] * steps[column]))
    weights, scale = np.zeros(2 * half, np.int16), largest / MAX_WEIGHT
    for column in range(len(vector)):
        weights[column] = round(vector[column] * steps[column] / scale)
    low_weights, high_weights = weights[:half], weights[half:]
    for index in range(len(rows)):
        _prefetch_row(codes, rows, index)
        packed, total = codes[rows[index]], np.int32(0)
        for column in range(half):
            low, high = np.int16(packed[column] & 15), np.int16(packed[column] >> 4)
            total = np.int32(total + low * low_weights[column] + high * high_weights[column])
        products[index] = bias + scale * total


def load_kernels() -> None:
    """Initialize Numba, by calling one kernel on no photos."""
    empty = np.empty(0, np.float32)
    multiply_nibbles(np.empty((0, 0), np.uint8), np.empty(0, np.int64), empty, empty, empty, empty)


@jit
def add_lookups(scores: Float32[np.ndarray, " photos"], table: np.ndarray, codes: np.ndarray) -> None:
    """Add `table[codes]` to `scores`. NumPy would first convert the bytes to 64-bit indices."""
    for index in range(len(scores)):
        scores[index] += table[codes[index]]


@jit
def combine_rows(weights: np.ndarray, bias: float, codes: UInt8[np.ndarray, "rows photos"]) -> np.ndarray:
    """Return `weights @ codes + bias` as bytes, without converting all of `codes` to floats."""
    sums = np.full(codes.shape[1], bias, np.float32)
    for row in range(len(codes)):
        for index in range(len(sums)):
            sums[index] += weights[row] * np.float32(codes[row, index])
    return np.minimum(np.maximum(sums + np.float32(0.5), 0), 255).astype(np.uint8)


@jit_inline
def _estimate_logit(names: Names, codes: Codes, row: int, box: int, table: LogitTable) -> np.float32:
    best = np.float32(-np.inf)
    for rank in range(names.shape[2]):
        name = np.uint16(names[row, box, rank])
        best = max(best, table[name, 0] + table[name, 1] * np.float32(codes[row, box, rank]))
    return best


@jit_inline
def _estimate_name(
    names: Names, codes: Codes, row: int, model: NameModel, best_code: int, estimates: np.ndarray
) -> None:
    """Fill `estimates` with the code of one name's logit on a photo's first boxes."""
    listed_best = 0
    for box in range(len(estimates)):
        code = 0
        for rank in range(names.shape[2]):
            code = max(code, codes[row, box, rank] * model.covers[np.uint16(names[row, box, rank])])
        estimates[box], listed_best = code, max(listed_best, code)
    if best_code <= listed_best + 1:
        return
    # The best box does not list the name. Regression finds the likeliest, and how far the others are below.
    peak = np.float32(-np.inf)
    for box in range(len(estimates)):
        if not estimates[box] and (codes[row, box, -1] + 1 >= best_code or not model.is_known):
            peak = max(peak, _estimate_logit(names, codes, row, box, model.table))
    for box in range(len(estimates) if peak > -np.inf else 0):
        if not estimates[box]:
            deficit = CODES_PER_NAT * (peak - _estimate_logit(names, codes, row, box, model.table))
            bound = codes[row, box, -1] if model.is_known else best_code
            estimates[box] = min(bound, best_code, best_code - deficit) - model.penalties[best_code]


@jit_inline
def _is_same_object(boxes: Boxes, row: int, first: int, second: int) -> bool:
    intersection = np.int32(1)
    for axis in range(2):
        start, other_start = np.int32(boxes[row, first, axis]), np.int32(boxes[row, second, axis])
        stop = min(start + boxes[row, first, axis + 2], other_start + boxes[row, second, axis + 2])
        intersection *= max(stop - max(start, other_start), 0)
    areas = np.int32(boxes[row, first, 2]) * boxes[row, first, 3]
    areas += np.int32(boxes[row, second, 2]) * boxes[row, second, 3]
    return intersection > MAX_INSTANCE_IOU * (areas - intersection)


@jit
def choose_instances(
    names: Names, codes: Codes, boxes: Boxes, rows: Rows, model: NameModel, best_codes: Bytes, count: int
) -> tuple[Int64[np.ndarray, "selected count"], Float32[np.ndarray, "selected count"]]:
    """Return each photo's best distinct boxes for a name, as indices into all boxes, and their codes."""
    capacity = names.shape[1]
    chosen, chosen_codes = np.empty((len(rows), count), np.int64), np.empty((len(rows), count), np.float32)
    estimates = np.empty(capacity, np.float32)
    for index, row in enumerate(rows):
        _prefetch_row(names, rows, index)
        _prefetch_row(codes, rows, index)
        _prefetch_row(boxes, rows, index)
        _estimate_name(names, codes, row, model, best_codes[index], estimates)
        turn, first_box = 0, row * capacity
        while turn < count:
            best = _find_maximum(estimates)
            code, estimates[best] = estimates[best], -np.inf
            # Below 0, a box only fills a place that no instance takes.
            for earlier in range(turn if code > 0 else 0):
                if _is_same_object(boxes, row, best, chosen[index, earlier] - first_box):
                    break
            else:
                chosen[index, turn], chosen_codes[index, turn] = first_box + best, max(code, 0)
                turn += 1
    return chosen, chosen_codes


@jit_inline
def _find_maximum(values: Float32[np.ndarray, " boxes"]) -> int:
    """Unlike `argmax`, this has no branch to mispredict."""
    best, best_value = 0, values[0]
    for index in range(1, len(values)):
        best, best_value = index if values[index] > best_value else best, max(best_value, values[index])
    return best


@jit
def estimate_logits(names: Names, codes: Codes, table: LogitTable) -> Float32[np.ndarray, "photos boxes"]:
    """Return, for each box, the largest of the estimates from its names."""
    estimates = np.empty(names.shape[:2], np.float32)
    for row in range(len(names)):
        for box in range(names.shape[1]):
            estimates[row, box] = _estimate_logit(names, codes, row, box, table)
    return estimates


@jit
def compute_evidence(
    names: Names,
    codes: Codes,
    boxes: Boxes,
    color_codes: UInt8[np.ndarray, "photos boxes"],
    rows: Rows,
    model: NameModel,
    best_codes: Bytes,
    min_code: int,
    position_table: Float32[np.ndarray, "grid grid sizes"],
    color_table: Float32[np.ndarray, " codes"],
) -> Float32[np.ndarray, "selected boxes"]:
    """Return how far each box's code exceeds `min_code`, times the factors of its position and its color."""
    evidence, estimates = (
        np.zeros((len(rows), names.shape[1]), np.float32),
        np.empty(names.shape[1], np.float32),
    )
    for index, row in enumerate(rows):
        _prefetch_row(names, rows, index)
        _prefetch_row(codes, rows, index)
        _prefetch_row(boxes, rows, index)
        _prefetch_row(color_codes, rows, index)
        box_count = 0
        while box_count < names.shape[1] and codes[row, box_count, 0] > min_code:
            box_count += 1
        _estimate_name(names, codes, row, model, best_codes[index], estimates[:box_count])
        for box in range(box_count):
            if estimates[box] > min_code:
                width, height = boxes[row, box, 2], boxes[row, box, 3]
                x = min(boxes[row, box, 0] + width // 2, 255) * GRID_SIZE // 256
                y = min(boxes[row, box, 1] + height // 2, 255) * GRID_SIZE // 256
                size = max(int(LOG_SIZES[width] + LOG_SIZES[height]) - (16 - SIZE_BINS), 0)
                factor = position_table[x, y, size] * color_table[color_codes[row, box]]
                evidence[index, box] = (estimates[box] - min_code) * factor
    return evidence


@jit_inline
def _find_axis_bin(boxes: Boxes, row: int, subject: int, target: int, axis: int) -> int:
    size, other_size = boxes[row, subject, axis + 2], boxes[row, target, axis + 2]
    offset = np.float32(boxes[row, target, axis]) - boxes[row, subject, axis] + (other_size / 2 - size / 2)
    offset_bin = int((offset / (max(size, other_size) + 0.5) / MAX_OFFSET + 1) * (OFFSET_BINS / 2))
    ratio_bin = int(LOG_SIZES[other_size] - LOG_SIZES[size] + RATIO_BINS / 2)
    return min(max(offset_bin, 0), OFFSET_BINS - 1) * RATIO_BINS + min(max(ratio_bin, 0), RATIO_BINS - 1)


@jit
def sum_pairs(
    boxes: Boxes,
    rows: Rows,
    subjects: Float32[np.ndarray, "selected boxes"],
    targets: Float32[np.ndarray, "selected boxes"],
    table: Float32[np.ndarray, "horizontal_bins vertical_bins"],
) -> Float32[np.ndarray, " selected"]:
    """Return each photo's sum, over pairs of boxes, of their evidence times the factor of their geometry."""
    sums, found = np.zeros(len(rows), np.float32), np.empty(boxes.shape[1], np.int64)
    for index, row in enumerate(rows):
        found_count = 0
        for box in range(boxes.shape[1]):
            found[found_count] = box
            found_count += targets[index, box] > 0
        for subject in range(boxes.shape[1] if found_count else 0):
            if subjects[index, subject] > 0:
                for position in range(found_count):
                    target = found[position]
                    if target != subject:
                        x = _find_axis_bin(boxes, row, subject, target, 0)
                        y = _find_axis_bin(boxes, row, subject, target, 1)
                        sums[index] += subjects[index, subject] * targets[index, target] * table[x, y]
    return sums
