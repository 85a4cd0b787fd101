"""The likeliest groundings of a graph in one photo, with the probability of each of its parts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from sg_retrieval.core.boxes import compute_iou
from sg_retrieval.models.open_vocabulary.probability import (
    SAME_OBJECT_IOU,
    Edge,
    Node,
    compute_count_probability,
    find_distinct,
)

MIN_BOX_PROBABILITY = 0.2
"""A less likely instance is not shown."""
FALSE_PART_PROBABILITY = 0.05
"""The least that an attribute or a relationship counts. An object keeps its box if one of them is false."""
REUSE_FACTOR = 0.01
"""Moves a later grounding off the instances that earlier ones have taken."""
BEAM_WIDTH = 32
MISSING = -1

type Box = Float32[np.ndarray, " 4"]


class ObjectExplanation(NamedTuple):
    box: Box | None
    existence: float
    """Of the box, or 0 without one."""
    probability: float
    """That the photo has, or lacks, this object in the required number and position."""
    attributes: tuple[float, ...]
    instances: tuple[tuple[Box, float], ...]
    """Every likely box, with the probability that it exists and has the attributes and position."""


class Explanation(NamedTuple):
    objects: Sequence[ObjectExplanation]
    relationships: Sequence[float]


def _search_beam(unary: Sequence[np.ndarray], tables: dict[tuple[int, int], np.ndarray]) -> list[int]:
    """Return the states with the highest product that a beam finds. Each node's last state is MISSING."""
    states, scores = np.zeros((1, 0), int), np.ones(1)
    for node, values in enumerate(unary):
        extended = scores[:, None] * values
        for earlier in range(node):
            if (earlier, node) in tables:
                extended *= tables[earlier, node][states[:, earlier]]
        kept = np.argsort(-extended, axis=None, kind="stable")[:BEAM_WIDTH]
        rows, columns = np.unravel_index(kept, extended.shape)
        states, scores = np.column_stack([states[rows], columns]), extended.flat[kept] / extended.max()
    return [
        MISSING if state == len(values) - 1 else state
        for state, values in zip(states[0].tolist(), unary, strict=True)
    ]


def _build_tables(
    nodes: Sequence[Node], edges: Sequence[Edge], photo: int
) -> dict[tuple[int, int], np.ndarray]:
    sizes = [node.existence.shape[1] + 1 for node in nodes]
    tables: dict[tuple[int, int], np.ndarray] = {}

    def multiply_table(first: int, second: int, values: np.ndarray, missing: float) -> None:
        table = np.full((sizes[first], sizes[second]), missing)
        table[:-1, :-1] = values
        ends = min(first, second), max(first, second)
        tables[ends] = tables.get(ends, 1) * (table if first < second else table.T)

    related = {frozenset(edge[:2]) for edge in edges}
    for second, node in enumerate(nodes):
        for first, other in enumerate(nodes[:second]):
            if node.name == other.name or {first, second} in related:
                multiply_table(first, second, find_distinct(other, node, photo), 1.0)
    for subject, target, _, table in edges:
        multiply_table(
            subject, target, np.maximum(table[photo], FALSE_PART_PROBABILITY), FALSE_PART_PROBABILITY
        )
    return tables


def _build_unary(nodes: Sequence[Node], edges: Sequence[Edge], photo: int) -> list[np.ndarray]:
    evidence = [node.evidence[photo] for node in nodes]
    # The man of "a man without a helmet" is one who has none.
    for subject, target, _, table in edges:
        for own, other, oriented in ((subject, target, table[photo]), (target, subject, table[photo].T)):
            if nodes[other].absent and not nodes[own].absent:
                evidence[own] = evidence[own] * compute_count_probability(
                    oriented * nodes[other].evidence[photo], 0, 0
                )
    unary = []
    for node, values in zip(nodes, evidence, strict=True):
        is_shown = (node.existence[photo] >= MIN_BOX_PROBABILITY) & (not node.absent)
        floored = values + FALSE_PART_PROBABILITY * node.existence[photo]
        unary.append(
            np.append(floored * is_shown, REUSE_FACTOR * FALSE_PART_PROBABILITY * MIN_BOX_PROBABILITY / 2)
        )
    return unary


def _compute_absence(
    nodes: Sequence[Node], edges: Sequence[Edge], photo: int, states: Sequence[int], index: int
) -> float:
    """Return the probability that no instance of an absent node is related to the grounding's boxes."""
    evidence = nodes[index].evidence[photo]
    for subject, target, _, table in edges:
        if index in (subject, target):
            other, oriented = (target, table[photo]) if index == subject else (subject, table[photo].T)
            if states[other] == MISSING:
                evidence = evidence * compute_count_probability(oriented * nodes[other].evidence[photo], 1)
            else:
                evidence = evidence * oriented[:, states[other]]
    return float(compute_count_probability(evidence, 0, 0))


def _explain_object(
    nodes: Sequence[Node], edges: Sequence[Edge], photo: int, states: Sequence[int], index: int
) -> ObjectExplanation:
    node, state = nodes[index], states[index]
    evidence, boxes = node.evidence[photo], node.boxes[photo]
    if node.absent:
        absence = _compute_absence(nodes, edges, photo, states, index)
        return ObjectExplanation(None, 0.0, absence, (absence,) * len(node.attributes), ())
    likely = [row for row in np.argsort(-evidence, kind="stable") if evidence[row] >= MIN_BOX_PROBABILITY]
    instances = tuple((boxes[row], float(evidence[row])) for row in likely)
    placed = node.existence[photo] * node.position[photo]
    if (node.min_count, node.max_count) != (1, None):
        probability = compute_count_probability(evidence, node.min_count, node.max_count)
    elif state == MISSING:
        taken = [
            other.boxes[photo, row]
            for other, row in zip(nodes, states, strict=True)
            if row != MISSING and other.name == node.name
        ]
        is_free = (compute_iou(boxes[:, None], np.reshape(taken, (-1, 4))) <= SAME_OBJECT_IOU).all(axis=1)
        probability = compute_count_probability(placed * is_free, 1)
    else:
        probability = placed[state]
    if state == MISSING:
        return ObjectExplanation(None, 0.0, float(probability), (0.0,) * len(node.attributes), instances)
    attributes = tuple(float(values[photo, state]) for values in node.attributes)
    return ObjectExplanation(
        boxes[state], float(node.existence[photo, state]), float(probability), attributes, instances
    )


def _explain_states(
    nodes: Sequence[Node], edges: Sequence[Edge], photo: int, states: Sequence[int]
) -> Explanation:
    objects = [_explain_object(nodes, edges, photo, states, index) for index in range(len(nodes))]
    relationships = []
    for subject, target, _, table in edges:
        if absent := [end for end in (subject, target) if nodes[end].absent]:
            relationships.append(objects[absent[0]].probability)
        elif MISSING in (states[subject], states[target]):
            relationships.append(0.0)
        else:
            relationships.append(float(table[photo, states[subject], states[target]]))
    return Explanation(objects, relationships)


def explain_photo(
    nodes: Sequence[Node], edges: Sequence[Edge], photo: int, count: int = 1
) -> list[Explanation]:
    """Return the likeliest grounding, and then up to `count` - 1 others, each with another set of boxes."""
    unary, tables = _build_unary(nodes, edges, photo), _build_tables(nodes, edges, photo)
    groundings: dict[frozenset, list[int]] = {}
    used: set[tuple[str, int]] = set()
    for _ in range(count):
        discounted = [
            values * [REUSE_FACTOR if (node.name, state) in used else 1 for state in range(len(values))]
            for node, values in zip(nodes, unary, strict=True)
        ]
        states = _search_beam(discounted, tables)
        instances = frozenset(
            (node.name, state) for node, state in zip(nodes, states, strict=True) if state != MISSING
        )
        if groundings and instances <= used:
            break
        groundings[instances] = states
        used |= instances
    return [_explain_states(nodes, edges, photo, states) for states in groundings.values()]
