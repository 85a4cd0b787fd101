import numpy as np
import pytest
from scipy.special import logsumexp

from sg_retrieval.core.errors import InputError
from sg_retrieval.inference.sum_product import sum_product
from tests.inference.problems import (
    enumerate_scores,
    generate_candidates,
    generate_query,
    generate_small_problem,
)


def enumerate_marginals(query, candidates, photo):
    scores = enumerate_scores(query, candidates, photo)
    total = logsumexp(scores)
    weights = np.exp(scores - total) if total > -np.inf else np.zeros_like(scores)
    return total, np.array(
        [np.moveaxis(weights, node, 0).reshape(len(weights), -1).sum(axis=1) for node in range(scores.ndim)]
    )


def assert_marginals_close(result, expected, tolerance):
    assert result.log_partition == pytest.approx(expected[0], abs=tolerance)
    np.testing.assert_allclose(result.probabilities, expected[1], atol=tolerance)


@pytest.mark.parametrize("seed", range(50))
def test_sum_product_matches_enumeration(seed):
    query, candidates = generate_small_problem(seed)
    for photo in range(3):
        result = sum_product(query, candidates, photo)
        assert result.exact
        assert_marginals_close(result, enumerate_marginals(query, candidates, photo), 1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_sum_product_by_matrix_products_matches_enumeration(seed):
    rng = np.random.default_rng(seed)
    query = generate_query(rng, 4, [(0, 1), (1, 2), (2, 3), (3, 0)], exclusive=seed % 2 == 1)
    candidates = generate_candidates(rng, [41])
    assert_marginals_close(sum_product(query, candidates, 0), enumerate_marginals(query, candidates, 0), 1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_sum_product_over_budget_is_flagged_inexact_and_correct_on_trees(seed):
    query, candidates = generate_small_problem(seed, forest=True, exclusive=False)
    for photo in range(3):
        result = sum_product(query, candidates, photo, budget=0)
        assert not result.exact
        assert_marginals_close(result, enumerate_marginals(query, candidates, photo), 1e-4)


def test_sum_product_over_budget_approximates_cycle_with_exclusion():
    rng = np.random.default_rng(0)
    query = generate_query(rng, 4, [(0, 1), (1, 2), (2, 3), (3, 0)], missing=True, exclusive=True)
    candidates = generate_candidates(rng, [20])
    assert_marginals_close(
        sum_product(query, candidates, 0, budget=100), enumerate_marginals(query, candidates, 0), 0.1
    )


def test_sum_product_gives_empty_query_one_grounding():
    rng = np.random.default_rng(0)
    result = sum_product(generate_query(rng, 0, []), generate_candidates(rng, [3]), 0)
    assert (result.log_partition, result.probabilities.shape) == (0, (0, 4))


@pytest.mark.parametrize(
    ("node_count", "box_count", "expected_message"), [(256, 96, "32,640 pairs"), (20, 1000, "190 pairs")]
)
def test_sum_product_rejects_too_many_pair_tables(node_count, box_count, expected_message):
    rng = np.random.default_rng(0)
    query = generate_query(rng, node_count, [(1, 0)], exclusive=True)._replace(
        node_groups=np.zeros(node_count)
    )
    with pytest.raises(InputError, match=expected_message):
        sum_product(query, generate_candidates(rng, [box_count]), 0)
