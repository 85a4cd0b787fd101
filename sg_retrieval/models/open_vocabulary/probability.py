"""The probability that a graph holds in a photo, summed over groundings. It knows only numbers.

Each instance of an object exists independently. A graph is reduced to a forest, and messages pass from
its leaves to its roots, as in sum-product: a child sends, for each instance of its parent, the probability
that the required number of its own instances exist and are so related. Each message is conditioned on the
child being present, so a doubtful child counts once, however many instances of its parent could use it.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32

from sg_retrieval.core.boxes import compute_iou

EPSILON = 1e-200
SAME_OBJECT_IOU = 0.5


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    signature: Hashable
    """Equal for nodes that ask for the same thing."""
    boxes: Float32[np.ndarray, "photos instances 4"]
    existence: Float32[np.ndarray, "photos instances"]
    """P(the instance is a distinct object of this name)."""
    position: Float32[np.ndarray, "photos instances"]
    """P(it lies where the node asks | it exists)."""
    attributes: Sequence[Float32[np.ndarray, "photos instances"]] = ()
    """For each attribute, P(it is as the node asks | it exists)."""
    min_count: int = 1
    max_count: int | None = None
    absent: bool = False

    @cached_property
    def evidence(self) -> Float[np.ndarray, "photos instances"]:
        """P(the instance exists and is as the node asks)."""
        return prod(self.attributes, start=self.existence.astype(np.float64) * self.position)


class Edge(NamedTuple):
    subject: int
    object: int
    predicate: str
    table: Float32[np.ndarray, "photos subjects objects"]
    """P(the relationship holds | both instances exist)."""


def compute_count_probability(
    probabilities: Float[np.ndarray, "... events"], min_count: int, max_count: int | None = None
) -> Float[np.ndarray, "..."]:
    """Return P(min_count <= N <= max_count), where N counts independent events (Poisson-binomial)."""
    # The last state absorbs larger counts. Summing it directly keeps small tails accurate.
    last = min_count if max_count is None else max_count + 1
    distribution = np.zeros((last + 1, *probabilities.shape[:-1]))
    distribution[0] = 1
    sources, destinations = distribution[:-1], distribution[1:]
    for event in range(probabilities.shape[-1]):
        moved = sources * probabilities[..., event]
        sources -= moved
        destinations += moved
    return distribution[min_count : None if max_count is None else last].sum(axis=0)


def find_distinct(first: Node, second: Node, photos: int | slice = slice(None)) -> np.ndarray:
    """Return, for each pair of instances, whether they can be two objects."""
    overlap = compute_iou(first.boxes[photos][..., None, :], second.boxes[photos][..., None, :, :])
    return overlap <= (SAME_OBJECT_IOU if first.name == second.name else 0.99)


class _Forest:
    """A spanning forest of a graph. Absent nodes hang below required ones."""

    def __init__(self, nodes: Sequence[Node], edges: Sequence[Edge]) -> None:
        self.nodes = nodes
        self.tables: list[dict[int, np.ndarray]] = [{} for _ in nodes]
        self.labels: list[dict[int, list]] = [defaultdict(list) for _ in nodes]
        for subject, target, predicate, table in edges:
            if target not in self.tables[subject]:
                table = table * find_distinct(nodes[subject], nodes[target])
            self.tables[subject][target] = self.tables[subject].get(target, 1) * table
            self.tables[target][subject] = self.tables[subject][target].swapaxes(1, 2)
            self.labels[subject][target].append((predicate, True))
            self.labels[target][subject].append((predicate, False))
        self.parents: dict[int, int | None] = {}
        # Starting from the hub makes the two men of "two men on a bench" siblings, which can be counted.
        for node in sorted(range(len(nodes)), key=lambda node: (nodes[node].absent, -len(self.tables[node]))):
            if node not in self.parents:
                required = [other for other in self.tables[node] if not nodes[other].absent]
                self._grow_tree(node, required[0] if nodes[node].absent and required else None)
        self.order = {node: index for index, node in enumerate(self.parents)}

    def _grow_tree(self, start: int, parent: int | None) -> None:
        self.parents[start], queue = parent, [start]
        for node in queue:
            for other in self.tables[node]:
                if other not in self.parents and self.nodes[other].absent == self.nodes[start].absent:
                    self.parents[other] = node
                    queue.append(other)

    def _get_signature(self, node: int) -> Hashable:
        below = Counter(
            self._get_signature(child) for child, parent in self.parents.items() if parent == node
        )
        parent = self.parents[node]
        labels = [] if parent is None else sorted(self.labels[node][parent])
        # A node on a cycle is not interchangeable with another.
        unique = node if self._list_chords(node) else None
        return self.nodes[node].signature, tuple(labels), frozenset(below.items()), unique

    def _list_chords(self, node: int) -> list[int]:
        """Return the earlier neighbors of `node` that the forest does not join it to."""
        earlier = (other for other in self.tables[node] if self.order[other] < self.order[node])
        return [other for other in earlier if other != self.parents[node]]

    def _compute_belief(self, node: int) -> np.ndarray:
        """Return P(an instance exists, fits, and has all that the subtree below it requires)."""
        belief = self.nodes[node].evidence * self.multiply_messages(node)
        for other in self._list_chords(node):
            weights = self.nodes[other].evidence
            related = weights[:, None] * self.tables[node][other]
            present = compute_count_probability(weights, 1)[:, None]
            belief = belief * compute_count_probability(related, 1) / np.maximum(present, EPSILON)
        return belief

    def _compute_message(self, child: int, copies: int) -> np.ndarray:
        node, parent = self.nodes[child], self.parents[child]
        belief, available = self._compute_belief(child)[:, None], node.existence[:, None]
        if parent is not None:
            belief = belief * self.tables[parent][child]
            if self.nodes[parent].name == node.name:
                available = available * find_distinct(self.nodes[parent], node)
        if node.absent:
            if parent is None or not self.nodes[parent].absent:
                return compute_count_probability(belief, 0, 0)
            return compute_count_probability(belief, 1)
        min_count = copies * node.min_count
        max_count = None if node.max_count is None else copies * node.max_count
        satisfied = compute_count_probability(belief, min_count, max_count)
        return satisfied / np.maximum(compute_count_probability(available, min_count), EPSILON)

    def multiply_messages(self, parent: int | None) -> np.ndarray:
        """Return the product of the children's messages, for each instance of `parent` (None: the roots)."""
        twins = defaultdict(list)
        for child in (child for child, above in self.parents.items() if above == parent):
            twins[self._get_signature(child)].append(child)
        product = np.ones((len(self.nodes[0].existence), 1), np.float32)
        for children in twins.values():
            product = product * self._compute_message(children[0], len(children))
        return product


def compute_presence(nodes: Sequence[Node]) -> Float[np.ndarray, "names photos"]:
    """Return, for each required name, the probability that the photo has as many as `nodes` need."""
    by_name = defaultdict(list)
    for node in nodes:
        if not node.absent and node.min_count:
            by_name[node.name].append(node)
    presence = [
        compute_count_probability(group[0].existence, sum(node.min_count for node in group))
        for group in by_name.values()
    ]
    return np.array(presence).reshape(-1, len(nodes[0].existence))


def compute_conditional(nodes: Sequence[Node], edges: Sequence[Edge]) -> Float[np.ndarray, " photos"]:
    """Return P(attributes, relationships, absences and upper counts hold | the objects are present)."""
    return _Forest(nodes, edges).multiply_messages(None)[:, 0].clip(0, 1)
