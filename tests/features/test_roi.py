"""The exported ConvNeXt against timm on a small random checkpoint, and the color histograms."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from sg_retrieval.config.schema import Features
from sg_retrieval.features.backbones import roi
from sg_retrieval.features.backbones.pooling import COLOR_MAP
from sg_retrieval.features.export.sessions import load_session
from sg_retrieval.features.runtime import IMAGENET_NORMALIZATION, _supports_int8

pytestmark = pytest.mark.usefixtures("export_directory")

WHOLE_PHOTO = np.array([[0, 0, 1, 1]], np.float32)


def save_convnext(directory, **overrides):
    """Return the network, and settings that name its checkpoint in `directory`."""
    torch.manual_seed(0)
    arguments = {"depths": [1, 1, 2, 1], "dims": [16, 32, 48, 64]} | overrides
    network = timm.create_model("convnext_tiny", **arguments).eval()
    for name, weight in network.named_parameters():
        # The default initialization has zero biases and gains of 1e-6, which would hide any error in a block.
        is_scale = weight.ndim == 1 and not name.endswith("bias")
        torch.nn.init.normal_(weight, float(is_scale), 0.1)
    timm.models.save_for_hf(network, directory, model_args=arguments, safe_serialization=True)
    return network, Features(
        backbone="roi", model=str(directory), photo_size=96, precision="int8", device="cpu"
    )


@pytest.mark.parametrize("size", [(128, 64), (64, 128)])
@torch.inference_mode()
def test_convnext_matches_timm(tmp_path, photos, size):
    network, settings = save_convnext(tmp_path)
    photo = photos[0].resize(size)
    pixels = (np.asarray(photo) / 255 - IMAGENET_NORMALIZATION.mean) / IMAGENET_NORMALIZATION.std
    stages = network.forward_intermediates(torch.tensor(pixels).float().permute(2, 0, 1)[None], indices=2)[1]
    exact = load_session("convnext", tmp_path, quantized=False).run(None, {"pixels": np.asarray(photo)[None]})
    maps = roi.Backbone(tmp_path, settings).describe(photo, WHOLE_PHOTO).maps
    for index, stage in enumerate(stages):
        expected = torch.nn.functional.layer_norm(stage[0].permute(1, 2, 0), stage.shape[1:2]).numpy()
        np.testing.assert_allclose(exact[index][0], expected, atol=1e-3)
        np.testing.assert_allclose(maps[f"stage {index}"], expected, atol=0.15)


def test_modified_convnext_is_not_exported(tmp_path):
    assert not _supports_int8(save_convnext(tmp_path, act_layer="silu")[1])


def test_color_histograms_match_manual_calculation(tmp_path):
    """A cell is 8 pixels wide, and its bin is 16 * red + 4 * green + blue, for levels of 0 to 3."""
    photo = Image.new("RGB", (128, 64), (255, 0, 85))
    photo.paste((0, 170, 51), (12, 0, 128, 64))
    histograms = (
        roi.Backbone(tmp_path, save_convnext(tmp_path)[1]).describe(photo, WHOLE_PHOTO).maps[COLOR_MAP]
    )
    expected = np.zeros((8, 16, 64))
    expected[:, 0, 49] = 1
    expected[:, 1, [49, 8, 9]] = 0.5, 0.2, 0.3
    expected[:, 2:, [8, 9]] = 0.4, 0.6
    np.testing.assert_allclose(histograms, expected, atol=1e-3)
