"""Assignment of photos to the training, validation and test sets of each fold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int8

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import derive_seed
from sg_retrieval.datasets.records import AnnotatedPhoto

TRAIN, VALIDATION, TEST = range(3)
ROLE_NAMES = {TRAIN: "training", VALIDATION: "validation", TEST: "test"}
VALIDATION_FRACTION = 0.2
GALLERY_SEED = 0
"""Independent of the setting `seed`, so that all runs on a dataset can be paired."""


@dataclass(frozen=True, slots=True)
class Splits:
    roles: Int8[np.ndarray, "folds photos"]
    """Each fold has its own models. A photo is TEST in at most one fold."""

    @property
    def folds(self) -> int:
        return len(self.roles)

    @property
    def gallery(self) -> np.ndarray:
        """The indices of the photos that are TEST in some fold."""
        return np.flatnonzero((self.roles == TEST).any(axis=0))

    @property
    def gallery_folds(self) -> np.ndarray:
        """The fold that scores each photo of `gallery`."""
        return (self.roles[:, self.gallery] == TEST).argmax(axis=0)

    def get_photo_indices(self, fold: int, *roles: int) -> np.ndarray:
        """Return the photos with one of `roles` in `fold`.

        `fold == self.folds` selects the exported model, which trains on every photo that some fold does.
        """
        fold_roles = self.roles.min(axis=0) if fold == self.folds else self.roles[fold]
        return np.flatnonzero(np.isin(fold_roles, roles))


def sample_gallery(photos: Sequence[AnnotatedPhoto], max_gallery: int | None) -> Bool[np.ndarray, " photos"]:
    """Select at most `max_gallery` of `photos`. Copies are selected together."""
    if max_gallery is None or len(photos) <= max_gallery:
        return np.ones(len(photos), bool)
    samples = _sample_uniform(photos, GALLERY_SEED, "gallery")
    return samples < np.sort(samples)[max_gallery]


def split_photos(
    photos: Sequence[AnnotatedPhoto], folds: int, seed: int, max_gallery: int | None = None
) -> Splits:
    """Return one fold if the dataset has a training split, and otherwise up to `folds` cross-fitting folds.

    Cross-fitting tests at most `max_gallery` photos, in the fewest folds that each hold out about 1/`folds`
    of the dataset or less. So a large dataset trains one model.
    """
    if any(photo.split == "train" for photo in photos):
        is_test = np.array([[photo.split == "test" for photo in photos]])
    else:
        in_gallery = sample_gallery(photos, max_gallery)
        fold_count = math.ceil(folds * in_gallery.sum() / len(photos))
        fold_indices = (_sample_uniform(photos, seed, "fold") * fold_count).astype(int)
        is_test = (np.unique(fold_indices[in_gallery])[:, None] == fold_indices) & in_gallery
    return _assign_roles(photos, is_test, seed, required_roles=(TRAIN, VALIDATION, TEST))


def split_training_photos(photos: Sequence[AnnotatedPhoto], seed: int) -> Splits:
    """Return one fold for a dataset that is only trained on. Only its own test split, if any, is TEST."""
    has_training_split = any(photo.split == "train" for photo in photos)
    is_test = np.array([[has_training_split and photo.split == "test" for photo in photos]])
    return _assign_roles(photos, is_test, seed, required_roles=(TRAIN, VALIDATION))


def _sample_uniform(photos: Sequence[AnnotatedPhoto], seed: int, purpose: str) -> np.ndarray:
    """Return a value in [0, 1) for each photo, derived from its id, so that adding a photo moves no other."""
    # Duplicates share a value, or a model would score a photo that it was trained on.
    first_ids = {photo.content_hash: photo.id for photo in reversed(photos)}
    return np.array([derive_seed(seed, purpose, first_ids[photo.content_hash]) / 2**64 for photo in photos])


def _assign_roles(
    photos: Sequence[AnnotatedPhoto],
    is_test: Bool[np.ndarray, "folds photos"],
    seed: int,
    required_roles: Sequence[int],
) -> Splits:
    samples = _sample_uniform(photos, seed, "validation")
    # In a very small dataset, a fold may have no sample below VALIDATION_FRACTION.
    fold_minima = np.where(is_test, 1, samples).min(axis=1)
    is_validation = (samples < VALIDATION_FRACTION) | np.isin(samples, fold_minima)
    roles = np.where(is_test, TEST, np.where(is_validation, VALIDATION, TRAIN)).astype(np.int8)
    for role in required_roles:
        if not (roles == role).any(axis=1).all():
            raise InputError(
                f"{len(photos)} photos leave a fold with no {ROLE_NAMES[role]} photo. Add more photos."
            )
    return Splits(roles)
