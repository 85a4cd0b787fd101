import threading
import time
import tracemalloc

import numpy as np
import pytest

from sg_retrieval.core.cancellation import CancelledError, run_cancellable
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph_json import MAX_OBJECTS, MAX_RELATIONSHIPS
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import MISSING, NETWORK
from sg_retrieval.inference.solve import TARGET_BATCH_SECONDS, explain, solve
from sg_retrieval.inference.solvers import beam
from tests.inference.problems import (
    enumerate_scores,
    generate_candidates,
    generate_edges,
    generate_query,
    generate_small_problem,
    score_grounding,
)

SOLVERS = ["beam", "exact", "max_product", "dual"]


@pytest.fixture(params=SOLVERS)
def options(request):
    return Inference(solver=request.param)


@pytest.mark.parametrize("seed", range(60))
def test_solve_returns_correct_score_and_valid_bound(options, seed):
    query, candidates = generate_small_problem(seed)
    result = solve(query, candidates, options)
    for photo, (score, boxes, bound, optimal) in enumerate(zip(*result, strict=True)):
        expected_scores = enumerate_scores(query, candidates, photo)
        assert expected_scores.max() <= bound + 1e-4
        if score > -np.inf:
            assert expected_scores[tuple(boxes)] == pytest.approx(score, abs=1e-4)
            assert sum(map(np.sum, explain(query, candidates, photo, boxes))) == pytest.approx(
                score, abs=1e-4
            )
        if optimal:
            assert score == pytest.approx(expected_scores.max(), abs=2e-4)


def test_solve_is_independent_of_threads_and_photo_subset(options):
    rng = np.random.default_rng(0)
    query = generate_query(rng, 7, generate_edges(rng, 7, 9), missing=True, exclusive=True)
    candidates, photos = generate_candidates(rng, rng.integers(0, 60, 40)), rng.permutation(40)[:31]
    full, subset = solve(query, candidates, options), solve(query, candidates, options, photos, threads=3)
    for full_values, subset_values in zip(full, subset, strict=True):
        np.testing.assert_array_equal(full_values[photos], subset_values)
    assert solve(query, candidates, options, photos=[]).boxes.shape == (0, 7)


def test_solve_scores_empty_query_as_zero(options):
    rng = np.random.default_rng(0)
    result = solve(generate_query(rng, 0, []), generate_candidates(rng, [5, 0]), options)
    assert result.scores.tolist() == [0, 0]
    assert result.optimal.all()


def test_solve_requires_missing_when_exclusive_nodes_outnumber_boxes(options):
    rng = np.random.default_rng(0)
    query = generate_query(rng, 4, [(0, 1), (1, 2)], missing=False)
    query = query._replace(node_groups=np.zeros(4, np.int32), max_overlap=0.99)
    candidates = generate_candidates(rng, [3, 0])
    result = solve(query, candidates, options)
    assert result.scores.tolist() == [-np.inf, -np.inf]
    assert (result.boxes == MISSING).all()
    result = solve(query._replace(node_missing=np.full(4, -99, np.float32)), candidates, options)
    assert np.sort(result.boxes).tolist() == [[MISSING, 0, 1, 2], [MISSING] * 4]


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"edges": [(0, 2)]}, "two different indices"),
        ({"edges": [(1, 1)]}, "two different indices"),
        ({"node_offsets": [0, 1, 2], "node_terms": [0, 6]}, "into the 6 terms"),
        ({"node_offsets": [0, 1, 99]}, "node_offsets"),
        ({"node_missing": [0, np.nan]}, "node_missing"),
        ({"edge_missing": [-np.inf]}, "edge_missing"),
        ({"edge_form": 0, "edge_parameters": np.ones((1, 9))}, "pack_mixture"),
        ({"edge_form": 1, "edge_parameters": np.ones((1, 2))}, "pack_networks"),
    ],
)
def test_solve_rejects_malformed_query(change, expected_message):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match=expected_message):
        solve(generate_query(rng, 2, [(0, 1)])._replace(**change), generate_candidates(rng, [4]), Inference())


def test_solve_and_explain_reject_out_of_range_indices():
    rng = np.random.default_rng(0)
    query, candidates = generate_query(rng, 1, []), generate_candidates(rng, [4])
    with pytest.raises(ValueError, match="into the 1 photos"):
        solve(query, candidates, Inference(), photos=[1])
    with pytest.raises(ValueError, match="4 boxes"):
        explain(query, candidates, 0, [4])


def test_solve_finds_optimum_with_large_scores(options):
    rng = np.random.default_rng(0)
    query = generate_query(rng, 5, generate_edges(rng, 5, 7), missing=False, exclusive=False)
    candidates = generate_candidates(rng, [8] * 20, spread=1e7)
    optima = [enumerate_scores(query, candidates, photo).max() for photo in range(20)]
    assert solve(query, candidates, options).scores == pytest.approx(optima, rel=1e-5, abs=50)


@pytest.mark.parametrize("solver", ["exact", "dual"])
def test_solve_handles_largest_query_of_one_group_in_bounded_memory(solver):
    rng = np.random.default_rng(0)
    edges = generate_edges(rng, MAX_OBJECTS, MAX_RELATIONSHIPS)
    query = generate_query(rng, MAX_OBJECTS, edges, form=NETWORK)._replace(
        node_groups=np.zeros(MAX_OBJECTS), node_missing=np.full(MAX_OBJECTS, -4.0), max_overlap=0.5
    )
    candidates, options = generate_candidates(rng, [96]), Inference(solver=solver, iterations=1, budget=10**6)
    # Tracing is slow, so build the pseudo tree and compile the solver first.
    solve(query, candidates, options, photos=[])
    solve(*generate_small_problem(0), options)
    tracemalloc.start()
    result = solve(query, candidates, options)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 300e6
    assert result.scores[0] == pytest.approx(score_grounding(query, candidates, 0, result.boxes[0]), abs=1e-2)
    assert -np.inf < result.scores[0] <= result.bounds[0] < np.inf


@pytest.mark.parametrize("solver", ["exact", "max_product", "dual"])
def test_solve_rejects_tables_over_memory_limit(solver):
    rng = np.random.default_rng(0)
    query, candidates = generate_query(rng, 2, [(0, 1)]), generate_candidates(rng, [30_000])
    with pytest.raises(InputError, match=r"needs 3\.4 GiB .* Use the beam solver"):
        solve(query, candidates, Inference(solver=solver))
    assert solve(query, candidates, Inference(solver="beam")).scores[0] > -np.inf


@pytest.mark.parametrize("thread_count", [1, 3])
def test_solve_stops_after_current_batch_when_cancelled(monkeypatch, thread_count):
    rng = np.random.default_rng(0)
    query, candidates = generate_query(rng, 2, [(0, 1)]), generate_candidates(rng, [5] * 1000)
    cancel_event, calling_thread, solved_rows = threading.Event(), threading.current_thread(), []

    def search_photos_slowly(batch, _):
        solved_rows.extend(batch.rows)
        if threading.current_thread() is calling_thread:
            cancel_event.set()
        time.sleep(TARGET_BATCH_SECONDS)

    monkeypatch.setattr(beam, "search_photos", search_photos_slowly)
    with pytest.raises(CancelledError):
        run_cancellable(lambda: solve(query, candidates, Inference(), threads=thread_count), cancel_event)
    assert 1 <= len(solved_rows) < 50
