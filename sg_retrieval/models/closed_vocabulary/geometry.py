"""The stages that train the pairwise potentials: collect box pairs and fit Gaussian mixtures."""

import json
import math
import warnings
from collections import defaultdict
from itertools import count
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int32

from sg_retrieval.config.schema import Relations
from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.hashing import derive_seed
from sg_retrieval.datasets.annotation_reader import AnnotationReader
from sg_retrieval.datasets.splits import TRAIN
from sg_retrieval.models.closed_vocabulary.potentials import format_triplet_name

MAX_MIXTURE_EXAMPLES = 50_000
"""A mixture has about 100 parameters, so it gains little from more."""
OUTLIER_DEVIATION = 10
"""Of the outlier component, in units of the spread of all relationships."""
# HDF5 dataset names, in the order of the fields of `Mixture`.
MIXTURE_DATASETS = ("weights", "means", "covariances")


class Mixture(NamedTuple):
    """A Gaussian mixture over the output of `compute_relative_geometry`."""

    weights: Float[np.ndarray, " components"]
    means: Float[np.ndarray, "components 4"]
    covariances: Float[np.ndarray, "components 4 4"]


def compute_relative_geometry(subjects: Boxes, objects: Boxes) -> Float[np.ndarray, "pairs 4"]:
    """Return the offset and size of each box in `objects`, in units of its box in `subjects` (Eq. 4)."""
    return np.hstack([subjects[:, :2] - objects[:, :2], objects[:, 2:]]) / np.tile(subjects[:, 2:], 2)


def compute_percentiles(geometry: Float[np.ndarray, "pairs 4"]) -> Float[np.ndarray, "3 4"]:
    """Return the median, between the two percentiles that are one standard deviation away in a Gaussian."""
    # Size ratios are heavy-tailed, so a few very small subjects would dominate the variance.
    return np.percentile(geometry, [16, 50, 84], axis=0)


def collect_fold_pairs(annotations: str, fold: int, output: str) -> None:
    """Write the geometry of the training relationships of `fold`, in one group for each predicate."""
    dataset = AnnotationReader(annotations)
    label_ids: dict[str, int] = defaultdict(count().__next__)
    parts = []
    for graph, boxes in dataset.iterate_scenes(dataset.splits.get_photo_indices(fold, TRAIN)):
        pairs = np.array([(edge.subject, edge.object) for edge in graph.relationships], int).reshape(-1, 2)
        labels = [label_ids[label] for edge in graph.relationships for label in graph.get_triplet(edge)]
        # A pair with several predicates counts once in the percentiles.
        is_first = np.zeros(len(pairs), bool)
        is_first[np.unique(pairs @ [len(boxes), 1], return_index=True)[1]] = True
        geometry = compute_relative_geometry(*boxes[pairs.T].astype(np.float32))
        parts.append((geometry, np.array(labels, np.int32).reshape(-1, 3), is_first))
    geometry, triplets, is_first = map(np.concatenate, zip(*parts, strict=True))
    with store.create_hdf5(output, "pairs") as file:
        file["labels"] = json.dumps(list(label_ids))
        for predicate in dataset.vocabulary.predicates:
            rows = triplets[:, 1] == label_ids[predicate]
            values = {"geometry": geometry[rows], "triplets": triplets[rows]}
            store.write_group(file.create_group(str(label_ids[predicate])), values)
        if dataset.vocabulary.predicates:
            file["percentiles"] = compute_percentiles(geometry[is_first])


def fit_mixture(
    examples: Float[np.ndarray, "examples 4"],
    percentiles: Float[np.ndarray, "3 4"],
    settings: Relations,
    seed: int,
) -> Mixture:
    """Fit a mixture to `examples`. The `percentiles` of all pairs scale `settings.covariance_floor`.

    A broad outlier component, the same for all relationships, limits what one misplaced box can cost.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    # An unconverged mixture is still a valid density. `catch_warnings` is not thread-safe.
    warnings.filterwarnings("ignore", category=ConvergenceWarning, module=r"sklearn\.mixture")
    examples = examples[:: math.ceil(len(examples) / MAX_MIXTURE_EXAMPLES)]
    low, median, high = percentiles
    scale = np.maximum((high - low) / 2, 0.05)
    model = GaussianMixture(
        min(settings.max_components, len(np.unique(examples, axis=0))),
        reg_covar=settings.covariance_floor,
        init_params="k-means++",
        random_state=seed % 2**32,
    ).fit(examples.astype(np.float64) / scale)
    mixture = Mixture(
        np.append(model.weights_ * (1 - settings.outlier_weight), settings.outlier_weight),
        np.vstack([model.means_ * scale, median]),
        np.vstack([model.covariances_, [OUTLIER_DEVIATION**2 * np.eye(4)]]) * np.outer(scale, scale),
    )
    return Mixture(*(array[mixture.weights > 0] for array in mixture))


def _group_triplets(
    triplets: Int32[np.ndarray, "examples 3"], labels: list[str], min_count: int
) -> dict[str, np.ndarray]:
    """Return the rows of each triplet that has `min_count` of them, by name. `triplets` index `labels`."""
    distinct, inverse, counts = np.unique(triplets, axis=0, return_inverse=True, return_counts=True)
    order, stops = np.argsort(inverse, kind="stable"), counts.cumsum()
    return {
        format_triplet_name(*(labels[label] for label in triplet)): order[stop - size : stop]
        for triplet, size, stop in zip(distinct, counts, stops, strict=True)
        if size >= min_count
    }


def fit_relationship(pairs: list[str], predicate: str, settings: Relations, seed: int, output: str) -> None:
    """Fit the mixtures of `predicate` on each fold's file in `pairs`, and write them to `output`.

    There is one generic mixture, and one per triplet with at least `settings.specific_threshold` examples.
    """
    with store.create_hdf5(output, "mixtures") as file:
        for fold, path in enumerate(pairs):
            with store.open_hdf5(path, "pairs") as source:
                labels, percentiles = json.loads(source["labels"][()]), source["percentiles"][()]
                examples = store.read_node(source[str(labels.index(predicate))])
            triplet_rows = _group_triplets(examples["triplets"], labels, settings.specific_threshold)
            for index, (name, rows) in enumerate([(predicate, slice(None)), *sorted(triplet_rows.items())]):
                mixture = fit_mixture(
                    examples["geometry"][rows], percentiles, settings, derive_seed(seed, name)
                )
                arrays = dict(zip(MIXTURE_DATASETS, mixture, strict=True))
                store.write_group(file.create_group(f"{fold}/{index}"), {"name": name, **arrays})


def read_mixtures(paths: list[str], fold: int) -> dict[str, Mixture]:
    mixtures = {}
    for path in paths:
        with store.open_hdf5(path, "mixtures") as file:
            for group in file[str(fold)].values():
                arrays = (group[name][()] for name in MIXTURE_DATASETS)
                mixtures[store.read_node(group["name"])] = Mixture(*arrays)
    return mixtures
