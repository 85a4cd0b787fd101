"""Superpixels, and the boundary strength between each adjacent pair."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int32, UInt8
from scipy import ndimage

from sg_retrieval.core.jit import jit

COMPACTNESS = 0.3
CHROMA_GAIN = 2.0
HALF_STRENGTH_CONTRAST = 18.0


class Superpixels(NamedTuple):
    corners: Int32[np.ndarray, "superpixels 4"]
    """Left, top, right and bottom."""
    areas: Float32[np.ndarray, " superpixels"]
    pairs: Int32[np.ndarray, "pairs 2"]
    strengths: Float32[np.ndarray, " pairs"]
    """The boundary strength of each pair, from 0 to 1."""


def _compute_boundary_map(lab: Float32[np.ndarray, "h w 3"], scale: float) -> Float32[np.ndarray, "h w"]:
    """Return the magnitude of the color gradient, after a Gaussian blur whose deviation is `scale`."""
    import cv2

    smooth = cv2.GaussianBlur(lab, (0, 0), scale)
    gradient_x, gradient_y = (cv2.Sobel(smooth, cv2.CV_32F, dx, 1 - dx, scale=1 / 8) for dx in (1, 0))
    return np.sqrt(np.einsum("hwc->hw", gradient_x * gradient_x + gradient_y * gradient_y))


@jit
def _propagate_labels(cost: np.ndarray, distance: np.ndarray, labels: np.ndarray) -> None:
    """Label each pixel by its geodesically nearest center, in forward and backward raster scans."""
    height, width = cost.shape
    for step in (1, -1, 1, -1):
        for row in range(height):
            y = row if step > 0 else height - 1 - row
            for column in range(width):
                x = column if step > 0 else width - 1 - column
                for from_y, from_x in ((y - step, x), (y, x - step)):
                    if 0 <= from_y < height and 0 <= from_x < width:
                        candidate = distance[from_y, from_x] + cost[y, x]
                        if candidate < distance[y, x]:
                            distance[y, x] = candidate
                            labels[y, x] = labels[from_y, from_x]


def _label_pixels(boundaries: Float32[np.ndarray, "h w"], count: int) -> Int32[np.ndarray, "h w"]:
    """Grow one superpixel from the pixel with the lowest gradient in each cell of a grid."""
    height, width = boundaries.shape
    cell = max(1, min(round((height * width / count) ** 0.5), height, width))
    rows, columns = height // cell, width // cell
    cells = boundaries[: rows * cell, : columns * cell].reshape(rows, cell, columns, cell).swapaxes(1, 2)
    offset_y, offset_x = np.divmod(cells.reshape(rows, columns, -1).argmin(axis=2), cell)
    centers = (offset_y + cell * np.arange(rows)[:, None], offset_x + cell * np.arange(columns))
    distance = np.full((height, width), np.inf, np.float32)
    labels = np.zeros((height, width), np.int32)
    distance[centers] = 0
    labels[centers] = np.arange(rows * columns).reshape(rows, columns)
    _propagate_labels(boundaries + np.float32(COMPACTNESS), distance, labels)
    return labels


def find_superpixels(rgb: UInt8[np.ndarray, "h w 3"], count: int) -> Superpixels:
    """Segment `rgb` into about `count` superpixels."""
    import cv2

    # Photos are processed in parallel, one per core.
    cv2.setNumThreads(1)
    lab: np.ndarray = cv2.cvtColor(rgb.astype(np.float32) / 255, cv2.COLOR_RGB2Lab)
    lab[..., 1:] *= CHROMA_GAIN
    labels = _label_pixels(_compute_boundary_map(lab, 0.8), count)
    pixel_labels = labels.ravel()
    areas = np.bincount(pixel_labels)
    colors = np.stack(
        [np.bincount(pixel_labels, lab[..., channel].ravel()) / areas for channel in range(3)], axis=1
    )
    corners = [(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(labels + 1)]

    coarse = _compute_boundary_map(lab, 1.5)
    first = np.concatenate([labels[:, :-1].ravel(), labels[:-1].ravel()])
    second = np.concatenate([labels[:, 1:].ravel(), labels[1:].ravel()])
    gradient = np.concatenate([coarse[:, 1:].ravel(), coarse[1:].ravel()])
    crossing = first != second
    first, second = first[crossing].astype(np.int64), second[crossing].astype(np.int64)
    codes, pair_indices = np.unique(
        np.minimum(first, second) * len(areas) + np.maximum(first, second), return_inverse=True
    )
    pairs = np.stack(np.divmod(codes, len(areas)), axis=1)
    local = np.bincount(pair_indices, gradient[crossing]) / np.bincount(pair_indices)
    regional = np.linalg.norm(colors[pairs[:, 0]] - colors[pairs[:, 1]], axis=1)
    # Texture has gradients but no change of mean color, and shading the reverse: an object boundary has both.
    contrast = np.sqrt(local * regional)
    return Superpixels(
        np.array(corners, np.int32),
        areas.astype(np.float32),
        pairs.astype(np.int32),
        (contrast / (contrast + HALF_STRENGTH_CONTRAST)).astype(np.float32),
    )
