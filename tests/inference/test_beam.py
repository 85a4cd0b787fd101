import numpy as np
import pytest

from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import MISSING
from sg_retrieval.inference.solve import solve
from tests.inference.problems import (
    build_factors,
    generate_candidates,
    generate_edges,
    generate_query,
    score_grounding,
)


def run_reference_beam(query, candidates, photo, width):
    """A direct implementation of section 4.2 of the study."""
    unary, tables = build_factors(query, candidates, photo)
    beam = [(0.0, ())]
    for node, scores in enumerate(unary):
        extensions = []
        for score, hypothesis in beam:
            totals = score + scores
            for a, b, table in tables:
                if max(a, b) == node:
                    totals = totals + (table[hypothesis[a]] if b == node else table[:, hypothesis[b]])
            states = [*range(len(scores) - 1), MISSING]
            extensions += [(total, (*hypothesis, state)) for total, state in zip(totals, states, strict=True)]
        beam = sorted(extensions, key=lambda extension: -extension[0])[:width]
    return beam[0]


@pytest.mark.parametrize("seed", range(60))
def test_beam_matches_reference_without_pruning(seed):
    rng = np.random.default_rng(seed)
    node_count, width = rng.integers(1, 12), rng.choice([1, 2, 5, 5, 40])
    query = generate_query(rng, node_count, generate_edges(rng, node_count, rng.integers(0, 2 * node_count)))
    candidates = generate_candidates(rng, [3, 16, 150], spread=rng.choice([0.1, 1.0]))
    result = solve(query, candidates, Inference(beam_width=width))
    for photo in range(3):
        score, _ = run_reference_beam(query, candidates, photo, width)
        assert result.scores[photo] == pytest.approx(score, abs=1e-4)
        if score > -np.inf:
            assert score_grounding(query, candidates, photo, result.boxes[photo]) == pytest.approx(
                score, abs=1e-4
            )


def test_beam_breaks_ties_by_hypothesis_then_box():
    rng = np.random.default_rng(0)
    query = generate_query(rng, 6, [], missing=False, exclusive=True)
    candidates = generate_candidates(rng, [90] * 10)
    candidates = candidates._replace(term_scores=candidates.term_scores.round())
    result = solve(query, candidates, Inference())
    for photo in range(10):
        assert tuple(result.boxes[photo]) == run_reference_beam(query, candidates, photo, 5)[1]
