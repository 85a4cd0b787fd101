"""Queries with relevance judgments: their JSON Lines format, and their restriction to a vocabulary."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import SceneGraph, SceneObject
from sg_retrieval.core.graph_json import MAX_GRAPH_BYTES, read_query_record
from sg_retrieval.core.json_input import Field, read_json_lines
from sg_retrieval.core.store import PathLike
from sg_retrieval.datasets.directory import PhotoNames
from sg_retrieval.datasets.formats.base import select_subgraph
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.datasets.vocabulary import map_graph, restrict_graph
from sg_retrieval.parsing.formatting import format_count
from sg_retrieval.parsing.parse import parse

JUDGMENTS = ("relevant", "contradicting", "unjudged")
DEFAULT_KIND = "other"


@dataclass(frozen=True, slots=True)
class JudgedQuery:
    """A query, and photos by their index in the gallery. A photo in none of the lists is not relevant."""

    id: str
    graph: SceneGraph
    relevant: tuple[int, ...]
    contradicting: tuple[int, ...] = ()
    """Photos that contain the named objects, but of which the query is false."""
    unjudged: tuple[int, ...] = ()
    """Photos that are excluded from every metric."""
    text: str = ""
    """The sentence that `graph` was parsed from, if any."""
    unparsed_words: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        """The part of `id` before its first hyphen."""
        prefix, hyphen, _ = self.id.partition("-")
        return prefix if prefix and hyphen else DEFAULT_KIND


def read_query_set(path: PathLike, photo_ids: Sequence[str]) -> list[JudgedQuery]:
    """Read one query per line. Photo names are resolved to indices into `photo_ids`, the gallery."""
    photo_names = PhotoNames(photo_ids)
    photo_indices = {photo_id: index for index, photo_id in enumerate(photo_ids)}

    def find_photo_index(photo: Field) -> int:
        photo_id = photo_names.find_name(photo.read_string(), photo.location) or photo.raise_error(
            f'"{photo.read_string()}" is not in the gallery. Give the relative path of a test photo. '
            "results/dataset.txt says if the gallery omits some."
        )
        return photo_indices[photo_id]

    queries: dict[str, JudgedQuery] = {}
    for record in read_json_lines(Path(path), MAX_GRAPH_BYTES):
        # A misspelt "unjudged" would otherwise count its photos as not relevant.
        record.find_unknown_keys("id", "text", "graph", *JUDGMENTS)
        judgments = {
            key: tuple(dict.fromkeys(map(find_photo_index, record.get(key).read_items(f"{key} photo"))))
            for key in JUDGMENTS
        }
        if not judgments["relevant"]:
            record.raise_error(
                'names no photo under "relevant", so it has no rank. Name one, or remove the line.'
            )
        for first_key, second_key in combinations(JUDGMENTS, 2):
            if shared := set(judgments[first_key]) & set(judgments[second_key]):
                record.raise_error(
                    f'lists "{photo_ids[min(shared)]}" under both "{first_key}" and "{second_key}". '
                    "Remove it from one of them."
                )
        query = _read_query(record, judgments)
        if queries.setdefault(query.id, query) != query:
            record.raise_error(
                f'has the id "{query.id}" of an earlier, different query. Give each its own id.'
            )
    if not queries:
        raise InputError(f'{path}: contains no queries. Write one {{"id", "text", "relevant"}} per line.')
    return list(queries.values())


def _read_sentence(field: Field) -> str:
    """Return the text with single spaces, and without control characters."""
    words = ("".join(filter(str.isprintable, word)) for word in field.read_string().split())
    return " ".join(filter(None, words))


def _read_query(record: Field, judgments: dict[str, tuple[int, ...]]) -> JudgedQuery:
    query_id, text_field, graph_field = (
        record.get("id").read_string(),
        record.get("text"),
        record.get("graph"),
    )
    if not query_id.isprintable():
        record.get("id").raise_expected("an id of printable characters")
    photos = judgments["relevant"], judgments["contradicting"], judgments["unjudged"]
    if not graph_field.is_missing:
        # With both keys, the graph is the query, and the text is what the SigLIP baseline reads.
        text = "" if text_field.is_missing else _read_sentence(text_field)
        return JudgedQuery(query_id, read_query_record(graph_field), *photos, text)
    if text_field.is_missing:
        record.raise_error('has no query. Give a sentence under "text" or a scene graph under "graph".')
    text = _read_sentence(text_field)
    try:
        parsed = parse(text)
    except InputError as error:
        text_field.raise_error(str(error))
    return JudgedQuery(query_id, parsed.graph, *photos, text, parsed.unused)


class RestrictedQuery(NamedTuple):
    graph: SceneGraph
    """Only names, attributes and relationships of the vocabulary, all of them required by the query."""
    object_indices: list[int]
    """For each object of `graph`, its index in the original query."""
    skipped_terms: list[str]
    """A description of each part of the original query that `graph` lacks."""


def restrict_query(graph: SceneGraph, vocabulary: Vocabulary) -> RestrictedQuery:
    """Reduce a query to what a closed vocabulary can score. Every photo that fits `graph` fits the result."""
    plain_objects = tuple(SceneObject(node.name, node.attributes) for node in graph.objects)
    mapped = map_graph(SceneGraph(plain_objects, graph.relationships), vocabulary)
    required_indices = _find_required_objects(graph)
    restricted, known_indices = restrict_graph(select_subgraph(mapped, required_indices), vocabulary)
    object_indices = [required_indices[index] for index in known_indices]
    skipped_terms = _iterate_skipped_terms(graph, mapped, restricted, object_indices)
    return RestrictedQuery(restricted, object_indices, list(dict.fromkeys(skipped_terms)))


def _find_required_objects(graph: SceneGraph) -> list[int]:
    """Return the indices of the objects that every matching photo contains."""
    groups: defaultdict[int, set[int]] = defaultdict(set)
    neighbors: defaultdict[int, set[int]] = defaultdict(set)
    for index, node in enumerate(graph.objects):
        if node.alternative_to is not None:
            groups[node.alternative_to] |= {node.alternative_to, index}
    for edge in graph.relationships:
        neighbors[edge.subject].add(edge.object)
        neighbors[edge.object].add(edge.subject)
    alternatives = set().union(*groups.values())

    def is_conditional(index: int) -> bool:
        """In "a dog on a sofa or a cat on a bed", neither the sofa nor the bed is required."""
        related = neighbors[index]
        covers_group = any(group <= related for group in groups.values())
        return bool(related) and related <= alternatives and not covers_group

    return [
        index
        for index, node in enumerate(graph.objects)
        if not (node.absent or node.min_count == 0 or index in alternatives or is_conditional(index))
    ]


def _iterate_skipped_terms(
    graph: SceneGraph, mapped: SceneGraph, restricted: SceneGraph, object_indices: list[int]
) -> Iterator[str]:
    scored_objects = dict(zip(object_indices, restricted.objects, strict=True))
    for index, node in enumerate(graph.objects):
        if index not in scored_objects:
            prefix = "no" if node.absent else format_count(node) if node.alternative_to is None else "or"
            yield f"{prefix} {node.phrase}".strip()
            continue
        attributes = mapped.objects[index].attributes
        constraints = [
            *(attribute for attribute in attributes if attribute not in scored_objects[index].attributes),
            *(f"not {attribute}" for attribute in node.negated_attributes),
            format_count(node),
            " ".join(node.position),
        ]
        yield from (f"{constraint} ({node.name})" for constraint in constraints if constraint)
    scored_edges = {
        (object_indices[edge.subject], edge.predicate, object_indices[edge.object])
        for edge in restricted.relationships
    }
    for edge in mapped.relationships:
        if (edge.subject, edge.predicate, edge.object) not in scored_edges:
            subject, predicate, target = graph.get_triplet(edge)
            yield f"{predicate} ({subject}, {target})"
    if graph.caption and not graph.objects:
        yield graph.caption
    yield from (f"not {caption}" for caption in graph.negated_captions)
