"""Every table and figure of a run, in one self-contained HTML page."""

import base64
import platform
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sg_retrieval.core import store
from sg_retrieval.evaluation.plots import is_placeholder
from sg_retrieval.evaluation.table1 import format_table1
from sg_retrieval.evaluation.tables import format_table, read_csv

if TYPE_CHECKING:
    import pandas as pd

LIBRARIES = ("sg-retrieval", "snakemake", "torch", "timm", "transformers", "numpy", "numba", "scikit-learn")

# A constant and not a file, so that the report's cache key covers it.
TEMPLATE = """\
{% macro render_table(cells) %}
<div class="wide"><table>
<tr>{% for heading in cells.columns %}<th>{{ heading }}</th>{% endfor %}</tr>
{% for row in cells.to_numpy() %}
<tr>{% for cell in row %}
<td{% if cell | length > 16 %} class="text"{% endif %}>{{ cell }}</td>
{% endfor %}</tr>
{% endfor %}
</table></div>
{% endmacro %}
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>sg-retrieval report</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
nav ol { columns: 14rem } h2 { margin-top: 2.5rem }
figure { margin: 0 0 1rem } img { max-width: 100% } figcaption, .note { color: #444 }
table { border-collapse: collapse; font-size: 14px } .wide, pre { overflow-x: auto }
td { white-space: nowrap } td.text { white-space: normal; min-width: 8rem }
th, td { padding: .2rem .45rem; text-align: left; border-bottom: 1px solid #ddd }
pre { white-space: pre-wrap; font-size: 13px }
</style>
<h1>Scene-graph retrieval</h1>
<nav aria-label="Contents"><ol>
<li><a href="#table1">Table 1</a></li>
{% for section in sections %}<li><a href="#{{ section.name }}">{{ section.title }}</a></li>{% endfor %}
{% for title in appendices %}<li><a href="#{{ title | lower }}">{{ title }}</a></li>{% endfor %}
</ol></nav>
<h2 id="table1">Table 1</h2>
{{ render_table(table1) }}
{% for note in notes %}<p class="note">{{ note }}</p>{% endfor %}
{% for section in sections %}
<h2 id="{{ section.name }}">{{ section.title }}</h2>
{% if section.image %}
<figure><img alt="{{ section.title }}" src="data:image/png;base64,{{ section.image }}">
<figcaption>{{ section.caption }}</figcaption></figure>
{% else %}
<p>{{ section.caption }}</p>
{% endif %}
{% if section.cells is not none %}{{ render_table(section.cells) }}{% endif %}
{% endfor %}
{% for title, text in appendices.items() %}
<h2 id="{{ title | lower }}">{{ title }}</h2>
<pre>{{ text }}</pre>
{% endfor %}
</html>
"""


class Section(NamedTuple):
    """An analysis in the report, and the paths of its files."""

    name: str
    title: str
    shows_table: bool
    csv: str
    png: str
    txt: str


def _load_section(section: Section) -> dict[str, str | pd.DataFrame | None]:
    return {
        "name": section.name,
        "title": section.title,
        "image": None
        if is_placeholder(section.png)
        else base64.b64encode(Path(section.png).read_bytes()).decode(),
        "caption": Path(section.txt).read_text(encoding="utf-8"),
        "cells": format_table(read_csv(section.csv).dropna(axis=1, how="all"))
        if section.shows_table
        else None,
    }


def write_report(
    table1: str, dataset_report: str, sections: list[Section], settings: str, output: str
) -> None:
    """`settings` is the text that describes the run's settings. The other strings are paths."""
    import jinja2

    versions = [f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in LIBRARIES)]
    cells, notes = format_table1(read_csv(table1))
    template = jinja2.Template(TEMPLATE, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    page = template.render(
        table1=cells,
        notes=notes,
        sections=list(map(_load_section, sections)),
        appendices={
            "Data": Path(dataset_report).read_text(encoding="utf-8"),
            "Settings": settings,
            "Versions": ", ".join(versions),
        },
    )
    store.write_text(output, page)
