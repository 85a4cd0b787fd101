import numpy as np
import pytest

from sg_retrieval.config.schema import Refinement, Windows
from sg_retrieval.core import store
from sg_retrieval.core.boxes import compute_iou, compute_iou_matrix
from sg_retrieval.core.graph import SceneGraph, SceneObject
from sg_retrieval.datasets.annotations import Annotations
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.datasets.splits import TRAIN, VALIDATION, Splits
from sg_retrieval.features.backbones.pooling import COLOR_MAP, compute_bin_weights, pool_features
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.closed_vocabulary import platt, windows
from sg_retrieval.models.closed_vocabulary.refinement import BoxRefiner, compute_corner_offsets, move_boxes
from sg_retrieval.models.closed_vocabulary.refinement_training import fit_refiner

PHOTO_COUNT, TRAIN_COUNT, MAP_SIZE = 70, 60, 12
NAMES = ("cat", "dog")


def generate_photo(rng, name_index):
    """Return an object's box and a photo whose map has that name's channel set inside the box."""
    corner, size = rng.integers(0, 6, 2), rng.integers(3, 7, 2)
    cells = rng.normal(np.eye(4)[2], 0.1, (MAP_SIZE, MAP_SIZE, 4))
    (left, top), (right, bottom) = corner, corner + size
    cells[top:bottom, left:right] += np.eye(4)[name_index] - np.eye(4)[2]
    box = np.float32([[*corner, *size]]) / MAP_SIZE
    proposals = move_boxes(box.repeat(300, axis=0), np.float32(rng.normal(0, 0.5, (300, 4))))
    maps = {"stage 0": np.float16(cells), COLOR_MAP: np.ones((2, 2, 1), np.float16)}
    return box, Regions(proposals, pool_features(maps, proposals), maps=maps)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("refinement"), np.random.default_rng(0)
    boxes, photos = zip(*(generate_photo(rng, index % 2) for index in range(PHOTO_COUNT)), strict=True)
    paths = [str(directory / f"{index}.h5") for index in range(PHOTO_COUNT)]
    for path, photo in zip(paths, photos, strict=True):
        store.save_record(path, photo)
    Annotations(
        tuple(paths),
        tuple(SceneGraph((SceneObject(NAMES[index % 2]),), ()) for index in range(PHOTO_COUNT)),
        boxes,
        Splits(np.int8([np.where(np.arange(PHOTO_COUNT) < TRAIN_COUNT, TRAIN, VALIDATION)])),
        Vocabulary(NAMES, (), ()),
    ).save(directory / "annotations.h5")
    return str(directory / "annotations.h5"), paths, boxes, photos


def write_refiner(dataset, path, box_count):
    annotations, paths, _, _ = dataset
    fit_refiner(annotations, paths[:TRAIN_COUNT], 0, Refinement(boxes=box_count, max_overlap=0.7), 0, path)
    return store.load_record(path, BoxRefiner)


def test_refine_photo_ranks_object_first_in_unseen_photos(dataset, tmp_path):
    _, _, boxes, photos = dataset
    refiner = write_refiner(dataset, tmp_path / "refiner.h5", 20)
    for box, photo in zip(boxes[TRAIN_COUNT:], photos[TRAIN_COUNT:], strict=True):
        regions, log_objectness = refiner.refine_photo(photo)
        assert np.median(compute_iou(photo.boxes, box)) < 0.4
        assert compute_iou(regions.boxes[0], box[0]) > 0.6
        assert len(regions.boxes) <= 20
        assert (np.diff(log_objectness) <= 0).all()


def test_refine_photo_with_zero_boxes_keeps_proposals(dataset, tmp_path):
    photo = dataset[3][0]
    regions, log_objectness = write_refiner(dataset, tmp_path / "refiner.h5", 0).refine_photo(photo)
    assert regions is photo
    assert not log_objectness.any()


def test_move_boxes_inverts_corner_offsets_and_stays_inside_photo():
    boxes, targets = np.array([[0.1, 0.2, 0.4, 0.2]]), np.array([[0.3, 0.1, 0.2, 0.5]])
    offsets = compute_corner_offsets(boxes, targets)
    np.testing.assert_allclose(offsets, [[0.5, -0.5, 0, 1]], atol=1e-9)
    np.testing.assert_allclose(move_boxes(boxes, offsets), targets)
    np.testing.assert_allclose(move_boxes(boxes, np.array([[9, -9, -9, 9]])), [[0.995, 0, 0.005, 1]])


def test_bin_weights_match_numerical_integration():
    rows, _ = compute_bin_weights(np.float32([[0, 0.1, 1, 0.5]]), np.float32([-0.6, 0, 1]), 5, 5)
    values = np.array([3.0, -1, 4, 1, 5])
    expected = [
        np.interp(np.linspace(*span, 10_000) * 5, np.arange(-0.5, 6), [0, *values, 0]).mean()
        for span in ((-0.2, 0.1), (0.1, 0.6))
    ]
    np.testing.assert_allclose(rows[0] @ values, expected, atol=2e-3)


@pytest.mark.parametrize("box_count", [0, 20])
def test_read_validation_photos_equals_refining_sample(dataset, tmp_path, monkeypatch, box_count):
    annotations, paths, _, photos = dataset
    monkeypatch.setattr(platt, "MAX_VALIDATION_PHOTOS", (PHOTO_COUNT - TRAIN_COUNT) / 2)
    refiner = write_refiner(dataset, refiner_path := tmp_path / "refiner.h5", box_count)
    train, validation, output = paths[:TRAIN_COUNT], paths[TRAIN_COUNT:], tmp_path / "windows.h5"
    settings = Windows(background_per_photo=5, whitening=0)
    windows.collect_windows(annotations, refiner_path, train, train, validation, 0, settings, 0, output)
    # Refined photos come from `output`, so their own files are not needed.
    region_paths = ["absent.h5"] * len(validation) if box_count else validation
    stored = windows.read_validation_photos(output, region_paths, refiner)
    for actual, expected in zip(stored, map(refiner.refine_photo, photos[TRAIN_COUNT::2]), strict=True):
        np.testing.assert_array_equal(actual.regions.boxes, expected.regions.boxes)
        np.testing.assert_array_equal(actual.regions.features, expected.regions.features)
        np.testing.assert_array_equal(actual.log_objectness, expected.log_objectness)


def test_collect_windows_keeps_each_label_with_its_features(dataset, tmp_path, monkeypatch):
    annotations, paths, boxes, photos = dataset
    monkeypatch.setattr(windows, "BLOCK_ROWS", 37)
    write_refiner(dataset, refiner := tmp_path / "refiner.h5", 0)
    train, settings = paths[:TRAIN_COUNT], Windows(background_per_photo=5, whitening=0)
    output = tmp_path / "windows.h5"
    windows.collect_windows(annotations, refiner, train, train, paths[TRAIN_COUNT:], 0, settings, 0, output)
    stored = windows.read_windows(output, "validation", "object:dog")
    expected = np.concatenate(
        [
            photos[index].features[compute_iou_matrix(photos[index].boxes, boxes[index])[:, 0] > 0.5]
            for index in range(TRAIN_COUNT + 1, PHOTO_COUNT, 2)
        ]
    )
    values, scales = stored.map_features()
    actual = (values * scales[:, None])[stored.positives]
    np.testing.assert_allclose(actual, windows.read_whitening(output).whiten_features(expected), atol=0.01)
    assert (~stored.on_object).sum() == 5 * (PHOTO_COUNT - TRAIN_COUNT)
