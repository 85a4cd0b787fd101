"""Box features pooled from a photo's feature maps. This needs no network, so further boxes are cheap."""

import numpy as np
from jaxtyping import Float, Float16, Float32

from sg_retrieval.core.boxes import Boxes

COLOR_MAP = "colors"
"""The key of the map of color histograms. The other maps come from the network."""
MIN_POOLED_SIDE = 1e-3


def _compute_axis_weights(
    edges: Float[np.ndarray, "boxes bins+1"], cell_count: int
) -> Float32[np.ndarray, "boxes bins cells"]:
    """Return each cell's weight in the mean of the interpolated map between each two `edges`, on one axis."""
    positions = edges.astype(np.float32)[..., None] * cell_count
    offsets = (positions - np.arange(0.5, cell_count, dtype=np.float32)).clip(-1, 1)
    return np.diff(offsets - offsets * abs(offsets) / 2, axis=1) / np.diff(positions, axis=1)


def compute_bin_weights(
    boxes: Boxes, bin_edges: Float[np.ndarray, " bins+1"], height: int, width: int
) -> tuple[Float32[np.ndarray, "boxes bins h"], Float32[np.ndarray, "boxes bins w"]]:
    """Return the weights of a map's rows and columns in each bin. The map is zero outside the photo.

    `bin_edges` are in units of each box, which spans 0 to 1.
    """
    sizes = boxes[:, 2:].clip(min=MIN_POOLED_SIDE)
    rows = _compute_axis_weights(boxes[:, 1:2] + sizes[:, 1:] * bin_edges, height)
    return rows, _compute_axis_weights(boxes[:, :1] + sizes[:, :1] * bin_edges, width)


def align_boxes(
    cells: Float[np.ndarray, "h w channels"], boxes: Boxes
) -> Float32[np.ndarray, "boxes channels"]:
    """RoI align to one bin, in the limit of infinitely many samples, where it is one matrix product."""
    height, width, channels = cells.shape
    rows, columns = (
        weights / weights.sum(axis=2, keepdims=True)
        for weights in compute_bin_weights(boxes, np.array([0, 1]), height, width)
    )
    weights = (rows.swapaxes(1, 2) * columns).reshape(-1, height * width)
    return weights @ cells.reshape(-1, channels).astype(np.float32, copy=False)


def list_network_maps(maps: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Return the network's maps, the finest first."""
    return [maps[name] for name in sorted(maps) if name != COLOR_MAP]


def encode_geometry(boxes: Boxes) -> Float[np.ndarray, "boxes 8"]:
    center, log_size = boxes[:, :2] + boxes[:, 2:] / 2 - 0.5, np.log(boxes[:, 2:].clip(min=0.005))
    return np.hstack([center, center**2, log_size, log_size**2])


def pool_features(maps: dict[str, np.ndarray], boxes: Boxes) -> Float16[np.ndarray, "boxes width"]:
    """Concatenate each box's mean of the network's `maps`, its color histogram and its geometry."""
    means = (align_boxes(cells, boxes) for cells in list_network_maps(maps))
    # A mean over more cells is shorter, so without this the smallest boxes would get the highest scores.
    network_features = [
        mean / (np.sqrt(np.square(mean).mean(axis=1, keepdims=True)) + 1e-6) for mean in means
    ]
    colors = np.sqrt(align_boxes(maps[COLOR_MAP], boxes).clip(min=0))
    return np.hstack([*network_features, colors, encode_geometry(boxes)], dtype=np.float16)
