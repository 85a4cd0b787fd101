"""Conversion of a query in any accepted form to a graph, and notes on how it was interpreted."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import MAX_RESOLVED_COUNT, SceneGraph
from sg_retrieval.core.graph_json import graph_from_dict, read_graph
from sg_retrieval.parsing.parse import Parsed, parse

if TYPE_CHECKING:
    from sg_retrieval.models.open_vocabulary.predicates import PredicateMatch

PARTS_PER_FULL_BATCH = 32

type AnyQuery = str | Parsed | SceneGraph | Mapping[str, Any] | Path
"""A sentence, the result of `parse`, a graph, a graph's JSON form, or a file with that JSON."""


def parse_query(query: AnyQuery | None) -> Parsed:
    if isinstance(query, str):
        return parse(query)
    if isinstance(query, Parsed):
        return replace(query, graph=parse_query(query.graph).graph)
    dropped: list[str] = []
    if isinstance(query, os.PathLike):
        graph = read_graph(Path(query).expanduser(), dropped)
    elif isinstance(query, SceneGraph | Mapping):
        # A graph built in Python is validated and normalized like one from a file.
        graph = graph_from_dict(_serialize_graph(query), left_out=dropped)
    else:
        raise InputError(
            f"query has type {type(query).__name__}. Pass a sentence, the result of parse(), a SceneGraph, "
            "a dict in its JSON form, or the Path of a JSON file."
        )
    return Parsed(graph, tuple(dropped), (f"Not used: {', '.join(dropped)}.",) if dropped else ())


def _serialize_graph(graph: SceneGraph | Mapping[str, Any]) -> dict[str, Any]:
    try:
        return graph.to_dict() if isinstance(graph, SceneGraph) else dict(graph)
    except (AttributeError, TypeError) as error:
        raise InputError(f"The SceneGraph must hold SceneObject and Relationship values ({error}).") from None


def scale_batch_size(batch_size: int, graph: SceneGraph) -> int:
    """Scoring takes memory for each photo and each part of `graph`, so a large graph gets small batches."""
    part_count = len(graph.relationships) + sum(
        1 + len(node.attributes) + len(node.negated_attributes) for node in graph.objects
    )
    return max(1, batch_size // max(1, part_count // PARTS_PER_FULL_BATCH))


def format_parser_notes(parsed: Parsed) -> Iterator[str]:
    yield from parsed.notes
    for node in parsed.graph.objects:
        if node.min_count > MAX_RESOLVED_COUNT or (node.max_count or 0) > MAX_RESOLVED_COUNT:
            yield f'A search counts "{node.name}" only up to {MAX_RESOLVED_COUNT}.'


def format_predicate_notes(graph: SceneGraph, matches: Sequence[PredicateMatch | None]) -> Iterator[str]:
    predicates = (relationship.predicate for relationship in graph.relationships)
    for predicate, match in dict(zip(predicates, matches, strict=True)).items():
        if match is None:
            yield f'No known relationship means "{predicate}", so the positions of its objects are ignored.'
        elif match.predicate != predicate:
            suffix = ", with subject and object swapped" if match.is_reversed else ""
            yield f'"{predicate}" was read as "{match.predicate}"{suffix}.'
