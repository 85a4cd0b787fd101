"""The stage that turns the mixtures' densities into Ψ, by Platt scaling."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sg_retrieval.config.schema import Calibration
from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes, compute_iou
from sg_retrieval.core.graph import Relationship, SceneGraph
from sg_retrieval.core.hashing import derive_seed
from sg_retrieval.datasets.annotation_reader import AnnotationReader, Scene
from sg_retrieval.datasets.splits import VALIDATION
from sg_retrieval.models.closed_vocabulary.appearance import load_validation_scenes, score_validation_photos
from sg_retrieval.models.closed_vocabulary.geometry import read_mixtures
from sg_retrieval.models.closed_vocabulary.platt import (
    ValidationScores,
    fit_calibrators,
    list_low_support_labels,
    sample_negatives,
    sample_validation_photos,
)
from sg_retrieval.models.closed_vocabulary.potentials import (
    AppearanceModel,
    GeometryModel,
    ScoredPhoto,
    format_triplet_name,
)
from sg_retrieval.models.linear import log_sigmoid

# Without this clip, one pair far in a Gaussian's tail would flatten the calibrator's slope.
MIN_LOG_DENSITY = -30.0
NEGATIVE_PHOTO_COUNT = 4
"""Each validation graph is also grounded in this many other photos."""
TOP_BOX_COUNT = 3
RANDOM_PAIRS_PER_PHOTO = 200


class CalibrationPairs(NamedTuple):
    positives: Float[np.ndarray, "positives 2 4"]
    """The subject's box and the object's box."""
    negatives: Float[np.ndarray, "negatives 2 4"]


def _list_mixture_names(graph: SceneGraph, edge: Relationship) -> tuple[str, str]:
    return edge.predicate, format_triplet_name(*graph.get_triplet(edge))


def select_annotated_pairs(
    scenes: Iterable[Scene], names: Iterable[str], related_only: bool, rng: np.random.Generator
) -> Iterator[CalibrationPairs]:
    """The study's choice: annotated pairs with each of `names`, against annotated pairs without it.

    Unless `related_only`, the negatives include random pairs of each photo's annotated boxes.
    """
    parts, pair_count, rows_by_name = [], 0, defaultdict(list)
    for graph, boxes in scenes:
        pairs = dict.fromkeys((edge.subject, edge.object) for edge in graph.relationships)
        if len(boxes) and not related_only:
            sample = rng.integers(len(boxes), size=(RANDOM_PAIRS_PER_PHOTO, 2)).tolist()
            pairs |= dict.fromkeys((subject, object_) for subject, object_ in sample if subject != object_)
        row_by_pair = {pair: row for row, pair in enumerate(pairs, pair_count)}
        parts.append(boxes[np.array(list(pairs), int).reshape(-1, 2)])
        pair_count += len(pairs)
        for edge in graph.relationships:
            for name in _list_mixture_names(graph, edge):
                rows_by_name[name].append(row_by_pair[edge.subject, edge.object])
    box_pairs = np.concatenate(parts, dtype=np.float32)
    for rows in map(rows_by_name.__getitem__, names):
        yield CalibrationPairs(box_pairs[rows], np.delete(box_pairs, rows, axis=0))


def _select_top_boxes(photo: ScoredPhoto, terms: list[int]) -> Boxes:
    order = np.argsort(-photo.term_scores[terms].sum(axis=0), kind="stable")
    return photo.boxes[np.resize(order, TOP_BOX_COUNT)]


def select_candidate_pairs(
    scenes: list[Scene], photos: Iterable[ScoredPhoto], model: AppearanceModel, names: Iterable[str]
) -> Iterator[CalibrationPairs]:
    """Yield for each of `names` the pairs that a solver meets: the top boxes of a relationship's two nodes.

    The positive is the one closest to the annotation in the graph's own photo. Other photos give negatives.
    """
    positives: dict[str, list[np.ndarray]] = defaultdict(list)
    negatives: dict[str, list[np.ndarray]] = defaultdict(list)
    # Photo j supplies the boxes of scenes j, j + 1 and so on, so that one photo is in memory at a time.
    scene_boxes: list[dict[int, np.ndarray]] = [{} for _ in scenes]
    offsets = range(min(len(scenes), 1 + NEGATIVE_PHOTO_COUNT))
    for photo_index, photo in enumerate(photos):
        for offset in offsets:
            index = (photo_index + offset) % len(scenes)
            node_terms = map(model.list_terms, scenes[index][0].objects)
            scene_boxes[index][offset] = np.array([_select_top_boxes(photo, terms) for terms in node_terms])
    for (graph, annotated_boxes), boxes_by_offset in zip(scenes, scene_boxes, strict=True):
        if not graph.relationships:
            continue
        top_boxes = np.stack([boxes_by_offset[offset] for offset in offsets], axis=1)
        own_boxes, other_boxes = top_boxes[:, 0], top_boxes[:, 1:]
        closest = own_boxes[
            range(len(own_boxes)), compute_iou(own_boxes, annotated_boxes[:, None]).argmax(axis=1)
        ]
        for edge in graph.relationships:
            # Ranks are paired off by one, so that two nodes of one name take different boxes.
            pairs = np.stack(
                [other_boxes[edge.subject], np.roll(other_boxes[edge.object], -1, axis=1)], axis=2
            )
            for name in _list_mixture_names(graph, edge):
                positives[name].append(closest[[edge.subject, edge.object]])
                negatives[name].append(pairs)
    for name in names:
        yield CalibrationPairs(*(np.reshape(pairs[name], (-1, 2, 4)) for pairs in (positives, negatives)))


def calibrate_geometry(
    annotations: str,
    appearance: str,
    windows: str,
    validation: list[str],
    mixtures: list[str],
    fold: int,
    settings: Calibration,
    seed: int,
    output: str,
) -> None:
    """Calibrate the `mixtures` of `fold` on its validation photos, and write a `GeometryModel`.

    If `settings.pairs` is "annotated", then `appearance`, `windows` and `validation` are not read.
    """
    from sg_retrieval.inference.factors.mixture import compute_mixture_log_density, pack_mixture

    mixture_by_name = read_mixtures(mixtures, fold)
    names = tuple(mixture_by_name)
    if settings.pairs == "annotated":
        dataset = AnnotationReader(annotations)
        indices = sample_validation_photos(dataset.splits.get_photo_indices(fold, VALIDATION))
        related_only, rng = settings.negatives == "hard", np.random.default_rng(seed)
        examples = select_annotated_pairs(dataset.iterate_scenes(indices), names, related_only, rng)
    else:
        model = store.load_record(appearance, AppearanceModel)
        photos = score_validation_photos(windows, validation, model)
        examples = select_candidate_pairs(load_validation_scenes(annotations, fold), photos, model, names)
    scores = []
    for name, (positives, negatives) in zip(names, examples, strict=True):
        sample = negatives[sample_negatives(np.arange(len(negatives)), derive_seed(seed, name))]
        log_densities = (
            compute_mixture_log_density(*mixture_by_name[name], boxes[:, 0], boxes[:, 1])
            for boxes in (positives, sample)
        )
        scores.append(ValidationScores(*(np.maximum(values, MIN_LOG_DENSITY) for values in log_densities)))
    calibrators = fit_calibrators(scores, settings.negative_ratio, settings.shrinkage)
    max_components = max((len(mixture.weights) for mixture in mixture_by_name.values()), default=1)
    rows = [
        pack_mixture(*mixture, slope, intercept, max_components)
        for mixture, (slope, intercept) in zip(mixture_by_name.values(), calibrators, strict=True)
    ]
    parameters = np.array(rows or np.zeros((0, 2)), np.float32)
    pooled = np.concatenate([[], *(label_scores.positives for label_scores in scores)])
    mean_density = pooled.mean() if len(pooled) else 0
    mean_scores = log_sigmoid(calibrators @ [mean_density, 1])
    store.save_record(
        output, GeometryModel(names, parameters, list_low_support_labels(names, scores), mean_scores)
    )
