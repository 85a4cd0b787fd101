"""The stage that collects the SVMs' examples. A window is a labeled box.

Features go through the disk one photo at a time, so memory holds only a few bytes per window.
"""

import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal, NamedTuple

import h5py
import numpy as np
from jaxtyping import Bool, Float16, Int32, Int64

from sg_retrieval.config.schema import Windows
from sg_retrieval.core import store
from sg_retrieval.core.hashing import derive_seed
from sg_retrieval.datasets.annotation_reader import AnnotationReader, Scene
from sg_retrieval.datasets.splits import TRAIN, VALIDATION
from sg_retrieval.features.regions import Regions, label_boxes
from sg_retrieval.models.closed_vocabulary.platt import sample_validation_photos
from sg_retrieval.models.closed_vocabulary.potentials import get_object_terms, list_box_labels
from sg_retrieval.models.closed_vocabulary.refinement import BoxRefiner, RefinedPhoto
from sg_retrieval.models.linear import SAMPLE_ROWS, Whitening, fit_whitening

if TYPE_CHECKING:
    from sg_retrieval.models.closed_vocabulary.svm import FeatureSource

# HDF5 dataset names, in the order of the fields of `Whitening`.
WHITENING_DATASETS = ("mean", "scale", "mixing")
BLOCK_ROWS = 4096
REFINED_GROUP = "refined"
"""The validation photos that calibration scores whole, if refinement changes them, by their index."""


@dataclass(frozen=True, slots=True, eq=False)
class LabeledWindows:
    """The windows of one split, with the targets of one label."""

    map_features: FeatureSource
    on_object: Bool[np.ndarray, " windows"]
    """Whether the window matches any annotated object. The others are background."""
    positives: Int64[np.ndarray, " positives"]

    def get_negatives(self, objects_only: bool) -> Int64[np.ndarray, " negatives"]:
        is_negative = self.on_object.copy() if objects_only else np.ones_like(self.on_object)
        is_negative[self.positives] = False
        return np.flatnonzero(is_negative)


class _Targets(NamedTuple):
    on_object: Bool[np.ndarray, " windows"]
    positives: Int32[np.ndarray, "pairs 2"]
    """A label's index and a window that has it."""


class _SpilledWindows(NamedTuple):
    file: IO[bytes]
    """The raw features, in float16."""
    width: int
    targets: _Targets

    def read_rows(self, start: int, count: int) -> Float16[np.ndarray, "rows width"]:
        self.file.seek(start * self.width * 2)
        return np.frombuffer(self.file.read(count * self.width * 2), np.float16).reshape(-1, self.width)


def _label_windows(
    parts: list[Regions], scene: Scene, label_indices: dict[str, int], max_background: int, seed: int
) -> tuple[Float16[np.ndarray, "windows width"], _Targets]:
    """Select every box of `parts` that matches an object, and up to `max_background` background boxes."""
    graph, annotated_boxes = scene
    matches, background = label_boxes(np.concatenate([part.boxes for part in parts]), annotated_boxes)
    on_object = matches.any(axis=1)
    rng = np.random.default_rng(derive_seed(seed, "background", annotated_boxes.tobytes().hex()))
    rows = np.append(np.flatnonzero(on_object), rng.permutation(np.flatnonzero(background))[:max_background])
    positives = {
        (label_indices[label], window)
        for scene_object, matched in zip(graph.objects, matches[rows].T, strict=True)
        for label in get_object_terms(scene_object)
        if label in label_indices
        for window in np.flatnonzero(matched).tolist()
    }
    targets = _Targets(on_object[rows], np.array(sorted(positives), np.int32).reshape(-1, 2))
    return np.concatenate([part.features for part in parts], dtype=np.float16)[rows], targets


def _spill_windows(photos: Iterable[tuple[np.ndarray, _Targets]], file: IO[bytes]) -> _SpilledWindows:
    parts, row_count = [], 0
    for features, targets in photos:
        file.write(features.tobytes())
        targets.positives[:, 1] += row_count
        parts.append(targets)
        row_count += len(features)
    return _SpilledWindows(file, features.shape[1], _Targets(*map(np.concatenate, zip(*parts, strict=True))))


def _write_split(group: h5py.Group, windows: _SpilledWindows, whitening: Whitening, label_count: int) -> None:
    from sg_retrieval.models.closed_vocabulary.svm import quantize_features

    on_object, positives = windows.targets
    values = group.create_dataset("values", (len(on_object), windows.width), np.int8)
    scales = group.create_dataset("scales", len(on_object), np.float32)
    for start in range(0, len(on_object), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        values[rows], scales[rows] = quantize_features(
            whitening.whiten_features(windows.read_rows(start, BLOCK_ROWS))
        )
    labels, rows_by_label = positives[positives[:, 0].argsort(kind="stable")].T
    offsets = np.searchsorted(labels, np.arange(label_count + 1))
    store.write_group(
        group, {"on_object": on_object.view(np.uint8), "positives": rows_by_label, "label_offsets": offsets}
    )


def collect_windows(
    annotations: str,
    refiner: str,
    train: list[str],
    annotated: list[str],
    validation: list[str],
    fold: int,
    settings: Windows,
    seed: int,
    output: str,
) -> None:
    """Write the whitened, quantized windows of `fold` to `output`, which every SVM job memory-maps.

    `train` and `validation` are the proposals' region files, one per photo. `annotated` adds the annotated
    boxes of the training photos. Validation uses only proposals, as scoring does.
    """
    dataset, box_refiner = AnnotationReader(annotations), store.load_record(refiner, BoxRefiner)
    labels = list_box_labels(dataset.vocabulary)
    label_indices = {label: index for index, label in enumerate(labels)}

    def load_photo(path: str) -> RefinedPhoto:
        return box_refiner.refine_photo(store.load_record(path, Regions))

    def spill_split(role: int, file: IO[bytes], *photo_lists: Iterable[RefinedPhoto]) -> _SpilledWindows:
        scenes = dataset.iterate_scenes(dataset.splits.get_photo_indices(fold, role))
        photos = (
            _label_windows(
                [part.regions for part in parts], scene, label_indices, settings.background_per_photo, seed
            )
            for scene, *parts in zip(scenes, *photo_lists, strict=True)
        )
        return _spill_windows(photos, file)

    def refine_validation_photos(group: h5py.Group) -> Iterator[RefinedPhoto]:
        stored_indices = sample_validation_photos(range(len(validation))) if box_refiner.layers else ()
        for index, photo in enumerate(map(load_photo, validation)):
            if index in stored_indices:
                values = {"regions": store.encode_record(photo.regions), "objectness": photo.log_objectness}
                store.write_group(group.create_group(str(index)), values)
            yield photo

    # The system's temporary directory may be in memory.
    directory = Path(output).parent
    with (
        tempfile.TemporaryFile(dir=directory) as train_file,
        tempfile.TemporaryFile(dir=directory) as validation_file,
        store.create_hdf5(output, "windows") as file,
    ):
        splits = {
            "train": spill_split(TRAIN, train_file, map(load_photo, train), map(load_photo, annotated)),
            "validation": spill_split(
                VALIDATION, validation_file, refine_validation_photos(file.create_group(REFINED_GROUP))
            ),
        }
        row_count = len(splits["train"].targets.on_object)
        rows = range(0, row_count, math.ceil(row_count / SAMPLE_ROWS))
        whitening = fit_whitening(
            np.concatenate([splits["train"].read_rows(row, 1) for row in rows]), settings.whitening
        )
        store.write_group(file, {"labels": labels, **dict(zip(WHITENING_DATASETS, whitening, strict=True))})
        for name, windows in splits.items():
            _write_split(file.create_group(name), windows, whitening, len(labels))


def read_windows(path: store.PathLike, split: Literal["train", "validation"], label: str) -> LabeledWindows:
    """Read `split` from a file written by `collect_windows`, with the targets of `label`."""
    from sg_retrieval.models.closed_vocabulary.svm import QuantizedFeatures

    def map_features() -> QuantizedFeatures:
        with store.open_hdf5(path, "windows") as file:
            return QuantizedFeatures(
                *(store.memory_map_dataset(file[split][name]) for name in ("values", "scales"))
            )

    with store.open_hdf5(path, "windows") as file:
        group, label_index = file[split], store.read_node(file["labels"]).index(label)
        positives = group["positives"][slice(*group["label_offsets"][label_index : label_index + 2])]
        return LabeledWindows(map_features, group["on_object"][()].view(bool), positives.astype(np.int64))


def read_validation_photos(
    path: store.PathLike, region_paths: list[str], refiner: BoxRefiner
) -> Iterator[RefinedPhoto]:
    """Yield the sample of validation photos. `region_paths` is the `validation` of `collect_windows`."""
    with store.open_hdf5(path, "windows") as file:
        for index in sample_validation_photos(range(len(region_paths))):
            if group := file[REFINED_GROUP].get(str(index)):
                values = store.read_node(group)
                yield RefinedPhoto(store.decode_record(values["regions"], Regions), values["objectness"])
            else:
                yield refiner.refine_photo(store.load_record(region_paths[index], Regions))


def read_whitening(path: store.PathLike) -> Whitening:
    with store.open_hdf5(path, "windows") as file:
        return Whitening(*(file[name][()] for name in WHITENING_DATASETS))
