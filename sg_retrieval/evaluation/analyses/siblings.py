"""The names that are confused most often, and whether the classifiers or the features are the cause."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes, compute_iou_matrix
from sg_retrieval.datasets.annotation_reader import AnnotationReader
from sg_retrieval.evaluation.analyses import Analysis, Finding, Measurement, Shard
from sg_retrieval.evaluation.plots import plot_percentages
from sg_retrieval.features.backbones.pooling import pool_features
from sg_retrieval.features.regions import FOREGROUND_IOU, Regions

if TYPE_CHECKING:
    import pandas as pd

PLOTTED_CONFUSIONS = 15
NEIGHBOR_BLOCK_SIZE = 2000
MEASURED_ARRAYS = ("photos", "labels", "predictions", "features")


def _get_box_features(regions: Regions, boxes: Boxes) -> np.ndarray:
    """A scorer may drop or move stored boxes. Without feature maps, the nearest stored box is used."""
    if regions.maps:
        return pool_features(regions.maps, boxes)
    return regions.features[compute_iou_matrix(boxes, regions.boxes).argmax(axis=1)]


def classify_covered_objects(shard: Shard) -> Measurement:
    """Return the label, prediction and features of the best box of each annotated object that one covers."""
    names, candidates = shard.dataset.vocabulary.objects, shard.name_candidates
    rows = []
    for photo, (graph, annotated_boxes) in enumerate(shard.scenes):
        start, stop = candidates.offsets[photo : photo + 2]
        iou_matrix = compute_iou_matrix(annotated_boxes, candidates.boxes[start:stop])
        boxes = start + iou_matrix.argmax(axis=1)
        features = _get_box_features(
            store.load_record(shard.region_paths[photo], Regions), candidates.boxes[boxes]
        )
        for node, ious, box, vector in zip(graph.objects, iou_matrix, boxes, features, strict=True):
            if node.name in names and ious.max() > FOREGROUND_IOU:
                prediction = candidates.term_scores[:, box].argmax()
                rows.append((shard.gallery_indices[photo], names.index(node.name), prediction, vector))
    return {name: np.array([row[index] for row in rows]) for index, name in enumerate(MEASURED_ARRAYS)}


def find_nearest_neighbors(
    features: Float[np.ndarray, "objects width"], photos: Int[np.ndarray, " objects"]
) -> Int[np.ndarray, " objects"]:
    """Return each object's nearest neighbor in another photo, by the cosine of standardized features."""
    vectors = features.astype(np.float32)
    vectors = (vectors - vectors.mean(axis=0)) / (vectors.std(axis=0) + 1e-6)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6
    neighbors = []
    for start in range(0, len(vectors), NEIGHBOR_BLOCK_SIZE):
        block = slice(start, start + NEIGHBOR_BLOCK_SIZE)
        similarities = np.where(photos[block, None] == photos, -np.inf, vectors[block] @ vectors.T)
        neighbors.append(similarities.argmax(axis=1))
    return np.concatenate(neighbors)


def count_confusions(
    names: Sequence[str], labels: np.ndarray, predictions: np.ndarray, neighbor_labels: np.ndarray
) -> pd.DataFrame:
    """Return the classifiers' confusions, most frequent first, and the nearest neighbor's rate of each."""
    import pandas as pd

    totals = Counter(labels.tolist())
    by_classifier, by_neighbor = (
        Counter(zip(labels.tolist(), values.tolist(), strict=True))
        for values in (predictions, neighbor_labels)
    )
    rows = [
        (
            names[label],
            names[prediction],
            count,
            100 * count / totals[label],
            100 * by_neighbor[label, prediction] / totals[label],
            totals[label],
        )
        for (label, prediction), count in by_classifier.most_common()
        if label != prediction
    ]
    columns = ["name", "taken_for", "objects", "by_classifier", "by_nearest_neighbour", "objects_of_name"]
    return pd.DataFrame(rows, columns=columns)


def analyze_siblings(annotations: str, measurements: list[Measurement]) -> Finding:
    names = AnnotationReader(annotations).vocabulary.objects
    parts = [part for part in measurements if len(part["labels"])]
    if not parts:
        table = count_confusions(names, *np.empty((3, 0), int))
        return Finding(table, None, "Not measured: no box covers an annotated object of the vocabulary.")
    photos, labels, predictions, features = (
        np.concatenate([part[name] for part in parts]) for name in MEASURED_ARRAYS
    )
    neighbor_labels = labels[find_nearest_neighbors(features, photos)]
    table = count_confusions(names, labels, predictions, neighbor_labels)
    caption = (
        f"Among {len(labels):,} objects that a box covers, the top-scoring name is correct for "
        f"{np.mean(labels == predictions):.1%}, and the name of the nearest neighbor in another photo for "
        f"{np.mean(labels == neighbor_labels):.1%}."
    )
    if table.empty:
        return Finding(table, None, caption)
    caption += (
        " The bars show the most frequent confusions, as a percentage of the name's n objects, with 95% "
        "intervals. Where the nearest neighbor makes the same error, the features are the likely cause."
    )
    rows = table.head(PLOTTED_CONFUSIONS)
    bar_labels = [f"{row.name} (n = {row.objects_of_name}) as {row.taken_for}" for row in rows.itertuples()]
    titles = {
        "by_classifier": "By the classifiers (%)",
        "by_nearest_neighbour": "By the nearest neighbor (%)",
    }
    return Finding(table, plot_percentages(rows, bar_labels, titles, rows["objects_of_name"]), caption)


ANALYSES = [
    Analysis(
        "siblings", "Confused names", analyze_siblings, position=70, measure_shard=classify_covered_objects
    )
]
