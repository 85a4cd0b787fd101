"""Each measurement takes a sample of queries and returns one table."""

import tracemalloc
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

import numpy as np
import pandas as pd

from benchmarks.inference.study_beam import (
    create_loop_scorer,
    create_table_scorer,
    create_vectorized_scorer,
    run_study_beam,
)
from benchmarks.inference.toulbar2_baseline import solve_with_toulbar2
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import Candidates, Groundings, Query
from sg_retrieval.inference.solve import solve
from sg_retrieval.inference.top_k import Part, top_k

BEAM, EXACT = Inference(solver="beam"), Inference(solver="exact")
# Implementations differ in rounding.
SCORE_TOLERANCE = 1e-3

clock: Callable[[], float] = perf_counter

# One query, against each shard of the gallery.
type Search = Sequence[Part]


def time_call[T](action: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `action` and its duration in milliseconds."""
    start = clock()
    return action(), (clock() - start) * 1000


def solve_parts(search: Search, options: Inference, threads: int) -> Groundings:
    parts = [solve(query, candidates, options, threads=threads) for query, candidates, _ in search]
    groundings = Groundings(*map(np.concatenate, zip(*parts, strict=True)))
    return groundings._replace(
        scores=groundings.scores + np.concatenate([offsets for _, _, offsets in search])
    )


def measure_first_calls(search: Search) -> pd.DataFrame:
    """Time compiling each solver, or loading it from the cache."""
    seconds = {
        options.solver: time_call(partial(top_k, search, 1, options))[1] / 1000 for options in (BEAM, EXACT)
    }
    return pd.DataFrame({"seconds": seconds})


def measure_whole_gallery(searches: Sequence[Search], threads: int) -> pd.DataFrame:
    """Time each query against every photo."""
    rows = []
    for search in searches:
        # Top 10 runs first, before the other solvers load the query's label scores into the CPU cache.
        hits, top_time = time_call(partial(top_k, search, 10, EXACT, threads))
        beam, beam_time = time_call(partial(solve_parts, search, BEAM, threads))
        exact, exact_time = time_call(partial(solve_parts, search, EXACT, threads))
        best = np.argsort(-exact.scores, kind="stable")[:10]
        rows += [
            ("beam of 5", beam_time, np.mean(beam.scores > exact.scores - SCORE_TOLERANCE)),
            ("exact", exact_time, exact.optimal.mean()),
            ("exact top 10", top_time, np.array_equal(hits.scores, exact.scores[best])),
        ]
    groups = (
        pd.DataFrame(rows, columns=["solver", "time", "correct"]).astype({"correct": float}).groupby("solver")
    )
    times = groups["time"]
    columns = {
        "median ms": times.median(),
        "99th percentile ms": times.quantile(0.99),
        "mean ms": times.mean(),
    }
    return pd.DataFrame(columns | {"optimal %": 100 * groups["correct"].mean()})


def compare_with_baseline(searches: Sequence[Search], photos: int, threads: int) -> pd.DataFrame:
    """Time the baseline on the first `photos` photos of each query, and `solve` on all photos."""
    rows = []
    for search in searches:
        query, candidates, offsets = search[0]
        sample = range(min(photos, len(offsets)))
        baseline_scores, baseline_time = time_call(
            partial(run_study_beam, query, candidates, sample, create_vectorized_scorer)
        )
        row = {"baseline, ms per photo": baseline_time / len(sample)}
        for count in sorted({1, threads}):
            result, solver_time = time_call(partial(solve_parts, search, BEAM, count))
            row[f"ours, threads={count}, ms per photo"] = solver_time / len(result.scores)
            row[f"ours, threads={count}, times as fast"] = (
                baseline_time / len(sample) * len(result.scores) / solver_time
            )
        rows.append(
            row
            | {
                "same score %": 100
                * np.mean(abs(result.scores[sample] - offsets[sample] - baseline_scores) < SCORE_TOLERANCE)
            }
        )
    table = pd.DataFrame(rows)
    return table.median().to_frame("median").assign(mean=table.mean())


def compare_scoring_strategies(searches: Sequence[Search]) -> pd.DataFrame:
    """Time the study's beam with each edge-scoring strategy, on one photo per query."""
    strategies = {
        "Python loop": create_loop_scorer,
        "M by M tables": create_table_scorer,
        "beam by M": create_vectorized_scorer,
    }
    times = dict.fromkeys(strategies, 0.0)
    for index, ((query, candidates, offsets), *_) in enumerate(searches):
        photo = index % len(offsets)
        for name, create_scorer in strategies.items():
            times[name] += time_call(
                partial(run_study_beam, query, candidates, range(photo, photo + 1), create_scorer)
            )[1]
    means = pd.Series(times) / len(searches)
    return pd.DataFrame(
        {"mean ms per photo": means, "times as fast as the loop": means["Python loop"] / means}
    )


def compare_with_toulbar2(searches: Sequence[Search]) -> pd.DataFrame:
    """Time one photo per query: all of `solve`, including edge scoring, against toulbar2's search alone."""
    rows = []
    for index, ((query, candidates, offsets), *_) in enumerate(searches):
        photo = index % len(offsets)
        optimum, seconds = solve_with_toulbar2(query, candidates, photo, clock)
        result, solver_time = time_call(partial(solve, query, candidates, EXACT, [photo]))
        difference = abs(result.scores[0] - optimum)
        rows.append((seconds * 1000, solver_time, seconds * 1000 / solver_time, difference))
    table = pd.DataFrame(
        rows, columns=["toulbar2 ms", "ours ms", "times as fast", "difference of the optima"]
    )
    return table.agg(["min", "median", "max"]).T


def _repeat_photos(query: Query, candidates: Candidates, photos: int) -> tuple[Query, Candidates]:
    """Return a gallery of `photos` photos that repeats `candidates`, with only the terms of `query`."""
    terms, node_terms = np.unique(query.node_terms, return_inverse=True)
    counts = np.diff(candidates.offsets)
    sources = np.arange(photos) % len(counts)
    offsets = np.cumsum([0, *counts[sources]])
    boxes = np.arange(offsets[-1]) % candidates.offsets[-1]
    scores, peaks = (
        candidates.term_scores[terms].take(boxes, 1),
        candidates.term_peaks[terms].take(sources, 1),
    )
    return query._replace(node_terms=node_terms), Candidates(offsets, candidates.boxes[boxes], scores, peaks)


def _measure_peak_megabytes(action: Callable[[], object]) -> float:
    tracemalloc.start()
    action()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def measure_scaling(searches: Sequence[Search], threads: int) -> pd.DataFrame:
    """Time larger galleries made of copies of the first shard, averaged over the queries."""
    rows = []
    for (query, candidates, _), *_ in searches:
        for photos in (1000, 3000, 10_000):
            problem = _repeat_photos(query, candidates, photos)
            beam, exact = (partial(solve, *problem, options, threads=threads) for options in (BEAM, EXACT))
            rows.append((photos, time_call(beam)[1], time_call(exact)[1], _measure_peak_megabytes(beam)))
    table = pd.DataFrame(rows, columns=["photos", "beam ms", "exact ms", "beam's memory MB"])
    return table.groupby("photos").mean()
