from itertools import combinations

import numpy as np
import pytest

from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import MIXTURE
from sg_retrieval.inference.solve import solve
from sg_retrieval.inference.solvers.elimination import (
    VIRTUAL_ROOT,
    compute_elimination_order,
    get_pseudo_tree,
)
from tests.inference.problems import (
    enumerate_scores,
    generate_candidates,
    generate_edges,
    generate_query,
    generate_small_problem,
    maximize_by_elimination,
    score_grounding,
)

EXACT = Inference(solver="exact")


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("seed", range(100))
def test_exact_matches_enumeration(seed, exclusive):
    query, candidates = generate_small_problem(seed, exclusive=exclusive)
    result = solve(query, candidates, EXACT)
    assert result.optimal.all()
    assert result.scores == pytest.approx(
        [enumerate_scores(query, candidates, p).max() for p in range(3)], abs=1e-4
    )


@pytest.mark.parametrize("seed", range(30))
def test_exact_matches_variable_elimination_on_large_problems(seed):
    rng = np.random.default_rng(seed)
    while True:
        node_count = rng.integers(8, 20)
        pairs = generate_edges(rng, node_count, node_count + 4)
        if max(map(len, compute_elimination_order(node_count, pairs).values())) <= 2:
            break
    query = generate_query(rng, node_count, pairs, exclusive=False)
    candidates = generate_candidates(rng, [90], spread=rng.choice([0.1, 0.4, 1.0]))
    result = solve(query, candidates, EXACT)
    assert result.optimal[0]
    assert result.scores[0] == pytest.approx(maximize_by_elimination(query, candidates, 0), abs=1e-4)


def test_exact_assigns_best_boxes_to_identical_exclusive_nodes():
    rng = np.random.default_rng(0)
    query = generate_query(rng, 12, [], missing=False)._replace(
        node_offsets=np.arange(13), node_terms=np.zeros(12), node_groups=np.zeros(12), max_overlap=0.99
    )
    candidates = generate_candidates(rng, [100])
    result = solve(query, candidates, EXACT)
    assert result.optimal[0]
    assert result.scores[0] == pytest.approx(np.sort(candidates.term_scores[0])[-12:].sum(), abs=1e-4)


@pytest.mark.parametrize("exclusive", [False, True])
def test_exact_over_budget_returns_grounding_and_bound_without_optimal(exclusive):
    rng = np.random.default_rng(0)
    query = generate_query(rng, 14, [*combinations(range(14), 2)], form=MIXTURE, exclusive=exclusive)
    candidates = generate_candidates(rng, [200], spread=0.1)
    score, boxes, bound, optimal = (
        field[0] for field in solve(query, candidates, Inference(solver="exact", budget=10**6))
    )
    assert not optimal
    assert score == pytest.approx(score_grounding(query, candidates, 0, boxes), abs=1e-3)
    assert -np.inf < score < bound < np.inf


@pytest.mark.parametrize("seed", range(40))
def test_exact_bound_is_valid_for_any_budget(seed):
    query, candidates = generate_small_problem(seed, exclusive=True)
    optimum = enumerate_scores(query, candidates, 0).max()
    for budget in (1, 500, 5000):
        result = solve(query, candidates, Inference(solver="exact", budget=budget), [0])
        assert result.scores[0] - 1e-4 <= optimum <= result.bounds[0] + 1e-4


@pytest.mark.parametrize("seed", range(20))
def test_get_pseudo_tree_joins_every_edge_to_an_ancestor(seed):
    rng = np.random.default_rng(seed)
    query = generate_query(rng, 15, generate_edges(rng, 15, rng.integers(0, 40)))
    tree = get_pseudo_tree(query)
    for ancestor, descendant in np.sort(np.argsort(tree.nodes)[query.edges]):
        while descendant not in (ancestor, VIRTUAL_ROOT):
            descendant = tree.parents[descendant]
        assert descendant == ancestor
