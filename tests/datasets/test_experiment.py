"""Which photos a run trains on and scores."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sg_retrieval.core.errors import InputError
from sg_retrieval.datasets.demo import write_demo
from sg_retrieval.datasets.experiment import combine_datasets, select_test_photos, split_dataset
from sg_retrieval.datasets.load import load_training_dataset
from sg_retrieval.datasets.records import AnnotatedPhoto, Dataset, Vocabulary
from sg_retrieval.datasets.splits import TEST, TRAIN, VALIDATION
from sg_retrieval.evaluation.queries import compute_gallery_digest, list_gallery_ids
from tests.datasets.writers import BOXES, GRAPH, build_record, load_source, write_lines

COPIED_IDS = ["scene_0000.jpg", "scene_0001.jpg"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """`training` has two photos of `test`: one identical, and one that was resized and compressed again."""
    root = tmp_path_factory.mktemp("experiment")
    write_demo(root / "training", photos=12)
    write_demo(root / "test", photos=8, seed=1)
    shutil.copy(root / "test/photos/scene_0004.jpg", root / "training/photos" / COPIED_IDS[0])
    with Image.open(root / "test/photos/scene_0005.jpg") as photo:
        photo.resize((400, 300)).save(root / "training/photos" / COPIED_IDS[1], quality=50)
    return root


def list_ids(annotations, *roles):
    return [annotations.ids[index] for index in annotations.splits.get_photo_indices(0, *roles)]


def test_combine_datasets_omits_copies_from_training_and_keeps_queries(root):
    training, test = load_source(root / "training"), load_source(root / "test")
    _, annotations, _, report = combine_datasets(training, test, 100, seed=0)
    assert list_ids(annotations, TRAIN, VALIDATION) == [f"scene_{number:04}.jpg" for number in range(2, 12)]
    assert ", ".join(COPIED_IDS) in report
    cross_fitted = split_dataset(test, 2, 100, seed=0).annotations
    assert compute_gallery_digest(annotations) == compute_gallery_digest(cross_fitted)
    with pytest.raises(InputError, match="Every training photo of dataset test is also in test_dataset"):
        combine_datasets(test, test, 100, seed=0)


def test_combine_datasets_uses_only_training_split_and_test_split(tmp_path):
    for name, first_id in (("a", 0), ("b", 10)):
        splits = ["train"] * 4 + ["test"] * 2
        records = [
            build_record(f"{number}.jpg", split=split) for number, split in enumerate(splits, first_id)
        ]
        write_lines(tmp_path / name, records)
    # These photos are blank, and still distinct.
    annotations = combine_datasets(load_source(tmp_path / "a"), load_source(tmp_path / "b"), 9, 0).annotations
    assert list_ids(annotations, TRAIN, VALIDATION) == ["0.jpg", "1.jpg", "2.jpg", "3.jpg"]
    assert list_ids(annotations, TEST) == ["14.jpg", "15.jpg"]


def test_training_dataset_omits_resized_copies_of_gallery(root):
    fingerprints = [photo.fingerprint for photo in load_source(root / "test").photos]
    _, annotations = load_training_dataset(
        str(root / "training"), root / "work", gallery_fingerprints=fingerprints
    )
    assert len(annotations.ids) == 10 and not set(COPIED_IDS) & set(annotations.ids)


def test_select_test_photos_omits_photos_that_pack_was_trained_on(root):
    training, test = load_source(root / "training"), load_source(root / "test")
    fingerprints = [photo.fingerprint for photo in training.photos]
    _, annotations, note, _ = select_test_photos(test, 100, fingerprints)
    assert list_gallery_ids(annotations) == [f"scene_{number:04}.jpg" for number in (0, 1, 2, 3, 6, 7)]
    assert note == "The gallery omits 2 photos that the pack was trained on."
    with pytest.raises(InputError, match="trained on 12 of the 12 test photos of training"):
        select_test_photos(training, 100, fingerprints)


def create_dataset(test_count, train_count=0):
    """Every tenth test photo is a copy of the one before it."""
    photos = (
        AnnotatedPhoto(
            f"{split}{number}",
            Path(),
            f"{split}{number - (number % 10 == 9)}",
            120,
            80,
            split,
            GRAPH,
            np.array(BOXES),
        )
        for split, count in (("test", test_count), ("train", train_count))
        for number in range(count)
    )
    return Dataset("large", False, tuple(photos), Vocabulary(("man",), (), ()), ())


@pytest.mark.parametrize(
    ("photo_count", "expected_folds"), [(100, 5), (101, 5), (200, 3), (500, 1), (2000, 1)]
)
def test_split_dataset_bounds_gallery_and_fold_count(photo_count, expected_folds):
    dataset = create_dataset(photo_count)
    first, second = (split_dataset(dataset, 5, 100, seed) for seed in (0, 1))
    splits = first.annotations.splits
    assert splits.folds == expected_folds and 99 <= len(splits.gallery) <= 100
    assert (splits.roles == TEST).mean(axis=1).max() < 0.3
    assert np.array_equal(splits.roles[:, 8::10], splits.roles[:, 9::10]), "copies stay together"
    assert np.array_equal(splits.gallery, second.annotations.splits.gallery)
    assert not np.array_equal(splits.roles, second.annotations.splits.roles)
    assert (f"of the {photo_count:,} photos" in first.gallery_note) == (photo_count > 100)
    untrained = select_test_photos(dataset, 100).annotations
    assert list_gallery_ids(untrained) == list_gallery_ids(first.annotations)


def test_split_dataset_never_trains_on_unsampled_test_split():
    _, annotations, note, _ = split_dataset(create_dataset(300, train_count=20), 5, 50, seed=0)
    assert list_ids(annotations, TRAIN, VALIDATION) == [f"train{number}" for number in range(20)]
    assert 49 <= len(list_ids(annotations, TEST)) <= 50 and "of the 300 photos" in note
