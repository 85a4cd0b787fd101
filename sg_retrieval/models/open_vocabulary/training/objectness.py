"""Learning which of a detector's boxes people name."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from sg_retrieval.datasets.annotation_reader import Scene
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.linear import SAMPLE_ROWS, Whitening, fit_whitening
from sg_retrieval.models.open_vocabulary.pack import Detector
from sg_retrieval.models.open_vocabulary.training.examples import ObjectAssigner, convert_to_float32
from sg_retrieval.models.open_vocabulary.training.optimizer import Chunking, ChunkOptimizer, create_parameter

NEGATIVES_PER_PHOTO = 40
PENALTY = 0.4
MAX_CHUNK_PHOTOS = 2000


class ObjectnessTrainer:
    """Updates `detector` after each chunk, so that one read of a photo both trains it and selects boxes."""

    def __init__(self, detector: Detector, assigner: ObjectAssigner, photo_count: int) -> None:
        """The objectness of `detector` gives the width. `add_photo` must be called `photo_count` times."""
        self.detector, self._assigner, self._remaining_count = detector, assigner, photo_count
        chunk_count = math.ceil(photo_count / MAX_CHUNK_PHOTOS)
        self.chunk_size = math.ceil(photo_count / chunk_count)
        self._rows: list[np.ndarray] = []
        self._labels: list[np.ndarray] = []
        self._whitening: Whitening | None = None
        self._weights, self._bias = create_parameter(len(detector.objectness)), create_parameter(1)
        self._optimizer = ChunkOptimizer(
            [(self._weights, PENALTY), (self._bias, 0)],
            learning_rate=0.3,
            epochs=20,
            chunking=Chunking(chunk_count),
        )

    def add_photo(self, scene: Scene, photo: Regions) -> None:
        assignments = self._assigner.assign_objects(scene, photo)
        is_positive = np.zeros(len(photo.boxes), bool)
        is_positive[assignments.argmax(axis=1)[assignments.any(axis=1)]] = True
        is_sampled = is_positive | (torch.randperm(len(photo.boxes)).numpy() < NEGATIVES_PER_PHOTO)
        self._rows.append(self.detector.extend_features(convert_to_float32(photo.features[is_sampled])))
        self._labels.append(is_positive[is_sampled])
        self._remaining_count -= 1
        if len(self._rows) == self.chunk_size or not self._remaining_count:
            self._fit_chunk()

    def _fit_chunk(self) -> None:
        features, targets = np.concatenate(self._rows), torch.from_numpy(np.concatenate(self._labels)).float()
        self._rows, self._labels = [], []
        if self._whitening is None:
            self._whitening = fit_whitening(features[:: max(1, len(features) // SAMPLE_ROWS)], 0)
        features -= self._whitening.mean
        inputs, scale = torch.from_numpy(features), torch.from_numpy(self._whitening.scale).float()

        def compute_loss(batch: torch.Tensor) -> torch.Tensor:
            logits = inputs.index_select(0, batch) @ (self._weights * scale) + self._bias
            return binary_cross_entropy_with_logits(logits, targets[batch], reduction="sum")

        self._optimizer.fit_chunk(compute_loss, len(inputs), 1024)
        self.detector = replace(self.detector, objectness=(self._weights.detach() * scale).numpy())
