from itertools import product

import numpy as np
import pytest
from scipy.stats import poisson_binom

from sg_retrieval.models.open_vocabulary.explanation import explain_photo
from sg_retrieval.models.open_vocabulary.probability import (
    Edge,
    Node,
    compute_conditional,
    compute_count_probability,
    compute_presence,
)


def build_node(name, existence, attribute=None, **constraints):
    """Return a node of one photo. No two instances overlap, unless they have the same name and index."""
    existence = np.float32([existence])
    row = sum(map(ord, name)) % 97
    boxes = np.float32([[[2 * index, 2 * row, 1, 1] for index in range(existence.shape[1])]])
    attributes = () if attribute is None else (np.float32([attribute]),)
    signature = name, str(attribute), str(constraints)
    return Node(name, signature, boxes, existence, np.ones_like(existence), attributes, **constraints)


def build_edge(subject, target, table):
    return Edge(subject, target, "on", np.float32([table]))


def compute_probability(nodes, edges=()):
    return (compute_presence(nodes).prod(axis=0) * compute_conditional(nodes, edges)).item()


def enumerate_worlds(probabilities, is_true):
    """Sum the probabilities of all outcomes of some independent events for which `is_true` holds."""
    worlds = map(np.array, product([False, True], repeat=len(probabilities)))
    return sum(np.where(world, probabilities, 1 - probabilities).prod() for world in worlds if is_true(world))


@pytest.mark.parametrize(
    ("min_count", "max_count"), [(0, 0), (1, None), (2, 2), (3, None), (0, 2), (0, None), (7, None)]
)
def test_count_probability_matches_scipy(min_count, max_count):
    events = np.random.default_rng(0).random(6)
    expected = (
        poisson_binom(events).pmf(np.arange(min_count, 8 if max_count is None else max_count + 1)).sum()
    )
    assert compute_count_probability(events, min_count, max_count) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shape", [(1, 3), (3, 1)])
def test_relationship_with_single_instance_end_matches_enumeration(seed, shape):
    events = np.random.default_rng(seed).random(4 + 3)
    subjects, objects, table = np.split(events, [shape[0], 4])

    def is_true(world):
        return (np.outer(world[: shape[0]], world[shape[0] : 4]).ravel() & world[4:]).any()

    nodes = [build_node("dog", subjects), build_node("sofa", objects)]
    probability = compute_probability(nodes, [build_edge(0, 1, table.reshape(shape))])
    assert probability == pytest.approx(enumerate_worlds(events, is_true), abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_two_related_twins_match_enumeration(seed):
    """Two men on a bench."""
    events = np.random.default_rng(seed).random(1 + 3 + 3)
    men, table = build_node("man", events[1:4]), events[4:, None]
    edges = [build_edge(0, 2, table), build_edge(1, 2, table)]
    expected = enumerate_worlds(events, lambda world: world[0] and (world[1:4] & world[4:]).sum() >= 2)
    assert compute_probability([men, men, build_node("bench", events[:1])], edges) == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize("seed", range(5))
def test_exact_count_with_attribute_and_absence_matches_enumeration(seed):
    """Exactly two red cars, and no person."""
    events = np.random.default_rng(seed).random(3 + 3 + 2)
    nodes = [
        build_node("car", events[:3], events[3:6], min_count=2, max_count=2),
        build_node("person", events[6:], absent=True),
    ]
    expected = enumerate_worlds(
        events, lambda world: (world[:3] & world[3:6]).sum() == 2 and not world[6:].any()
    )
    assert compute_probability(nodes) == pytest.approx(expected, abs=1e-6)


def test_absent_object_applies_to_its_related_instance():
    nodes = [build_node("man", [1, 1]), build_node("helmet", [1], absent=True)]
    assert compute_probability(nodes, [build_edge(0, 1, [[1], [1]])]) == 0
    edges = [build_edge(0, 1, [[1], [0]])]
    assert compute_probability(nodes, edges) == 1
    (explanation,) = explain_photo(nodes, edges, 0)
    assert explanation.objects[0].box.tolist() == nodes[0].boxes[0, 1].tolist()
    assert (explanation.objects[1].box, explanation.objects[1].probability) == (None, 1)


def test_related_absent_objects_are_negated_jointly():
    """No man on a bike."""
    nodes = [build_node("man", [0.5], absent=True), build_node("bike", [0.8], absent=True)]
    assert compute_probability(nodes, [build_edge(0, 1, [[0.25]])]) == pytest.approx(0.9)


def test_instance_is_not_related_to_itself():
    man = build_node("man", [0.9, 0.5])
    assert compute_probability([man, man], [build_edge(0, 1, np.eye(2))]) == 0
    assert compute_probability([man, man], [build_edge(0, 1, np.ones((2, 2)))]) == pytest.approx(
        0.45, abs=0.03
    )


def test_every_edge_of_a_cycle_counts():
    nodes = [build_node(name, [1]) for name in ("man", "horse", "hat")]
    edges = [build_edge(0, 1, [[0.5]]), build_edge(1, 2, [[0.4]]), build_edge(2, 0, [[0.1]])]
    assert compute_probability(nodes, edges) == pytest.approx(0.02)


def test_explanation_keeps_box_of_object_with_false_attribute():
    (explanation,) = explain_photo([build_node("bus", [0.99], [0.01]), build_node("penguin", [0.1])], [], 0)
    bus, penguin = explanation.objects
    assert bus.box is not None
    assert bus.attributes == pytest.approx([0.01])
    assert (penguin.box, penguin.probability) == (None, pytest.approx(0.1))
