"""OWL-ViT's own boxes, with features that text can be matched to, and SigLIP's embedding of the whole photo.

A box's features are its state times a gain, the gain, and a shift. OWL-ViT's logit for any text is linear in
them, so it adds to a linear classifier.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, UInt8
from PIL import Image

from sg_retrieval.config.schema import Features
from sg_retrieval.core.boxes import from_corners
from sg_retrieval.features.export.sessions import load_session
from sg_retrieval.features.regions import Regions
from sg_retrieval.features.runtime import CLIP_NORMALIZATION, SIGLIP_NORMALIZATION, Runtime

MIN_BOX_SIDE = 1e-3


class Inputs(NamedTuple):
    detector: UInt8[np.ndarray, "size size 3"]
    whole_photo: UInt8[np.ndarray, "whole_photo_size whole_photo_size 3"]


class Outputs(NamedTuple):
    boxes: Float32[np.ndarray, "patches 4"]
    """Center and size."""
    features: Float32[np.ndarray, "patches width"]
    whole_photo: Float32[np.ndarray, " whole_photo_width"]


class OnnxNetworks:
    """Both networks on the CPU, in int8 or float32, with one thread per photo."""

    def __init__(self, detector: Path, whole_photo: Path, size: int, runtime: Runtime) -> None:
        quantized = runtime.precision == "int8"
        self._detector = load_session("owlvit_image", detector, quantized, image_size=size)
        self._siglip = load_session("siglip_image", whole_photo, quantized)
        self.whole_photo_size: int = self._siglip.get_inputs()[0].shape[0]

    def compute_outputs(self, inputs: Inputs) -> Outputs:
        # Pixels beyond the last whole patch are ignored, as by a strided convolution.
        size = self._detector.get_inputs()[0].shape[0]
        boxes, features = self._detector.run(None, {"pixels": inputs.detector[:size, :size]})
        (embedding,) = self._siglip.run(None, {"pixels": inputs.whole_photo})
        return Outputs(boxes[0], features[0], embedding.ravel())


class TorchNetworks:
    """Both networks in PyTorch, for GPUs and for 16-bit precisions."""

    def __init__(self, detector: Path, whole_photo: Path, size: int, runtime: Runtime) -> None:
        import transformers

        from sg_retrieval.features.backbones.torch_runner import TorchRunner

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._runner = TorchRunner(runtime)
        self._detector = transformers.OwlViTForObjectDetection.from_pretrained(detector)
        del self._detector.owlvit.text_model
        # The heads stay in float32, since a box's edge needs more than 8 bits.
        self._detector.eval().requires_grad_(False).to(runtime.device)
        self._encoder = self._runner.prepare_network(self._detector.owlvit.vision_model)
        self._siglip = self._runner.prepare_network(
            transformers.SiglipVisionModel.from_pretrained(whole_photo)
        )
        self._is_resized = size != self._encoder.config.image_size
        self._run_one = self._runner.wrap_batch_function(self.compute_batch)
        self.whole_photo_size = int(self._siglip.config.image_size)  # type: ignore[arg-type]

    def compute_batch(self, batch: Sequence[Inputs]) -> list[Outputs]:
        import torch

        runner, detector, head = self._runner, self._detector, self._detector.class_head
        pixels = runner.normalize_pixels([inputs.detector for inputs in batch], CLIP_NORMALIZATION)
        thumbnails = runner.normalize_pixels([inputs.whole_photo for inputs in batch], SIGLIP_NORMALIZATION)
        tokens = self._encoder(pixels.to(runner.dtype), interpolate_pos_encoding=self._is_resized)[0]
        tokens = self._encoder.post_layernorm(tokens).float()
        states = detector.layer_norm(tokens[:, 1:] * tokens[:, :1])
        grid = states.unflatten(1, (math.isqrt(states.shape[1]), -1))
        scale = head.elu(head.logit_scale(states)) + 1
        gain = scale / head.dense0(states).norm(dim=-1, keepdim=True)
        outputs = (
            detector.box_predictor(states, grid, self._is_resized),
            torch.cat([states * gain, gain, head.logit_shift(states) * scale], dim=-1),
            torch.nn.functional.normalize(self._siglip(thumbnails.to(runner.dtype)).pooler_output.float()),
        )
        return list(map(Outputs, *(output.cpu().numpy() for output in outputs), strict=True))

    def compute_outputs(self, inputs: Inputs) -> Outputs:
        return self._run_one(inputs, None)


class Backbone:
    def __init__(self, detector: Path, whole_photo: Path, settings: Features) -> None:
        runtime = Runtime.from_settings(settings)
        uses_onnx = runtime.device == "cpu" and runtime.precision in {"int8", "float32"}
        self.min_side = settings.photo_size
        self.networks = (OnnxNetworks if uses_onnx else TorchNetworks)(
            detector, whole_photo, self.min_side, runtime
        )

    def describe(self, photo: Image.Image, boxes: None = None) -> Regions:
        square = photo.resize((self.min_side,) * 2, Image.Resampling.BICUBIC)
        thumbnail = square.resize((self.networks.whole_photo_size,) * 2, Image.Resampling.BICUBIC)
        outputs = self.networks.compute_outputs(Inputs(np.asarray(square), np.asarray(thumbnail)))
        centers, sizes = np.hsplit(outputs.boxes, 2)
        clipped = from_corners(np.hstack([centers - sizes / 2, centers + sizes / 2]).clip(0, 1))
        return Regions(
            np.hstack([clipped[:, :2], np.maximum(clipped[:, 2:], MIN_BOX_SIDE)]),
            outputs.features.astype(np.float16),
            outputs.whole_photo.astype(np.float16),
        )
