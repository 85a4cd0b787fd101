"""Rewrites nested alternatives, which a graph cannot hold, as one group of alternatives.

A graph requires one member of every group, and any other object only with the members that it is connected
to. "A cat on a sofa or a bed, or a dog" therefore needs one cat for the sofa and another for the bed.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product

from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject

type _Branch = tuple[int, set[int]]
"""The index of a group's member, and the indices of the objects that are required with it."""


def find_connected(
    relationships: Collection[Relationship], starts: Collection[int], blocked: Collection[int] = ()
) -> set[int]:
    """Return `starts` and the indices that are connected to them by a path that avoids `blocked`."""
    reached = set(starts)
    while new := {
        index
        for edge in relationships
        if edge.subject in reached or edge.object in reached
        for index in (edge.subject, edge.object)
        if index not in reached and index not in blocked
    }:
        reached |= new
    return reached


def flatten_alternatives(graph: SceneGraph, max_objects: int) -> tuple[SceneGraph, list[str]]:
    """Return `graph` without nested groups, and the names of the objects omitted to meet `max_objects`."""
    groups: dict[int, set[int]] = {}
    for index, node in enumerate(graph.objects):
        if node.alternative_to is not None:
            groups.setdefault(node.alternative_to, {node.alternative_to}).add(index)
    for outer in groups.values():
        components = {head: find_connected(graph.relationships, [head], outer) for head in sorted(outer)}
        inner = {
            head: [group for group in groups.values() if group is not outer and group & component]
            for head, component in components.items()
        }
        is_uniform = all(inner[head] == inner[min(outer)] for head in outer)
        if is_uniform or not all(group <= components[head] for head in outer for group in inner[head]):
            continue
        replaced = set[int]().union(*components.values())
        branches = [branch for head in inner for branch in _expand_member(graph, head, outer, inner[head])]
        omitted: set[int] = set()
        if len(graph.objects) - len(replaced) + sum(len(indices) for _, indices in branches) > max_objects:
            blocked = outer.union(*(group for nested in inner.values() for group in nested))
            omitted = replaced - find_connected(graph.relationships, outer, blocked)
            flattened = _replace_objects(graph, omitted, [])
        else:
            flattened = _replace_objects(graph, replaced, branches)
        flattened, names = flatten_alternatives(flattened, max_objects)
        return flattened, [graph.objects[index].name for index in sorted(omitted)] + names
    return graph, []


def _expand_member(graph: SceneGraph, head: int, outer: set[int], inner: list[set[int]]) -> Iterator[_Branch]:
    members = outer.union(*inner)
    branches = (
        frozenset(find_connected(graph.relationships, [head], members.difference(chosen)))
        for chosen in product(*map(sorted, inner))
    )
    return ((head, set(indices)) for indices in dict.fromkeys(branches))


def _replace_objects(graph: SceneGraph, removed: set[int], branches: list[_Branch]) -> SceneGraph:
    """Return `graph` without the objects at `removed`, and with a copy of each of `branches` in one group."""
    objects: list[SceneObject] = []
    relationships: list[Relationship] = []

    def copy_objects(indices: Collection[int]) -> dict[int, int]:
        new_indices = {old: new for new, old in enumerate(sorted(indices), len(objects))}
        objects.extend(replace(graph.objects[old], alternative_to=None) for old in new_indices)
        relationships.extend(
            Relationship(new_indices[edge.subject], edge.predicate, new_indices[edge.object])
            for edge in graph.relationships
            if edge.subject in new_indices and edge.object in new_indices
        )
        return new_indices

    kept = copy_objects(set(range(len(graph.objects))) - removed)
    roots = {
        new: kept[root]
        for old, new in kept.items()
        if (root := graph.objects[old].alternative_to) is not None
    }
    heads = [copy_objects(indices)[head] for head, indices in branches]
    for index, root in (*roots.items(), *((head, heads[0]) for head in heads[1:])):
        objects[index] = replace(objects[index], alternative_to=root)
    return replace(graph, objects=tuple(objects), relationships=tuple(relationships))
