"""One chunk of training photos, with each annotated object assigned to the detector's boxes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float16, Float32, Int

from sg_retrieval.core.boxes import Boxes, compute_iou_matrix
from sg_retrieval.core.graph import SceneGraph, SceneObject
from sg_retrieval.datasets.annotation_reader import Scene
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.pack import Detector

MIN_IOU, FULL_IOU = 0.3, 0.7
CANDIDATES_PER_BOX = 1.75
PROJECTION_BATCH_SIZE = 2048


def convert_to_float32(values: np.ndarray) -> np.ndarray:
    """PyTorch converts float16 four times as fast as NumPy."""
    return torch.from_numpy(values).float().numpy()


class ObjectAssigner:
    """Shares each object's unit of weight among the boxes that overlap it and match its name.

    OWL-ViT was trained to fire on one box an object, so labelling all near copies positive would fight it.
    """

    def __init__(self, detector: Detector, names: Iterable[str], embeddings: TextEmbeddings) -> None:
        """A name that `embeddings` lacks gets the zero vector, which leaves the overlap and the shift."""
        embedded = sorted(set(embeddings.phrases).intersection(names))
        self._rows = {name: row for row, name in enumerate(embedded)}
        self._weights = detector.compute_weights(
            np.pad(embeddings.get_phrase_vectors(embedded), ((0, 1), (0, 0)))
        )

    def assign_objects(self, scene: Scene, photo: Regions) -> Float32[np.ndarray, "objects boxes"]:
        graph, annotated = scene
        overlap = ((compute_iou_matrix(annotated, photo.boxes) - MIN_IOU) / (FULL_IOU - MIN_IOU)).clip(0, 1)
        overlapping = np.flatnonzero(overlap.any(axis=0))
        features = convert_to_float32(photo.features[overlapping])
        weights = self._weights[
            [self._rows.get(node.name, -1) for node in graph.objects], : features.shape[1]
        ]
        assignments = overlap**2
        assignments[:, overlapping] *= np.exp(weights @ features.T)
        return assignments / np.maximum(assignments.sum(axis=1, keepdims=True), 1e-30)


def select_training_boxes(detector: Detector, photo: Regions) -> Regions:
    """Run `Detector.select_boxes` on the boxes that lead without the last term of the objectness.

    That term matches each box to every name, which is most of the cost but rarely changes the selection.
    """
    features = convert_to_float32(photo.features)
    order = np.argsort(-(features @ detector.objectness[:-1]), kind="stable")
    candidates = order[: round(CANDIDATES_PER_BOX * detector.box_count)]
    return detector.select_boxes(Regions(photo.boxes[candidates], features[candidates], photo.whole_photo))


class Assignments(NamedTuple):
    objects: Int[np.ndarray, " assignments"]
    box_indices: Int[np.ndarray, " assignments"]
    weights: Float32[np.ndarray, " assignments"]


@dataclass(frozen=True, eq=False)
class Examples:
    """Photos padded to one number of boxes. A box index counts the boxes of all photos, end to end."""

    graphs: Sequence[SceneGraph]
    annotated: Sequence[Boxes]
    soft_assignments: Float32[np.ndarray, "objects boxes"]
    """For the objects of all photos, end to end."""
    sources: Int[np.ndarray, " photos"]
    """Each photo's training set."""
    boxes: Float32[np.ndarray, "photos boxes 4"]
    features: Float16[np.ndarray, "photos boxes width"]
    is_valid: Bool[np.ndarray, "photos boxes"]
    whole_photos: Float32[np.ndarray, "photos whole_photo_width"]

    @cached_property
    def objects(self) -> list[SceneObject]:
        return [node for graph in self.graphs for node in graph.objects]

    @cached_property
    def object_photos(self) -> Int[np.ndarray, " objects"]:
        return np.repeat(np.arange(len(self.graphs)), [len(graph.objects) for graph in self.graphs])

    @cached_property
    def best_boxes(self) -> Int[np.ndarray, " objects"]:
        """The index of each object's best box, or -1 if no box overlaps it."""
        indices = self.object_photos * self.boxes.shape[1] + self.soft_assignments.argmax(axis=1)
        return np.where(self.soft_assignments.any(axis=1), indices, -1)

    def list_assignments(self, threshold: float) -> Assignments:
        """Return the entries of `soft_assignments` above `threshold`."""
        objects, boxes = np.nonzero(self.soft_assignments > threshold)
        box_indices = self.object_photos[objects] * self.boxes.shape[1] + boxes
        return Assignments(objects, box_indices, self.soft_assignments[objects, boxes])

    def get_box_features(self, box_indices: np.ndarray) -> Float32[torch.Tensor, "boxes width"]:
        return torch.from_numpy(self.features.reshape(-1, self.features.shape[2])[box_indices]).float()

    def project_boxes(
        self, weights: np.ndarray, box_indices: np.ndarray
    ) -> Float32[np.ndarray, "boxes terms"]:
        """Return logits for `weights`, bias last, without converting all the features at once."""
        logits = np.empty((len(box_indices), len(weights)), np.float32)
        for start in range(0, len(logits), PROJECTION_BATCH_SIZE):
            rows = slice(start, start + PROJECTION_BATCH_SIZE)
            logits[rows] = (
                self.get_box_features(box_indices[rows]).numpy() @ weights[:, :-1].T + weights[:, -1]
            )
        return logits

    def project_photos(
        self, weights: np.ndarray, photos: np.ndarray
    ) -> Float32[np.ndarray, "photos boxes terms"]:
        """Return `project_boxes` for every box of `photos`. A padding box has minus infinity."""
        box_indices = photos[:, None] * self.boxes.shape[1] + np.arange(self.boxes.shape[1])
        logits = self.project_boxes(weights, box_indices.ravel()).reshape(*box_indices.shape, len(weights))
        logits[~self.is_valid[photos]] = -np.inf
        return logits


def gather_examples(
    selected: Iterable[tuple[Scene, Regions]],
    sources: np.ndarray,
    detector: Detector,
    assigner: ObjectAssigner,
) -> Examples:
    """`selected` yields each photo's annotations and selected boxes, and `sources` its training set."""
    shape = len(sources), detector.box_count
    boxes, is_valid = np.ones((*shape, 4), np.float32), np.zeros(shape, bool)
    features = np.zeros((*shape, len(detector.objectness)), np.float16)
    scenes, assignments, whole_photos = [], [], []
    for index, (scene, photo) in enumerate(selected):
        rows = index, slice(len(photo.boxes))
        boxes[rows], features[rows], is_valid[rows] = photo.boxes, photo.features, True
        padded = np.zeros((len(scene[1]), detector.box_count), np.float32)
        padded[:, rows[1]] = assigner.assign_objects(scene, photo)
        scenes.append(scene)
        assignments.append(padded)
        whole_photos.append(photo.whole_photo)
    graphs, annotated = zip(*scenes, strict=True)
    return Examples(
        graphs,
        annotated,
        np.concatenate(assignments),
        sources,
        boxes,
        features,
        is_valid,
        np.array(whole_photos, np.float32),
    )
