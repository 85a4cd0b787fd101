"""Conversion of annotated boxes to displayed pixels: scaling, rotation, clipping, and unit checks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from sg_retrieval.core.boxes import Boxes, compute_area, from_corners, to_corners
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph_json import deduplicate_graph
from sg_retrieval.core.photos import TRANSPOSING_ORIENTATIONS
from sg_retrieval.datasets.formats.base import Format, Scene, Size, create_graph_reporter, remove_objects
from sg_retrieval.datasets.photo_matching import MatchedScene
from sg_retrieval.datasets.records import AnnotatedPhoto, Diagnostics

# Annotators drag boxes slightly past the edge, and resizing rounds a size.
OVERFLOW_TOLERANCE = 0.02
ROUNDING_TOLERANCE_PIXELS = 2

# A box with less than MIN_FRACTION_INSIDE in the photo is invalid. Many indicate a wrong coordinate order.
MIN_FRACTION_INSIDE = 0.8
MAX_INVALID_FRACTION = 0.2
MIN_INVALID_COUNT = 3

# Thresholds on the probability that pixel boxes all end within 100 pixels of the origin.
PERCENT_THRESHOLD_FRACTIONAL = 1e-2
PERCENT_THRESHOLD_INTEGRAL = 1e-6

type SizeStatus = Literal["equal", "resized", "misdeclared", "ambiguous", "incompatible"]


@dataclass(frozen=True, slots=True)
class Frame:
    """The pixel grid, stored or displayed, that a scene's boxes refer to."""

    size: Size
    orientation: int
    """The EXIF orientation that must still be applied to the boxes."""
    is_assumed: bool = False
    """Neither the declared size nor the boxes distinguish the stored grid from the displayed one."""


def normalize_boxes(
    matches: Sequence[MatchedScene], dataset_format: Format, diagnostics: Diagnostics
) -> list[AnnotatedPhoto]:
    """Return the photos with valid boxes in displayed pixels. Reject a dataset in another box convention."""
    if dataset_format.box_extent:
        matches = [_scale_relative_boxes(match, dataset_format) for match in matches]
    else:
        _reject_relative_boxes(matches)
    photos = []
    invalid_locations: list[str] = []
    box_count = 0
    for match, boxes, is_transformed in _transform_boxes(matches, dataset_format, diagnostics):
        scene, location = match.scene, match.scene.location
        is_empty = (boxes[:, 2:] <= 0).any(axis=1).tolist()
        graph, boxes = remove_objects(scene.graph, boxes, is_empty, "box with no area", location, diagnostics)
        box_count += len(is_empty)
        invalid_locations += [location] * sum(is_empty)
        corners = to_corners(boxes)
        clipped_corners = corners.clip(0, np.array(match.size * 2, np.float32))
        overflows = (abs(clipped_corners - corners) > 0.01).any(axis=1)
        if overflows.any():
            clipped = from_corners(clipped_corners)
            is_invalid = compute_area(clipped) < MIN_FRACTION_INSIDE * compute_area(boxes)
            invalid_locations += [location] * int(is_invalid.sum())
            is_outside = compute_area(clipped) <= 0
            for index in np.flatnonzero(overflows & ~is_outside):
                diagnostics.record_repair(
                    "box clipped to the photo", f"{location}: {graph.objects[index].name}"
                )
            boxes = np.where((overflows & ~is_outside)[:, None], clipped, boxes)
            graph, boxes = remove_objects(
                graph, boxes, is_outside.tolist(), "box outside the photo", location, diagnostics
            )
        if not graph.objects:
            diagnostics.record_skipped_photo("photo with no objects", location)
            continue
        graph = deduplicate_graph(graph, create_graph_reporter(location, diagnostics))
        photos.append(
            AnnotatedPhoto(
                match.photo_id,
                match.path,
                match.content_hash,
                *match.size,
                scene.split,
                graph,
                boxes,
                scene.has_relationship_labels,
                is_transformed,
                match.fingerprint,
            )
        )
    if len(invalid_locations) >= max(MIN_INVALID_COUNT, MAX_INVALID_FRACTION * box_count):
        raise InputError(
            f"{invalid_locations[0]}: {len(invalid_locations):,} of the dataset's {box_count:,} boxes, "
            "from here, have no area or extend far outside their photo, so the coordinates are probably in "
            f"another order. Write them as {dataset_format.box_order}."
        )
    return photos


def _scale_relative_boxes(match: MatchedScene, dataset_format: Format) -> MatchedScene:
    is_transposed = dataset_format.ignores_orientation and match.orientation in TRANSPOSING_ORIENTATIONS
    size = match.size[::-1] if is_transposed else match.size
    declared_size = match.scene.declared_size
    # The tool's own size tells whether it applied a transposing orientation.
    if (
        declared_size
        and not _is_same_aspect(declared_size, size)
        and match.orientation in TRANSPOSING_ORIENTATIONS
    ):
        size = size[::-1]
    boxes = (match.scene.boxes * np.divide(size * 2, dataset_format.box_extent or 1)).astype(np.float32)
    return replace(match, scene=replace(match.scene, boxes=boxes, declared_size=size))


def _reject_relative_boxes(matches: Sequence[MatchedScene]) -> None:
    matches = [match for match in matches if len(match.scene.boxes)]
    if not matches or any(
        to_corners(match.scene.boxes).max() > 100 * (1 + OVERFLOW_TOLERANCE) for match in matches
    ):
        return
    location = matches[0].scene.location
    boxes = np.concatenate([match.scene.boxes for match in matches])
    if 0 < boxes[:, 2:].max() <= 1 and any(min(match.size) > 2 for match in matches):
        raise InputError(
            f"{location}: no box in the dataset is larger than one pixel, so the coordinates are probably "
            "fractions of the photo. Multiply them by its width and height."
        )
    sizes = np.array([match.scene.declared_size or match.size for match in matches])
    corner_fractions = np.minimum(100 / sizes, 1).prod(axis=1)
    probability = np.prod(corner_fractions ** [len(match.scene.boxes) for match in matches])
    threshold = PERCENT_THRESHOLD_FRACTIONAL if (boxes % 1).any() else PERCENT_THRESHOLD_INTEGRAL
    if probability < threshold and corner_fractions.min() < 0.5:
        raise InputError(
            f"{location}: all {len(boxes):,} boxes end within 100 pixels of the top left "
            f"corner, in photos of up to {sizes.max():g} pixels, so they are probably percentages. "
            "Multiply them by the photo's width and height, and divide by 100."
        )


def _transform_boxes(
    matches: Sequence[MatchedScene], dataset_format: Format, diagnostics: Diagnostics
) -> Iterator[tuple[MatchedScene, Boxes, bool]]:
    """Yield each usable match, its boxes in displayed pixels, and whether those need a visual check."""
    frames = [_select_frame(match, dataset_format.ignores_orientation) for match in matches]
    statuses = [_classify_size(match.scene, frame) for match, frame in zip(matches, frames, strict=True)]
    # Photos are resized in bulk, so the unambiguous cases decide the rest if they all agree.
    is_bulk_resized = "resized" in statuses and "misdeclared" not in statuses
    for match, frame, status in zip(matches, frames, statuses, strict=True):
        scene = match.scene
        if status == "ambiguous" and is_bulk_resized and _is_same_aspect(scene.declared_size, frame.size):
            status = "resized"
        if (boxes := _scale_boxes(scene, frame, status, dataset_format, diagnostics)) is None:
            continue
        if is_oriented := frame.is_assumed or frame.orientation != 1:
            grid = "displayed" if frame.orientation == 1 else "stored"
            kind = (
                f"boxes assumed to refer to the {grid} pixels"
                if frame.is_assumed
                else "boxes rotated with their photo"
            )
            diagnostics.record_repair(kind, f"{scene.location}: EXIF orientation {match.orientation}")
        yield match, _apply_orientation(boxes, frame), is_oriented or status == "resized"


def _select_frame(match: MatchedScene, prefer_stored: bool) -> Frame:
    displayed = Frame(match.size, 1)
    if match.orientation == 1:
        return displayed
    is_transposed = match.orientation in TRANSPOSING_ORIENTATIONS
    stored = Frame(match.size[::-1] if is_transposed else match.size, match.orientation)
    declared_size = match.scene.declared_size
    by_size = [frame for frame in (stored, displayed) if _is_same_aspect(declared_size, frame.size)]
    by_boxes = [frame for frame in (stored, displayed) if _contains_boxes(frame.size, match.scene.boxes)]
    # A tool can declare the stored size while it displays the rotated photo, so the boxes take precedence.
    is_resized = by_size and declared_size and not _is_same_size(declared_size, by_size[0].size)
    for candidates in (by_size,) if is_resized else (by_boxes, by_size):
        if len(candidates) == 1:
            return candidates[0]
    return replace(stored if prefer_stored else displayed, is_assumed=True)


def _classify_size(scene: Scene, frame: Frame) -> SizeStatus:
    """Return whether the boxes refer to the declared size ("resized") or the actual one ("misdeclared")."""
    declared_size = scene.declared_size
    if declared_size is None or _is_same_size(declared_size, frame.size):
        return "equal"
    fits_declared = _contains_boxes(declared_size, scene.boxes)
    if _contains_boxes(frame.size, scene.boxes):
        return "ambiguous" if fits_declared else "misdeclared"
    return "resized" if fits_declared and _is_same_aspect(declared_size, frame.size) else "incompatible"


def _scale_boxes(
    scene: Scene, frame: Frame, status: SizeStatus, dataset_format: Format, diagnostics: Diagnostics
) -> Boxes | None:
    """Return the boxes at `frame.size`, or None if the photo is skipped."""
    if status == "equal" or scene.declared_size is None:
        return scene.boxes
    mismatch = "{}: declares {:g} x {:g} pixels, but the photo has {} x {}".format(
        scene.location, *scene.declared_size, *frame.size
    )
    if status == "resized":
        diagnostics.record_repair("boxes scaled to a resized photo", mismatch)
        return (scene.boxes * np.tile(np.divide(frame.size, scene.declared_size), 2)).astype(np.float32)
    if status == "misdeclared":
        diagnostics.record_repair(
            "declared size ignored, because the boxes fit only the actual size", mismatch
        )
        return scene.boxes
    if dataset_format.skips_size_mismatches:
        diagnostics.record_skipped_photo("photo whose size is not the declared one", mismatch)
        return None
    cause = "could refer to either size" if status == "ambiguous" else "do not fit it, even when scaled"
    raise InputError(
        f"{mismatch}, and its boxes {cause}. Restore the photo that was annotated, or declare the actual "
        "size and write the boxes in those pixels."
    )


def _apply_orientation(boxes: Boxes, frame: Frame) -> Boxes:
    if frame.orientation == 1:
        return boxes
    oriented = boxes.copy()
    for axis, mirroring_orientations in enumerate([(2, 3, 7, 8), (3, 4, 6, 7)]):
        if frame.orientation in mirroring_orientations:
            oriented[:, axis] = frame.size[axis] - boxes[:, axis] - boxes[:, axis + 2]
    return oriented[:, [1, 0, 3, 2]] if frame.orientation in TRANSPOSING_ORIENTATIONS else oriented


def _contains_boxes(size: Size, boxes: Boxes) -> bool:
    limits = np.multiply(size, 1 + OVERFLOW_TOLERANCE) + ROUNDING_TOLERANCE_PIXELS
    return bool((to_corners(boxes)[:, 2:] <= limits).all())


def _is_same_size(first: Size, second: Size) -> bool:
    return max(abs(first[0] - second[0]), abs(first[1] - second[1])) <= ROUNDING_TOLERANCE_PIXELS


def _is_same_aspect(declared_size: Size | None, size: Size) -> bool:
    if declared_size is None:
        return False
    smaller, larger = sorted([declared_size, size], key=max)
    scale = max(smaller) / max(larger)
    return _is_same_size(smaller, (larger[0] * scale, larger[1] * scale))
