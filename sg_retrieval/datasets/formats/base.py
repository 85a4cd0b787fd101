"""The interface of a format reader, and the parsing and graph operations that readers share."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.graph import Relationship, SceneGraph
from sg_retrieval.core.graph_json import REPEATED_ATTRIBUTE, REPEATED_RELATIONSHIP
from sg_retrieval.core.json_input import Field
from sg_retrieval.datasets.directory import DatasetDirectory
from sg_retrieval.datasets.records import Diagnostics, Split

type Size = tuple[float, float]
type Box = tuple[float, ...]

MAX_COORDINATE = 1e9
MAX_LABEL_FILE_BYTES = 10_000_000
XYWH_ORDER = "x, y, width, height"


@dataclass(frozen=True, slots=True, eq=False)
class Scene:
    """One photo's annotations as written, before they are matched to the photo file."""

    location: str
    """The file and the record, for messages."""
    photo_name: str
    directories: tuple[Path, ...]
    """The directories to search for `photo_name`, in order."""
    split: Split
    declared_size: Size | None
    graph: SceneGraph
    boxes: Boxes
    has_relationship_labels: bool = True
    overlaps_visual_genome: bool = False


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    file_patterns: tuple[str, ...]
    """A directory is in this format if one of its files matches one of these globs."""
    read_scenes: Callable[[DatasetDirectory, Diagnostics], Iterator[Scene]]
    box_order: str = XYWH_ORDER
    ignores_orientation: bool = True
    """Whether boxes refer to the stored pixels, for photos whose size and boxes leave that undecided."""
    skips_size_mismatches: bool = False
    """Skip a photo that its boxes do not fit, in datasets that are too large to correct manually."""
    box_extent: float | None = None
    """The coordinate of the photo's right and bottom edges, if boxes are relative and not in pixels."""
    has_duplicate_boxes: bool = False
    """Whether several annotators may each have drawn a box around the same object."""


class PredicateNormalizer:
    """Replaces a dataset's own predicates with those of the other datasets, and reports each once."""

    def __init__(self, replacements: Mapping[str, str], diagnostics: Diagnostics) -> None:
        self._replacements, self._diagnostics = replacements, diagnostics
        self._unreported = set(replacements)

    def normalize_predicate(self, predicate: str) -> str:
        replacement = self._replacements.get(predicate, predicate)
        if predicate in self._unreported:
            self._unreported.remove(predicate)
            self._diagnostics.record_repair("predicate normalized", f"{predicate} -> {replacement}")
        return replacement


def create_graph_reporter(location: str, diagnostics: Diagnostics) -> Callable[[str, str], None]:
    """Return a callback for `core.graph_json` that records into `diagnostics`."""

    def record_diagnostic(kind: str, detail: str) -> None:
        is_repair = kind in (REPEATED_ATTRIBUTE, REPEATED_RELATIONSHIP)
        (diagnostics.record_repair if is_repair else diagnostics.record_skip)(kind, f"{location}: {detail}")

    return record_diagnostic


def select_first_name(names: Iterable[str], location: str, diagnostics: Diagnostics) -> str:
    """Return the first of an object's `names`, and report the others."""
    name, *other_names = dict.fromkeys(names) or [""]
    if other_names:
        diagnostics.record_skip(
            "additional name of an object", f"{location}: {', '.join(other_names)} (kept: {name})"
        )
    return name


def read_first_name(record: Field, diagnostics: Diagnostics) -> str:
    return select_first_name(record.get("names", "name").read_labels("name"), record.location, diagnostics)


def read_coordinate(field: Field) -> float:
    number = field.read_number()
    return number if abs(number) < MAX_COORDINATE else field.raise_expected("a pixel coordinate")


def read_box_mapping(record: Field) -> Box:
    """Read the keys x, y, w (or width) and h (or height)."""
    fields = record.get("x"), record.get("y"), record.get("w", "width"), record.get("h", "height")
    return tuple(map(read_coordinate, fields))


def read_box_list(field: Field, order: str = XYWH_ORDER) -> Box:
    """Read four numbers, whose meaning `order` gives for the error message."""
    if not isinstance(field.value, list) or len(field.value) != 4:
        field.raise_expected(f"four numbers: [{order}]")
    return tuple(read_coordinate(Field(value, field.name, field.parent)) for value in field.value)


def stack_boxes(boxes: Sequence[Box]) -> Boxes:
    return np.array(boxes, dtype=np.float32).reshape(-1, 4)


def read_declared_size(record: Field, width_key: str = "width", height_key: str = "height") -> Size | None:
    width, height = record.get(width_key), record.get(height_key)
    if width.is_missing or height.is_missing:
        return None
    size = read_coordinate(width), read_coordinate(height)
    # Annotation tools write 0 for an unknown size.
    return size if min(size) >= 1 else None


def resolve_relationships(
    triplets: Iterable[tuple[str, str, str]],
    indices: Mapping[str, int],
    location: str,
    diagnostics: Diagnostics,
) -> tuple[Relationship, ...]:
    """Convert (subject id, predicate, object id) `triplets`, and skip those with an id outside `indices`."""
    relationships = []
    for subject_id, predicate, object_id in triplets:
        if subject_id in indices and object_id in indices:
            relationships.append(Relationship(indices[subject_id], predicate, indices[object_id]))
        else:
            diagnostics.record_skip(
                "relationship of an unlisted object", f"{location}: {subject_id} {predicate} {object_id}"
            )
    return tuple(relationships)


def select_subgraph(graph: SceneGraph, object_indices: Sequence[int]) -> SceneGraph:
    """Return the objects at `object_indices` and the relationships among them."""
    new_indices = {old: new for new, old in enumerate(object_indices)}
    # If the first member of an "or" group is removed, the next one replaces it.
    group_heads: dict[int, int] = {}
    objects = []
    for old, new in new_indices.items():
        scene_object = graph.objects[old]
        if (head := scene_object.alternative_to) is not None:
            new_head = new_indices[head] if head in new_indices else group_heads.setdefault(head, new)
            scene_object = replace(scene_object, alternative_to=None if new_head == new else new_head)
        objects.append(scene_object)
    relationships = tuple(
        Relationship(new_indices[edge.subject], edge.predicate, new_indices[edge.object])
        for edge in graph.relationships
        if edge.subject in new_indices and edge.object in new_indices
    )
    return replace(graph, objects=tuple(objects), relationships=relationships)


def remove_objects(
    graph: SceneGraph, boxes: Boxes, mask: Sequence[bool], kind: str, location: str, diagnostics: Diagnostics
) -> tuple[SceneGraph, Boxes]:
    """Remove the objects where `mask` is true, with their relationships, and report each as `kind`."""
    if not any(mask):
        return graph, boxes
    for scene_object, box, is_removed in zip(graph.objects, boxes.tolist(), mask, strict=True):
        if is_removed:
            coordinates = ", ".join(f"{value:g}" for value in box)
            diagnostics.record_skip(kind, f"{location}: {scene_object.name or 'object'} at {coordinates}")
    for relationship in graph.relationships:
        if mask[relationship.subject] or mask[relationship.object]:
            triplet = " ".join(graph.get_triplet(relationship))
            diagnostics.record_skip("relationship of a skipped object", f"{location}: {triplet}")
    kept_indices = [index for index, is_removed in enumerate(mask) if not is_removed]
    return select_subgraph(graph, kept_indices), boxes[kept_indices]


def remove_blank_labels(
    graph: SceneGraph, boxes: Boxes, location: str, diagnostics: Diagnostics
) -> tuple[SceneGraph, Boxes]:
    """Remove objects with an empty name and relationships with an empty predicate."""
    for relationship in graph.relationships:
        if not relationship.predicate:
            names = " ? ".join(graph.get_triplet(relationship)[::2])
            diagnostics.record_skip("relationship with no predicate", f"{location}: {names}")
    graph = SceneGraph(graph.objects, tuple(edge for edge in graph.relationships if edge.predicate))
    is_unnamed = [not scene_object.name for scene_object in graph.objects]
    return remove_objects(graph, boxes, is_unnamed, "object with no name", location, diagnostics)


def assign_splits(paths: Sequence[Path], root: Path) -> dict[Path, Split]:
    """Infer each annotation file's split from the words in its path below `root`.

    A validation file is the test split if there is no test file, and otherwise training data.
    """
    words = {path: set(re.findall("[a-z]+", str(path.relative_to(root)).lower())) for path in paths}
    test_paths = [path for path in paths if "test" in words[path]] or [
        path for path in paths if words[path] & {"val", "valid", "validation"}
    ]
    return {path: "test" if path in test_paths else "train" for path in paths}
