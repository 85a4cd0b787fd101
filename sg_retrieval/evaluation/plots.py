"""Plotting helpers. They use matplotlib's object API, and no pyplot."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from sg_retrieval.core import store
from sg_retrieval.core.drawing import PALETTE
from sg_retrieval.evaluation.metrics import compute_wilson_interval

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

GREEN, PURPLE, BLUE, ORANGE, GRAY = (PALETTE[index].fill for index in (2, 4, 5, 6, 7))

PLACEHOLDER_TITLE = "No data"

_style_lock = threading.RLock()


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Create and save figures inside this block. It holds a lock, since `rcParams` is global."""
    with _style_lock:
        import matplotlib

        style: dict[Any, Any] = {
            "text.parse_math": False,  # A label may contain two dollar signs.
            "pdf.fonttype": 42,  # Journals reject Type 3 fonts.
            "axes.spines.top": False,
            "axes.spines.right": False,
            "legend.frameon": False,
        }
        with matplotlib.rc_context(style):
            yield


def create_figure(width: float, height: float) -> Figure:
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def create_placeholder(text: str) -> Figure:
    """Return a figure that only shows `text`, for an analysis that has nothing to plot."""
    figure = create_figure(8, 1.2)
    figure.text(0.5, 0.5, text, ha="center", va="center", wrap=True)
    return figure


def is_placeholder(png_path: str) -> bool:
    with Image.open(png_path) as image:
        return image.info.get("Title") == PLACEHOLDER_TITLE


def save_figure(figure: Figure, *paths: str) -> None:
    from matplotlib.ticker import LogLocator

    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if axis.get_scale() == "log":
            low, high = axis.get_view_interval()
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    for path in paths:
        with store.write_atomically(path) as temporary_path:
            figure.savefig(
                temporary_path, dpi=150, metadata={} if figure.axes else {"Title": PLACEHOLDER_TITLE}
            )


def plot_bars(
    axes: Axes,
    labels: Sequence[str],
    values: ArrayLike,
    axis_title: str,
    interval: tuple[ArrayLike, ArrayLike] | None = None,
    colors: str | Sequence[str] = BLUE,
) -> None:
    """Draw one horizontal bar per label, from the top down, with its value and optional `interval`."""
    values, rows = np.asarray(values, float), np.arange(len(labels))
    axes.barh(rows, values, color=colors)
    if interval is not None:
        axes.hlines(rows, *interval, color="black", linewidth=1)
    # Values have a column before the bars, since a number after an interval would read as its bound.
    for row in np.flatnonzero(np.isfinite(values)):
        text = f"{values[row]:z,.{int(np.nanmax(values) < 1000)}f}"
        position, coordinates = (0, row), axes.get_yaxis_transform()
        axes.annotate(text, position, (-5, 0), coordinates, "offset points", ha="right", va="center", size=9)
    axes.set_yticks(rows, labels)
    axes.tick_params(axis="y", length=0, pad=42)
    axes.set(xlabel=axis_title, ylim=(len(rows) - 0.4, -0.6))
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)


def plot_percentages(
    table: pd.DataFrame,
    labels: Sequence[str],
    axis_titles: Mapping[str, str],
    trial_counts: ArrayLike,
    colors: str | Sequence[str] = BLUE,
) -> Figure:
    """Draw a panel of bars for each column in `axis_titles`, on one scale, with 95% Wilson intervals."""
    row_inches = 0.42 if len(table) < 10 else 0.26
    figure = create_figure(10, 1 + row_inches * len(table))
    panels = figure.subplots(1, len(axis_titles), squeeze=False, sharex=True, sharey=True)[0]
    for axes, (column, title) in zip(panels, axis_titles.items(), strict=True):
        interval = compute_wilson_interval(table[column], trial_counts)
        plot_bars(axes, labels, table[column], title, interval, colors)
    return figure


def plot_methods(table: pd.DataFrame, axis_titles: Mapping[str, str], trial_counts: ArrayLike) -> Figure:
    """Return `plot_percentages` of rows with a `method` and a `source`. Published rows are gray."""
    labels = [f"{row.method}\n({row.source})" for row in table.itertuples()]
    colors = [GRAY if source == "published" else BLUE for source in table["source"]]
    return plot_percentages(table, labels, axis_titles, trial_counts, colors)


def plot_reliability(axes: Axes, bins: np.ndarray, title: str) -> None:
    """Draw the reliability diagram of the result of `metrics.bin_probabilities`."""
    weights, positives, probability_sums = bins[:, bins[0] > 0]
    axes.plot([0, 1], [0, 1], color="gray", linewidth=0.8)
    axes.plot(probability_sums / weights, positives / weights, "o-", color=BLUE)
    for weight, x, y in zip(weights, probability_sums / weights, positives / weights, strict=True):
        axes.annotate(f"{weight:,.0f}", (x, y), (5, -9), textcoords="offset points", size=7)
    axes.set(title=title, xlabel="Predicted probability", ylabel="Observed frequency", ylim=(-0.07, 1.05))
    axes.set_xlim(-0.05, 1.1)
