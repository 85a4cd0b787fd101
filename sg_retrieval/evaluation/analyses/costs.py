"""Wall time and memory of the jobs behind Table 1, from their logs."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sg_retrieval.evaluation.analyses import Analysis, Finding
from sg_retrieval.evaluation.plots import create_figure, plot_bars


def _read_costs(log_paths: list[str]) -> Iterator[dict[str, Any]]:
    for path in log_paths:
        # Logs may have been deleted, and that of a failed job is a traceback.
        with suppress(FileNotFoundError, json.JSONDecodeError):
            yield json.loads(Path(path).read_text(encoding="utf-8"))


def analyze_costs(job_logs: list[str]) -> Finding:
    import pandas as pd

    jobs = pd.DataFrame(_read_costs(job_logs), columns=["job", "seconds", "process_peak_mb"])
    table = jobs.groupby("job", sort=False, as_index=False).agg(
        jobs=("job", "size"), seconds=("seconds", "sum"), process_peak_mb=("process_peak_mb", "max")
    )
    if table.empty:
        return Finding(table, None, "Not measured: logs/ has no log of this run's jobs.")
    figure = create_figure(10, 1 + 0.26 * len(table))
    titles = {"seconds": "Seconds, summed over jobs", "process_peak_mb": "Peak memory of the process (MB)"}
    labels = [f"{row.job.rpartition('.')[2]} (n = {row.jobs:,})" for row in table.itertuples()]
    for axes, (column, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        plot_bars(axes, labels, table[column], title)
    caption = (
        f"Wall time summed over the {len(jobs):,} logged jobs behind Table 1 is "
        f"{jobs['seconds'].sum() / 60:.1f} minutes. Small jobs share a process, so its peak memory is only "
        "an upper bound on theirs."
    )
    return Finding(table, figure, caption)


ANALYSES = [Analysis("costs", "Time and memory", analyze_costs, position=140)]
