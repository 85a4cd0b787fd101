"""Tables as CSV, Markdown and LaTeX, with users' text escaped for each."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.evaluation.metrics import METRICS

if TYPE_CHECKING:
    import pandas as pd

METRIC_COLUMNS = [column for metric in METRICS for column in (metric, f"{metric}_sd")]
NOTE_MARKER = "†"

_TEXT_COLUMNS = ("run_name", "dataset", "kind")
_COUNT_COLUMNS = ("training_photos",)
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_MARKDOWN_SYNTAX = re.compile(r"[\\|<>*_`\[\]&$~]")
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # After a row's \\, a bracket or an asterisk would be read as its argument.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        NOTE_MARKER: r"\dag{}",
    }
)


def escape_cell[T](cell: T) -> T | str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def write_csv(path: store.PathLike, table: pd.DataFrame) -> None:
    store.write_text(
        path, table.map(escape_cell).to_csv(index=False, float_format="%.6g", lineterminator="\n")
    )


def read_csv(path: store.PathLike) -> pd.DataFrame:
    """Read a table of `write_csv`. Names such as "None" and "007" remain text."""
    import pandas as pd

    return pd.read_csv(path, dtype=dict.fromkeys(_TEXT_COLUMNS, str), keep_default_na=False, na_values=[""])


def _format_metric(mean: float, deviation: float) -> str:
    return "" if np.isnan(mean) else f"{mean:.1f}" + ("" if np.isnan(deviation) else f" ± {deviation:.1f}")


def _format_cell(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def format_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` as text under readable headings, with each `_sd` column merged into its metric."""
    # pandas holds a column of integers as floats if one is missing.
    table = table.astype({name: "Int64" for name in _COUNT_COLUMNS if name in table})
    cells = table.astype(object).map(_format_cell).mask(table.isna(), "")
    for metric in METRICS:
        if (deviation := f"{metric}_sd") in table:
            cells[metric] = list(map(_format_metric, table[metric], table[deviation], strict=True))
            del cells[deviation]
    return cells.rename(columns=_format_heading)


def _format_heading(column: str) -> str:
    heading = re.sub(r"recall_at_(?=\d)", "R@", column).replace("_", " ")
    return heading[0].upper() + heading[1:]


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX_ESCAPES)


def format_markdown(cells: pd.DataFrame, notes: Sequence[str] = ()) -> str:
    escaped = cells.map(_escape_markdown).rename(columns=_escape_markdown)
    table = escaped.to_markdown(index=False, disable_numparse=True)
    return "\n\n".join([table, *map(_escape_markdown, notes)]) + "\n"


def format_latex(cells: pd.DataFrame, notes: Sequence[str] = ()) -> str:
    """Return a `tabular` environment for the booktabs package, followed by a paragraph for each note."""
    table = cells.map(_escape_latex).rename(columns=_escape_latex).to_latex(index=False)
    return table + "".join(f"\n{{\\footnotesize {_escape_latex(note)}}}\n" for note in notes)
