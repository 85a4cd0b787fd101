"""The input of the NETWORK edge form, written once for NumPy arrays and for the solvers' SIMD vectors.

`network` compiles these functions, and passes its own `maximum`, `minimum` and `log2`. This module does not
import Numba, which takes longer to load than a short query takes to score.
"""

from collections.abc import Callable
from typing import Any

type Operation = Callable[..., Any]


def compute_axis_features(
    interval: tuple[Any, Any], other: tuple[Any, Any], maximum: Operation, minimum: Operation, log2: Operation
) -> tuple[Any, ...]:
    """Return six features of two (start, size) intervals, followed by the length of their intersection."""
    start, size = interval
    other_start, other_size = other
    stop, other_stop = start + size, other_start + other_size
    span = maximum(stop, other_stop) - minimum(start, other_start)
    intersection = minimum(stop, other_stop) - maximum(start, other_start)
    inverse_span = 1.0 / span
    return (
        (other_start - start) * inverse_span * 2.0,
        (other_stop - stop) * inverse_span * 2.0,
        log2(other_size / size) * 0.5,
        maximum(intersection / minimum(size, other_size), -2.0),
        span * 2.0 - 1.0,
        intersection * inverse_span * 2.0,
        maximum(intersection, 0.0),
    )


def compute_geometry_features(
    subjects: Any, objects: Any, maximum: Operation, minimum: Operation, log2: Operation
) -> tuple[Any, ...]:
    """Return the 16 features of boxes whose first axis is x, y, width and height, in fractions of a photo."""
    horizontal = compute_axis_features(
        (subjects[0], subjects[2]), (objects[0], objects[2]), maximum, minimum, log2
    )
    vertical = compute_axis_features(
        (subjects[1], subjects[3]), (objects[1], objects[3]), maximum, minimum, log2
    )
    intersection = horizontal[6] * vertical[6]
    subject_area, object_area = subjects[2] * subjects[3], objects[2] * objects[3]
    overlap = (
        intersection / subject_area * 2.0 - 1.0,
        intersection / object_area * 2.0 - 1.0,
        intersection / (subject_area + object_area - intersection) * 3.0,
        (subjects[1] + objects[1]) * 2.0 + subjects[3] + objects[3] - 2.0,
    )
    return horizontal[:6] + vertical[:6] + overlap
