"""The text that ends a run: the first requested table, and the path of each requested result."""

import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tabulate import tabulate

from sg_retrieval.core.errors import escape_control_characters

CAPTION_HEADINGS = ("Source", "Dataset", "Method", "Training photos")
"""If all rows agree in one of these columns, it is printed above the table."""
OPTIONAL_HEADINGS = ("Mean rank", "Repeats", "Training photos", "Source", "Dataset")
"""These columns are omitted, in this order, until the table fits the terminal."""
MAX_ROW_COUNT = 20


def _unescape_markdown(text: str) -> str:
    return escape_control_characters(re.sub(r"\\(.)", r"\1", text.strip()))


def _format_columns(columns: Mapping[str, list[str]]) -> str:
    headings = [heading.replace(" ", "\n", 1) for heading in columns]
    return tabulate(
        list(zip(*columns.values(), strict=True))[:MAX_ROW_COUNT], headings, disable_numparse=True
    )


def format_markdown_table(markdown: str, max_width: int) -> str:
    """Return the output of `evaluation.tables.format_markdown` as plain text."""
    table, *notes = markdown.strip().split("\n\n")
    headings, _, *rows = (
        [_unescape_markdown(cell) for cell in re.findall(r"((?:\\.|[^\\|])*)\|", line[1:])]
        for line in table.split("\n")
    )
    columns = {heading: [row[index] for row in rows] for index, heading in enumerate(headings)}
    caption = ", ".join(
        f"{heading.lower()}: {columns.pop(heading)[0]}"
        for heading in CAPTION_HEADINGS
        if len(set(columns.get(heading, ()))) == 1
    )
    for heading in OPTIONAL_HEADINGS:
        if max(map(len, _format_columns(columns).splitlines())) > max_width:
            columns.pop(heading, None)
    if len(rows) > MAX_ROW_COUNT:
        notes.insert(0, f"The file has {len(rows) - MAX_ROW_COUNT:,} more rows.")
    return "\n".join(filter(None, [caption, _format_columns(columns), *map(_unescape_markdown, notes)]))


def format_summary(result_paths: Sequence[str]) -> str:
    """`result_paths` are the run's targets under `results/`, in the order of the request."""
    paths = [Path(path).absolute() for path in result_paths if Path(path).exists()]
    markdown_paths = (path.with_suffix(".md") for path in paths if path.suffix in {".csv", ".md", ".tex"})
    table_path = next(filter(Path.is_file, markdown_paths), None)
    max_width = shutil.get_terminal_size(fallback=(sys.maxsize, 0)).columns
    table = format_markdown_table(table_path.read_text(encoding="utf-8"), max_width) if table_path else ""
    path_lines = "\n".join(escape_control_characters(str(path)) for path in paths)
    return "\n\n".join(filter(None, [table, path_lines]))
