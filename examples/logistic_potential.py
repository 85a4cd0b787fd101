"""A pairwise potential for `--config pairwise_potential=examples/logistic_potential.py`.

One logistic regression per predicate separates its pairs of boxes from random pairs of the same photos.
"""

from collections import defaultdict

import numpy as np

NEGATIVES_PER_POSITIVE = 3


def compute_features(subjects, objects):
    """Return one row per feature and one column per pair. Boxes are rows of x, y, width and height."""
    subject_size, object_size = subjects[:, 2:].T, objects[:, 2:].T
    offset = (objects[:, :2].T - subjects[:, :2].T + (object_size - subject_size) / 2) / (
        subject_size + object_size
    )
    geometry = np.vstack([np.clip(offset, -2, 2), np.log(object_size / subject_size)])
    return np.vstack([geometry, np.abs(geometry)])


def fit_parameters(scenes, seed):
    """Return a dict of arrays, from the (graph, boxes) of each training photo."""
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(seed)
    examples = defaultdict(list)
    for graph, boxes in scenes:
        for edge in graph.relationships:
            random_pairs = rng.integers(len(boxes), size=(NEGATIVES_PER_POSITIVE, 2))
            subjects, objects = np.vstack([(edge.subject, edge.object), random_pairs]).T
            examples[edge.predicate].append(compute_features(boxes[subjects], boxes[objects]).T)
    parameters = {}
    for predicate, features in examples.items():
        is_related = np.tile(np.arange(1 + NEGATIVES_PER_POSITIVE) == 0, len(features))
        model = LogisticRegression(class_weight="balanced").fit(np.vstack(features), is_related)
        parameters[predicate] = np.append(model.coef_, model.intercept_).astype(np.float32)
    return parameters


def score_pairs(parameters, triplet, subjects, objects):
    """Return log Ψ, which is at most 0, for each row of `subjects` with the same row of `objects`."""
    _, predicate, _ = triplet
    weights = parameters[predicate]
    logits = weights[:-1] @ compute_features(subjects, objects) + weights[-1]
    return np.minimum(logits, 0) - np.log1p(np.exp(-np.abs(logits)))
