import numpy as np
import pytest

from benchmarks.inference.study_beam import (
    create_loop_scorer,
    create_table_scorer,
    create_vectorized_scorer,
    run_study_beam,
)
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import MIXTURE
from sg_retrieval.inference.solve import solve
from tests.inference.problems import generate_candidates, generate_edges, generate_query


@pytest.mark.parametrize("create_scorer", [create_vectorized_scorer, create_table_scorer, create_loop_scorer])
def test_benchmark_baseline_matches_beam(create_scorer):
    rng = np.random.default_rng(0)
    query = generate_query(rng, 8, generate_edges(rng, 8, 12), form=MIXTURE, missing=False, exclusive=False)
    candidates = generate_candidates(rng, [40] * 5)
    expected = solve(query, candidates, Inference()).scores
    assert run_study_beam(query, candidates, range(5), create_scorer) == pytest.approx(expected, abs=1e-3)
