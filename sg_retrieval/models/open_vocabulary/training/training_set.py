"""The photos that a model trains on, which stay on disk until a chunk needs them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from sg_retrieval.core import store
from sg_retrieval.core.hashing import derive_seed
from sg_retrieval.datasets.annotation_reader import AnnotationReader, Scene
from sg_retrieval.datasets.splits import TRAIN, VALIDATION, Splits
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.open_vocabulary.training.labels import LabelCounts, count_labels

MAX_VALIDATION_PHOTOS = 250
"""They fit only 20 constants, and each is scored against every other."""

type PhotoIndices = Int[np.ndarray, " photos"]


class FoldPhotos(NamedTuple):
    training: PhotoIndices
    validation: PhotoIndices


def select_fold_photos(splits: Splits, fold: int, seed: int) -> FoldPhotos:
    """Keep a sample of MAX_VALIDATION_PHOTOS, which all folds share. The other validation photos train."""
    rng = np.random.default_rng(derive_seed(seed, "validation sample"))
    surplus = rng.permutation(splits.get_photo_indices(splits.folds, VALIDATION))[MAX_VALIDATION_PHOTOS:]
    validation = np.setdiff1d(splits.get_photo_indices(fold, VALIDATION), surplus)
    return FoldPhotos(np.setdiff1d(splits.get_photo_indices(fold, TRAIN, VALIDATION), validation), validation)


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The training photos of one dataset, indexed from 0."""

    load_scenes: Callable[[PhotoIndices], Iterable[Scene]]
    load_regions: Callable[[int], Regions]
    has_relationships: Bool[np.ndarray, " photos"]
    """Whether each photo was labelled for relationships."""
    is_exhaustive: bool = False
    """Whether every instance of each of its names is labelled."""

    @classmethod
    def from_files(
        cls, annotations: AnnotationReader, photos: PhotoIndices, region_paths: Sequence[str]
    ) -> TrainingSet:
        """`region_paths` has one path for each of `photos`, which index `annotations`."""
        paths = [path for path, _ in zip(region_paths, photos, strict=True)]
        return cls(
            lambda indices: annotations.iterate_scenes(photos[indices]),
            lambda index: store.load_record(paths[index], Regions),
            annotations.has_relationship_labels[photos],
            annotations.is_exhaustive,
        )

    def __len__(self) -> int:
        return len(self.has_relationships)

    def iterate_photos(self, indices: PhotoIndices) -> Iterator[tuple[Scene, Regions]]:
        return zip(self.load_scenes(indices), map(self.load_regions, indices), strict=True)

    @cached_property
    def label_counts(self) -> LabelCounts:
        return count_labels(graph for graph, _ in self.load_scenes(np.arange(len(self))))
