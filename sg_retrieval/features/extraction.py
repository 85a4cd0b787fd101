"""Feature extraction: the stages, and the backbones that all threads of a process share."""

import importlib
import threading
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from sg_retrieval.config.schema import Features
from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.errors import InputError
from sg_retrieval.features.backbones.pooling import pool_features
from sg_retrieval.features.hub import get_model_path
from sg_retrieval.features.regions import Regions

if TYPE_CHECKING:
    from PIL import Image

_load_lock = threading.Lock()


class Backbone(Protocol):
    min_side: int | None
    """A photo may be decoded at reduced size, down to this many pixels on each side."""

    def describe(self, photo: Image.Image, boxes: Boxes | None) -> Regions:
        """Return the features of `boxes`, or of a detector's own boxes. This must be thread-safe."""


def get_backbone_module(settings: Features) -> str:
    """Backbones are imported by name, so that editing one keeps the cache keys of the others."""
    return f"sg_retrieval.features.backbones.{settings.backbone}"


# Enough for one fine-tuned network per fold, whose jobs run in any order.
@lru_cache(maxsize=6)
def _load_backbone(weights: tuple[Path, ...], settings: Features) -> Backbone:
    return importlib.import_module(get_backbone_module(settings)).Backbone(*weights, settings)


def get_shared_backbone(weights: tuple[Path, ...], settings: Features) -> Backbone:
    with _load_lock:
        return _load_backbone(weights, settings)


def _compute_regions(models: list[str], photo: Path, boxes: Boxes | None, settings: Features) -> Regions:
    # A search imports this module, and should not wait for the image codecs.
    from sg_retrieval.core.photos import open_photo

    backbone = get_shared_backbone(tuple(map(get_model_path, models)), settings)
    regions = backbone.describe(open_photo(photo, backbone.min_side), boxes)
    if not all(np.isfinite(values).all() for values in (regions.features, regions.whole_photo)):
        raise InputError(
            f"{photo}: the features of {settings.model} are not finite, probably from a 16-bit overflow. "
            "Set features.precision to float32."
        )
    return regions


def extract_features(
    models: list[str], proposals: list[str], photo: Path, settings: Features, output: str
) -> None:
    """Write the `Regions` of `photo`. `proposals` has one file, or none if the backbone is a detector."""
    boxes = store.read_hdf5(proposals[0], "proposals")["boxes"] if proposals else None
    store.save_record(output, _compute_regions(models, photo, boxes, settings))


def extract_box_features(
    models: list[str], regions: str, photo: Path, boxes: Boxes, settings: Features, output: str
) -> None:
    """Write the features of further `boxes`. `regions` is the output of `extract_features` for `photo`."""
    maps = store.load_field(regions, Regions, "maps")
    features = (
        pool_features(maps, boxes) if maps else _compute_regions(models, photo, boxes, settings).features
    )
    store.save_record(output, Regions(boxes, features))
