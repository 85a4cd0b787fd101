"""Edges that are Python functions, against enumeration and against the compiled forms."""

import numpy as np
import pytest

from sg_retrieval.core.errors import InputError
from sg_retrieval.inference.factors.function import MIN_SCORE, pack_functions
from sg_retrieval.inference.factors.table import pack_table
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import FUNCTION, TABLE
from sg_retrieval.inference.solve import explain, solve
from sg_retrieval.inference.sum_product import sum_product
from sg_retrieval.inference.top_k import top_k
from tests.inference.problems import (
    enumerate_scores,
    generate_candidates,
    generate_edges,
    generate_query,
    generate_small_problem,
)
from tests.inference.test_beam import run_reference_beam


def use_functions(query, functions):
    return query._replace(edge_form=FUNCTION, edge_parameters=pack_functions(functions))


def use_random_functions(query, rng):
    def create_function(offset, scale):
        return lambda subjects, objects: -scale * np.abs(subjects - objects - offset).sum(axis=1)

    return use_functions(query, [create_function(rng.normal(0, 0.2, 4), rng.random()) for _ in query.edges])


def create_pair_problem(function, box_counts=(3,)):
    rng = np.random.default_rng(0)
    query = generate_query(rng, 2, [(0, 1)], missing=False, exclusive=False)
    return use_functions(query, [function]), generate_candidates(rng, box_counts)


@pytest.mark.parametrize("seed", range(30))
def test_beam_matches_reference(seed):
    rng = np.random.default_rng(seed)
    node_count, width = rng.integers(1, 12), rng.choice([1, 2, 5, 5, 40])
    constraints = {} if seed % 3 == 0 else {"missing": False, "exclusive": False}
    edges = generate_edges(rng, node_count, rng.integers(0, 2 * node_count))
    query = use_random_functions(generate_query(rng, node_count, edges, **constraints), rng)
    candidates = generate_candidates(rng, [3, 0, 150, 16], spread=rng.choice([0.1, 1.0]))
    photos = [3, 1, 2, 0]
    result = solve(query, candidates, Inference(beam_width=width), photos)
    for photo, score, boxes, bound in zip(photos, *result[:3], strict=True):
        expected_score, expected_boxes = run_reference_beam(query, candidates, photo, width)
        assert score == pytest.approx(expected_score, abs=1e-4) and bound >= score
        if score > -np.inf:
            assert sum(map(np.sum, explain(query, candidates, photo, boxes))) == pytest.approx(
                score, abs=1e-4
            )
        else:
            assert boxes.tolist() == [-1] * len(expected_boxes)


@pytest.mark.parametrize("seed", range(20))
def test_exact_solver_and_partition_function_match_enumeration(seed):
    constraints = {} if seed % 2 else {"missing": False, "exclusive": False}
    query, candidates = generate_small_problem(seed, **constraints)
    query = use_random_functions(query, np.random.default_rng(seed))
    result = solve(query, candidates, Inference(solver="exact"))
    scores = [enumerate_scores(query, candidates, photo) for photo in range(3)]
    assert result.scores == pytest.approx([values.max() for values in scores], abs=1e-4)
    expected = np.logaddexp.reduce(scores[0], axis=None)
    assert sum_product(query, candidates, 0).log_partition == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("solver", ["max_product", "dual"])
def test_message_passing_is_exact_for_one_edge(solver):
    query, candidates = create_pair_problem(
        lambda subjects, objects: -9 * subjects[:, 0] * objects[:, 1], [40]
    )
    expected = enumerate_scores(query, candidates, 0).max()
    assert solve(query, candidates, Inference(solver=solver)).scores == pytest.approx([expected], abs=1e-4)


def test_beam_batches_photos_and_scores_few_pairs():
    pair_counts = []

    def score_pairs(subjects, objects):
        pair_counts.append(len(subjects))
        return -np.abs(subjects - objects).mean(axis=1)

    solve(*create_pair_problem(score_pairs, [650] * 50), Inference())
    assert len(pair_counts) == 2 and sum(pair_counts) < 50 * 650


def test_function_receives_subject_first_and_may_forbid_pairs():
    query, candidates = create_pair_problem(lambda a, b: np.where(a[:, 0] < b[:, 0], 0, -np.inf), [30])
    subject, object_ = solve(query, candidates, Inference()).boxes[0]
    assert candidates.boxes[subject, 0] < candidates.boxes[object_, 0]
    assert explain(query, candidates, 0, [object_, subject])[1] == [MIN_SCORE]


@pytest.mark.parametrize(
    ("function", "expected_message"),
    [
        (lambda subjects, objects: subjects[:, 2], "at most 0"),
        (lambda subjects, objects: subjects[:, 2] * np.nan, "returned nan"),
        (lambda subjects, objects: -subjects, "returned shape"),
    ],
)
def test_invalid_scores_are_refused(function, expected_message):
    with pytest.raises(InputError, match=expected_message):
        solve(*create_pair_problem(function), Inference())


def test_compiled_code_never_receives_invalid_edges():
    query, candidates = create_pair_problem(np.minimum)
    with pytest.raises(ValueError, match="FUNCTION"):
        top_k([(query, candidates, np.zeros(1))], 1, Inference())
    query = query._replace(edge_form=TABLE, edge_parameters=pack_table(np.zeros((3, 3)))[None])
    with pytest.raises(ValueError, match="append_index_field"):
        solve(query, candidates._replace(boxes=candidates.boxes[:, :4]), Inference())
    with pytest.raises(ValueError, match="pack_table"):
        solve(query._replace(edge_parameters=query.edge_parameters[:, :-1]), candidates, Inference())
