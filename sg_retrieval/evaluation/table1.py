"""Table 1, and the dataset report that is written with it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sg_retrieval.core import store
from sg_retrieval.evaluation import published, tables
from sg_retrieval.evaluation.metrics import summarize_ranks
from sg_retrieval.models.closed_vocabulary.potentials import AppearanceModel, GeometryModel

if TYPE_CHECKING:
    import pandas as pd

LABEL_COLUMNS = ["source", "dataset", "method", "training_photos", "gallery", "queries", "repeats"]

type MethodProtocols = tuple[dict[str, Any], list[list[str]]]
"""A method's labels, and for each protocol the rank files of its repeats."""


def summarize_protocol(rank_paths: Sequence[str]) -> dict[str, float]:
    """Return each metric's mean over the repeats, and its standard deviation if there are several."""
    import pandas as pd

    repeats = [store.read_hdf5(path, "ranks") for path in rank_paths]
    metrics = pd.DataFrame([summarize_ranks(repeat["ranks"]) for repeat in repeats])
    sizes = {"gallery": repeats[0]["gallery"], "queries": len(repeats[0]["ranks"]), "repeats": len(repeats)}
    return sizes | metrics.mean().to_dict() | metrics.std().add_suffix("_sd").to_dict()


def build_table1(methods: list[MethodProtocols], include_published: bool) -> pd.DataFrame:
    import pandas as pd

    rows: list[dict[str, Any]] = []
    for labels, protocols in methods:
        # A sample that covers the whole population only repeats the row of the full gallery.
        rows_by_size: dict[tuple[float, float], dict[str, Any]] = {}
        for row in map(summarize_protocol, protocols):
            rows_by_size.setdefault((row["gallery"], row["queries"]), labels | row)
        rows += rows_by_size.values()
    table = pd.DataFrame(rows + (published.WHOLE_GRAPH_ROWS if include_published else []))
    table["training_photos"] = pd.to_numeric(table["training_photos"]).astype("Int64")
    return table.reindex(columns=[*LABEL_COLUMNS, *tables.METRIC_COLUMNS, "run_name", "note"])


def format_with_footnotes(table: pd.DataFrame, heading: str = "Method") -> tuple[pd.DataFrame, list[str]]:
    """Return the cells of `table` as text, and its `note` column as footnotes to the column `heading`."""
    notes = [note if isinstance(note, str) else "" for note in table["note"]]
    markers = {
        note: tables.NOTE_MARKER * count for count, note in enumerate(dict.fromkeys(filter(None, notes)), 1)
    }
    cells = tables.format_table(table.drop(columns="note"))
    cells[heading] += [markers.get(note, "") for note in notes]
    return cells, [f"{marker} {note}" for note, marker in markers.items()]


def format_table1(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Like `format_with_footnotes`, but the run's name, which can be long, is a footnote too."""
    cells, notes = format_with_footnotes(table.drop(columns="run_name"))
    return cells, [*notes, *(f"Run name: {name}" for name in table["run_name"].dropna().unique())]


def write_table1(
    methods: list[MethodProtocols], include_published: bool, csv: str, md: str, tex: str
) -> None:
    table = build_table1(methods, include_published)
    store.write_text(md, tables.format_markdown(*format_table1(table)))
    store.write_text(tex, tables.format_latex(*format_table1(table)))
    tables.write_csv(csv, table)


def write_dataset_report(report: str, appearance: list[str], geometry: list[str], output: str) -> None:
    """Write the dataset's `report`, followed by the labels that had too few validation examples."""
    models: list[AppearanceModel | GeometryModel] = [
        *(store.load_record(path, AppearanceModel) for path in appearance),
        *(store.load_record(path, GeometryModel) for path in geometry),
    ]
    if labels := sorted({label for model in models for label in model.thinly_supported}):
        heading = "Labels whose calibrator is mostly the pooled one in some fold"
        report += f"\n{heading} ({len(labels)}): {', '.join(labels)}\n"
    store.write_text(output, report)
