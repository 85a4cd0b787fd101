"""Time the solvers on a completed run of the workflow."""

import argparse
from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.inference import measurements
from benchmarks.inference.gallery import open_run
from benchmarks.inference.measurements import Search, time_call
from sg_retrieval.inference.problem import MIXTURE


def print_table(title: str, table: pd.DataFrame) -> None:
    text = table.to_string(float_format=lambda value: f"{value:.0f}" if value >= 100 else f"{value:.3g}")
    print(f"\n## {title}\n{text}", flush=True)


def print_report(searches: list[Search], threads: int) -> None:
    photos = sum(len(offsets) for _, _, offsets in searches[0])
    boxes = sum(len(candidates.boxes) for _, candidates, _ in searches[0])
    print(
        f"{len(searches)} queries, {photos} photos, {boxes / photos:.0f} boxes per photo, {threads} threads"
    )
    print_table("First call", measurements.measure_first_calls(searches[0]))
    print_table("The whole gallery", measurements.measure_whole_gallery(searches, threads))
    if searches[0][0][0].edge_form == MIXTURE:
        print_table(
            "The study's beam, 30 queries", measurements.compare_with_baseline(searches[:30], 25, threads)
        )
        print_table(
            "Edge-scoring strategies, 20 photos", measurements.compare_scoring_strategies(searches[:20])
        )
    print_table("toulbar2, 7 photos", measurements.compare_with_toulbar2(searches[:7]))
    print_table("Scaling, 3 queries", measurements.measure_scaling(searches[:3], threads))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.inference", description=__doc__)
    parser.add_argument("--directory", type=Path, default=Path(), help="where the workflow ran")
    parser.add_argument("--dataset", help="as it was given to the workflow")
    parser.add_argument("--preset", help="as it was given to the workflow")
    parser.add_argument("--queries", type=int, default=150)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    arguments = parser.parse_args()
    if arguments.cpu_time:
        measurements.clock = process_time

    overrides = {name: value for name in ("dataset", "preset") if (value := getattr(arguments, name))}
    (shards, graphs), load_time = time_call(lambda: open_run(arguments.directory, overrides))
    sample = [
        graphs[index]
        for index in np.random.default_rng(arguments.seed).permutation(len(graphs))[: arguments.queries]
    ]
    shard_problems, setup_time = time_call(
        lambda: [[problem[:3] for problem in shard.build_problems(sample)] for shard in shards]
    )
    print(f"Setup: {load_time / 1000:.1f} s to load the gallery and score its labels")
    print(f"Setup: {setup_time / len(sample):.2f} ms per query to compute its potentials")
    # Idle BLAS threads spin, and would take a core from the solver that is time_call next.
    with threadpool_limits(1):
        print_report([*zip(*shard_problems, strict=True)], arguments.threads)


if __name__ == "__main__":
    main()
