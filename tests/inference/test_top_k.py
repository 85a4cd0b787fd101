import numpy as np
import pytest

from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.solve import SolverPool, solve
from sg_retrieval.inference.top_k import top_k
from tests.inference.problems import (
    generate_candidates,
    generate_edge_parameters,
    generate_edges,
    generate_query,
)


def generate_gallery(rng, sizes, **query_options):
    node_count = rng.integers(1, 8)
    query = generate_query(
        rng, node_count, generate_edges(rng, node_count, rng.integers(0, node_count + 3)), **query_options
    )
    return [
        (
            query._replace(
                edge_parameters=np.array(
                    [generate_edge_parameters(rng, query.edge_form) for _ in query.edges]
                )
            ),
            generate_candidates(rng, rng.integers(0, 40, size)),
            rng.normal(0, 2, size),
        )
        for size in sizes
    ]


def assert_top_k_matches_solve(parts, k, options, threads=1):
    expected = [
        (-(score + offset), part, photo, boxes.tolist())
        for part, (query, candidates, offsets) in enumerate(parts)
        for photo, (score, boxes, offset) in enumerate(
            zip(*solve(query, candidates, options)[:2], offsets, strict=True)
        )
    ]
    hits = top_k(parts, k, options, threads)
    assert [*zip(-hits.scores, hits.parts, hits.photos, hits.boxes.tolist(), strict=True)] == sorted(
        expected
    )[:k]


@pytest.mark.parametrize("solver", ["beam", "exact", "max_product", "dual"])
@pytest.mark.parametrize("seed", range(25))
def test_top_k_equals_solving_every_photo(solver, seed):
    rng = np.random.default_rng(seed)
    parts, k = generate_gallery(rng, [40, 1, 60]), rng.choice([1, 3, 10, 500])
    assert_top_k_matches_solve(parts, k, Inference(solver=solver), threads=1 + seed % 3)


@pytest.mark.parametrize("solver", ["beam", "exact"])
def test_top_k_orders_duplicate_photos_by_gallery_position(solver):
    assert_top_k_matches_solve(
        generate_gallery(np.random.default_rng(1), [30]) * 4, 6, Inference(solver=solver)
    )


def test_top_k_skips_most_photos(monkeypatch):
    solved_scores, solve_photos = [], SolverPool.solve_photos

    def record_solved_photos(*arguments):
        result = solve_photos(*arguments)
        solved_scores.extend(result.scores[result.scores > -np.inf])
        return result

    monkeypatch.setattr(SolverPool, "solve_photos", record_solved_photos)
    top_k(generate_gallery(np.random.default_rng(0), [1000], missing=True), 5, Inference(solver="exact"))
    assert 5 <= len(solved_scores) < 100


def test_top_k_rejects_inconsistent_arguments():
    rng = np.random.default_rng(0)
    candidates, offsets = generate_candidates(rng, [5]), np.zeros(1)
    first, second = generate_query(rng, 2, [(0, 1)]), generate_query(rng, 3, [(0, 1)])
    with pytest.raises(ValueError, match="same nodes"):
        top_k([(first, candidates, offsets), (second, candidates, offsets)], 1, Inference())
    with pytest.raises(ValueError, match="offset"):
        top_k([(first, candidates, np.zeros(2))], 1, Inference())
    with pytest.raises(ValueError, match="at least 1"):
        top_k([(first, candidates, offsets)], 0, Inference())
