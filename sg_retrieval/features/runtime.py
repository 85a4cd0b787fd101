"""Selection of the device and the precision in which networks run.

This module imports PyTorch only on a machine that may have a GPU, because cache keys depend on it.
"""

import json
import logging
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sg_retrieval.config.schema import Features
from sg_retrieval.core.errors import InputError

GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvmap")
"""NVIDIA, AMD, WSL and Jetson."""
CPU_INFO_FILE = Path("/proc/cpuinfo")
INT8_ARCHITECTURES = {f"convnext_{size}" for size in ("tiny", "small", "base", "large", "xlarge")}
"""The timm networks that `export.convnext` builds."""

log = logging.getLogger(__name__)


class Normalization(NamedTuple):
    """A network's input is `(rgb / 255 - mean) / std`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


IMAGENET_NORMALIZATION = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CLIP_NORMALIZATION = Normalization((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
SIGLIP_NORMALIZATION = Normalization((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


def _may_have_gpu() -> bool:
    return sys.platform != "linux" or any(Path(name).exists() for name in GPU_DEVICE_FILES)


def _probe_device(device: str) -> str | None:
    """Run one kernel on `device`, and return the error message if that fails.

    PyTorch reports a GPU as available even if it was built without kernels for that architecture.
    """
    import torch

    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises AssertionError.
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


@cache
def _detect_device() -> str:
    if not _may_have_gpu():
        return "cpu"
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type not in {"cuda", "mps"}:
        return "cpu"
    if message := _probe_device(accelerator.type):
        log.warning("Using the CPU, because PyTorch cannot run on %s: %s", accelerator.type, message)
        return "cpu"
    return accelerator.type


def resolve_device(device: str) -> str:
    """Return the PyTorch device for the setting `device`. Raise `InputError` if it names an unusable GPU."""
    if device == "auto":
        return _detect_device()
    if device != "cpu" and (message := _probe_device(device)):
        raise InputError(
            f"The device is {device}, but PyTorch cannot run on it ({message}). Use auto or cpu."
        )
    return device


def _has_native_bfloat16() -> bool:
    return CPU_INFO_FILE.exists() and "avx512_bf16" in CPU_INFO_FILE.read_text()


def _get_architecture(model: str) -> str | None:
    """Return the timm architecture of a Hub name or a directory, without downloading anything."""
    if not Path(model).exists():
        return model.removeprefix("timm/").partition(".")[0] if model.startswith("timm/") else None
    with suppress(OSError, ValueError, KeyError, AttributeError):  # Loading the model reports the cause.
        config = json.loads(Path(model, "config.json").read_bytes())
        # Other arguments can change the normalization, the activation or the strides.
        if set(config.get("model_args") or ()) <= {"depths", "dims", "global_pool", "num_classes"}:
            return config["architecture"]
    return None


def _supports_int8(settings: Features) -> bool:
    if settings.backbone == "roi":
        return _get_architecture(settings.model) in INT8_ARCHITECTURES
    return settings.backbone == "owlvit"


def resolve_precision(settings: Features) -> str:
    """Return `settings.precision`, with `auto` replaced by the fastest precision for the device and backbone.

    A GPU that `settings.device` names is not probed, so this also works on a cluster's login node.
    """
    if settings.precision == "int8" and not (_supports_int8(settings) and settings.device in {"auto", "cpu"}):
        raise InputError(
            "features.precision is int8, which needs the owlvit backbone on the CPU, or roi with timm's "
            f"convnext_tiny to convnext_xlarge. The backbone is {settings.backbone}, the model is "
            f"{settings.model} and the device is {settings.device}. Use auto or float32."
        )
    if settings.precision != "auto":
        return settings.precision
    if (_detect_device() if settings.device == "auto" else settings.device) != "cpu":
        return "float16"
    if settings.backbone != "owlvit" and _has_native_bfloat16():
        return "bfloat16"
    return "int8" if _supports_int8(settings) else "float32"


class Runtime(NamedTuple):
    """A device and a precision, neither of which is `auto`."""

    device: str
    precision: str

    @classmethod
    def from_settings(cls, settings: Features) -> Runtime:
        precision = resolve_precision(settings)
        return cls("cpu" if precision == "int8" else resolve_device(settings.device), precision)
