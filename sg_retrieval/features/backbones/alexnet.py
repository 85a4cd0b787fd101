"""R-CNN features: AlexNet's fc7 on each box, warped to a square.

The Snakefile imports this module for its stage, so PyTorch is imported only inside functions.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, Float16, UInt8
from PIL import Image

from sg_retrieval.config.schema import Features
from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes, to_corners
from sg_retrieval.core.errors import InputError
from sg_retrieval.features.regions import Regions
from sg_retrieval.features.runtime import IMAGENET_NORMALIZATION, Runtime

if TYPE_CHECKING:
    import torch

    from sg_retrieval.features.backbones.torch_runner import TorchRunner

FC7_WIDTH = 4096
CONTEXT_PIXELS = 16
CPU_CROP_BATCH_SIZE = 128
GPU_CROP_BATCH_SIZE = 512
MAX_SIDE = 2048
"""A larger photo is reduced first, since a warp reads every pixel of its box."""


def _create_network() -> torch.nn.Module:
    """Return AlexNet without its last layer, so that its output is fc7."""
    import torchvision

    network = torchvision.models.alexnet()
    network.classifier = network.classifier[:-1]
    return network


def load_pretrained_network(source: str) -> torch.nn.Module:
    """`source` is "torchvision", "random" (for trying the workflow), or a file of torchvision's weights."""
    import torch
    from torchvision.models import AlexNet_Weights

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = _create_network()
        if source == "random":
            for weight in network.parameters():
                if weight.ndim > 1:
                    torch.nn.init.kaiming_normal_(weight)
            return network
    try:
        if source == "torchvision":
            weights = AlexNet_Weights.IMAGENET1K_V1.get_state_dict(check_hash=True, weights_only=True)
        else:
            weights = torch.load(source, weights_only=True)
        network.load_state_dict({name: weights[name] for name in network.state_dict()})
    except Exception as error:
        raise InputError(
            f"AlexNet's weights could not be loaded from {source} ({error}). Download "
            f"{AlexNet_Weights.IMAGENET1K_V1.url} and name the file in features.model."
        ) from error
    return network


def save_network(path: store.PathLike, network: torch.nn.Module) -> None:
    store.write_hdf5(
        path, "AlexNet", **{name: value.cpu().numpy() for name, value in network.state_dict().items()}
    )


def load_network(path: store.PathLike) -> torch.nn.Module:
    import torch

    with torch.device("meta"):
        network = _create_network()
    weights = {name: torch.from_numpy(value) for name, value in store.read_hdf5(path, "AlexNet").items()}
    network.load_state_dict(weights, assign=True)
    return network


class PhotoBoxes(NamedTuple):
    pixels: UInt8[np.ndarray, "h w 3"]
    boxes: Boxes

    @classmethod
    def from_photo(cls, photo: Image.Image, boxes: Boxes) -> PhotoBoxes:
        return cls(np.asarray(photo.reduce(math.ceil(max(photo.size) / MAX_SIDE))), boxes)


def warp_boxes(
    pixels: Float[torch.Tensor, "1 3 h w"], boxes: Boxes, size: int
) -> Float[torch.Tensor, "boxes 3 size size"]:
    """Resize each of `boxes`, with a margin of `CONTEXT_PIXELS`, to a square.

    Outside the photo the result is 0, which in normalized `pixels` is the mean color that R-CNN pads with.
    """
    import torchvision

    margin = boxes[:, 2:] * CONTEXT_PIXELS / (size - 2 * CONTEXT_PIXELS)
    corners = (to_corners(boxes) + np.hstack([-margin, margin])) * np.tile(pixels.shape[:1:-1], 2)
    return torchvision.ops.roi_align(
        pixels, [pixels.new_tensor(corners.astype(np.float32))], size, aligned=True
    )


def upload_pixels(photo: PhotoBoxes, runner: TorchRunner) -> Float[torch.Tensor, "1 3 h w"]:
    return runner.normalize_pixels([photo.pixels], IMAGENET_NORMALIZATION).contiguous()


class Backbone:
    min_side = None

    def __init__(self, weights: Path, settings: Features) -> None:
        from sg_retrieval.features.backbones.torch_runner import TorchRunner

        self._size = settings.photo_size
        self._runner = TorchRunner(Runtime.from_settings(settings))
        self._network = self._runner.prepare_network(load_network(weights))
        self._crop_batch_size = CPU_CROP_BATCH_SIZE if self._runner.device == "cpu" else GPU_CROP_BATCH_SIZE
        # The crops of one photo already fill a GPU.
        self._compute_features = self._runner.wrap_batch_function(self._compute_batch, max_batch_size=1)

    def _compute_batch(self, photos: Sequence[PhotoBoxes]) -> list[Float16[np.ndarray, "boxes 4096"]]:
        (photo,) = photos
        features = np.empty((len(photo.boxes), FC7_WIDTH), np.float16)
        pixels = upload_pixels(photo, self._runner)
        for start in range(0, len(photo.boxes), self._crop_batch_size):
            rows = slice(start, start + self._crop_batch_size)
            crops = warp_boxes(pixels, photo.boxes[rows], self._size).to(self._runner.dtype)
            features[rows] = self._network(crops).half().cpu().numpy()
        return [features]

    def describe(self, photo: Image.Image, boxes: Boxes) -> Regions:
        return Regions(boxes, self._compute_features(PhotoBoxes.from_photo(photo, boxes), None))


def fetch_alexnet(source: str, output: str) -> None:
    save_network(output, load_pretrained_network(source))
