"""Time the workflow from a cold cache, with nothing to do, and after a change of beam width."""

import argparse
import json
import os
import sys
from pathlib import Path

import pandas as pd

from benchmarks.measure import measure_command, print_measurement
from sg_retrieval.datasets.demo import write_demo

LARGE = "large"
"""10,000 generated photos, a tenth of them for testing."""


def print_job_costs(directory: Path, total_cpu_seconds: float) -> None:
    # A batch's log repeats the sum of its photos' logs.
    paths = (
        path
        for path in directory.glob("logs/*/*/**/*.log")
        if not path.is_relative_to(directory / "logs/batches")
    )
    jobs = pd.DataFrame(json.loads(path.read_bytes()) for path in paths)
    by_stage = jobs.groupby("job").agg(
        jobs=("job", "size"), cpu_seconds=("cpu_seconds", "sum"), process_peak_mb=("process_peak_mb", "max")
    )
    print(by_stage[by_stage["cpu_seconds"] >= 1].round().to_string())
    overhead = total_cpu_seconds - jobs["cpu_seconds"].sum()
    summary = f"{overhead:,.0f} s, {overhead / total_cpu_seconds:.1%}"
    print_measurement("CPU outside jobs: Snakemake, imports, reading the data", summary)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.workflow", description=__doc__)
    parser.add_argument("--directory", type=Path, required=True, help="a new directory for the workflow")
    parser.add_argument("--dataset", default="demo", help=f'a directory, "demo" or "{LARGE}"')
    parser.add_argument("--preset", default="classic")
    arguments = parser.parse_args()
    directory, dataset = arguments.directory.absolute(), arguments.dataset
    if (directory / "work").exists():
        raise SystemExit(
            f"{directory}: the workflow has run there, so no run would be cold. Name a new directory."
        )
    label = f"{Path(dataset).name}, {arguments.preset}"
    if dataset == LARGE:
        dataset = write_demo(directory / "generated", photos=1000, train_photos=9000)
    command = [
        *(sys.executable, "-m", "sg_retrieval", "run", "results/table1.csv"),
        *(f"--cores={os.process_cpu_count()}", f"--directory={directory}"),
        *("--config", f"dataset={dataset}", f"preset={arguments.preset}"),
    ]
    print_measurement(f"{label}: cold cache", cold_cost := measure_command(command))
    print_job_costs(directory, cold_cost.cpu_seconds)
    print_measurement(f"{label}: nothing to do", measure_command(command))
    print_measurement(
        f"{label}: another beam width", measure_command([*command, "inference={beam_width: 7}"])
    )
    print_measurement(f"{label}: original beam width", measure_command(command))


if __name__ == "__main__":
    main()
