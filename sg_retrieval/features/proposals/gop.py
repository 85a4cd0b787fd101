"""Geodesic Object Proposals (Krähenbühl and Koltun, 2014), with color boundaries and farthest seeds."""

from pathlib import Path

import numpy as np
from jaxtyping import Float
from PIL import Image
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from sg_retrieval.config.schema import Proposals
from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes, from_corners
from sg_retrieval.core.jit import jit
from sg_retrieval.core.photos import open_photo
from sg_retrieval.features.proposals.superpixels import Superpixels, find_superpixels
from sg_retrieval.features.suppression import suppress_overlaps

WORKING_PIXELS = 200_000
MIN_EDGE_COST = 1e-4
MAX_REGION_FRACTION = 0.75
BORDER_PART_COUNT = 3
# A box is stable while its area grows by at most this factor.
MAX_AREA_GROWTH = 1.3
# Stability is discounted for levels far from the seed, which are sparse, and for small boxes, which are many.
LEVEL_OFFSET = 0.05
SIZE_POWER = 0.2


def _build_geodesic_graph(superpixels: Superpixels) -> csr_array:
    costs = np.tile(superpixels.strengths.astype(np.float64) ** 3 + MIN_EDGE_COST, 2)
    endpoints = np.concatenate([superpixels.pairs, superpixels.pairs[:, ::-1]]).T
    return csr_array((costs, tuple(endpoints)), shape=(len(superpixels.areas),) * 2)


def _compute_seed_distances(graph: csr_array, border: np.ndarray, count: int) -> list[np.ndarray]:
    """Return the distances from each of `count` seeds, each as far as possible from the earlier seeds."""
    distances = [dijkstra(graph, indices=int(border.argmax()))]
    nearest = distances[0]
    while len(distances) < min(count, len(nearest)):
        distances.append(dijkstra(graph, indices=int(nearest.argmax())))
        nearest = np.minimum(nearest, distances[-1])
    return distances


def _list_border_parts(superpixels: Superpixels, width: int, height: int) -> list[np.ndarray]:
    """Return the superpixels on each side of the photo, whole and in parts: seeds for sky and ground."""
    left, top, right, bottom = superpixels.corners.T
    column, row = (
        (left + right) * BORDER_PART_COUNT // (2 * width),
        (top + bottom) * BORDER_PART_COUNT // (2 * height),
    )
    sides = [(top == 0, column), (bottom == height, column), (left == 0, row), (right == width, row)]
    parts = [
        side & (part_indices == part) for side, part_indices in sides for part in range(BORDER_PART_COUNT)
    ]
    return [np.flatnonzero(part) for part in [side for side, _ in sides] + parts if part.any()]


@jit
def _measure_level_sets(
    orders: np.ndarray, levels: np.ndarray, corners: np.ndarray, areas: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the box of each level set, and its stability: the range of levels over which it barely grows."""
    maps, count = orders.shape
    boxes = np.zeros((maps, count, 4), np.float32)
    stability = np.zeros((maps, count), np.float32)
    box_areas = np.empty(count, np.float32)
    max_area = MAX_REGION_FRACTION * areas.sum()
    for index in range(maps):
        left, top, right, bottom = corners[orders[index, 0]]
        covered, size = 0.0, 0
        for superpixel in orders[index]:
            covered += areas[superpixel]
            if covered > max_area:
                break
            left, top = min(left, corners[superpixel, 0]), min(top, corners[superpixel, 1])
            right, bottom = max(right, corners[superpixel, 2]), max(bottom, corners[superpixel, 3])
            boxes[index, size, 0], boxes[index, size, 1] = left, top
            boxes[index, size, 2], boxes[index, size, 3] = right, bottom
            box_areas[size] = (right - left) * (bottom - top)
            size += 1
        end = 0
        for start in range(size):
            while end < size and box_areas[end] <= MAX_AREA_GROWTH * box_areas[start]:
                end += 1
            if start == 0 or box_areas[start] > box_areas[start - 1]:
                low = levels[index, start] - levels[index, 0]
                stability[index, start] = (levels[index, end] - levels[index, start]) / (
                    low + LEVEL_OFFSET
                ) ** 0.5
    return boxes.reshape(-1, 4), stability.ravel()


def _find_critical_boxes(maps: Float[np.ndarray, "maps superpixels"], superpixels: Superpixels) -> Boxes:
    """Return the boxes of the level sets of `maps`, the most stable first."""
    orders = maps.argsort(axis=1, kind="stable")
    levels = np.take_along_axis(maps, orders, axis=1)
    corners, stability = _measure_level_sets(orders, levels, superpixels.corners, superpixels.areas)
    stable_indices = np.flatnonzero(stability > 0)
    boxes = from_corners(corners[stable_indices])
    return boxes[
        np.argsort(-stability[stable_indices] * (boxes[:, 2] * boxes[:, 3]) ** SIZE_POWER, kind="stable")
    ]


def compute_proposals(photo: Image.Image, settings: Proposals) -> Boxes:
    """Return boxes that may contain an object, as fractions of the photo's width and height."""
    scale = min(1.0, (WORKING_PIXELS / (photo.width * photo.height)) ** 0.5)
    width, height = (max(8, round(side * scale)) for side in photo.size)
    pixels = np.asarray(photo.resize((width, height), Image.Resampling.BILINEAR))
    superpixels = find_superpixels(pixels, settings.superpixels)
    graph = _build_geodesic_graph(superpixels)
    from_sides = np.stack(
        [
            dijkstra(graph, indices=part, min_only=True)
            for part in _list_border_parts(superpixels, width, height)
        ]
    )
    from_border = from_sides.min(axis=0)
    from_seeds = np.stack(_compute_seed_distances(graph, from_border, settings.seeds))
    maps = np.concatenate([from_seeds, from_seeds - from_border, from_sides])
    # The whole photo comes first, so that a blank photo also has a box.
    whole = np.array([[0, 0, width, height]], np.float32)
    boxes = np.concatenate([whole, _find_critical_boxes(maps, superpixels)])
    kept = suppress_overlaps(boxes, settings.max_overlap, settings.max_boxes)
    return boxes[kept] / np.array([width, height, width, height], np.float32)


def propose_boxes(photo: Path, settings: Proposals, output: str) -> None:
    store.write_hdf5(
        output, "proposals", boxes=compute_proposals(open_photo(photo, int(WORKING_PIXELS**0.5)), settings)
    )
