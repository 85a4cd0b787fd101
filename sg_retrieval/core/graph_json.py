"""Deserialization and validation of the public JSON form of a scene graph."""

import logging
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sg_retrieval.core.errors import escape_control_characters
from sg_retrieval.core.graph import (
    MAX_ATTRIBUTES,
    MAX_CAPTION_LENGTH,
    MAX_COUNT,
    MAX_NEGATED_CAPTIONS,
    POSITIONS,
    Relationship,
    SceneGraph,
    SceneObject,
    normalize_caption,
)
from sg_retrieval.core.json_input import Field, parse_json, read_text

MAX_OBJECTS = 256
MAX_RELATIONSHIPS = 1024
MAX_GRAPH_BYTES = 1_000_000

REPEATED_ATTRIBUTE = "repeated attribute counted once"
REPEATED_RELATIONSHIP = "repeated relationship counted once"
SELF_RELATIONSHIP = "relationship from an object to itself"
UNKNOWN_KEY = "unknown key"

_QUERY_KEYS = ("caption", "negated_captions")
_QUERY_OBJECT_KEYS = ("negated_attributes", "absent", "min_count", "max_count", "position", "alternative_to")
_OPPOSITE_POSITIONS = (("left", "right"), ("top", "bottom"), ("foreground", "background"))
_POSITION_SPELLINGS = {"centre": "center", "middle": "center"}

_NEGATED_ATTRIBUTE = re.compile(r"(?:not|non)[ -](\w.*)")
# A "no parking sign" is present.
_NEGATED_NAME = re.compile(r"no (?!(?:\w+ing|entry|exit|vacancy|u-turn) (?:sign|zone)s?$)(\w.*)")
_NEGATED_PREDICATE = re.compile(r"(?:(?:is|are|does|do)(?: not|n['\u2019]?t)|not) (\w.*)|(\w.*) no")

type Report = Callable[[str, str], None]
"""A callback that takes the category of a dropped element, and its text."""

log = logging.getLogger(__name__)


def read_graph(path: str | os.PathLike[str], left_out: list[str] | None = None) -> SceneGraph:
    """Read the query in the JSON file at `path`."""
    return read_query_record(parse_json(read_text(path, MAX_GRAPH_BYTES), str(path)), left_out)


def graph_from_dict(data: Any, location: str = "the query", left_out: list[str] | None = None) -> SceneGraph:
    """Return the query in `data`, with normalized labels. Error messages start with `location`."""
    return read_query_record(Field(data, location), left_out)


def read_query_record(record: Field, left_out: list[str] | None = None) -> SceneGraph:
    """Validate and read a query. Dropped elements are appended to `left_out`, or logged if it is None."""
    _check_length(record.get("objects"), MAX_OBJECTS)
    _check_length(record.get("relationships"), MAX_RELATIONSHIPS)
    _check_length(record.get("negated_captions"), MAX_NEGATED_CAPTIONS)
    object_fields = record.get("objects").read_items("object")
    for field in object_fields:
        if isinstance(field.value, dict):
            _check_length(field.get("attributes"), MAX_ATTRIBUTES)
            _check_length(field.get("negated_attributes"), MAX_ATTRIBUTES)

    def report_dropped(category: str, detail: str) -> None:
        if category not in (SELF_RELATIONSHIP, UNKNOWN_KEY):
            return
        dropped = f"{category} ({escape_control_characters(detail[:200])})"
        if left_out is None:
            log.warning("%s: left out: %s.", record.location, dropped)
        elif dropped not in left_out:
            left_out.append(dropped)

    graph = read_graph_record(record, report_dropped, _QUERY_KEYS, _QUERY_OBJECT_KEYS)
    for field in record.get("relationships").read_items("relationship"):
        if unknown_keys := field.find_unknown_keys("subject", "predicate", "object"):
            report_dropped(UNKNOWN_KEY, ", ".join(unknown_keys))
    objects: list[SceneObject] = []
    for field, scene_object in zip(object_fields, graph.objects, strict=True):
        objects.append(_read_query_object(field, scene_object, objects))
    negated_captions = map(_read_caption, record.get("negated_captions").read_items("negated caption"))
    graph = SceneGraph(
        tuple(objects),
        graph.relationships,
        _read_caption(record.get("caption")),
        tuple(dict.fromkeys(filter(None, negated_captions))),
    )
    if not (graph.objects or graph.caption or graph.negated_captions):
        record.raise_error(
            'has no objects. Give at least one, as in {"objects": [{"name": "dog"}]}, or a "caption".'
        )
    graph = _resolve_negated_predicates(deduplicate_graph(graph, report_dropped))
    return deduplicate_graph(graph, report_dropped)


def read_graph_record(
    record: Field, report: Report, own_keys: tuple[str, ...] = (), object_keys: tuple[str, ...] = ()
) -> SceneGraph:
    """Read names, attributes and relationships, including duplicates.

    The caller reads `own_keys` of the record and `object_keys` of each object. Other keys go to `report`.
    """
    object_fields = record.get("objects").read_items("object")
    unknown_keys = record.find_unknown_keys("objects", "relationships", *own_keys)
    for field in object_fields:
        # A query may reuse an annotated object, so "box" is always accepted.
        if isinstance(field.value, dict):
            unknown_keys += field.find_unknown_keys("name", "attributes", "box", *object_keys)
    if unknown_keys:
        report(UNKNOWN_KEY, ", ".join(dict.fromkeys(unknown_keys)))
    objects = tuple(map(_read_object, object_fields))
    relationships = tuple(
        Relationship(
            field.get("subject").read_index(len(objects), "object"),
            field.get("predicate").read_required_label(),
            field.get("object").read_index(len(objects), "object"),
        )
        for field in record.get("relationships").read_items("relationship")
    )
    return SceneGraph(objects, relationships)


def deduplicate_graph(graph: SceneGraph, report: Report) -> SceneGraph:
    """Return `graph` without duplicates and self-relationships, each of which goes to `report`."""
    objects = []
    for scene_object in graph.objects:
        attributes = scene_object.attributes
        if len(attributes) > 1 and len(distinct := dict.fromkeys(attributes)) < len(attributes):
            report(REPEATED_ATTRIBUTE, scene_object.phrase)
            scene_object = replace(scene_object, attributes=tuple(distinct))
        objects.append(scene_object)
    relationships: dict[Relationship, None] = {}
    for relationship in graph.relationships:
        if relationship.subject == relationship.object:
            report(SELF_RELATIONSHIP, " ".join(graph.get_triplet(relationship)))
        elif relationship in relationships:
            report(REPEATED_RELATIONSHIP, " ".join(graph.get_triplet(relationship)))
        else:
            relationships[relationship] = None
    return replace(graph, objects=tuple(objects), relationships=tuple(relationships))


def _read_object(field: Field) -> SceneObject:
    if isinstance(field.value, str):
        return SceneObject(field.read_required_label())
    return SceneObject(
        field.get("name").read_required_label(), field.get("attributes").read_labels("attribute")
    )


def _read_query_object(field: Field, base: SceneObject, previous: list[SceneObject]) -> SceneObject:
    """Return `base` with the query fields of `field`, and with the negations in its labels resolved."""
    if isinstance(field.value, str):
        field = Field({}, field.location)
    name, absent = base.name, _read_boolean(field.get("absent"))
    if not absent and (negated_name := _NEGATED_NAME.fullmatch(name)):
        name, absent = "person" if negated_name[1] == "one" else negated_name[1], True
    matches = {attribute: _NEGATED_ATTRIBUTE.fullmatch(attribute) for attribute in base.attributes}
    negated_attributes = (
        *field.get("negated_attributes").read_labels("negated attribute"),
        *(match[1] for match in matches.values() if match),
    )
    min_count, max_count = _read_count(field.get("min_count")), _read_count(field.get("max_count"))
    if max_count == 0 and not min_count:
        absent, min_count, max_count = True, None, None
    min_count = 1 if min_count is None else min_count
    if max_count is not None and max_count < min_count:
        field.raise_error(
            f"has min_count {min_count} and max_count {max_count}. Set max_count to at least min_count."
        )
    if absent and (min_count, max_count) != (1, None):
        field.raise_error(
            'is absent and has a count. Remove "absent", or remove "min_count" and "max_count".'
        )
    return SceneObject(
        name,
        tuple(attribute for attribute, match in matches.items() if not match),
        tuple(dict.fromkeys(negated_attributes)),
        absent,
        min_count,
        max_count,
        _read_position(field.get("position")),
        _read_alternative(field.get("alternative_to"), previous),
    )


def _read_boolean(field: Field) -> bool:
    text = "false" if field.is_missing else str(field.value).strip().lower()
    if text not in ("true", "false", "1", "0"):
        field.raise_expected("true or false")
    return text in ("true", "1")


def _read_count(field: Field) -> int | None:
    if field.is_missing:
        return None
    count = field.read_number()
    if not (count.is_integer() and 0 <= count <= MAX_COUNT):
        field.raise_expected(f"an integer from 0 to {MAX_COUNT:,}")
    return int(count)


def _read_position(field: Field) -> tuple[str, ...]:
    words = " ".join(field.read_labels("position")).replace("-", " ").split()
    position = tuple(dict.fromkeys(_POSITION_SPELLINGS.get(word, word) for word in words))
    if not set(position) <= set(POSITIONS):
        field.raise_expected(f"a list of values from: {', '.join(POSITIONS)}")
    for first, second in _OPPOSITE_POSITIONS:
        if first in position and second in position:
            field.raise_error(f'has both "{first}" and "{second}". Remove one, or use two objects.')
    return position


def _read_alternative(field: Field, previous: list[SceneObject]) -> int | None:
    if field.is_missing:
        return None
    index = field.read_number()
    if not (index.is_integer() and 0 <= index < len(previous)):
        field.raise_expected(f"the index of an earlier object (this is object {len(previous)})")
    if (first_index := previous[int(index)].alternative_to) is not None:
        field.raise_expected(f"{first_index}, the index of the first object of that group of alternatives")
    return int(index)


def _read_caption(field: Field) -> str:
    if field.is_missing or (isinstance(field.value, str) and field.value.isspace()):
        return ""
    caption = field.read_string()
    if len(caption) > MAX_CAPTION_LENGTH:
        field.raise_error(
            f"has {len(caption):,} characters, and the limit is {MAX_CAPTION_LENGTH:,}. Shorten it."
        )
    return normalize_caption(caption)


def _resolve_negated_predicates(graph: SceneGraph) -> SceneGraph:
    """Rewrite "dog not on sofa" as [dog] on [absent sofa]."""
    objects, relationships = list(graph.objects), list(graph.relationships)
    for index, relationship in enumerate(graph.relationships):
        match = _NEGATED_PREDICATE.fullmatch(relationship.predicate.replace("without", "with no"))
        target_index, target = relationship.object, graph.objects[relationship.object]
        if not match or target.absent or graph.objects[relationship.subject].absent:
            continue
        absent_target = replace(target, absent=True, min_count=1, max_count=None, alternative_to=None)
        degree = sum(target_index in (edge.subject, edge.object) for edge in graph.relationships)
        if degree > 1 or any(other.alternative_to == target_index for other in objects):
            # Other constraints still require the target, so the negation applies to a copy.
            target_index = len(objects)
            objects.append(absent_target)
        else:
            objects[target_index] = absent_target
        relationships[index] = Relationship(relationship.subject, match[1] or match[2], target_index)
    return replace(graph, objects=tuple(objects), relationships=tuple(relationships))


def _check_length(field: Field, limit: int) -> None:
    if isinstance(field.value, list) and len(field.value) > limit:
        field.raise_error(
            f"has {len(field.value):,} entries, and the limit for a query is {limit:,}. Remove some."
        )
