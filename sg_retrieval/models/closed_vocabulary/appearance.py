"""The stages that train the unary potentials: fit one SVM per label, and calibrate.

`svm` imports Numba, so it is imported inside functions.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from sg_retrieval.config.schema import Appearance, Calibration
from sg_retrieval.core import store
from sg_retrieval.core.boxes import compute_iou
from sg_retrieval.core.hashing import derive_seed
from sg_retrieval.datasets.annotation_reader import AnnotationReader, Scene
from sg_retrieval.datasets.query_set import restrict_query
from sg_retrieval.datasets.splits import VALIDATION
from sg_retrieval.models.closed_vocabulary.platt import (
    ValidationScores,
    fit_calibrators,
    list_low_support_labels,
    sample_negatives,
    sample_validation_photos,
)
from sg_retrieval.models.closed_vocabulary.potentials import ATTRIBUTE, OBJECT, AppearanceModel, ScoredPhoto
from sg_retrieval.models.closed_vocabulary.refinement import BoxRefiner
from sg_retrieval.models.closed_vocabulary.windows import read_validation_photos, read_whitening, read_windows

IOU_PSEUDOCOUNT = 3


def fit_label(windows: list[str], label: str, settings: Appearance, seed: int, output: str) -> None:
    """Fit the SVM of `label` on each fold's file in `windows`, and write the weights to `output`."""
    from sg_retrieval.models.closed_vocabulary.svm import fit_svm

    objects_only = label.startswith(ATTRIBUTE) and settings.attribute_negatives == "objects"
    weights = []
    for path in windows:
        examples = read_windows(path, "train", label)
        rng = np.random.default_rng(derive_seed(seed, label))
        weights.append(
            fit_svm(
                examples.map_features, examples.positives, examples.get_negatives(objects_only), settings, rng
            )
        )
    store.write_hdf5(output, "svm", label=label, weights=np.stack(weights))


def load_validation_scenes(annotations: str, fold: int) -> list[Scene]:
    """Return the scenes of the photos that `read_validation_photos` yields, restricted to the vocabulary."""
    dataset, scenes = AnnotationReader(annotations), []
    photos = sample_validation_photos(dataset.splits.get_photo_indices(fold, VALIDATION))
    for graph, boxes in dataset.iterate_scenes(photos):
        restricted_graph, object_indices, _ = restrict_query(graph, dataset.vocabulary)
        scenes.append((restricted_graph, boxes[object_indices]))
    return scenes


def score_validation_photos(
    windows: str, region_paths: list[str], model: AppearanceModel
) -> Iterator[ScoredPhoto]:
    return map(model.score_refined_boxes, read_validation_photos(windows, region_paths, model.refiner))


def _add_statistics(
    model: AppearanceModel, scenes: list[Scene], photos: Iterable[ScoredPhoto]
) -> AppearanceModel:
    peaks, (iou_sums, counts) = [], np.zeros((2, len(model.labels)))
    for (graph, annotated_boxes), (boxes, term_scores) in zip(scenes, photos, strict=True):
        peaks.append(term_scores.max(axis=1))
        names = [model.label_indices[OBJECT + node.name] for node in graph.objects]
        best_boxes = boxes[(term_scores[names] + term_scores[-1]).argmax(axis=1)]
        np.add.at(iou_sums, names, compute_iou(best_boxes, annotated_boxes))
        np.add.at(counts, names, 1)
    prior = iou_sums.sum() / max(counts.sum(), 1)
    mean_ious = (iou_sums + IOU_PSEUDOCOUNT * prior) / (counts + IOU_PSEUDOCOUNT)
    return replace(model, validation_peaks=np.transpose(peaks), mean_ious=mean_ious)


def calibrate_appearance(
    annotations: str,
    refiner: str,
    windows: str,
    svms: list[str],
    validation: list[str],
    fold: int,
    settings: Calibration,
    seed: int,
    output: str,
) -> None:
    """Calibrate the `svms` of `fold` on its validation `windows`, and write an `AppearanceModel`."""
    from sg_retrieval.models.closed_vocabulary.svm import compute_margins

    records = (store.read_hdf5(path, "svm") for path in svms)
    weights_by_label = {record["label"]: record["weights"][fold].copy() for record in records}
    scores = []
    for label, label_weights in weights_by_label.items():
        examples = read_windows(windows, "validation", label)
        negatives = examples.get_negatives(objects_only=settings.negatives == "hard")
        subsets = examples.positives, sample_negatives(negatives, derive_seed(seed, label))
        scores.append(
            ValidationScores(
                *(compute_margins(examples.map_features, rows, label_weights) for rows in subsets)
            )
        )
    slopes, intercepts = fit_calibrators(scores, settings.negative_ratio, settings.shrinkage).T
    labels, weights = tuple(weights_by_label), np.stack(list(weights_by_label.values()))
    weights *= slopes[:, None]
    weights[:, -1] += intercepts
    model = AppearanceModel(
        labels,
        read_whitening(windows).unwhiten_weights(weights),
        list_low_support_labels(labels, scores),
        store.load_record(refiner, BoxRefiner),
        settings.objectness_weight,
        validation_peaks=np.zeros((len(labels) + 1, 0)),
        mean_ious=np.zeros(len(labels)),
    )
    photos = score_validation_photos(windows, validation, model)
    store.save_record(output, _add_statistics(model, load_validation_scenes(annotations, fold), photos))
