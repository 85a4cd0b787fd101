"""Tables that compare several runs, with paired confidence intervals where their queries agree."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sg_retrieval.config.sweep import format_value
from sg_retrieval.core import store
from sg_retrieval.datasets.annotation_reader import load_gallery
from sg_retrieval.evaluation import plots, tables
from sg_retrieval.evaluation.metrics import (
    METRICS,
    compute_own_photo_ranks,
    compute_paired_interval,
    summarize_ranks,
)
from sg_retrieval.evaluation.queries import DEVELOPMENT_FOLD, compute_gallery_digest
from sg_retrieval.evaluation.table1 import LABEL_COLUMNS, format_with_footnotes

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

DIFFERENCE_COLUMNS = ["recall_at_1_difference", "difference_low", "difference_high"]
DIFFERENCE_HEADING = "R@1 difference (95% interval)"
NO_EFFECT_NOTE = "These settings do not apply to this method, so the row repeats the base."


class Variant(NamedTuple):
    """One run of a sweep, and the paths of its files."""

    name: str | None
    changes: dict[str, Any]
    """The settings that differ from the base's, by dotted name."""
    annotations: str
    ranks: str
    labels: Mapping[str, Any] = {}
    """Those of its rows in Table 1."""


def _compute_difference(ranks: np.ndarray, base_ranks: np.ndarray) -> dict[str, float]:
    """Return the paired difference in R@1. Both arrays have one row per seed and one column per query."""
    differences = 100 * ((ranks == 1).mean(axis=0) - (base_ranks == 1).mean(axis=0))
    return dict(zip(DIFFERENCE_COLUMNS, compute_paired_interval(differences), strict=True))


def _compare_seeds(ranks: Mapping[Any, np.ndarray], base_ranks: Mapping[Any, np.ndarray]) -> dict[str, float]:
    """Use the seeds that both have, if any, since the others would add their own variation."""
    shared_seeds = [seed for seed in ranks if seed in base_ranks]
    return _compute_difference(
        *(np.array([by_seed[seed] for seed in shared_seeds or by_seed]) for by_seed in (ranks, base_ranks))
    )


def _format_differences(table: pd.DataFrame) -> list[str]:
    return [
        "" if np.isnan(mean) else f"{mean:+.1f} ({low:+.1f} to {high:+.1f})"
        for mean, low, high in table[DIFFERENCE_COLUMNS].to_numpy(float)
    ]


def _group_seeds(variants: Sequence[Variant]) -> list[tuple[str, dict[str, Any], list[Variant]]]:
    """Return the name, the changes and the members of each group of variants that differ only in seed."""
    groups = defaultdict(list)
    for variant in variants:
        changes = {name: format_value(value) for name, value in variant.changes.items() if name != "seed"}
        groups[tuple(changes.items())].append(variant)
    result = []
    for items, members in groups.items():
        default_name = ", ".join(f"{key}={value}" for key, value in items) or "base"
        result.append(
            (next((member.name for member in members if member.name), default_name), dict(items), members)
        )
    return result


def compare_variants(variants: Sequence[Variant]) -> pd.DataFrame:
    """Return one row for each group of `variants` that differ only in their seed. The first is the base.

    A row has its paired difference from the first row with the same queries.
    """
    import pandas as pd

    galleries = {}
    for path in {variant.annotations for variant in variants}:
        dataset = load_gallery(path)
        galleries[path] = compute_gallery_digest(dataset), dataset.splits.gallery_folds
    references: dict[str, tuple[str, dict[Any, np.ndarray]]] = {}
    rows: list[dict[Any, Any]] = []
    groups = _group_seeds(variants)
    for name, changes, members in groups:
        ranks = [store.read_hdf5(member.ranks, "ranks")["ranks"] for member in members]
        metrics = pd.DataFrame(map(summarize_ranks, ranks))
        row = {
            "variant": name,
            **changes,
            **members[0].labels,
            "gallery": len(ranks[0]),
            "seeds": len(members),
        }
        row |= {**metrics.mean(), **metrics.std().add_suffix("_sd")}
        digests, folds = zip(*(galleries[member.annotations] for member in members), strict=True)
        if len(set(digests)) == 1:
            by_seed = dict(zip((member.changes.get("seed") for member in members), ranks, strict=True))
            reference_name, reference_ranks = references.setdefault(digests[0], (name, by_seed))
            if not rows or reference_name != name:
                row |= {"reference": reference_name, **_compare_seeds(by_seed, reference_ranks)}
        if rows and members[0].ranks == variants[0].ranks:
            row["note"] = NO_EFFECT_NOTE
        is_development = np.concatenate(folds) == DEVELOPMENT_FOLD
        row["development_recall_at_1"] = 100 * np.mean(np.concatenate(ranks)[is_development] == 1)
        rows.append(row)
    columns = [
        "variant",
        *(key for _, changes, _ in groups for key in changes),
        *METRICS,
        *DIFFERENCE_COLUMNS,
    ]
    columns += ["development_recall_at_1", "seeds", *tables.METRIC_COLUMNS, "reference"]
    columns += ["dataset", "method", "training_photos", "gallery", "note"]
    return pd.DataFrame(rows, columns=list(dict.fromkeys(columns)))


def _plot_differences(table: pd.DataFrame) -> Figure:
    variants = table.iloc[1:].dropna(subset=DIFFERENCE_COLUMNS)
    if variants.empty:
        return plots.create_placeholder("No two variants have the same queries, so none can be paired.")
    figure = plots.create_figure(9, 1.2 + 0.36 * len(variants))
    axes, rows = figure.subplots(), np.arange(len(variants))
    axes.axvline(0, color="gray", linewidth=0.8)
    axes.hlines(rows, variants["difference_low"], variants["difference_high"], color=plots.BLUE)
    axes.plot(variants["recall_at_1_difference"], rows, "o", color=plots.BLUE)
    labels = (
        name if reference == table["variant"][0] else f"{name} (reference: {reference})"
        for name, reference in variants[["variant", "reference"]].to_numpy()
    )
    axes.set_yticks(rows, [textwrap.fill(label, 70) for label in labels], fontsize=8)
    axes.set_ylim(len(variants), -1)
    axes.set_xlabel(f"R@1 minus the base's {table['recall_at_1'][0]:.1f}, with a paired 95% interval")
    return figure


def write_ablations(variants: list[Variant], csv: str, png: str, pdf: str, tex: str) -> None:
    with plots.use_plot_style():
        table = compare_variants(variants)
        plots.save_figure(_plot_differences(table), png, pdf)
    varied_columns = [name for name in ("dataset", "gallery", "reference") if table[name].nunique() > 1]
    shown = table[["variant", *varied_columns, "seeds", *tables.METRIC_COLUMNS, "note"]]
    cells, notes = format_with_footnotes(shown, "Variant")
    cells[DIFFERENCE_HEADING] = ["", *_format_differences(table)[1:]]
    store.write_text(tex, tables.format_latex(cells, notes))
    tables.write_csv(csv, table)


class KeptRun(NamedTuple):
    """A finished run, and the paths of its Table 1 and its scores."""

    name: str
    settings: dict[str, Any]
    """The settings that its Table 1 read, by dotted name."""
    table1: str
    scores: str


def _find_differing_settings(runs: Sequence[KeptRun]) -> list[str]:
    """Return the settings that have several values among the runs that read them."""
    values = defaultdict(set)
    for run in runs:
        for name, value in run.settings.items():
            values[name].add(json.dumps(value))
    return [name for name in sorted(values) if len(values[name]) > 1 and name != "run_name"]


def compare_runs(runs: Sequence[KeptRun]) -> pd.DataFrame:
    """Return one row per run and protocol.

    A full-gallery row has its paired difference from the first of `runs` with the same queries.
    """
    import pandas as pd

    setting_names = _find_differing_settings(runs)
    references: dict[str, tuple[str, np.ndarray]] = {}
    rows = []
    for run in runs:
        table, stored = tables.read_csv(run.table1), store.read_hdf5(run.scores, "scores")
        ranks = compute_own_photo_ranks(stored["scores"], np.arange(len(stored["scores"])))[None]
        reference_name, reference_ranks = references.setdefault(stored["gallery_digest"], (run.name, ranks))
        settings = {
            name: format_value(value) if (value := run.settings.get(name)) is not None else ""
            for name in setting_names
        }
        for row in table[table["method"] == table["method"][0]].to_dict("records"):
            if row["queries"] == ranks.size and reference_name != run.name:
                row |= {"reference_run": reference_name, **_compute_difference(ranks, reference_ranks)}
            rows.append(settings | row | {"run_name": run.name})
    columns = ["run_name", *setting_names, *LABEL_COLUMNS[1:], *tables.METRIC_COLUMNS]
    columns += ["reference_run", *DIFFERENCE_COLUMNS, "note"]
    return pd.DataFrame(rows, columns=list(dict.fromkeys(columns)))


def write_comparison(runs: list[KeptRun], csv: str, md: str, tex: str) -> None:
    table = compare_runs(runs)
    setting_names = [name for name in _find_differing_settings(runs) if name not in LABEL_COLUMNS]
    cells, notes = format_with_footnotes(table.drop(columns=[*setting_names, *DIFFERENCE_COLUMNS]))
    settings = [
        ", ".join(f"{name}={row[name]}" for name in setting_names if row[name]) for _, row in table.iterrows()
    ]
    cells.insert(1, "Settings", settings)
    cells[DIFFERENCE_HEADING] = _format_differences(table)
    store.write_text(md, tables.format_markdown(cells, notes))
    store.write_text(tex, tables.format_latex(cells, notes))
    tables.write_csv(csv, table)
