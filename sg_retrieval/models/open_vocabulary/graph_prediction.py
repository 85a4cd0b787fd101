"""Prediction of a photo's scene graph."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from sg_retrieval.core.boxes import compute_area, compute_intersection, compute_iou, compute_iou_matrix
from sg_retrieval.core.graph import MAX_RESOLVED_COUNT, Relationship, SceneGraph, SceneObject
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings, list_box_phrases, list_scene_words
from sg_retrieval.models.open_vocabulary.instances import MAX_INSTANCE_IOU, list_covered_names
from sg_retrieval.models.open_vocabulary.pack import COLORS, NEAR_COPY_IOU, OpenPotentials
from sg_retrieval.models.open_vocabulary.photo_batch import PhotoBatch
from sg_retrieval.models.open_vocabulary.probability import Edge, Node
from sg_retrieval.models.open_vocabulary.truth import (
    TruthModel,
)
from sg_retrieval.parsing import taxonomy
from sg_retrieval.parsing.inflection import singularize

MAX_NAMES, MAX_OBJECTS = 32, 40
MAX_SUBTYPE_GAP = 2.5
"""In logits. A general name is trained on all of its subtypes, so it usually scores higher than each."""
MIN_PROBABILITY = 0.5
"""The default threshold for objects and relationships."""
MIN_ATTRIBUTE_PROBABILITY, MIN_ATTRIBUTE_MARGIN = 0.7, 0.15
"""The margin is over the next best color or pose."""
POSES = ("sitting", "standing", "walking")
RIDDEN_NAMES = ("horse", "elephant", "bicycle", "motorcycle", "skateboard", "surfboard", "snowboard")
SEAT_NAMES = ("bed", "sofa", "chair", "bench")
FURNITURE_NAMES = (*SEAT_NAMES, "table", "desk", "counter", "shelf")
SURFACE_NAMES = (
    *(*FURNITURE_NAMES, "plate", "tray", "rug", "carpet"),
    *("floor", "ground", "grass", "field", "sand", "beach", "snow", "water", "dirt", "track", "platform"),
    *("road", "street", "sidewalk", "pavement"),
)
BACKDROP_NAMES = ("wall", "building", "tree", "bush", "fence", "mountain", "hill", "ceiling")
SKY_NAMES = ("sky", "cloud")
OWNING_PREDICATES = ("wearing", "holding", "has")
MIN_CONTAINMENT = 0.8
"""The fraction of a box that lies in another, from which it counts as inside it."""
MAX_PART_AREA = 0.15
"""As a fraction of the area of the object that it is a part of."""
TOUCH_MARGIN = 0.02

type Box = Float32[np.ndarray, " 4"]


class Detection(NamedTuple):
    name: str
    instance: int
    """Its index among the instances of `name`."""
    box: Box
    probability: float


def compute_containment(inner: Box, outer: Box) -> float:
    return float(compute_intersection(inner, outer) / compute_area(inner))


def _is_duplicate(first: Detection, second: Detection) -> bool:
    names = first.name, second.name
    iou = compute_iou(first.box, second.box)
    if all(map(taxonomy.is_person, names)) or any(
        singularize(name) in list_covered_names(other) for name, other in permutations(names)
    ):
        containment = max(compute_containment(*boxes) for boxes in permutations((first.box, second.box)))
        return bool(iou > MAX_INSTANCE_IOU or containment > MIN_CONTAINMENT)
    is_worn = any(map(taxonomy.is_person, names)) and any(map(taxonomy.is_clothing, names))
    return bool(iou > NEAR_COPY_IOU and not is_worn)


def _is_kind_of(detection: Detection, names: Iterable[str]) -> bool:
    return any(singularize(detection.name) in list_covered_names(name) for name in names)


def is_background(detection: Detection) -> bool:
    return taxonomy.is_scene_word(detection.name) or _is_kind_of(detection, BACKDROP_NAMES + SKY_NAMES)


def _can_rest_on(subject: Detection, surface: Detection) -> bool:
    if _is_kind_of(surface, FURNITURE_NAMES) and _is_kind_of(subject, FURNITURE_NAMES):
        return False
    # A lamp behind a sofa also ends at its upper edge.
    if _is_kind_of(surface, SEAT_NAMES) and not taxonomy.is_animate(subject.name):
        return compute_containment(subject.box, surface.box) > MIN_CONTAINMENT
    base = subject.box[:2] + subject.box[2:] * [0.5, 1] - surface.box[:2]
    return bool(((base >= 0) & (base <= surface.box[2:] + TOUCH_MARGIN)).all())


def _list_predicate_priors(subject: Detection, target: Detection) -> dict[str, float]:
    """Return the plausible predicates of two touching objects, each with a prior weight.

    The pair network tells whether boxes fit a given triplet, not whether the triplet makes sense.
    """
    is_person = taxonomy.is_person(subject.name)
    contains_target = compute_containment(target.box, subject.box) > MIN_CONTAINMENT
    is_contained = compute_containment(subject.box, target.box) > MIN_CONTAINMENT
    if taxonomy.is_worn_or_body_part(subject.name):
        return {}
    if taxonomy.is_clothing(target.name):
        return {"wearing": 1.0} if is_person else {}
    if taxonomy.is_body_part(target.name):
        can_own = taxonomy.is_animate(subject.name) or singularize(target.name) in ("tail", "wing")
        return {"has": 0.9} if contains_target and can_own and not is_background(subject) else {}
    if _is_kind_of(subject, SKY_NAMES):
        return {} if _is_kind_of(target, SKY_NAMES) else {"above": 0.6}
    if _is_kind_of(target, SKY_NAMES):
        return {"in": 0.55} if is_contained and not is_background(subject) else {}
    if is_background(subject):
        return {} if contains_target or is_background(target) else {"behind": 0.6}
    if is_person and _is_kind_of(target, RIDDEN_NAMES):
        return {"riding": 0.9, "on": 0.8, "next to": 0.6}
    if is_person and taxonomy.is_handheld(target.name):
        return {"holding": 0.9}
    if _is_kind_of(target, SURFACE_NAMES):
        return {"on": 0.8, "next to": 0.4} if _can_rest_on(subject, target) else {"next to": 0.55}
    if contains_target or _is_kind_of(subject, SURFACE_NAMES):
        return {}
    if is_contained and compute_area(subject.box) < MAX_PART_AREA * compute_area(target.box):
        is_attached = not any(map(taxonomy.is_animate, (subject.name, target.name)))
        return {"on": 0.6} if is_attached else {"in front of": 0.45}
    if is_background(target):
        return {"in front of": 0.55}
    return {"next to": 0.6, "behind": 0.5, "in front of": 0.5, "under": 0.4}


def _select_relationships(confidences: dict[Relationship, float]) -> dict[Relationship, float]:
    """Keep each pair's best relationship. An object is on at most one other.

    One that is owned has one owner, and is the subject of no spatial relationship.
    """
    ranked = sorted(confidences, key=lambda edge: -confidences[edge])
    owners: dict[int, Relationship] = {}
    for edge in ranked:
        if edge.predicate in OWNING_PREDICATES and confidences[edge] >= MIN_PROBABILITY:
            owners.setdefault(edge.object, edge)
    best: dict[frozenset[int], Relationship] = {}
    supports: dict[int, Relationship] = {}
    for edge in ranked:
        if edge.predicate == "on" and supports.setdefault(edge.subject, edge) != edge:
            continue
        is_owning = edge.predicate in OWNING_PREDICATES
        if owners.get(edge.object, edge) == edge and (is_owning or edge.subject not in owners):
            best.setdefault(frozenset((edge.subject, edge.object)), edge)
    return {edge: confidences[edge] for edge in best.values()}


class GraphPredictor:
    """Predicts the parts of one photo's graph, with the probabilities that a search would give them."""

    def __init__(
        self,
        potentials: OpenPotentials,
        photo: PhotoBatch,
        encode_phrases: Callable[[Sequence[str]], TextEmbeddings],
    ) -> None:
        self._potentials, self._photo, self._encode_phrases = potentials, photo, encode_phrases

    def _compute_factors(
        self, objects: Iterable[SceneObject], relationships: Iterable[Relationship] = ()
    ) -> tuple[list[Node], list[Edge]]:
        """`objects` have distinct names, so that an instance has the same index in every call."""
        graph = SceneGraph(
            tuple(replace(node, min_count=MAX_RESOLVED_COUNT) for node in objects), tuple(relationships)
        )
        # Only a box can be evidence for a predicted object, so scene words get a zero caption vector.
        scene_words = tuple(list_scene_words(graph))
        embeddings = replace(
            self._encode_phrases(list_box_phrases([graph])),
            captions=scene_words,
            caption_vectors=np.zeros((len(scene_words), self._photo.whole_photos.shape[1]), np.float32),
        )
        return TruthModel(self._potentials, self._photo, embeddings, [graph]).get_factors(graph)

    def _name_box(self, box: int) -> str:
        """Return the box's best name, or a subtype of it that fits nearly as well: "man" for "person"."""
        top_names, trained = self._photo.top_names, self._potentials.names.basis.rows
        best, *others = (self._potentials.vocabulary[index] for index in top_names.indices[0, box])
        gaps = top_names.logits[0, box, 0] - top_names.logits[0, box, 1:]
        subtypes = (
            name
            for name, gap in zip(others, gaps, strict=True)
            if gap < MAX_SUBTYPE_GAP
            and name in trained
            and list_covered_names(name) < list_covered_names(best)
        )
        return next(subtypes, best)

    def detect_objects(self, region: Box | None = None) -> list[Detection]:
        """Return distinct objects, likeliest first. With `region`, the names of boxes like it come first."""
        boxes, top_names = self._photo.boxes, self._photo.top_names
        box_names = [self._name_box(box) for box in range(len(boxes))]
        order = np.argsort(-top_names.logits[0, : len(boxes), 0], kind="stable").tolist()
        if region is not None:
            order.sort(key=lambda box: compute_iou(boxes[box], region) < MAX_INSTANCE_IOU)
        names = list(dict.fromkeys(box_names[box] for box in order))[:MAX_NAMES]
        candidates = []
        for node in self._compute_factors(map(SceneObject, names))[0]:
            box_indices = compute_iou_matrix(node.boxes[0], boxes).argmax(axis=1)
            candidates += [
                Detection(node.name, instance, boxes[box], probability)
                for instance, (box, probability) in enumerate(
                    zip(box_indices, node.existence[0].tolist(), strict=True)
                )
                # "Animal" is as likely as "zebra", so a box keeps only the name that fits it best.
                if box_names[box] == node.name and probability > 0
            ]
        detections: list[Detection] = []
        for candidate in sorted(candidates, key=lambda detection: -detection.probability):
            if not any(_is_duplicate(candidate, other) for other in detections):
                detections.append(candidate)
        return detections

    def predict_attributes(self, detections: Sequence[Detection]) -> list[tuple[str, ...]]:
        """Return each person's pose and each other object's color, where one is confident."""
        known = self._potentials.attributes.basis.rows
        objects = {
            name: SceneObject(
                name, tuple(word for word in (POSES if taxonomy.is_person(name) else COLORS) if word in known)
            )
            for name, *_ in detections
        }
        nodes = dict(zip(objects, self._compute_factors(objects.values())[0], strict=True))
        attributes: list[tuple[str, ...]] = []
        for name, instance, *_ in detections:
            probabilities = [float(values[0, instance]) for values in nodes[name].attributes]
            probability, word = max(
                zip(probabilities, objects[name].attributes, strict=True), default=(0.0, "")
            )
            runner_up = max(sorted(probabilities)[:-1], default=0.0)
            is_confident = probability >= max(MIN_ATTRIBUTE_PROBABILITY, runner_up + MIN_ATTRIBUTE_MARGIN)
            attributes.append((word,) if is_confident else ())
        return attributes

    def predict_relationships(self, detections: Sequence[Detection]) -> dict[Relationship, float]:
        """Return the best predicate of each pair with its confidence, most confident first."""
        names = list(dict.fromkeys(detection.name for detection in detections))
        boxes = np.reshape([detection.box for detection in detections], (-1, 4))
        touches = compute_intersection(boxes[:, None] + TOUCH_MARGIN * np.array([-1, -1, 2, 2]), boxes) > 0
        priors = {
            Relationship(subject, predicate, target): prior
            for subject, target in permutations(range(len(detections)), 2)
            if touches[subject, target]
            for predicate, prior in _list_predicate_priors(detections[subject], detections[target]).items()
            if predicate in self._potentials.pairs.predicates.rows
        }
        name_edges = {
            edge: Relationship(
                names.index(detections[edge.subject].name),
                edge.predicate,
                names.index(detections[edge.object].name),
            )
            for edge in priors
        }
        distinct = list(dict.fromkeys(name_edges.values()))
        factors = dict(
            zip(distinct, self._compute_factors(map(SceneObject, names), distinct)[1], strict=True)
        )
        confidences = {}
        for edge, prior in priors.items():
            subject, target = detections[edge.subject], detections[edge.object]
            fit = factors[name_edges[edge]].table[0, subject.instance, target.instance]
            confidences[edge] = prior * float(fit)
        return _select_relationships(confidences)

    def predict_graph(self, min_probability: float = MIN_PROBABILITY) -> Prediction:
        """Return the objects and relationships of at least `min_probability`, each likeliest first."""
        detections = [item for item in self.detect_objects() if item.probability >= min_probability]
        del detections[MAX_OBJECTS:]
        confidences = self.predict_relationships(detections)
        scores = {
            edge: confidence * detections[edge.subject].probability * detections[edge.object].probability
            for edge, confidence in confidences.items()
            if confidence >= min_probability
        }
        edges = sorted(scores, key=lambda edge: -scores[edge])
        return Prediction(
            detections, self.predict_attributes(detections), {edge: scores[edge] for edge in edges}
        )


class Prediction(NamedTuple):
    detections: Sequence[Detection]
    attributes: Sequence[tuple[str, ...]]
    relationships: dict[Relationship, float]
    """Each one's confidence, times the probabilities of its two objects."""
