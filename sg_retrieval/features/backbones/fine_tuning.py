"""R-CNN's fine-tuning of AlexNet on the training photos' windows."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from sg_retrieval.config.schema import Features, FineTuning
from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes, compute_iou_matrix
from sg_retrieval.core.hashing import derive_seed
from sg_retrieval.core.photos import open_photo
from sg_retrieval.datasets.annotation_reader import AnnotationReader
from sg_retrieval.datasets.splits import TRAIN
from sg_retrieval.features.backbones.alexnet import (
    FC7_WIDTH,
    PhotoBoxes,
    load_network,
    save_network,
    upload_pixels,
    warp_boxes,
)
from sg_retrieval.features.regions import FOREGROUND_IOU, label_boxes
from sg_retrieval.features.runtime import Runtime, resolve_device

if TYPE_CHECKING:
    import torch

BACKGROUND = 0
PHOTOS_PER_BATCH = 8
MAX_DECODER_COUNT = 12
CHECKPOINT_INTERVAL = 120.0
"""Seconds of training between checkpoints."""
CHECKPOINT_KIND = "fine-tuning checkpoint"


@dataclass(frozen=True, slots=True, eq=False)
class PhotoWindows:
    path: Path
    boxes: Boxes
    classes: Int[np.ndarray, " boxes"]
    """BACKGROUND, or an object's class counted from 1."""


def label_windows(path: Path, proposals: Boxes, annotated: Boxes, classes: np.ndarray) -> PhotoWindows:
    """Label `annotated` and `proposals`. `classes` counts from 0, and is -1 outside the vocabulary."""
    boxes = np.concatenate([annotated, proposals])
    labels = np.where(label_boxes(boxes, annotated).background, BACKGROUND, -1)
    if (in_vocabulary := classes >= 0).any():
        overlap = compute_iou_matrix(boxes, annotated[in_vocabulary])
        labels = np.where(
            overlap.max(axis=1) > FOREGROUND_IOU, classes[in_vocabulary][overlap.argmax(axis=1)] + 1, labels
        )
    return PhotoWindows(path, boxes[labels >= 0], labels[labels >= 0])


@dataclass(frozen=True, slots=True)
class TrainingPhotos:
    """The photos to train on. Only those of the current batches are in memory."""

    photo_count: int
    class_count: int
    """Including BACKGROUND."""
    load_windows: Callable[[int], PhotoWindows]


def sample_batch(
    photos: TrainingPhotos, settings: FineTuning, rng: np.random.Generator
) -> list[PhotoWindows]:
    """Sample foreground and background windows from `PHOTOS_PER_BATCH` photos, which limits the decoding."""
    candidates = (photos.load_windows(index) for index in rng.permutation(photos.photo_count))
    sampled_photos = list(islice((photo for photo in candidates if len(photo.boxes)), PHOTOS_PER_BATCH))
    photo_indices = np.repeat(np.arange(len(sampled_photos)), [len(photo.boxes) for photo in sampled_photos])
    boxes = np.concatenate([photo.boxes for photo in sampled_photos])
    classes = np.concatenate([photo.classes for photo in sampled_photos])
    pools = [(classes != BACKGROUND, settings.foreground), (classes == BACKGROUND, settings.background)]
    sampled_rows = np.concatenate(
        [
            rng.choice(np.flatnonzero(pool), count, replace=pool.sum() < count)
            for pool, count in pools
            if pool.any()
        ]
    )
    by_photo = [
        (photo, sampled_rows[photo_indices[sampled_rows] == index])
        for index, photo in enumerate(sampled_photos)
    ]
    return [PhotoWindows(photo.path, boxes[rows], classes[rows]) for photo, rows in by_photo if len(rows)]


def _decode_batch(batch: Sequence[PhotoWindows]) -> tuple[list[PhotoBoxes], Int[np.ndarray, " windows"]]:
    photos = [PhotoBoxes.from_photo(open_photo(part.path), part.boxes) for part in batch]
    return photos, np.concatenate([part.classes for part in batch])


def _save_checkpoint(
    path: Path, classifier: torch.nn.Module, optimizer: torch.optim.SGD, losses: list[float]
) -> None:
    parameters = dict(classifier.named_parameters())
    store.write_hdf5(
        path,
        CHECKPOINT_KIND,
        losses=np.array(losses),
        weights={name: value.numpy(force=True) for name, value in classifier.state_dict().items()},
        momenta={
            name: optimizer.state[parameter]["momentum_buffer"].numpy(force=True)
            for name, parameter in parameters.items()
        },
    )


def _restore_checkpoint(path: Path, classifier: torch.nn.Module, optimizer: torch.optim.SGD) -> list[float]:
    """Load the state that `_save_checkpoint` wrote, and return the loss of each finished step."""
    import torch

    stored = store.read_hdf5(path, CHECKPOINT_KIND)
    classifier.load_state_dict({name: torch.as_tensor(value) for name, value in stored["weights"].items()})
    for name, parameter in classifier.named_parameters():
        momentum = torch.from_numpy(stored["momenta"][name])
        optimizer.state[parameter]["momentum_buffer"] = momentum.to(parameter.device)
    return stored["losses"].tolist()


def fine_tune_network(
    network: torch.nn.Module,
    photos: TrainingPhotos,
    features: Features,
    settings: FineTuning,
    seed: int,
    checkpoint_path: Path,
) -> list[float]:
    """Train `network` in place, in float32 and with a temporary classifier, and return each step's loss.

    Training continues from `checkpoint_path` if it exists. A step's batch, dropout and learning rate depend
    only on `seed` and the step's number, so an interruption does not change the result.
    """
    import torch

    from sg_retrieval.features.backbones.torch_runner import TorchRunner

    torch.manual_seed(seed)
    runner = TorchRunner(Runtime(resolve_device(features.device), "float32"))
    head = torch.nn.Linear(FC7_WIDTH, photos.class_count)
    classifier = torch.nn.Sequential(network, head).to(runner.device).train()
    optimizer = torch.optim.SGD(
        classifier.parameters(), settings.learning_rate, momentum=0.9, weight_decay=5e-4
    )
    losses = _restore_checkpoint(checkpoint_path, classifier, optimizer) if checkpoint_path.exists() else []
    steps = range(len(losses), settings.steps)

    def load_batch(step: int) -> tuple[list[PhotoBoxes], Int[np.ndarray, " windows"]]:
        return _decode_batch(sample_batch(photos, settings, np.random.default_rng([seed, step])))

    # Threads decode the next batches while the device trains on this one.
    worker_count = 1 if runner.device == "cpu" else min(os.process_cpu_count() or 1, MAX_DECODER_COUNT)
    start_time = checkpoint_time = time.monotonic()
    with ThreadPoolExecutor(worker_count) as executor:
        batches = executor.map(load_batch, steps, buffersize=worker_count + 1)
        for step, (batch, classes) in zip(steps, batches, strict=True):
            torch.manual_seed(derive_seed(seed, step))
            is_late = step > 2 * settings.steps // 3
            optimizer.param_groups[0]["lr"] = settings.learning_rate * (0.1 if is_late else 1)
            crops = [
                warp_boxes(upload_pixels(part, runner), part.boxes, features.photo_size) for part in batch
            ]
            targets = torch.from_numpy(classes).to(runner.device)
            loss = torch.nn.functional.cross_entropy(classifier(torch.cat(crops)), targets)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(classifier.parameters(), 10.0)
            optimizer.step()
            losses.append(loss.item())
            if time.monotonic() - checkpoint_time >= CHECKPOINT_INTERVAL:
                _save_checkpoint(checkpoint_path, classifier, optimizer, losses)
                checkpoint_time = time.monotonic()
                elapsed = checkpoint_time - start_time
                meter = tqdm.format_meter(len(losses), settings.steps, elapsed, 0, initial=steps.start)
                print(f"Fine-tuning: {meter}", file=sys.stderr)
    return losses


def fine_tune_fold(
    annotations: str,
    network: str,
    proposals: list[str],
    photos: list[Path],
    fold: int,
    features: Features,
    settings: FineTuning,
    seed: int,
    output: str,
) -> None:
    """Write `network` fine-tuned on `fold`. `proposals` and `photos` are those of its training photos."""
    dataset = AnnotationReader(annotations)
    photo_indices = dataset.splits.get_photo_indices(fold, TRAIN)
    class_indices = {name: index for index, name in enumerate(dataset.vocabulary.objects)}

    def load_windows(index: int) -> PhotoWindows:
        ((graph, boxes),) = dataset.iterate_scenes([photo_indices[index]])
        classes = np.array([class_indices.get(scene_object.name, -1) for scene_object in graph.objects], int)
        proposed_boxes = store.read_hdf5(proposals[index], "proposals")["boxes"]
        return label_windows(photos[index], proposed_boxes, boxes, classes)

    training_photos = TrainingPhotos(len(photos), 1 + len(class_indices), load_windows)
    # Not an output of the rule, since Snakemake deletes those when a job fails.
    checkpoint_path = Path(output).with_suffix(".checkpoint")
    alexnet, fold_seed = load_network(network), derive_seed(seed, "fine-tuning", fold)
    fine_tune_network(alexnet, training_photos, features, settings, fold_seed, checkpoint_path)
    save_network(output, alexnet)
    checkpoint_path.unlink(missing_ok=True)
