"""How often a photo with a relationship outranks a photo that only contains its two objects."""

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.evaluation.analyses import Analysis, Finding, Method
from sg_retrieval.evaluation.metrics import compute_paired_interval
from sg_retrieval.evaluation.plots import create_figure, plot_bars


def analyze_pair_preference(pair_methods: list[Method]) -> Finding:
    import pandas as pd

    preferences = [100 * store.read_hdf5(method.ranks, "ranks")["preferences"] for method in pair_methods]
    table = pd.DataFrame(method.labels for method in pair_methods).assign(queries=len(preferences[0]))
    if not len(preferences[0]):
        reason = "every photo with the two objects of a triplet also has its relationship"
        return Finding(table.assign(preference=np.nan), None, f"Not measured: {reason}.")
    table["preference"], lows, highs = zip(*map(compute_paired_interval, preferences), strict=True)
    figure = create_figure(8, 1 + 0.42 * len(table))
    axes = figure.subplots()
    plot_bars(axes, list(table["method"]), table["preference"], "Preference (%)", (lows, highs))
    axes.axvline(50, color="gray", linestyle="--", linewidth=0.8)
    caption = (
        f"A photo annotated with a triplet outranks one that only has its two objects in "
        f"{table['preference'][0]:.1f}% of pairs, averaged over triplets (n = {len(preferences[0])}), "
        "with 95% intervals. Chance is 50%."
    )
    return Finding(table, figure, caption)


ANALYSES = [
    Analysis("pairs", "Pair preference", analyze_pair_preference, position=None, top_level_suffixes=("csv",))
]
