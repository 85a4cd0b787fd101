"""Expanding a query with "or" into variants without it, of which one must hold."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import NamedTuple

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import Relationship, SceneGraph

MAX_VARIANTS = 64


class Variant(NamedTuple):
    graph: SceneGraph
    objects: Sequence[int]
    """The index in the query of each of the graph's objects."""
    relationships: Sequence[int]


def select_objects(graph: SceneGraph, kept: Collection[int]) -> Variant:
    """Return the subgraph on the objects at the indices `kept`."""
    new_indices = {old: new for new, old in enumerate(sorted(kept))}
    edges = {
        index: Relationship(new_indices[edge.subject], edge.predicate, new_indices[edge.object])
        for index, edge in enumerate(graph.relationships)
        if edge.subject in new_indices and edge.object in new_indices
    }
    objects = tuple(replace(graph.objects[index], alternative_to=None) for index in new_indices)
    return Variant(
        replace(graph, objects=objects, relationships=tuple(edges.values())), list(new_indices), list(edges)
    )


def expand_alternatives(graph: SceneGraph) -> list[Variant]:
    """Return one variant for each choice of a member from each group of alternatives."""
    groups: dict[int, list[int]] = {}
    for index, node in enumerate(graph.objects):
        if node.alternative_to is not None:
            groups.setdefault(node.alternative_to, [node.alternative_to]).append(index)
    if (count := prod(map(len, groups.values()))) > MAX_VARIANTS:
        raise InputError(
            f'The query has {count:,} combinations of "or", and the limit is {MAX_VARIANTS}. Remove some.'
        )
    members = {index for group in groups.values() for index in group}
    neighbors = defaultdict(list)
    for edge in graph.relationships:
        neighbors[edge.subject].append(edge.object)
        neighbors[edge.object].append(edge.subject)

    def find_reachable(starts: Collection[int]) -> set[int]:
        reached, pending = set(starts), list(starts)
        while pending:
            new = set(neighbors[pending.pop()]) - reached - members
            reached |= new
            pending += new
        return reached

    # The sofa of "a cat on a sofa or a dog" is required only with the cat.
    unconditional = set(range(len(graph.objects))) - find_reachable(members)
    return [
        select_objects(graph, unconditional | find_reachable(chosen)) for chosen in product(*groups.values())
    ]
