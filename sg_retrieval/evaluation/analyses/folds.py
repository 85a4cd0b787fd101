"""Whether the models of different folds score on one scale, and recall without the development queries."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from sg_retrieval.core import store
from sg_retrieval.datasets.annotation_reader import AnnotationReader
from sg_retrieval.evaluation.analyses import Analysis, Finding
from sg_retrieval.evaluation.metrics import compute_own_photo_ranks, summarize_ranks
from sg_retrieval.evaluation.plots import plot_percentages
from sg_retrieval.evaluation.queries import DEVELOPMENT_FOLD

if TYPE_CHECKING:
    import pandas as pd


def compare_folds(
    scores: Float[np.ndarray, "photos photos"], folds: Int[np.ndarray, " photos"]
) -> pd.DataFrame:
    """Return a row for each fold, and one for all but the development fold. Query i is photo i's graph."""
    import pandas as pd

    photos = np.arange(len(folds))
    ranks = compute_own_photo_ranks(scores, photos)
    ranks_within_fold = compute_own_photo_ranks(np.where(folds[:, None] == folds, scores, -np.inf), photos)
    wrong_top_photos = np.where(photos[:, None] == photos, -np.inf, scores).argmax(axis=1)[ranks > 1]
    masks = {str(fold): folds == fold for fold in np.unique(folds)}
    masks[f"all but {DEVELOPMENT_FOLD}"] = folds != DEVELOPMENT_FOLD
    return pd.DataFrame(
        {
            "fold": name,
            "queries": mask.sum(),
            **summarize_ranks(ranks[mask]),
            "recall_at_1_within_fold": 100 * np.mean(ranks_within_fold[mask] == 1),
            "share_of_gallery": 100 * mask.mean(),
            "share_of_wrong_first_places": 100 * mask[wrong_top_photos].sum() / max(len(wrong_top_photos), 1),
        }
        for name, mask in masks.items()
        if mask.any()
    )


def analyze_folds(annotations: str, scores: str) -> Finding:
    folds = AnnotationReader(annotations).splits.gallery_folds
    table = compare_folds(store.read_hdf5(scores, "scores")["scores"], folds)
    rows = table.head(len(np.unique(folds)))
    if len(rows) == 1:
        return Finding(table, None, "One model scores the whole gallery, so there are no folds to compare.")
    largest = rows.loc[(rows["share_of_wrong_first_places"] - rows["share_of_gallery"]).idxmax()]
    error_count = round((rows["queries"] * (1 - rows["recall_at_1"] / 100)).sum())
    caption = f"Each photo is scored by the model of its fold, so one ranking mixes {len(rows)} models. "
    if error_count:
        caption += (
            f"If they share a scale, a fold's share of the wrong top results (n = {error_count}) is close to "
            f"its share of the gallery. The largest excess is in fold {largest['fold']}: "
            f"{largest['share_of_wrong_first_places']:.0f}% against {largest['share_of_gallery']:.0f}%. "
        )
    caption += (
        "A fold alone is a smaller gallery, and so an easier one. Lines are 95% intervals. The table's last "
        f"row omits fold {DEVELOPMENT_FOLD}, which is meant for choosing settings."
    )
    labels = [f"Fold {row.fold} (n = {row.queries})" for row in rows.itertuples()]
    titles = {
        "recall_at_1": "R@1 in the full gallery (%)",
        "recall_at_1_within_fold": "R@1 among the fold's photos (%)",
    }
    return Finding(table, plot_percentages(rows, labels, titles, rows["queries"]), caption)


ANALYSES = [
    Analysis("folds", "Folds", analyze_folds, position=130, top_level_suffixes=("csv",), shows_table=True)
]
