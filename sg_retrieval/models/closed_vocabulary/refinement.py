"""Box refinement: a small network that moves each proposal onto an object and rates the result.

Pooled features cannot tell an object from its part. The network also sees the box's surroundings, and one
network serves all labels, so rare labels gain as much as common ones.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float, Float32

from sg_retrieval.core.boxes import Boxes, from_corners, to_corners
from sg_retrieval.core.store import Layout
from sg_retrieval.features.backbones.pooling import (
    align_boxes,
    compute_bin_weights,
    encode_geometry,
    list_network_maps,
    pool_features,
)
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.linear import log_sigmoid

# The edges of the bins along each axis, in units of the box, which spans 0 to 1.
SIMILARITY_BIN_EDGES = np.array([-0.6, -0.25, 0, 0.25, 0.5, 0.75, 1, 1.25, 1.6], np.float32)
FEATURE_BIN_EDGES = np.array([-0.4, 0, 0.25, 0.75, 1, 1.4], np.float32)
BINNED_CHANNEL_COUNT = 16
MIN_BOX_SIDE = 0.005

type Layers = dict[str, Float32[np.ndarray, "inputs+1 outputs"]]
"""Affine maps by their index, with the bias in the last row."""


class RefinedPhoto(NamedTuple):
    regions: Regions
    log_objectness: Float32[np.ndarray, " boxes"]
    """The log probability that each box matches an annotated object."""


def _apply_layer(inputs: np.ndarray, layer: np.ndarray) -> np.ndarray:
    return inputs.astype(np.float32, copy=False) @ layer[:-1] + layer[-1]


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-6)


def project_maps(maps: dict[str, np.ndarray], projections: Layers) -> Float32[np.ndarray, "h w channels"]:
    """Reduce each of the network's `maps` by its projection, and stack them at the first one's resolution."""
    stages = list_network_maps(maps)
    parts = []
    for index, cells in enumerate(stages):
        projected = _apply_layer(cells.reshape(-1, cells.shape[2]), projections[str(index)])
        rows, columns = (
            np.arange(size) * own_size // size
            for size, own_size in zip(stages[0].shape[:2], cells.shape[:2], strict=True)
        )
        parts.append(projected[rows[:, None] * cells.shape[1] + columns])
    return np.concatenate(parts, axis=2)


def compute_context_features(
    cells: Float32[np.ndarray, "h w channels"], boxes: Boxes
) -> Float32[np.ndarray, "boxes width"]:
    """Describe each box by its mean, by how similar the bins in and around it are, and by their content."""
    height, width, channel_count = cells.shape
    means = _normalize_rows(align_boxes(cells, boxes))
    similarities = (means @ _normalize_rows(cells).reshape(-1, channel_count).T).reshape(-1, height, width)
    rows, columns = compute_bin_weights(boxes, SIMILARITY_BIN_EDGES, height, width)
    similarity_bins = rows @ similarities @ columns.swapaxes(1, 2)
    rows, columns = compute_bin_weights(boxes, FEATURE_BIN_EDGES, height, width)
    strips = rows.reshape(-1, height) @ cells[..., :BINNED_CHANNEL_COUNT].reshape(height, -1)
    feature_bins = columns[:, None] @ strips.reshape(*rows.shape[:2], width, -1)
    corners = to_corners(boxes)
    margins = np.hstack([corners[:, :2], 1 - corners[:, 2:]]) / np.tile(boxes[:, 2:], 2)
    parts = encode_geometry(boxes), margins.clip(max=1), means, similarity_bins, feature_bins
    return np.hstack([part.reshape(len(boxes), -1) for part in parts], dtype=np.float32)


def compute_corner_offsets(boxes: Boxes, targets: Boxes) -> Float[np.ndarray, "boxes 4"]:
    """Return how far each edge of `targets` is from that of `boxes`, in units of the size of `boxes`."""
    return (to_corners(targets) - to_corners(boxes)) / np.tile(boxes[:, 2:], 2)


def move_boxes(boxes: Boxes, offsets: Float[np.ndarray, "boxes 4"]) -> Boxes:
    """Invert `compute_corner_offsets`, and keep the result inside the photo."""
    corners = to_corners(boxes) + offsets * np.tile(boxes[:, 2:], 2)
    start = corners[:, :2].clip(0, 1 - MIN_BOX_SIDE)
    return from_corners(np.hstack([start, corners[:, 2:].clip(start + MIN_BOX_SIDE, 1)]))


@dataclass(frozen=True, slots=True, eq=False)
class BoxRefiner:
    """Without layers, it leaves the boxes as they are."""

    LAYOUT: ClassVar = Layout(
        "BoxRefiner",
        projections="projections",
        layers="layers",
        box_count="box_count",
        max_overlap="max_overlap",
    )

    projections: Layers
    layers: Layers
    """A perceptron from `compute_context_features` to four corner offsets and the logit of objectness."""
    box_count: int
    max_overlap: float

    def refine_photo(self, photo: Regions) -> RefinedPhoto:
        """Return the best `box_count` moved boxes, best first. Boxes without feature maps stay as given."""
        if not (self.layers and photo.maps):
            return RefinedPhoto(photo, np.zeros(len(photo.boxes), np.float32))
        from sg_retrieval.features.suppression import suppress_overlaps

        outputs = compute_context_features(project_maps(photo.maps, self.projections), photo.boxes)
        for index in range(len(self.layers)):
            outputs = _apply_layer(np.maximum(outputs, 0) if index else outputs, self.layers[str(index)])
        order = np.argsort(-outputs[:, 4], kind="stable")
        boxes = move_boxes(photo.boxes, outputs[:, :4])[order]
        kept = suppress_overlaps(boxes, self.max_overlap, self.box_count)
        regions = Regions(boxes[kept], pool_features(photo.maps, boxes[kept]))
        return RefinedPhoto(regions, log_sigmoid(outputs[order[kept], 4]))
