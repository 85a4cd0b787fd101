"""Box features pooled from one pass of an ImageNet network over the whole photo."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float16, UInt8
from PIL import Image

from sg_retrieval.config.schema import Features
from sg_retrieval.core.boxes import Boxes
from sg_retrieval.features.backbones.pooling import COLOR_MAP, pool_features
from sg_retrieval.features.export.sessions import load_session
from sg_retrieval.features.regions import Regions
from sg_retrieval.features.runtime import Normalization, Runtime

STRIDE = 32
MAX_SIDE_RATIO = 3
"""The longest side as a multiple of `photo_size`, which bounds the cost of a panorama."""
IMAGENET_SIDE = 224
"""A small photo is enlarged only to the size that the network was trained on."""
COLOR_LEVELS = 4

type Pixels = UInt8[np.ndarray, "h w 3"]
type Maps = list[Float16[np.ndarray, "h w channels"]]
"""A network's last two feature maps. Normalizing each cell keeps the few cells with huge activations from
dominating a box's mean."""


def _compute_color_histograms(photo: Image.Image) -> Float16[np.ndarray, "h w colors"]:
    """Return a soft RGB histogram per 8 by 8 pixels: attributes need color, which the network ignores."""
    levels = np.asarray(photo.reduce(4), np.float32) / 255 * (COLOR_LEVELS - 1)
    height, width = len(levels) // 2, levels.shape[1] // 2
    # The last axis holds the 2 by 2 samples of a cell.
    cells = levels.reshape(height, 2, width, 2, 3).transpose(4, 0, 2, 1, 3).reshape(3, height, width, 1, 4)
    red, green, blue = (1 - abs(cells - np.arange(COLOR_LEVELS, dtype=np.float32)[:, None])).clip(min=0)
    pairs = (red[:, :, :, None] * green[:, :, None]).reshape(height, width, -1, 4)
    return (pairs @ blue.mT / 4).reshape(height, width, -1).astype(np.float16)


class OnnxNetwork:
    """A ConvNeXt in int8 on the CPU, with one thread per photo."""

    def __init__(self, directory: Path) -> None:
        self._session = load_session("convnext", directory, quantized=True)

    def compute_maps(self, pixels: Pixels) -> Maps:
        return [stage[0].astype(np.float16) for stage in self._session.run(None, {"pixels": pixels[None]})]


class TorchNetwork:
    """Any timm network with feature maps, on any device."""

    def __init__(self, directory: Path, runtime: Runtime) -> None:
        import timm.data
        import torch

        from sg_retrieval.features.backbones.torch_runner import TorchRunner

        network = timm.create_model(
            f"local-dir:{directory}", pretrained=True, features_only=True, out_indices=(-2, -1)
        )
        data_config = timm.data.resolve_model_data_config(network)
        self._normalization = Normalization(data_config["mean"], data_config["std"])
        self._runner = TorchRunner(runtime)
        self._network = self._runner.prepare_network(network).to(memory_format=torch.channels_last)
        self._run_one = self._runner.wrap_batch_function(self.compute_batch)

    def compute_batch(self, images: Sequence[Pixels]) -> list[Maps]:
        """`images` have one size."""
        import torch

        stages = self._network(
            self._runner.normalize_pixels(images, self._normalization).to(self._runner.dtype)
        )
        maps = [
            torch.nn.functional.layer_norm(stage.permute(0, 2, 3, 1), stage.shape[1:2]).half().cpu().numpy()
            for stage in stages
        ]
        return [[stage[row] for stage in maps] for row in range(len(images))]

    def compute_maps(self, pixels: Pixels) -> Maps:
        return self._run_one(pixels, pixels.shape)


class Backbone:
    def __init__(self, directory: Path, settings: Features) -> None:
        self.min_side, runtime = settings.photo_size, Runtime.from_settings(settings)
        self.network = (
            OnnxNetwork(directory) if runtime.precision == "int8" else TorchNetwork(directory, runtime)
        )

    def _resize_photo(self, photo: Image.Image) -> Image.Image:
        extent = max((photo.width * photo.height) ** 0.5, max(photo.size) / MAX_SIDE_RATIO)
        scale = min(self.min_side, max(extent, IMAGENET_SIDE)) / extent
        width, height = (STRIDE * max(1, round(side * scale / STRIDE)) for side in photo.size)
        return photo.resize((width, height), Image.Resampling.BICUBIC)

    def describe(self, photo: Image.Image, boxes: Boxes) -> Regions:
        photo = self._resize_photo(photo)
        stages = self.network.compute_maps(np.asarray(photo))
        maps = {f"stage {index}": stage for index, stage in enumerate(stages)}
        maps[COLOR_MAP] = _compute_color_histograms(photo)
        return Regions(boxes, pool_features(maps, boxes), maps=maps)
