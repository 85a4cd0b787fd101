"""An example photo as a query: a small graph of its salient objects, and its whole-photo vector."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float32

from sg_retrieval.core.boxes import compute_area, compute_iou
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.graph_prediction import (
    MAX_PART_AREA,
    MIN_CONTAINMENT,
    MIN_PROBABILITY,
    Box,
    Detection,
    GraphPredictor,
    compute_containment,
    is_background,
)
from sg_retrieval.models.open_vocabulary.instances import MAX_INSTANCE_IOU
from sg_retrieval.models.open_vocabulary.predicates import DIRECTIONS, compute_direction_probability
from sg_retrieval.models.open_vocabulary.truth import (
    CAPTION_SIMILARITY,
    compute_position_probability,
)
from sg_retrieval.parsing import taxonomy

MAX_EXAMPLE_OBJECTS = 3
MIN_RELATIVE_SALIENCE = 0.25
MIN_LAYOUT_PROBABILITY = 0.85
EVEN_ODDS_PHOTO_SIMILARITY, PHOTO_SIMILARITY_GAIN = 0.66, 0.25
"""They map the cosine similarity of two photos to the much narrower range of a photo's and a text's."""


@dataclass(frozen=True, eq=False)
class ExampleEmbeddings(TextEmbeddings):
    """Compares photos to an example photo in place of the graph's text, or in addition to a caption."""

    example: Float32[np.ndarray, " whole_photo_width"]

    def compute_similarities(self, graph: SceneGraph, whole_photos: np.ndarray) -> np.ndarray:
        offsets = whole_photos @ self.example - EVEN_ODDS_PHOTO_SIMILARITY
        similarities = CAPTION_SIMILARITY + PHOTO_SIMILARITY_GAIN * offsets
        if graph.caption:
            return (similarities + super().compute_similarities(graph, whole_photos)) / 2
        return similarities


def _compute_salience(detection: Detection) -> float:
    """Prefer large, central and certain objects to backgrounds and to parts of other objects."""
    x, y = detection.box[:2] + detection.box[2:] / 2 - 0.5
    is_secondary = is_background(detection) or taxonomy.is_worn_or_body_part(detection.name)
    weight = 0.25 if is_secondary else 1.5 if taxonomy.is_animate(detection.name) else 1.0
    size = np.sqrt(compute_area(detection.box).clip(max=0.3))
    return float(weight * detection.probability**2 * size * (1 - np.hypot(x, y)))


def _list_directions(detections: Sequence[Detection], index: int) -> Iterator[Relationship]:
    """Yield the clear directions from `detections[index]` to each earlier one."""
    for other in range(index):
        for predicate in DIRECTIONS:
            probability = compute_direction_probability(
                predicate, detections[index].box, detections[other].box
            )
            if probability >= MIN_LAYOUT_PROBABILITY:
                yield Relationship(index, predicate, other)


def _find_position(box: Box) -> tuple[str, ...]:
    """Return the first side of the frame at which `box` clearly lies, if any."""
    sides = ("left", "right", "top", "bottom")
    clear = (side for side in sides if compute_position_probability(side, box) >= MIN_LAYOUT_PROBABILITY)
    return tuple(clear)[:1]


def _build_query(predictor: GraphPredictor, detections: Sequence[Detection], has_layout: bool) -> SceneGraph:
    """Join each detection to an earlier one by a relationship or, with `has_layout`, a direction."""
    confidences, edges = predictor.predict_relationships(detections), []
    for index in range(1, len(detections)):
        related = (
            edge
            for edge, confidence in confidences.items()
            if max(edge.subject, edge.object) == index and confidence >= MIN_PROBABILITY
        )
        edge = next(related, None)
        # A direction says more about the arrangement than "next to" does.
        if has_layout and (edge is None or edge.predicate == "next to"):
            edge = next(_list_directions(detections, index), edge)
        edges += [edge] if edge else []
    objects = [
        SceneObject(detection.name, attributes)
        for detection, attributes in zip(detections, predictor.predict_attributes(detections), strict=True)
    ]
    if has_layout:
        objects[0] = replace(objects[0], position=_find_position(detections[0].box))
    return SceneGraph(tuple(objects), tuple(edges))


def predict_query(predictor: GraphPredictor) -> SceneGraph:
    """Return a small graph of the most salient objects and their arrangement. It has at least one."""
    detections = predictor.detect_objects()
    likely = [item for item in detections if item.probability >= MIN_PROBABILITY] or detections[:1]
    first, *others = sorted(likely, key=_compute_salience, reverse=True)
    selected = [first]
    for item in others:
        # A wheel or a shirt says little more than the object that it is part of.
        is_part = not taxonomy.is_animate(item.name) and any(
            compute_containment(item.box, other.box) > MIN_CONTAINMENT
            and (taxonomy.is_worn_or_body_part(item.name) or not taxonomy.is_animate(other.name))
            and compute_area(item.box) < MAX_PART_AREA * compute_area(other.box)
            for other in selected
        )
        is_redundant = is_part or (is_background(item) and any(map(is_background, selected)))
        if not is_redundant and _compute_salience(item) >= MIN_RELATIVE_SALIENCE * _compute_salience(first):
            selected.append(item)
    return _build_query(predictor, selected[:MAX_EXAMPLE_OBJECTS], has_layout=True)


def predict_region_query(predictor: GraphPredictor, region: Box) -> SceneGraph | None:
    """Return the graph of the object in `region`, if any, and of what it wears, holds or rides."""
    detections = predictor.detect_objects(region)
    fits = [compute_iou(item.box, region) for item in detections]
    if max(fits) < MAX_INSTANCE_IOU / 2:
        return None
    weights = [fit**4 * item.probability for fit, item in zip(fits, detections, strict=True)]
    first = detections.pop(int(np.argmax(weights)))
    likely = [first, *(item for item in detections if item.probability >= MIN_PROBABILITY)]
    related = [
        likely[edge.object]
        for edge, confidence in predictor.predict_relationships(likely).items()
        if edge.subject == 0
        and edge.predicate in ("wearing", "holding", "riding")
        and confidence >= MIN_PROBABILITY
    ]
    related.sort(key=_compute_salience, reverse=True)
    return _build_query(predictor, [first, *related][:MAX_EXAMPLE_OBJECTS], has_layout=False)
