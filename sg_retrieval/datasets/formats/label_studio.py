"""Label Studio's JSON export, whose boxes are in percent of the photo."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.graph import SceneGraph, SceneObject
from sg_retrieval.core.json_input import Field, stream_json_list
from sg_retrieval.core.photo_files import has_photo_suffix
from sg_retrieval.datasets.directory import DatasetDirectory
from sg_retrieval.datasets.formats import base
from sg_retrieval.datasets.records import Diagnostics

FILE_PATTERNS = ("project-*.json", "label*studio*.json")

_URL_PREFIX = re.compile(r"^(?:\w+://[^/]*)?/data/local-files/?\?d=/?|^\w+://[^/]*/", re.IGNORECASE)
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-", re.IGNORECASE)


def read_scenes(directory: DatasetDirectory, diagnostics: Diagnostics) -> Iterator[base.Scene]:
    for path, split in base.assign_splits(directory.find_files(*FILE_PATTERNS), directory.root).items():
        directories = (
            *directory.find_photo_directories("photos", "images", "upload"),
            path.parent,
            directory.root,
        )
        scenes = []
        for task in stream_json_list(path, "task"):
            photo_name = _read_photo_name(task.get("data"), directory, directories)
            task.name += f" ({photo_name})"
            results = _select_results(task, diagnostics)
            graph, boxes, size = _read_graph(results, task.location, diagnostics)
            scenes.append(base.Scene(task.location, photo_name, directories, split, size, graph, boxes))
        # An export does not say whether its project offered relations.
        has_labels = any(scene.graph.relationships for scene in scenes)
        yield from (replace(scene, has_relationship_labels=has_labels) for scene in scenes)


def _read_photo_name(data: Field, directory: DatasetDirectory, directories: tuple[Path, ...]) -> str:
    """Convert the URL in a task's `data`, whose key the project chooses, to a path."""
    urls = (value.strip() for value in data.read_mapping().values() if isinstance(value, str))
    names = (unquote(_URL_PREFIX.sub("/", url).partition("?")[0]) for url in urls)
    name = next((name for name in names if has_photo_suffix(Path(name))), None)
    if name is None:
        data.raise_expected("the URL or the path of a photo")
    # Label Studio prefixes uploaded files, so the user's own copy has a shorter name.
    original_name = _UPLOAD_PREFIX.sub("", PurePosixPath(name).name)
    if original_name != PurePosixPath(name).name and not directory.find_photo(
        name, directories, data.location
    ):
        return original_name
    return name


def _select_results(task: Field, diagnostics: Diagnostics) -> list[Field]:
    """Return the results of the ground-truth annotation, or else of the last one that was not cancelled."""
    annotations = task.get("annotations", "completions").read_items("annotation")
    annotations = [annotation for annotation in annotations if not _is_true(annotation.get("was_cancelled"))]
    annotations.sort(key=lambda annotation: _is_true(annotation.get("ground_truth")))
    for annotation in annotations[:-1]:
        diagnostics.record_skip("additional annotation of a task", annotation.location)
    return annotations[-1].get("result").read_items("result") if annotations else []


def _is_true(field: Field) -> bool:
    return str(field.value).strip().lower() in ("true", "1")


def _read_graph(
    results: list[Field], location: str, diagnostics: Diagnostics
) -> tuple[SceneGraph, Boxes, base.Size | None]:
    # A region has one result for each control, all with the region's id.
    boxes: dict[str, base.Box] = {}
    names: dict[str, tuple[str, ...]] = defaultdict(tuple)
    attributes: dict[str, tuple[str, ...]] = defaultdict(tuple)
    triplets: list[tuple[str, str, str]] = []
    size, is_rotated = None, False
    for result in results:
        result_type = result.get("type").read_label()
        if result_type == "relation":
            triplets += _read_relation(result)
            continue
        value = result.get("value")
        # Ellipses and key points have an "x" but no "height".
        if value.get("x").is_missing or value.get("height").is_missing:
            diagnostics.record_skip("result that is not a rectangle", f"{result.location}: {result_type}")
            continue
        region_id = result.name if result.get("id").is_missing else result.get("id").read_string()
        size = base.read_declared_size(result, "original_width", "original_height") or size
        # The editor rotates only its view, and stores each box in the frame of the unrotated photo.
        view_rotation = result.get("image_rotation")
        is_rotated |= not view_rotation.is_missing and view_rotation.read_number() % 360 != 0
        boxes[region_id] = _read_box(value, size)
        names[region_id] += value.get("rectanglelabels", "labels").read_labels("label")
        attributes[region_id] += value.get("choices", "text").read_labels("attribute")
    if is_rotated:
        diagnostics.record_skip("rotation of the editor's view (the photo is used unrotated)", location)
    objects = tuple(
        SceneObject(base.select_first_name(names[region_id], location, diagnostics), attributes[region_id])
        for region_id in boxes
    )
    indices = {region_id: index for index, region_id in enumerate(boxes)}
    graph = SceneGraph(objects, base.resolve_relationships(triplets, indices, location, diagnostics))
    return *base.remove_blank_labels(
        graph, base.stack_boxes(list(boxes.values())), location, diagnostics
    ), size


def _read_relation(result: Field) -> list[tuple[str, str, str]]:
    source_id, target_id = result.get("from_id").read_string(), result.get("to_id").read_string()
    forward, backward = (source_id, target_id), (target_id, source_id)
    direction = result.get("direction")
    pairs = {"right": [forward], "left": [backward], "bi": [forward, backward]}.get(
        direction.read_label() or "right"
    )
    return [
        (subject_id, predicate, object_id)
        for subject_id, object_id in pairs or direction.raise_expected('"right", "left" or "bi"')
        for predicate in result.get("labels").read_labels("label") or [""]
    ]


def _read_box(value: Field, size: base.Size | None) -> base.Box:
    """Return the axis-aligned box around a rectangle, which rotates clockwise about its top left corner."""
    x, y, width, height = base.read_box_mapping(value)
    rotation = value.get("rotation")
    if rotation.is_missing or not (angle := math.radians(rotation.read_number())):
        return x, y, width, height
    if size is None:
        value.raise_error('is rotated, but has no "original_width" and "original_height". Add them.')
    # Percentages of the width and of the height are different units.
    aspect_ratio = size[0] / size[1]
    dx = width * math.cos(angle), -height * math.sin(angle) / aspect_ratio
    dy = width * math.sin(angle) * aspect_ratio, height * math.cos(angle)
    left, top = x + min(0, *dx, sum(dx)), y + min(0, *dy, sum(dy))
    return left, top, sum(map(abs, dx)), sum(map(abs, dy))


FORMAT = base.Format(
    "Label Studio",
    FILE_PATTERNS,
    read_scenes,
    box_order="x, y, width, height, in percent",
    ignores_orientation=False,
    box_extent=100,
)
