import numpy as np
import pytest
from scipy.special import softmax

from sg_retrieval.core.boxes import compute_iou_matrix
from sg_retrieval.inference.alternatives import approximate_samples, diverse_m_best, m_best
from sg_retrieval.inference.options import Inference
from tests.inference.problems import (
    enumerate_scores,
    generate_candidates,
    generate_query,
    generate_small_problem,
)


@pytest.mark.parametrize("seed", range(25))
def test_m_best_matches_enumeration(seed):
    query, candidates = generate_small_problem(seed)
    for photo in range(3):
        expected_scores = enumerate_scores(query, candidates, photo)
        result = m_best(query, candidates, photo, 8)
        assert result.optimal
        assert result.scores == pytest.approx(
            np.sort(expected_scores[expected_scores > -np.inf])[::-1][:8], abs=2e-4
        )
        assert result.scores == pytest.approx(expected_scores[*result.boxes.T], abs=1e-4)
        assert len(np.unique(result.boxes, axis=0)) == len(result.boxes)


@pytest.mark.parametrize("seed", range(25))
def test_diverse_m_best_maximizes_penalized_score(seed):
    query, candidates = generate_small_problem(seed, missing=True)
    expected_scores, boxes = (
        enumerate_scores(query, candidates, 0),
        candidates.boxes[: candidates.offsets[1], :4],
    )
    similarity = np.pad(compute_iou_matrix(boxes, boxes), (0, 1))
    similarity[-1, -1] = 1
    result, penalized = diverse_m_best(query, candidates, 0, 4, penalty=1.5), expected_scores
    assert len(result.scores) == 4
    for score, grounding in zip(result.scores, result.boxes, strict=True):
        assert score == pytest.approx(expected_scores[*grounding], abs=1e-4)
        assert penalized[*grounding] == pytest.approx(penalized.max(), abs=2e-4)
        penalized = penalized - 1.5 * sum(np.ix_(*similarity[grounding]))


@pytest.mark.parametrize(("pairs", "exclusive", "max_distance"), [([], False, 0.07), ([(0, 1)], True, 0.15)])
def test_approximate_samples_match_distribution(pairs, exclusive, max_distance):
    rng = np.random.default_rng(0)
    query, candidates = (
        generate_query(rng, 2, pairs, missing=True, exclusive=exclusive),
        generate_candidates(rng, [3]),
    )
    query = query._replace(node_groups=np.zeros(2, np.int32))
    expected_scores, result = (
        enumerate_scores(query, candidates, 0),
        approximate_samples(query, candidates, 0, 1000, rng),
    )
    assert result.scores == pytest.approx(expected_scores[*result.boxes.T], abs=1e-4)
    frequencies = np.zeros_like(expected_scores)
    np.add.at(frequencies, tuple(result.boxes.T), 1 / 1000)
    assert np.abs(frequencies - softmax(expected_scores)).sum() / 2 < max_distance


def test_m_best_with_inexact_solver_is_not_optimal():
    rng = np.random.default_rng(0)
    query, candidates = generate_query(rng, 3, [(0, 1), (1, 2)]), generate_candidates(rng, [30])
    assert not m_best(query, candidates, 0, 3, Inference(beam_width=1)).optimal
