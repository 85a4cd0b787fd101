"""Recall at every k, and the distribution of ranks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.evaluation.analyses import Analysis, Finding
from sg_retrieval.evaluation.plots import BLUE, create_figure, plot_bars

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

TAIL_RANK = 100


def compute_recall_curve(ranks: np.ndarray, repeats: Sequence[np.ndarray], gallery_size: int) -> pd.DataFrame:
    """Return recall at every k, and its minimum and maximum over the ranks of `repeats`."""
    import pandas as pd

    recall, *repeat_recalls = (
        100 * np.bincount(sample, minlength=gallery_size + 1)[1:].cumsum() / len(sample)
        for sample in (ranks, *repeats)
    )
    return pd.DataFrame(
        {
            "k": np.arange(1, gallery_size + 1),
            "recall": recall,
            "lowest": np.min(repeat_recalls, axis=0),
            "highest": np.max(repeat_recalls, axis=0),
        }
    )


def _plot_recall(table: pd.DataFrame, shows_range: bool) -> Figure:
    figure = create_figure(10, 3.8)
    curve, histogram = figure.subplots(1, 2)
    curve.plot(table["k"], table["recall"], color=BLUE, drawstyle="steps-post", label="All queries")
    curve.plot(table["k"], 100 * table["k"] / len(table), color="gray", linestyle="--", label="Chance")
    if shows_range:
        bounds = table["lowest"], table["highest"]
        curve.fill_between(
            table["k"], *bounds, color=BLUE, alpha=0.2, step="post", label="Range of the repeats"
        )
    figure.legend(loc="outside upper left", ncols=3)
    curve.set(xscale="log", xlabel="k", ylabel="Recall at k (%)", ylim=(0, 103))
    starts = 2 ** np.arange(len(table).bit_length())
    stops = np.minimum(2 * starts - 1, len(table))
    labels = [
        f"{start}-{stop}" if stop > start else f"{start}" for start, stop in zip(starts, stops, strict=True)
    ]
    plot_bars(histogram, labels, np.diff(table["recall"].to_numpy()[stops - 1], prepend=0), "Queries (%)")
    histogram.set_ylabel("Rank of the query's own photo")
    return figure


def analyze_recall(ranks: str, repeats: list[str]) -> Finding:
    stored = store.read_hdf5(ranks, "ranks")
    all_ranks, gallery_size = stored["ranks"], stored["gallery"]
    samples = [store.read_hdf5(path, "ranks")["ranks"] for path in repeats]
    table = compute_recall_curve(all_ranks, samples, gallery_size)
    shows_range = len(samples) > 1 and len(samples[0]) < len(all_ranks)
    caption = (
        f"Ranks of {len(all_ranks):,} whole-graph queries among {gallery_size:,} photos. "
        f"The median is {np.median(all_ranks):g} and the mean is {all_ranks.mean():.1f}."
    )
    if gallery_size > TAIL_RANK:
        caption += f" {np.mean(all_ranks > TAIL_RANK):.1%} of the ranks exceed {TAIL_RANK}."
    if shows_range:
        caption += (
            f" Over {len(samples)} samples of {len(samples[0])} queries, R@1 ranges from "
            f"{table['lowest'][0]:.1f} to {table['highest'][0]:.1f}."
        )
    return Finding(table, _plot_recall(table, shows_range), caption)


ANALYSES = [Analysis("recall", "Recall and ranks", analyze_recall, position=20)]
