"""ONNX Runtime sessions for the exported networks, each of which is exported once per machine."""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
)
from platformdirs import user_cache_path
from safetensors import SafetensorError

from sg_retrieval.core import store
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import compute_digest, compute_file_digest

if TYPE_CHECKING:
    import onnx

EXPORTER_FILES = ("graph.py", "networks.py", "convnext.py")
WEIGHTS_FILE = "model.safetensors"
LOAD_ERRORS = (OSError, ValueError, Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile)

log = logging.getLogger(__name__)


def get_export_directory() -> Path:
    return user_cache_path("sg-retrieval") / "onnx"


def get_export_path(network: str, directory: Path, quantized: bool, **options: int) -> Path:
    """Return the cache file of `network`, named by the checkpoint's metadata and the exporter's source."""
    try:
        files = [(directory / name).resolve(strict=True) for name in (WEIGHTS_FILE, "config.json")]
    except OSError as error:
        raise InputError(
            f"Model directory {directory} needs {WEIGHTS_FILE} and config.json ({error.strerror}). "
            "Download the model again."
        ) from error
    identity = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    name = f"{network}-{'int8' if quantized else 'float32'}-{compute_digest([identity, options])}"
    version = compute_digest([compute_file_digest(Path(__file__).with_name(file)) for file in EXPORTER_FILES])
    return get_export_directory() / name / f"{version}.onnx"


def _export_network(network: str, directory: Path, quantized: bool, **options: int) -> onnx.ModelProto:
    from sg_retrieval.features.export.networks import BUILDERS

    log.info("Converting %s to ONNX. This happens once, and takes a few seconds.", network)
    try:
        return BUILDERS[network](directory, quantized, **options)
    except (KeyError, SafetensorError) as error:
        raise InputError(
            f"Model directory {directory} does not hold the {network} network ({error!r}). "
            "The detector must be an OWL-ViT model and the whole-photo model a SigLIP model. "
            "A ConvNeXt must be in timm's format."
        ) from error


def _compute_checksum(path: Path) -> list[int]:
    """Return the size of `path`, the sum of its 64-bit words and the remaining bytes.

    Zeroed or flipped bytes change the sum. It runs at the speed of memory, and every search computes it.
    """
    content = np.memmap(path, mode="r")
    words, remainder = np.split(content, [len(content) // 8 * 8])
    return [len(content), int(words.view("<u8").sum()), *remainder.tolist()]


def _build_record(path: Path) -> dict[str, object]:
    """Return the record of the export `path`, with the checksums of its graph and its weights."""
    checksums = [_compute_checksum(file) for file in (path, path.with_suffix(".data"))]
    return {"format_version": store.FORMAT_VERSION, "checksums": checksums}


def _save_model(model: onnx.ModelProto, path: Path) -> None:
    """Write the weights to a separate file, which ONNX Runtime memory-maps, then `path` and its record."""
    import onnx

    # This removes other releases' exports and the partial files of killed processes.
    for stale_path in path.parent.glob("*.*"):
        stale_path.unlink()
    data_path = path.with_suffix(".data")
    with store.write_atomically(path, durable=True) as temporary_path:
        onnx.save_model(model, temporary_path, save_as_external_data=True, location=data_path.name)
        with data_path.open("r+b") as file:
            os.fsync(file.fileno())
    store.write_text(path.with_suffix(".json"), json.dumps(_build_record(path)))


def _create_session(network: str, model: Path | bytes, thread_count: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Optimization gives convolutions a faster layout. For the transformers, it would only slow the loading.
    if network != "convnext":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Idle threads otherwise keep spinning, and compete with the solver that runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def load_session(
    network: str, directory: Path, quantized: bool, thread_count: int = 1, **options: int
) -> onnxruntime.InferenceSession:
    """Return a session of `network`, a key of `networks.BUILDERS`, for the checkpoint in `directory`.

    A missing or damaged cache file is exported again. Threads may run the session concurrently.
    """
    path = get_export_path(network, directory, quantized, **options)

    def load_cached_session() -> onnxruntime.InferenceSession | None:
        with suppress(*LOAD_ERRORS):
            if json.loads(path.with_suffix(".json").read_bytes()) == _build_record(path):
                return _create_session(network, path, thread_count)
        return None

    if session := load_cached_session():
        return session
    from filelock import FileLock

    try:
        with FileLock(path.with_name("lock")):
            if session := load_cached_session():
                return session
            _save_model(_export_network(network, directory, quantized, **options), path)
    except OSError as error:
        log.warning("Cannot write %s (%s), so each run converts the network again.", path, error.strerror)
        model = _export_network(network, directory, quantized, **options)
        return _create_session(network, model.SerializeToString(), thread_count)
    return _create_session(network, path, thread_count)
