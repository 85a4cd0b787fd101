"""Boxes and features that were computed elsewhere, in one `<photo id>.npz` file a photo."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.core.arrays import check_matrix, read_arrays
from sg_retrieval.core.boxes import Boxes, compute_area, compute_iou_matrix, from_corners, to_corners
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import compute_digest
from sg_retrieval.core.photo_files import compute_content_hash, map_files_cached, walk_files
from sg_retrieval.datasets.annotations import MIN_BOX_SIDE
from sg_retrieval.datasets.box_normalization import (
    MAX_INVALID_FRACTION,
    MIN_FRACTION_INSIDE,
    MIN_INVALID_COUNT,
)
from sg_retrieval.datasets.directory import PhotoNames
from sg_retrieval.features.regions import Regions

SUFFIX = ".npz"
ANNOTATED_NAMES = ("annotated_boxes", "annotated_features")
MAX_FEATURE = float(np.finfo(np.float16).max)


class FeatureFile(NamedTuple):
    path: Path
    photo_size: Sequence[int]


@dataclass(frozen=True, eq=False)
class FeatureFiles:
    by_photo: Mapping[str, FeatureFile]
    """By the photo's path."""
    digest: str


def _read_file(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of `path`, after the checks that do not need the photo."""
    arrays = read_arrays(path, ("boxes", "features"), (*ANNOTATED_NAMES, "size"))
    if sum(name in arrays for name in ANNOTATED_NAMES) == 1:
        raise InputError(f"{path}: must have both {' and '.join(ANNOTATED_NAMES)}, or neither.")
    width = None
    for prefix in ("", "annotated_") if ANNOTATED_NAMES[0] in arrays else ("",):
        boxes, features = arrays[f"{prefix}boxes"], arrays[f"{prefix}features"]
        check_matrix(boxes, (None, 4), f"{path}: {prefix}boxes", "x, y, width and height of each box")
        check_matrix(features, (len(boxes), width), f"{path}: {prefix}features", "one row for each box")
        width = features.shape[1]
        if not np.isfinite(boxes).all():
            raise InputError(f"{path}: {prefix}boxes has a value that is not finite. Remove that box.")
        if not (abs(features) <= MAX_FEATURE).all():
            raise InputError(
                f"{path}: {prefix}features has NaN, or a magnitude above {MAX_FEATURE:g}, the largest in "
                "float16. Correct or scale the values."
            )
    if not arrays["features"].size:
        raise InputError(
            f"{path}: has no boxes or no features. Save at least one box, such as the whole photo."
        )
    size = arrays.get("size", np.ones(2))
    if size.shape != (2,) or size.dtype.kind not in "iuf" or not (np.isfinite(size) & (size > 0)).all():
        raise InputError(f"{path}: size is {size.tolist()!r}. Save two positive numbers: width and height.")
    return arrays


def _inspect_file(path: Path) -> tuple[str, int]:
    return compute_content_hash(path), _read_file(path)["features"].shape[1]


def find_feature_files(
    directory: Path, photos: Sequence[tuple[str, str, Sequence[int]]], cache_file: Path
) -> FeatureFiles:
    """Find and validate the file of each of `photos`, which are given as id, path and size."""
    if not directory.is_dir():
        raise InputError(
            f"features.model is {directory}, which is not a directory. With the precomputed backbone, "
            f"name the directory of the <photo id>{SUFFIX} files."
        )
    prefix = f"{directory}{os.sep}"
    paths_by_name = {
        str(path).removeprefix(prefix)[: -len(SUFFIX)]: path
        for path in walk_files(directory)
        if path.suffix.lower() == SUFFIX
    }
    known_names = PhotoNames(paths_by_name)
    names = {photo_id: known_names.find_name(photo_id, str(directory)) for photo_id, _, _ in photos}
    if missing_ids := [photo_id for photo_id, name in names.items() if name is None]:
        raise InputError(
            f"{directory}: has no file for {len(missing_ids):,} of {len(photos):,} photos, such as "
            f"{missing_ids[0]}{SUFFIX}. results/photos.jsonl lists the ids."
        )
    ids_by_name: dict[str | None, str] = {}
    for photo_id, name in names.items():
        if (other_id := ids_by_name.setdefault(name, photo_id)) != photo_id:
            raise InputError(
                f"{directory}: {name}{SUFFIX} fits both {other_id} and {photo_id}. Use the full ids."
            )
    paths = [paths_by_name[str(names[photo_id])] for photo_id, _, _ in photos]
    hashes, widths = zip(*map_files_cached(_inspect_file, paths, cache_file), strict=True)
    for path, width in zip(paths, widths, strict=True):
        if width != widths[0]:
            raise InputError(f"{path}: has {width} features a box, but {paths[0]} has {widths[0]}.")
    files = {
        photo_path: FeatureFile(path, size) for (_, photo_path, size), path in zip(photos, paths, strict=True)
    }
    return FeatureFiles(files, compute_digest(hashes))


def _convert_boxes(boxes: np.ndarray, size: np.ndarray, location: str) -> Boxes:
    """Return `boxes` as fractions of `size`, clipped to the photo."""
    if len(boxes) and boxes[:, 2:].max() <= 1 and size.min() > 2:
        raise InputError(
            f"{location} are no larger than one pixel, so they are probably fractions. Add size=[1, 1]."
        )
    fractions = boxes / np.tile(size, 2)
    clipped = from_corners(to_corners(fractions).clip(0, 1))
    is_invalid = (fractions[:, 2:] < 0).any(axis=1)
    is_invalid |= compute_area(clipped) < MIN_FRACTION_INSIDE * compute_area(fractions)
    if is_invalid.sum() >= max(MIN_INVALID_COUNT, MAX_INVALID_FRACTION * len(boxes)):
        raise InputError(
            f"{location}: {is_invalid.sum():,} of {len(boxes):,} extend far outside the photo of "
            f"{size[0]:g} x {size[1]:g} pixels. Save x, y, width and height, not corners. If the photo was "
            "resized, add size=[width, height]."
        )
    return np.maximum(clipped, [0, 0, MIN_BOX_SIDE, MIN_BOX_SIDE]).astype(np.float32)


def _load_regions(file: FeatureFile) -> list[Regions]:
    """Return the candidate boxes, followed by the annotated ones if `file` has them."""
    arrays = _read_file(file.path)
    size = np.array(arrays.get("size", file.photo_size), float)
    return [
        Regions(
            _convert_boxes(arrays[f"{prefix}boxes"], size, f"{file.path}: {prefix}boxes"),
            arrays[f"{prefix}features"].astype(np.float16),
        )
        for prefix in ("", "annotated_")
        if f"{prefix}boxes" in arrays
    ]


def import_features(
    models: list[str], proposals: list[str], photo: str, files: FeatureFiles, output: str
) -> None:
    """Stands in for `extract_features`, whose `models` and `proposals` are empty here."""
    store.save_record(output, _load_regions(files.by_photo[photo])[0])


def import_box_features(
    models: list[str], regions: str, photo: str, boxes: Boxes, files: FeatureFiles, output: str
) -> None:
    """Stands in for `extract_box_features`: write the given box that is closest to each of `boxes`.

    It keeps its own coordinates, so one that misses the annotated box does not become a positive example.
    """
    parts = _load_regions(files.by_photo[photo])[::-1]
    given_boxes = np.concatenate([part.boxes for part in parts])
    rows = compute_iou_matrix(boxes, given_boxes).argmax(axis=1)
    store.save_record(
        output, Regions(given_boxes[rows], np.concatenate([part.features for part in parts])[rows])
    )
