"""The boxes and features of one photo, and the labeling of boxes against annotations."""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Float16

from sg_retrieval.core.boxes import Boxes, compute_iou_matrix
from sg_retrieval.core.store import Layout


@dataclass(frozen=True, slots=True, eq=False)
class Regions:
    LAYOUT: ClassVar = Layout(
        "Regions", boxes="boxes", features="features", whole_photo="whole_photo", maps="maps"
    )

    boxes: Boxes
    """As fractions of the photo's width and height."""
    features: Float16[np.ndarray, "boxes width"]
    whole_photo: Float16[np.ndarray, " width"] = field(default_factory=lambda: np.zeros(0, np.float16))
    maps: dict[str, Float16[np.ndarray, "h w channels"]] = field(default_factory=dict)
    """The feature maps that `features` were pooled from. Empty for backbones that do not pool."""


FOREGROUND_IOU = 0.5
BACKGROUND_IOU = 0.3


class BoxLabels(NamedTuple):
    matches: Bool[np.ndarray, "boxes objects"]
    background: Bool[np.ndarray, " boxes"]


def label_boxes(boxes: Boxes, annotated: Boxes) -> BoxLabels:
    """Match `boxes` to `annotated` by IoU. Between the thresholds, one is neither a match nor background."""
    overlap = compute_iou_matrix(boxes, annotated)
    return BoxLabels(overlap > FOREGROUND_IOU, (overlap < BACKGROUND_IOU).all(axis=1))
