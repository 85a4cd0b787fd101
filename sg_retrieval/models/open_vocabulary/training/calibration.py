"""Learning the probability that an instance is real, from exhaustive labels."""

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from sg_retrieval.core.boxes import Boxes, compute_iou_matrix
from sg_retrieval.models.open_vocabulary.instances import (
    INPUT_COUNT,
    Instances,
    TopNames,
    build_name_context,
    find_instances,
)
from sg_retrieval.models.open_vocabulary.pack import TOP_NAME_COUNT, InstanceCalibrator, OpenPotentials
from sg_retrieval.models.open_vocabulary.training.examples import Examples
from sg_retrieval.models.open_vocabulary.training.optimizer import Chunking, ChunkOptimizer, create_parameter

INSTANCE_COUNT = 8
MATCH_IOU = 0.4
HIDDEN_UNITS = 24
EASY_LOGIT, EASY_FRACTION = -6.0, 0.05
"""Negatives that the prior puts below this logit are subsampled, and weighted to match."""
PENALTY = 3.0


def _match_instances(boxes: Boxes, annotated: Boxes) -> np.ndarray:
    """Give each annotated object to the first of `boxes` that overlaps it."""
    overlaps, is_real = compute_iou_matrix(boxes, annotated), np.zeros(len(boxes), bool)
    for index, row in enumerate(overlaps):
        if row.max() >= MATCH_IOU:
            is_real[index], overlaps[:, row.argmax()] = True, 0
    return is_real


def _label_instances(instances: Instances, name: str, examples: Examples, photos: np.ndarray) -> np.ndarray:
    labels = np.zeros(instances.is_valid.shape, bool)
    for row, photo in enumerate(photos):
        if objects := [
            index for index, node in enumerate(examples.graphs[photo].objects) if node.name == name
        ]:
            labels[row] = _match_instances(instances.boxes[row], examples.annotated[photo][objects])
    return labels


def collect_instances(
    potentials: OpenPotentials, examples: Examples, photos: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs and labels of every labelled name's instances in the photos of one training set.

    Each name is also scored as if training had never seen it, which calibrates the names that it has not.
    """
    vocabulary, vectors = potentials.vocabulary, potentials.vocabulary_vectors
    labelled = {node.name for photo in photos for node in examples.graphs[photo].objects}
    rows = [row for row, name in enumerate(vocabulary) if name in labelled]
    all_logits = examples.project_photos(potentials.vocabulary_weights, photos)
    zero_shot_weights = potentials.detector.compute_weights(vectors[rows])
    zero_shot = examples.project_photos(np.pad(zero_shot_weights, ((0, 0), (0, 1))), photos)
    shared_weights = potentials.compute_name_weights([""] * len(rows), vectors[rows])
    shared = examples.project_photos(shared_weights, photos)
    top = torch.from_numpy(all_logits).clamp(min=-50).topk(min(TOP_NAME_COUNT, len(vocabulary)))
    top_names = TopNames(top.indices.numpy(), top.values.numpy())

    inputs, labels = [], []
    for column, row in enumerate(rows):
        whole_photo_logits = potentials.compute_whole_photo_logits(
            vocabulary[row], examples.whole_photos[photos]
        )
        for logits, is_trained in ((all_logits[..., row], True), (shared[..., column], False)):
            context = build_name_context(vocabulary[row], vocabulary, vectors @ vectors[row], is_trained)
            if not is_trained:
                context = context._replace(covers=np.zeros_like(context.covers))
            instances = find_instances(
                logits,
                zero_shot[..., column],
                examples.boxes[photos],
                top_names,
                is_trained * whole_photo_logits,
                context,
                INSTANCE_COUNT,
            )
            inputs.append(instances.inputs[instances.is_valid])
            labels.append(_label_instances(instances, vocabulary[row], examples, photos)[instances.is_valid])
    return np.concatenate(inputs), np.concatenate(labels)


def fit_instance_calibrator(inputs: np.ndarray, labels: np.ndarray) -> InstanceCalibrator:
    """Fit a logistic loss, starting from the prior."""
    prior = InstanceCalibrator.build_prior()
    is_easy = ~labels & (prior.compute_logits(inputs) < EASY_LOGIT)
    kept = ~is_easy | (torch.rand(len(labels)).numpy() < EASY_FRACTION)
    rows = torch.from_numpy(np.pad(inputs[kept], ((0, 0), (0, 1)), constant_values=1))
    targets = torch.from_numpy(labels[kept]).float()
    loss_weights = torch.from_numpy(np.where(is_easy[kept], 1 / EASY_FRACTION, 1)).float()
    change, output_weights = create_parameter(INPUT_COUNT + 1), create_parameter(HIDDEN_UNITS)
    hidden_weights = (0.3 * torch.randn(INPUT_COUNT + 1, HIDDEN_UNITS)).requires_grad_()
    initial = torch.from_numpy(prior.linear)

    def compute_loss(batch: torch.Tensor) -> torch.Tensor:
        logits = rows[batch] @ (initial + change) + (rows[batch] @ hidden_weights).relu() @ output_weights
        return binary_cross_entropy_with_logits(logits, targets[batch], loss_weights[batch], reduction="sum")

    penalties = [(parameter, PENALTY) for parameter in (change, hidden_weights, output_weights)]
    optimizer = ChunkOptimizer(penalties, learning_rate=0.02, epochs=30, chunking=Chunking())
    optimizer.fit_chunk(compute_loss, len(rows), 2048)
    return InstanceCalibrator(
        *(part.detach().numpy() for part in (initial + change, hidden_weights, output_weights))
    )
