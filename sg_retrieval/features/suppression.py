"""Greedy non-maximum suppression."""

import numpy as np

from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.jit import jit


@jit
def suppress_overlaps(boxes: Boxes, max_overlap: float, limit: int) -> np.ndarray:
    """Return the indices of up to `limit` boxes with no IoU with an earlier kept box above `max_overlap`."""
    kept = np.empty(min(limit, len(boxes)), np.int64)
    count = 0
    for index in range(len(boxes)):
        if count == len(kept):
            break
        x, y, width, height = boxes[index]
        for other in kept[:count]:
            overlap_width = min(x + width, boxes[other, 0] + boxes[other, 2]) - max(x, boxes[other, 0])
            overlap_height = min(y + height, boxes[other, 1] + boxes[other, 3]) - max(y, boxes[other, 1])
            intersection = max(overlap_width, 0) * max(overlap_height, 0)
            if intersection > max_overlap * (
                width * height + boxes[other, 2] * boxes[other, 3] - intersection
            ):
                break
        else:
            kept[count] = index
            count += 1
    return kept[:count]
