"""Selection of the photos that a run trains on and scores, from one dataset or from two."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from sg_retrieval.core.errors import InputError, escape_control_characters
from sg_retrieval.datasets.annotations import Annotations, build_annotations
from sg_retrieval.datasets.fingerprints import find_copies
from sg_retrieval.datasets.records import AnnotatedPhoto, Dataset
from sg_retrieval.datasets.splits import TEST, Splits, sample_gallery, split_photos

MIN_GALLERY_SIZE = 2


class Experiment(NamedTuple):
    dataset: Dataset
    """The name and the vocabulary are those of the training photos, if there are any."""
    annotations: Annotations
    gallery_note: str = ""
    """What a table must say if the gallery is not all test photos."""
    report: str = ""
    """What the dataset report must add."""


def _list_fingerprints(photos: Sequence[AnnotatedPhoto]) -> list[str]:
    return [photo.fingerprint for photo in photos]


def _select_split(dataset: Dataset, split: str) -> list[AnnotatedPhoto]:
    return [photo for photo in dataset.photos if photo.split == split]


def _select_gallery(dataset: Dataset, max_gallery: int) -> tuple[list[AnnotatedPhoto], str]:
    """Return at most `max_gallery` test photos, and a note if there are more."""
    photos = _select_split(dataset, "test")
    if len(photos) <= max_gallery:
        return photos, ""
    gallery = list(compress(photos, sample_gallery(photos, max_gallery)))
    return gallery, (
        f"The gallery is a fixed random sample of {len(gallery):,} of the {len(photos):,} photos that "
        f"{dataset.name} could test on (evaluation.max_gallery)."
    )


def _format_photo_list(heading: str, photos: Sequence[AnnotatedPhoto]) -> str:
    ids = escape_control_characters(", ".join(photo.id for photo in photos))
    return f"\n{heading} ({len(photos):,}): {ids}\n" if photos else ""


def split_dataset(dataset: Dataset, folds: int, max_gallery: int, seed: int) -> Experiment:
    """Train and test on `dataset`: on its own splits if it has two, and otherwise by cross-fitting."""
    gallery, note = _select_gallery(dataset, max_gallery)
    if training_photos := _select_split(dataset, "train"):
        dataset = replace(dataset, photos=(*gallery, *training_photos))
    splits = split_photos(dataset.photos, folds, seed, max_gallery)
    return Experiment(dataset, build_annotations(dataset, splits), note)


def combine_datasets(dataset: Dataset, test_dataset: Dataset, max_gallery: int, seed: int) -> Experiment:
    """Train on `dataset` without its own test split and without copies of `test_dataset`'s gallery.

    The gallery keeps its labels, so its queries are those of any other run on `test_dataset`.
    """
    gallery, note = _select_gallery(test_dataset, max_gallery)
    photos = _select_split(dataset, "train") or [replace(photo, split="train") for photo in dataset.photos]
    is_copy = find_copies(_list_fingerprints(photos), _list_fingerprints(gallery))
    if is_copy.all():
        raise InputError(
            f"Every training photo of dataset {dataset.name} is also in test_dataset {test_dataset.name}. "
            "Remove test_dataset to cross-fit on one dataset, or name another."
        )
    dataset = replace(dataset, photos=(*gallery, *compress(photos, ~is_copy)))
    report = _format_photo_list(
        "Photos omitted from training, because the gallery has them too", list(compress(photos, is_copy))
    )
    return Experiment(
        dataset, build_annotations(dataset, split_photos(dataset.photos, 1, seed)), note, report
    )


def select_test_photos(
    dataset: Dataset, max_gallery: int, pack_fingerprints: Sequence[str] = ()
) -> Experiment:
    """Train on nothing. The gallery omits the photos that a pack was trained on."""
    photos, note = _select_gallery(dataset, max_gallery)
    is_copy = find_copies(_list_fingerprints(photos), pack_fingerprints)
    gallery, copies = tuple(compress(photos, ~is_copy)), list(compress(photos, is_copy))
    if copies and len(gallery) < MIN_GALLERY_SIZE:
        raise InputError(
            f"The pack was trained on {len(copies):,} of the {len(photos):,} test photos of {dataset.name}, "
            "so it cannot be evaluated on them. Name another dataset, or remove pack to train new models."
        )
    if copies:
        note = f"{note} The gallery omits {len(copies):,} photos that the pack was trained on.".strip()
    dataset = replace(dataset, photos=gallery)
    annotations = build_annotations(dataset, Splits(np.full((1, len(gallery)), TEST, np.int8)))
    report = _format_photo_list(
        "Photos omitted from the gallery, because the pack was trained on them", copies
    )
    return Experiment(dataset, replace(annotations, vocabulary=dataset.vocabulary), note, report)
