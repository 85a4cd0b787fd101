"""Short queries derived from annotated graphs."""

from itertools import combinations

from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.core.hashing import derive_seed

SHORT_GRAPHS_PER_PHOTO = 3


def list_partial_graphs(graph: SceneGraph) -> set[SceneGraph]:
    """Return each relationship of `graph` with each choice of one or two of its objects' attributes."""
    partial_graphs = set()
    for edge in graph.relationships:
        ends = graph.objects[edge.subject], graph.objects[edge.object]
        attributes = sorted((end, word) for end, node in enumerate(ends) for word in node.attributes)
        for chosen in (*combinations(attributes, 1), *combinations(attributes, 2)):
            objects = tuple(
                SceneObject(node.name, tuple(word for owner, word in chosen if owner == end))
                for end, node in enumerate(ends)
            )
            partial_graphs.add(SceneGraph(objects, (Relationship(0, edge.predicate, 1),)))
    return partial_graphs


def sample_short_graphs(graph: SceneGraph, seed: int) -> list[SceneGraph]:
    """Return a few partial graphs, which depend on `graph` and `seed` alone."""
    shuffled = sorted(list_partial_graphs(graph), key=lambda part: derive_seed(seed, part.to_dict()))
    return shuffled[:SHORT_GRAPHS_PER_PHOTO]
