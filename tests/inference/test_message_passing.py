import numpy as np
import pytest

from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import MIXTURE
from sg_retrieval.inference.solve import solve
from tests.inference.problems import (
    enumerate_scores,
    generate_candidates,
    generate_edges,
    generate_query,
    generate_small_problem,
)


@pytest.mark.parametrize("solver", ["max_product", "dual"])
@pytest.mark.parametrize("seed", range(40))
def test_message_passing_is_optimal_on_trees(solver, seed):
    query, candidates = generate_small_problem(seed, forest=True, exclusive=False)
    result = solve(query, candidates, Inference(solver=solver, iterations=200))
    assert result.scores == pytest.approx(
        [enumerate_scores(query, candidates, p).max() for p in range(3)], abs=1e-4
    )
    assert result.optimal.all()


@pytest.fixture(scope="module")
def loopy_problem():
    rng = np.random.default_rng(0)
    query = generate_query(rng, 8, generate_edges(rng, 8, 14), form=MIXTURE, missing=False, exclusive=False)
    candidates = generate_candidates(rng, [40] * 60, spread=0.3)
    return query, candidates, solve(query, candidates, Inference(solver="exact")).scores


@pytest.mark.parametrize("solver", ["max_product", "dual"])
def test_message_passing_solves_most_loopy_problems_that_greedy_decoding_fails(loopy_problem, solver):
    query, candidates, optima = loopy_problem
    greedy_scores = solve(query, candidates, Inference(solver="exact", budget=1)).scores
    scores = solve(query, candidates, Inference(solver=solver)).scores
    assert np.mean(greedy_scores > optima - 1e-4) < 0.5
    assert np.mean(scores > optima - 1e-4) > 0.75


def test_dual_bound_tightens_with_iterations(loopy_problem):
    query, candidates, optima = loopy_problem
    bounds = np.array(
        [solve(query, candidates, Inference(solver="dual", iterations=n)).bounds for n in (1, 5, 100)]
    )
    assert (np.diff([*bounds, optima], axis=0) < 1e-4).all()
    assert (bounds[-1] - optima).mean() < (bounds[0] - optima).mean() / 4


@pytest.mark.parametrize("solver", ["max_product", "dual"])
@pytest.mark.parametrize("seed", range(5))
def test_message_passing_is_optimal_on_one_exclusive_pair(solver, seed):
    rng = np.random.default_rng(seed)
    query = generate_query(rng, 2, [], missing=seed % 2 == 0)._replace(
        node_offsets=np.arange(3), node_terms=np.array([0, 1]), node_groups=np.zeros(2), max_overlap=0.1
    )
    candidates = generate_candidates(rng, [70] * 10, spread=0.3)
    result = solve(query, candidates, Inference(solver=solver, iterations=200))
    optima = [enumerate_scores(query, candidates, photo).max() for photo in range(10)]
    assert result.scores == pytest.approx(optima, abs=1e-4)
    assert (result.scores < candidates.term_peaks[:2].sum(axis=0) - 1e-3).any()
