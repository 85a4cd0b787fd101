"""Each backbone, fine-tuning and indexing on a device, timed and compared with float32 on the CPU.

The networks have their real sizes and random weights, and the photos are generated, so nothing is downloaded.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image

from benchmarks.measure import print_measurement, time_calls
from benchmarks.networks import PlainLoop, time_indexing
from sg_retrieval.config.schema import Features, FineTuning
from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.photos import open_photo
from sg_retrieval.features.backbones import alexnet
from sg_retrieval.features.backbones.fine_tuning import PhotoWindows, TrainingPhotos, fine_tune_network
from sg_retrieval.features.extraction import get_shared_backbone
from sg_retrieval.features.regions import Regions
from sg_retrieval.features.runtime import resolve_precision
from sg_retrieval.search.model import NETWORK_FILES

PHOTO_SIZES = {"owlvit": 768, "roi": 448, "alexnet": 227}
ROI_MODEL = "convnext_tiny.fb_in22k"
PHOTO_SHAPES = (1024, 768), (1024, 683), (768, 1024), (683, 1024)
COMPARED_PHOTO_COUNT = 4


def generate_photos(directory: Path, count: int) -> list[Path]:
    rng, paths = np.random.default_rng(0), [directory / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        pixels = rng.integers(0, 256, (48, 64, 3), np.uint8)
        Image.fromarray(pixels).resize(PHOTO_SHAPES[number % len(PHOTO_SHAPES)]).save(path)
    return paths


def generate_boxes(count: int) -> Boxes:
    rng = np.random.default_rng(0)
    sizes = rng.uniform(0.1, 0.9, (count, 2)) ** 2
    return np.hstack([rng.random((count, 2)) * (1 - sizes), sizes]).astype(np.float32)


def save_random_networks(backbone: str, directory: Path) -> tuple[Path, ...]:
    torch.manual_seed(0)
    path = directory / backbone
    if backbone == "alexnet":
        alexnet.fetch_alexnet("random", str(path))
        return (path,)
    if backbone == "roi":
        network = timm.create_model(ROI_MODEL, ls_init_value=0.5)
        timm.models.save_for_hf(network, path, safe_serialization=True)
        return (path,)
    detector = transformers.OwlViTForObjectDetection(transformers.OwlViTConfig())
    for name, weight in detector.named_parameters():
        # The default initialization saturates the box head.
        if "_head" in name:
            torch.nn.init.normal_(weight, std=0.02)
    parts = (
        (detector, transformers.OwlViTImageProcessor()),
        (transformers.SiglipModel(transformers.SiglipConfig()), transformers.SiglipImageProcessor()),
    )
    for (network, processor), (name, file_names) in zip(parts, NETWORK_FILES.items(), strict=True):
        network.save_pretrained(directory / name)
        processor.save_pretrained(directory / name)
        # Indexing requires the tokenizers' files, and does not read them.
        for file_name in file_names:
            (directory / name / file_name).touch()
    return tuple(directory / name for name in NETWORK_FILES)


def create_settings(backbone: str, device: str, precision: str) -> Features:
    size, model = PHOTO_SIZES[backbone], f"timm/{ROI_MODEL}" if backbone == "roi" else ""
    return Features(backbone=backbone, model=model, photo_size=size, device=device, precision=precision)


def describe_photos(
    weights: tuple[Path, ...], settings: Features, paths: list[Path], boxes: Boxes
) -> list[Regions]:
    """Decode and describe `paths` with one thread a core, as the workflow's jobs do."""
    backbone = get_shared_backbone(weights, settings)
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        return list(
            pool.map(lambda path: backbone.describe(open_photo(path, backbone.min_side), boxes), paths)
        )


def format_errors(actual: list[Regions], expected: list[Regions]) -> str:
    """Return the norm of each field's difference, relative to the field's norm."""
    errors = []
    for name in ("boxes", "features", "whole_photo"):
        first, second = (
            np.array([getattr(part, name) for part in side], float) for side in (actual, expected)
        )
        if second.size:
            errors.append(f"{name} {np.linalg.norm(first - second) / np.linalg.norm(second):.1e}")
    return ", ".join(errors)


def measure_backbone(
    name: str, weights: tuple[Path, ...], device: str, paths: list[Path], boxes: Boxes
) -> None:
    compared = paths[:COMPARED_PHOTO_COUNT]
    expected = describe_photos(weights, create_settings(name, "cpu", "float32"), compared, boxes)
    for precision in dict.fromkeys(["float32", resolve_precision(create_settings(name, device, "auto"))]):
        settings, label = create_settings(name, device, precision), f"{name}, {device}, {precision}"
        actual = describe_photos(weights, settings, paths, boxes)[:COMPARED_PHOTO_COUNT]
        print_measurement(f"{label}, relative error", format_errors(actual, expected))
        start = time.perf_counter()
        describe_photos(weights, settings, paths, boxes)
        print_measurement(label, f"{1000 * (time.perf_counter() - start) / len(paths):.1f} ms a photo")


def measure_fine_tuning(weights: Path, device: str, paths: list[Path], boxes: Boxes, steps: int) -> None:
    classes, checkpoint_path = np.arange(len(boxes)) % 5, weights.with_suffix(".checkpoint")
    photos = TrainingPhotos(len(paths), 5, lambda index: PhotoWindows(paths[index], boxes, classes))

    def fine_tune(target: str, step_count: int) -> list[float]:
        network = alexnet.load_network(weights)
        # Each device draws its own dropout masks.
        network.classifier[0].p = network.classifier[3].p = 0
        settings = FineTuning(steps=step_count, foreground=32, background=96, learning_rate=0.001)
        features = create_settings("alexnet", target, "auto")
        checkpoint_path.unlink(missing_ok=True)
        return fine_tune_network(network, photos, features, settings, 0, checkpoint_path)

    for target in dict.fromkeys(["cpu", device]):
        print_measurement(f"Fine-tuning, {target}, first losses", np.round(fine_tune(target, 3), 4))
    (elapsed,) = time_calls(lambda count: fine_tune(device, count), [steps])
    print_measurement(f"Fine-tuning, {device}, {steps} steps", f"{1000 * elapsed / steps:.1f} ms a step")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.devices", description=__doc__)
    parser.add_argument("--device", required=True, help="cuda, mps or cpu")
    parser.add_argument("--photos", type=int, default=400, help="also the number of fine-tuning steps")
    parser.add_argument("--boxes", type=int, default=650, help="the number of proposals in each photo")
    parser.add_argument("--backbones", nargs="+", choices=PHOTO_SIZES, default=list(PHOTO_SIZES))
    arguments = parser.parse_args()
    device, boxes = arguments.device, generate_boxes(arguments.boxes)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as directory:
        paths = generate_photos(Path(directory), arguments.photos)
        for name in arguments.backbones:
            weights = save_random_networks(name, Path(directory))
            measure_backbone(name, weights, device, paths, boxes)
            if name == "owlvit":
                time_indexing(paths, PlainLoop(*weights, device), weights)
            if name == "alexnet":
                measure_fine_tuning(*weights, device, paths, boxes, arguments.photos)


if __name__ == "__main__":
    main()
