"""Time, optimality and recall of every solver on one sample of queries."""

import time
from typing import TYPE_CHECKING

import numpy as np

from sg_retrieval.evaluation.analyses import Analysis, Finding, Measurement, Shard, concatenate_photos
from sg_retrieval.evaluation.metrics import compute_own_photo_ranks, summarize_ranks
from sg_retrieval.evaluation.plots import BLUE, GREEN, ORANGE, PURPLE, create_figure
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.solve import solve

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

SCORE_TOLERANCE = 1e-3
TRIALS = (
    Inference(solver="exact"),  # The reference, at index 0.
    Inference(solver="dual"),
    Inference(solver="max_product"),
    *(Inference(solver="beam", beam_width=width) for width in (1, 2, 5, 10, 20, 50, 100)),
)


def run_solver_trials(shard: Shard, solver_query_count: int, seed: int) -> Measurement:
    """Times are CPU seconds of one thread, so that concurrent jobs affect them less."""
    query_indices = shard.sample_queries(solver_query_count, seed)
    scores = np.empty((len(TRIALS), len(query_indices), len(shard.region_paths)))
    seconds, is_proven = np.empty(scores.shape[:2]), np.empty(scores.shape[1:], np.uint8)
    for row, problem in enumerate(
        shard.scorer.build_problems([shard.query_graphs[i] for i in query_indices])
    ):
        for trial, inference in enumerate(TRIALS):
            if row == 0:  # Keeps compilation out of the timing.
                solve(problem.query, problem.candidates, inference, [0])
            start = time.thread_time()
            groundings = solve(problem.query, problem.candidates, inference)
            seconds[trial, row] = time.thread_time() - start
            scores[trial, row] = groundings.scores + problem.photo_scores
            if trial == 0:
                is_proven[row] = groundings.optimal
    return {"queries": query_indices, "scores": scores, "seconds": seconds, "is_proven": is_proven}


def _plot_solvers(table: pd.DataFrame) -> Figure:
    titles = {
        "percent_optimal": "Solved to the optimum (%)",
        "mean_gap": "Mean score below the optimum",
        "recall_at_1": "R@1 (%)",
    }
    figure = create_figure(11, 3.8)
    beams, others = table[table["solver"] == "beam"], table[table["solver"] != "beam"]
    for axes, (column, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        axes.plot(beams["median_core_ms"], beams[column], "o-", color=BLUE, label="beam, by width")
        for _, row in beams.iterrows():
            position = row["median_core_ms"], row[column]
            axes.annotate(f"{row['beam_width']:.0f}", position, (4, -11), textcoords="offset points", size=8)
        for (_, row), color, marker in zip(others.iterrows(), (ORANGE, GREEN, PURPLE), "s^D", strict=True):
            # Hollow markers stay visible where two solvers coincide.
            style = {"color": color, "fillstyle": "none", "markersize": 9, "markeredgewidth": 1.5}
            axes.plot(row["median_core_ms"], row[column], marker, label=row["solver"], **style)
        axes.set(xscale="log", xlabel="Milliseconds per query, on one core", ylabel=title)
        axes.margins(0.1)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def analyze_solvers(measurements: list[Measurement]) -> Finding:
    import pandas as pd

    scores, query_indices = concatenate_photos(measurements, "scores"), measurements[0]["queries"]
    is_proven = concatenate_photos(measurements, "is_proven").astype(bool) & np.isfinite(scores[0])
    milliseconds = 1000 * np.sum([part["seconds"] for part in measurements], axis=0)
    rows = []
    for inference, trial_scores, times in zip(TRIALS, scores, milliseconds, strict=True):
        gaps = np.maximum(scores[0][is_proven] - trial_scores[is_proven], 0)
        ranks = compute_own_photo_ranks(trial_scores, query_indices)
        rows.append(
            {
                "solver": inference.solver,
                "beam_width": inference.beam_width if inference.solver == "beam" else None,
                "queries": len(query_indices),
                "gallery": trial_scores.shape[1],
                "median_core_ms": np.median(times),
                "mean_core_ms": times.mean(),
                "percent_optimal": 100 * np.sum(gaps < SCORE_TOLERANCE) / is_proven.size,
                "mean_gap": gaps.mean(),
                "recall_at_1": summarize_ranks(ranks)["recall_at_1"],
            }
        )
    table = pd.DataFrame(rows)
    caption = (
        f"Every solver on {len(query_indices)} sampled queries. Optima and gaps are counted on the "
        f"{is_proven.mean():.1%} of (query, photo) problems that the exact solver finished. R@1 "
        "ranks by the grounding score alone."
    )
    return Finding(table, _plot_solvers(table), caption)


ANALYSES = [
    Analysis(
        "solvers",
        "Solvers",
        analyze_solvers,
        position=None,
        measure_shard=run_solver_trials,
        top_level_suffixes=("csv", "png", "pdf"),
    )
]
