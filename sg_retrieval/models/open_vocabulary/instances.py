"""Distinct boxes for a name, each with the evidence that it really is an object of that name."""

from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32, Int, Int16

from sg_retrieval.core.boxes import compute_area, compute_intersection, compute_iou
from sg_retrieval.parsing.inflection import singularize
from sg_retrieval.parsing.taxonomy import get_hyponyms, get_synonyms

MAX_INSTANCE_IOU = 0.5
CANDIDATES_PER_INSTANCE = 3
MIN_LOGIT = -16.0
INPUT_COUNT = 16
LOGIT_INPUT, MARGIN_INPUT = 0, 3
LOGIT_CENTER, LOGIT_SCALE = -4.0, 3.0


@lru_cache(maxsize=4096)
def list_covered_names(name: str) -> frozenset[str]:
    """Return the singular names whose objects are also a `name`: itself, its synonyms and its subtypes."""
    covered, pending = set(), [name]
    while pending:
        if (current := singularize(pending.pop())) not in covered:
            covered.add(current)
            pending += [*get_synonyms(current), *get_hyponyms(current)]
    return frozenset(covered)


class NameContext(NamedTuple):
    """How one name stands to each name of the detection vocabulary."""

    covers: Bool[np.ndarray, " vocabulary"]
    competes: Bool[np.ndarray, " vocabulary"]
    similarities: Float32[np.ndarray, " vocabulary"]
    is_trained: bool


@lru_cache(maxsize=8)
def _index_vocabulary(vocabulary: tuple[str, ...]) -> tuple[list[str], list[frozenset[str]]]:
    return list(map(singularize, vocabulary)), list(map(list_covered_names, vocabulary))


def build_name_context(
    name: str, vocabulary: tuple[str, ...], similarities: np.ndarray, is_trained: bool
) -> NameContext:
    singular, covered = singularize(name), list_covered_names(name)
    singulars, covered_sets = _index_vocabulary(vocabulary)
    covers = np.array([other in covered for other in singulars], bool)
    # The head noun of an unlisted compound is its general name: "race car". "Hot dog" is listed.
    head = singular if covers.any() else singular.rpartition(" ")[2]
    is_general = np.array([head in names for names in covered_sets], bool)
    return NameContext(covers, ~covers & ~is_general, similarities, is_trained)


class TopNames(NamedTuple):
    """The names of the detection vocabulary that fit each box best."""

    indices: Int16[np.ndarray, "photos boxes top"]
    logits: Float32[np.ndarray, "photos boxes top"]


class Instances(NamedTuple):
    """In descending order of logit. A photo with too few boxes is padded."""

    indices: Int[np.ndarray, "photos instances"]
    boxes: Float32[np.ndarray, "photos instances 4"]
    inputs: Float32[np.ndarray, "photos instances inputs"]
    """What the calibrator sees, each of order 1. None depends on which name it is."""
    is_valid: Bool[np.ndarray, "photos instances"]

    def gather_values(
        self, values: Float[np.ndarray, "photos boxes"]
    ) -> Float[np.ndarray, "photos instances"]:
        return values[np.arange(len(values))[:, None], self.indices]


def _suppress_overlaps(logits: np.ndarray, boxes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Run non-maximum suppression in all photos at once. Return the kept indices, and which are real."""
    photos = np.arange(len(logits))
    candidates = np.argsort(-logits, axis=1)[:, : CANDIDATES_PER_INSTANCE * count].T
    is_available = np.isfinite(logits[photos, candidates])
    # Each coordinate is contiguous over photos, which is where NumPy is fastest.
    flat_indices = candidates + photos * logits.shape[1]
    boxes = np.moveaxis(np.moveaxis(boxes.reshape(-1, 4).take(flat_indices, axis=0), 2, 0).copy(), 0, 2)
    kept, is_valid = np.zeros((len(logits), count), int), np.zeros((len(logits), count), bool)
    for rank in range(count):
        best = is_available.argmax(axis=0), photos
        kept[:, rank], is_valid[:, rank] = candidates[best], is_available[best]
        is_available &= compute_iou(boxes, np.asfortranarray(boxes[best])) <= MAX_INSTANCE_IOU
    return kept, is_valid


def _compute_overlap_inputs(boxes: np.ndarray) -> list[np.ndarray]:
    """Tell a part, a group or a near copy of a better instance from another object."""
    # Instances come first, so that each maximum is over whole arrays.
    boxes = np.ascontiguousarray(boxes.swapaxes(0, 1))
    areas = compute_area(boxes)
    shared = compute_intersection(boxes[:, None], boxes) * np.tri(len(boxes), k=-1, dtype=bool)[..., None]
    own, earlier = areas[:, None], areas
    return [2 * (shared / divisor).max(axis=1).T for divisor in (own + earlier - shared, own, earlier)]


def find_instances(
    logits: Float32[np.ndarray, "photos boxes"],
    zero_shot_logits: Float32[np.ndarray, "photos boxes"],
    boxes: Float32[np.ndarray, "photos boxes 4"],
    top_names: TopNames,
    whole_photo_logits: Float32[np.ndarray, " photos"],
    context: NameContext,
    count: int,
    indices: Int[np.ndarray, "photos instances"] | None = None,
) -> Instances:
    """Return up to `count` instances in each photo, or the boxes `indices`. Padding has the logit -inf."""
    covered = np.where(context.covers.take(top_names.indices), top_names.logits, -np.inf)
    best_logits = np.where(
        np.isfinite(logits), reduce(np.maximum, np.moveaxis(covered, 2, 0), logits), -np.inf
    )
    if indices is None:
        indices, is_valid = _suppress_overlaps(best_logits, boxes, count)
    else:
        indices, is_valid = indices[:, :count], np.ones((len(logits), count), bool)
    # `take` is several times as fast as indexing two axes.
    flat_indices = indices + logits.shape[1] * np.arange(len(logits))[:, None]
    best, own, zero_shot = (
        np.maximum(values.take(flat_indices), MIN_LOGIT) for values in (best_logits, logits, zero_shot_logits)
    )
    names, name_logits, boxes = (
        values.reshape(logits.size, -1).take(flat_indices, axis=0) for values in (*top_names, boxes)
    )
    competes = context.competes.take(names)
    # Where no stored name competes, the best competitor is somewhere below the last of them.
    competing = np.where(competes, name_logits, name_logits[..., -1:] - 1)
    competitor = reduce(np.maximum, np.moveaxis(competing, 2, 0))
    similarity = np.take_along_axis(
        context.similarities.take(names) * competes, competing.argmax(axis=2)[..., None], 2
    )
    margin = (best - competitor).clip(-6, 4)
    log_areas = np.log(compute_area(boxes))

    def standardize(values: np.ndarray) -> np.ndarray:
        return (values - LOGIT_CENTER) / LOGIT_SCALE

    inputs = [
        standardize(best),
        standardize(own),
        standardize(zero_shot),
        margin / LOGIT_SCALE,
        standardize(competitor),
        2 * similarity[..., 0] - 1,
        (log_areas + 4) / 2,
        (best - best[:, :1]) / LOGIT_SCALE,
        margin[:, :1] / LOGIT_SCALE,
        np.log1p(np.arange(count)),
        float(context.is_trained),
        whole_photo_logits[:, None] / LOGIT_SCALE,
        (log_areas - log_areas[:, :1]) / 2,
        *_compute_overlap_inputs(boxes),
    ]
    stacked = np.stack(np.broadcast_arrays(*inputs), axis=-1, dtype=np.float32)
    return Instances(indices, boxes, stacked, is_valid)
