"""The stage that trains one fold's `BoxRefiner`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float16, Float32

from sg_retrieval.config.schema import Refinement
from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes, compute_iou_matrix
from sg_retrieval.core.hashing import derive_seed
from sg_retrieval.datasets.annotation_reader import AnnotationReader
from sg_retrieval.datasets.splits import TRAIN
from sg_retrieval.features.backbones.pooling import list_network_maps
from sg_retrieval.features.regions import FOREGROUND_IOU, Regions
from sg_retrieval.models.closed_vocabulary.refinement import (
    BoxRefiner,
    Layers,
    compute_context_features,
    compute_corner_offsets,
    project_maps,
)

if TYPE_CHECKING:
    import torch

# The network has 200,000 parameters, so a bounded sample suffices for any dataset.
MAX_PHOTOS = 4000
MAX_EXAMPLES = 200_000
PROJECTION_PHOTO_COUNT = 60
PROJECTED_CHANNEL_COUNT = 64
HIDDEN_WIDTHS = (256, 128)
EPOCH_COUNT = 3
BATCH_SIZE = 512
LEARNING_RATE = 4e-3
WEIGHT_DECAY = 0.1
MIN_REGRESSION_IOU = 0.25
"""A proposal learns to move to its closest annotated box only above this IoU."""
REGRESSION_WEIGHT = 4
OBJECTNESS_SLOPE = 15
"""The objectness target is a step at `FOREGROUND_IOU`, smoothed by a sigmoid with this slope."""


class Examples(NamedTuple):
    features: Float16[np.ndarray, "examples width"]
    ious: Float32[np.ndarray, " examples"]
    offsets: Float32[np.ndarray, "examples 4"]


def _index_arrays(arrays: Iterable[np.ndarray]) -> Layers:
    return {str(index): array for index, array in enumerate(arrays)}


def _fit_projection(maps: Sequence[np.ndarray]) -> np.ndarray:
    """Return the affine map to the leading principal components of the cells of `maps`, half whitened."""
    cells = np.concatenate([cells.reshape(-1, cells.shape[2]) for cells in maps], dtype=np.float32)
    mean = cells.mean(axis=0)
    cells -= mean
    variances, vectors = np.linalg.eigh(cells.T @ cells / len(cells))
    leading = slice(None, -PROJECTED_CHANNEL_COUNT - 1, -1)
    matrix = vectors[:, leading] / variances[leading].clip(min=1e-3) ** 0.25
    return np.vstack([matrix, -mean @ matrix])


def _collect_examples(
    path: str, annotated: Boxes, projections: Layers, count: int, rng: np.random.Generator
) -> Examples:
    boxes = rng.permutation(store.load_field(path, Regions, "boxes"))[:count]
    cells = project_maps(store.load_field(path, Regions, "maps"), projections)
    ious = compute_iou_matrix(boxes, annotated).astype(np.float32)
    offsets = compute_corner_offsets(boxes, annotated[ious.argmax(axis=1)]).astype(np.float32)
    return Examples(compute_context_features(cells, boxes).astype(np.float16), ious.max(axis=1), offsets)


def _compute_loss(outputs: torch.Tensor, ious: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Add an IoU loss on the moved boxes and a log loss on whether they match."""
    import torch

    unit_box = torch.tensor([0.0, 0, 1, 1])
    moved, targets = unit_box + outputs[:, :4], unit_box + offsets
    overlap = torch.minimum(moved[:, 2:], targets[:, 2:]) - torch.maximum(moved[:, :2], targets[:, :2])
    intersections = overlap.clamp(min=0).prod(dim=1)
    areas = sum((boxes[:, 2:] - boxes[:, :2]).clamp(min=0.01).prod(dim=1) for boxes in (moved, targets))
    moved_ious = intersections / (areas - intersections)
    objectness = torch.sigmoid(OBJECTNESS_SLOPE * (moved_ious.detach() - FOREGROUND_IOU))
    regression_loss = ((1 - moved_ious) * (ious > MIN_REGRESSION_IOU)).mean()
    objectness_loss = torch.nn.functional.binary_cross_entropy_with_logits(outputs[:, 4], objectness)
    return REGRESSION_WEIGHT * regression_loss + objectness_loss


def train_layers(examples: Examples, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the layers of `BoxRefiner`. All randomness is from `rng`, since threads share PyTorch's."""
    import torch

    torch.set_num_threads(1)
    sample = examples.features[:: math.ceil(len(examples.features) / 10_000)].astype(np.float32)
    mean, deviation = sample.mean(axis=0), sample.std(axis=0) + 1e-3
    layers = [
        torch.tensor(rng.uniform(-1, 1, (inputs + 1, outputs)) / inputs**0.5).float().requires_grad_()
        for inputs, outputs in pairwise([len(mean), *HIDDEN_WIDTHS, 5])
    ]
    optimizer = torch.optim.AdamW(layers, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    batch_count = math.ceil(len(examples.features) / BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, EPOCH_COUNT * batch_count)
    features, ious, offsets, shift, scale = map(torch.from_numpy, (*examples, mean, deviation))
    for _ in range(EPOCH_COUNT):
        for rows in torch.from_numpy(rng.permutation(len(features))).tensor_split(batch_count):
            outputs = features[rows].float().sub_(shift).div_(scale)
            for index, layer in enumerate(layers):
                outputs = torch.addmm(layer[-1], outputs.relu() if index else outputs, layer[:-1])
            optimizer.zero_grad()
            _compute_loss(outputs, ious[rows], offsets[rows]).backward()
            optimizer.step()
            schedule.step()
    first, *others = (layer.detach().numpy() for layer in layers)
    weights = first[:-1] / deviation[:, None]
    return [np.vstack([weights, first[-1] - mean @ weights]), *others]


def fit_refiner(
    annotations: str, train: list[str], fold: int, settings: Refinement, seed: int, output: str
) -> None:
    """Write the `BoxRefiner` of `fold`. `train` has the region file of each of its training photos."""
    dataset, rng = AnnotationReader(annotations), np.random.default_rng(derive_seed(seed, "refinement"))
    sample = np.sort(rng.permutation(len(train))[:MAX_PHOTOS])
    scenes = dataset.iterate_scenes(dataset.splits.get_photo_indices(fold, TRAIN)[sample])
    photos = [(train[row], boxes) for row, (_, boxes) in zip(sample, scenes, strict=True) if len(boxes)]
    refiner = BoxRefiner({}, {}, settings.boxes, settings.max_overlap)
    if settings.boxes and photos and store.load_field(train[0], Regions, "maps"):
        stages = (
            list_network_maps(store.load_field(photos[row][0], Regions, "maps"))
            for row in rng.permutation(len(photos))[:PROJECTION_PHOTO_COUNT]
        )
        projections = _index_arrays(map(_fit_projection, zip(*stages, strict=True)))
        parts = (_collect_examples(*photo, projections, MAX_EXAMPLES // len(photos), rng) for photo in photos)
        examples = Examples(*map(np.concatenate, zip(*parts, strict=True)))
        refiner = replace(refiner, projections=projections, layers=_index_arrays(train_layers(examples, rng)))
    store.save_record(output, refiner)
