"""The stages that compare runs: the variants of a sweep, and the runs kept under `results/runs/`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sg_retrieval.core.hashing import compute_file_digest
from sg_retrieval.evaluation.comparison import KeptRun, Variant, write_ablations, write_comparison
from sg_retrieval.pipeline import stages, table1
from sg_retrieval.pipeline.analyses import Input, create_result, create_stage
from sg_retrieval.pipeline.plan import Plan, Run
from sg_retrieval.pipeline.results import RESULTS_DIRECTORY, describe_provenance, get_run_name, list_kept_runs


def _list_variants(plan: Plan) -> list[Variant]:
    return [
        Variant(
            name,
            changes,
            variant[stages.annotations].get_path(),
            variant[stages.ranks].get_path(),
            table1.get_row_labels(variant),
        )
        for name, changes, variant in plan.sweep
    ]


def _iterate_kept_runs() -> Iterator[KeptRun]:
    """Those whose files were edited or deleted are omitted."""
    for run in list_kept_runs():
        entries = {name: run.entries.get(name) for name in ("table1.csv", "scores.h5")}
        if all(entry and run.contains_copy(name, entry["source"]) for name, entry in entries.items()):
            paths = (str(run.path / name) for name in entries)
            yield KeptRun(run.path.name, run.entries["table1.csv"]["settings"], *paths)


def _list_runs(plan: Plan) -> list[KeptRun]:
    runs = {run.name: run for run in _iterate_kept_runs()}
    if not plan.run.compares_kept_runs_only:
        name, table_path = get_run_name(plan), plan[table1.table].get_path("csv")
        settings = describe_provenance(plan, table_path)["settings"]
        runs[name] = KeptRun(name, settings, table_path, plan[stages.scores].get_path())
    return [runs[name] for name in sorted(runs)]


def _list_compared_files(plan: Plan) -> list[Any]:
    """A kept run's files have the same paths after a rerun, so the key needs their digests too."""
    runs = _list_runs(plan)
    paths = (Path(path) for run in runs for path in (run.table1, run.scores))
    return [runs, [compute_file_digest(path) for path in paths if path.is_relative_to(RESULTS_DIRECTORY)]]


ablations = create_stage(
    "ablations",
    write_ablations,
    {suffix: f"ablations.{suffix}" for suffix in ("csv", "png", "pdf", "tex")},
    {"variants": Input(_list_variants, ("sweep",))},
)
comparison = create_stage(
    "comparison",
    write_comparison,
    {suffix: f"comparison.{suffix}" for suffix in ("csv", "md", "tex")},
    {"runs": Input(_list_runs, get_dependencies=_list_compared_files)},
)
COMPARISON = create_result(
    "comparison",
    comparison,
    tuple(comparison.outputs),
    is_kept=False,
    companions=lambda plan: [] if plan.run.compares_kept_runs_only else ["table1.csv"],
)
RESULTS = [create_result("ablations", ablations, tuple(ablations.outputs)), COMPARISON]


def select_compared_runs(run: Run, targets: Sequence[str]) -> None:
    """A request for only the comparison, without settings, must not train the default preset on the demo."""
    paths = {str(RESULTS_DIRECTORY / name) for name in COMPARISON.files}
    run.compares_kept_runs_only = bool(
        targets and paths.issuperset(targets) and not run.plan.overrides and any(_iterate_kept_runs())
    )
