"""The queries of each experiment with their relevant photos, and their storage."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from typing import Literal

import numpy as np

from sg_retrieval.config.schema import Features, Queries
from sg_retrieval.core import store
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.core.hashing import compute_digest, derive_seed
from sg_retrieval.datasets.annotation_reader import load_gallery
from sg_retrieval.datasets.annotations import Annotations, deserialize_graph, serialize_graph
from sg_retrieval.datasets.query_set import JudgedQuery, read_query_set
from sg_retrieval.models.open_vocabulary.graph_encoder import load_graph_encoder
from sg_retrieval.models.training_queries import list_partial_graphs

DEVELOPMENT_FOLD = 0
"""Settings are chosen on the queries of this fold."""
MIN_PARTIAL_MATCHES = 5
MAX_PAIR_QUERIES = 500
MIN_DIRECTION_PHOTOS = 10
MAX_DIRECTION_PAIRS = 100

type QueryKind = Literal["whole", "partial", "pairs", "direction", "own", "own_as_typed"]
"""`own` is the `query_set` file. `own_as_typed` leaves its sentences unparsed, for the SigLIP baseline."""


def save_queries(path: store.PathLike, queries: list[JudgedQuery]) -> None:
    store.write_hdf5(
        path,
        "queries",
        ids=tuple(query.id for query in queries),
        graphs=tuple(serialize_graph(query.graph) for query in queries),
        judgments=tuple(
            json.dumps([query.relevant, query.contradicting, query.unjudged]) for query in queries
        ),
        texts=tuple(json.dumps([query.text, query.unparsed_words]) for query in queries),
    )


def load_queries(path: store.PathLike) -> list[JudgedQuery]:
    stored = store.read_hdf5(path, "queries")
    queries = []
    for index, query_id in enumerate(stored["ids"]):
        relevant, contradicting, unjudged = map(tuple, json.loads(stored["judgments"][index]))
        text, words = json.loads(stored["texts"][index])
        graph = deserialize_graph(stored["graphs"][index])
        queries.append(JudgedQuery(query_id, graph, relevant, contradicting, unjudged, text, tuple(words)))
    return queries


def _list_gallery_graphs(dataset: Annotations) -> list[SceneGraph]:
    return [dataset.graphs[photo] for photo in dataset.splits.gallery]


def list_gallery_ids(dataset: Annotations) -> list[str]:
    return [dataset.ids[photo] for photo in dataset.splits.gallery]


def compute_gallery_digest(dataset: Annotations) -> str:
    """Two runs with the same digest have the same whole-graph queries, so their ranks can be paired."""
    return compute_digest(
        [list_gallery_ids(dataset), list(map(serialize_graph, _list_gallery_graphs(dataset)))]
    )


def build_whole_graph_queries(dataset: Annotations) -> list[JudgedQuery]:
    """Return each gallery photo's graph as a query for that photo."""
    photos = enumerate(zip(list_gallery_ids(dataset), _list_gallery_graphs(dataset), strict=True))
    return [JudgedQuery(photo_id, graph, (index,)) for index, (photo_id, graph) in photos]


def build_partial_queries(dataset: Annotations, seed: int) -> list[JudgedQuery]:
    """Return Johnson et al.'s queries of two objects, one relationship and one or two attributes.

    One matching photo, chosen by `seed`, is excluded from each query's gallery.
    """
    matches = defaultdict(list)
    for index, graph in enumerate(_list_gallery_graphs(dataset)):
        for partial_graph in list_partial_graphs(graph):
            matches[partial_graph].append(index)
    queries = []
    for graph, photos in matches.items():
        if len(photos) >= MIN_PARTIAL_MATCHES:
            subject, target = graph.objects
            query_id = f"{subject.phrase} | {graph.relationships[0].predicate} | {target.phrase}"
            source_photo = photos.pop(derive_seed(seed, query_id) % len(photos))
            queries.append(JudgedQuery(query_id, graph, tuple(photos), unjudged=(source_photo,)))
    return sorted(queries, key=lambda query: query.id)


def _build_triplet_graph(subject: str, predicate: str, target: str) -> SceneGraph:
    return SceneGraph((SceneObject(subject), SceneObject(target)), (Relationship(0, predicate, 1),))


def build_pair_queries(dataset: Annotations, seed: int) -> list[JudgedQuery]:
    """Sample triplets without attributes. Each ranks only the photos that contain both its objects."""
    photos_by_instance, photos_by_triplet = defaultdict(set), defaultdict(set)
    for index, graph in enumerate(_list_gallery_graphs(dataset)):
        for name, count in Counter(node.name for node in graph.objects).items():
            for instance in range(1, count + 1):
                photos_by_instance[name, instance].add(index)
        for edge in graph.relationships:
            photos_by_triplet[graph.get_triplet(edge)].add(index)
    gallery = set(range(len(dataset.splits.gallery)))
    queries: list[JudgedQuery] = []
    for triplet in sorted(photos_by_triplet, key=lambda triplet: derive_seed(seed, triplet)):
        subject, _, target = triplet
        candidates = photos_by_instance[subject, 1] & photos_by_instance[target, 1 + (subject == target)]
        relevant = photos_by_triplet[triplet]
        if candidates > relevant and len(queries) < MAX_PAIR_QUERIES:
            graph, unjudged = _build_triplet_graph(*triplet), tuple(sorted(gallery - candidates))
            queries.append(JudgedQuery(" | ".join(triplet), graph, tuple(sorted(relevant)), (), unjudged))
    return queries


def build_direction_queries(dataset: Annotations) -> list[JudgedQuery]:
    """Return "a near b" followed by "b near a", for the pairs of names that co-occur most often."""
    photos_by_pair = defaultdict(list)
    for index, graph in enumerate(_list_gallery_graphs(dataset)):
        names = {node.name for node in graph.objects} & set(dataset.vocabulary.objects)
        for pair in combinations(sorted(names), 2):
            photos_by_pair[pair].append(index)
    predicates = dataset.vocabulary.predicates
    predicate = next((word for word in ("near", "next to", *predicates) if word in predicates), None)
    frequent_pairs = sorted(photos_by_pair.items(), key=lambda item: -len(item[1]))[:MAX_DIRECTION_PAIRS]
    return [
        JudgedQuery(f"{first} | {second}", _build_triplet_graph(first, predicate, second), tuple(photos))
        for pair, photos in frequent_pairs
        if predicate and len(photos) >= MIN_DIRECTION_PHOTOS
        for first, second in (pair, pair[::-1])
    ]


def ablate_queries(queries: list[JudgedQuery], settings: Queries, seed: int) -> list[JudgedQuery]:
    """Remove attributes or relationships, or shuffle predicates, as `settings` specify.

    Absent objects keep their attributes and relationships: "no red car" must not become "no car".
    """

    def is_negated(graph: SceneGraph, edge: Relationship) -> bool:
        return graph.objects[edge.subject].absent or graph.objects[edge.object].absent

    predicates = [
        edge.predicate
        for query in queries
        for edge in query.graph.relationships
        if not is_negated(query.graph, edge)
    ]
    if settings.shuffle_predicates:
        np.random.default_rng(seed).shuffle(predicates)
    predicate_iterator = iter(predicates)

    def ablate_graph(graph: SceneGraph) -> SceneGraph:
        objects = tuple(
            node
            if settings.attributes or node.absent
            else replace(node, attributes=(), negated_attributes=())
            for node in graph.objects
        )
        relationships = tuple(
            edge if is_negated(graph, edge) else replace(edge, predicate=next(predicate_iterator))
            for edge in graph.relationships
            if settings.relationships or is_negated(graph, edge)
        )
        return replace(graph, objects=objects, relationships=relationships)

    return [replace(query, graph=ablate_graph(query.graph)) for query in queries]


def restore_typed_text(queries: list[JudgedQuery]) -> list[JudgedQuery]:
    """Replace the graph of each query that has a sentence by one whose only part is that caption."""
    return [
        replace(query, graph=SceneGraph((), caption=query.text)) if query.text else query for query in queries
    ]


def read_own_queries(dataset: Annotations, query_set: str) -> list[JudgedQuery]:
    return read_query_set(query_set, list_gallery_ids(dataset))


def read_typed_queries(dataset: Annotations, query_set: str) -> list[JudgedQuery]:
    return restore_typed_text(read_own_queries(dataset, query_set))


QUERY_BUILDERS: dict[QueryKind, tuple[Callable[..., list[JudgedQuery]], tuple[str, ...]]] = {
    "whole": (build_whole_graph_queries, ()),
    "partial": (build_partial_queries, ("seed",)),
    "pairs": (build_pair_queries, ("seed",)),
    "direction": (build_direction_queries, ()),
    "own": (read_own_queries, ("query_set",)),
    "own_as_typed": (read_typed_queries, ("query_set",)),
}
"""Each kind's function, and the settings that it takes after the dataset."""


def store_queries(
    annotations: str,
    build_queries: Callable[[Annotations], list[JudgedQuery]],
    settings: Queries,
    seed: int,
    output: str,
) -> None:
    """The builder is an argument, so that the cache key of one kind does not cover the code of the others."""
    save_queries(output, ablate_queries(build_queries(load_gallery(annotations)), settings, seed))


def embed_queries(models: list[str], queries: str, settings: Features, output: str) -> None:
    graphs = [query.graph for query in load_queries(queries)]
    store.save_record(output, load_graph_encoder(models, settings).encode_graphs(graphs))
