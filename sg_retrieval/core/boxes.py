"""Geometry of boxes, which are rows of x, y, width and height."""

import numpy as np
from jaxtyping import Float

type Boxes = Float[np.ndarray, "boxes 4"]


def to_corners(boxes: Boxes) -> Float[np.ndarray, "boxes 4"]:
    """Return left, top, right and bottom."""
    return np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)


def from_corners(corners: Float[np.ndarray, "boxes 4"]) -> Boxes:
    return np.concatenate([corners[..., :2], corners[..., 2:] - corners[..., :2]], axis=-1)


def compute_area(boxes: Boxes) -> Float[np.ndarray, " boxes"]:
    return boxes[..., 2] * boxes[..., 3]


def compute_intersection(first: Boxes, second: Boxes) -> Float[np.ndarray, " boxes"]:
    """Return the area of overlap, broadcast over the leading axes."""
    # One axis at a time: NumPy is several times slower on a last axis of length 2.
    width, height = (
        np.minimum(first[..., axis] + first[..., axis + 2], second[..., axis] + second[..., axis + 2])
        - np.maximum(first[..., axis], second[..., axis])
        for axis in (0, 1)
    )
    return np.maximum(width, 0) * np.maximum(height, 0)


def compute_iou(first: Boxes, second: Boxes) -> Float[np.ndarray, " boxes"]:
    """Return the intersection over union, broadcast over the leading axes."""
    intersection = compute_intersection(first, second)
    return intersection / np.maximum(compute_area(first) + compute_area(second) - intersection, 1e-12)


def compute_iou_matrix(first: Boxes, second: Boxes) -> Float[np.ndarray, "first second"]:
    return compute_iou(first[:, None], second[None])
