"""Graphs with boxes: the one predicted for a photo, and the instances in a photo that match a query."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float32

from sg_retrieval.core.boxes import compute_area, compute_intersection, compute_iou, to_corners
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import MAX_RESOLVED_COUNT, Relationship, SceneGraph, SceneObject
from sg_retrieval.core.photo_files import compute_content_hash
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.example_query import (
    ExampleEmbeddings,
    predict_query,
    predict_region_query,
)
from sg_retrieval.models.open_vocabulary.explanation import MIN_BOX_PROBABILITY
from sg_retrieval.models.open_vocabulary.graph_prediction import MIN_CONTAINMENT, GraphPredictor
from sg_retrieval.models.open_vocabulary.photo_batch import PhotoBatch
from sg_retrieval.models.open_vocabulary.probability import (
    SAME_OBJECT_IOU,
    Edge,
    Node,
    compute_count_probability,
    find_distinct,
)
from sg_retrieval.models.open_vocabulary.truth import TruthModel
from sg_retrieval.models.open_vocabulary.variants import expand_alternatives
from sg_retrieval.search.codec import load_codec
from sg_retrieval.search.filters import PhotoReference, find_photo_index
from sg_retrieval.search.gallery import Gallery, GalleryBatch
from sg_retrieval.search.model import Model
from sg_retrieval.search.results import PhotoGraph, PixelBox

MIN_PART_PROBABILITY = 0.5
"""From this probability, an instance's existence, attribute, position or relationship holds."""
MIN_DUPLICATE_IOU = 0.25
"""Two nested boxes of one name that overlap this much show one object, not a near and a far one."""

type Mask = Bool[np.ndarray, " instances"]


class DescribedPhoto(NamedTuple):
    path: Path
    size: tuple[int, int]
    regions: Regions
    """The selected boxes, as an index stores them."""


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """A photo as a query. `dataclasses.replace(example, graph=...)` edits it."""

    graph: SceneGraph
    whole_photo: Float32[np.ndarray, " width"] | None
    """The photo's embedding, which replaces that of the graph's text. None if the example is one box."""


def select_regions(model: Model, regions: Regions) -> Regions:
    """Select and quantize boxes as an index does, so that indexing a photo does not change its graph."""
    detector = model.pack.potentials.detector
    codec = load_codec(detector)
    return codec.decode_regions(codec.encode_regions(detector.select_boxes(regions))[0])


def describe_photo(model: Model, photo: PhotoReference, gallery: Gallery | None = None) -> DescribedPhoto:
    """Read the stored row of a photo if `gallery` has its content, and otherwise run the networks.

    A path to an existing file takes precedence over an id with the same spelling.
    """
    path = Path(os.path.abspath(os.path.expanduser(photo))) if isinstance(photo, str | os.PathLike) else None  # noqa: PTH100, PTH111
    if path and path.is_file():
        index = gallery.find_content(compute_content_hash(path)) if gallery else None
    elif path and (path.exists() or gallery is None):
        raise InputError(f"{path}: is not a file. Pass the path of a photo.")
    else:
        assert gallery is not None
        try:
            index = find_photo_index(gallery, photo)
        except InputError:
            if path is None:
                raise
            raise InputError(f"{photo}: is neither a file nor the id of an indexed photo.") from None
        path = gallery.directory / gallery.get_id(index)
    if gallery and index is not None:
        batch = gallery.load_batch(np.array([index]))
        return DescribedPhoto(path, tuple(batch.sizes[0].tolist()), batch.get_regions(0))
    from sg_retrieval.core.photos import open_photo, read_photo_size

    regions = select_regions(model, model.extract_regions(open_photo(path, model.features.photo_size)))
    return DescribedPhoto(path, read_photo_size(path), regions)


def _create_predictor(model: Model, photo: DescribedPhoto) -> GraphPredictor:
    potentials = model.pack.potentials
    return GraphPredictor(
        potentials, PhotoBatch.from_selected(potentials, [photo.regions]), model.encode_phrases
    )


def _scale_box(box: np.ndarray, size: Sequence[int]) -> PixelBox:
    """Return `box` in pixels, clipped to the photo. Its corners are rounded to tenths."""
    left, top, right, bottom = (
        (to_corners(box.astype(np.float64)).clip(0, 1) * np.tile(size, 2)).round(1).tolist()
    )
    return left, top, round(right - left, 1), round(bottom - top, 1)


def predict_photo_graph(model: Model, photo: DescribedPhoto, min_probability: float) -> PhotoGraph:
    detections, attributes, relationships = _create_predictor(model, photo).predict_graph(min_probability)
    objects = (SceneObject(item.name, words) for item, words in zip(detections, attributes, strict=True))
    return PhotoGraph(
        photo.path,
        *photo.size,
        SceneGraph(tuple(objects), tuple(relationships)),
        tuple(_scale_box(item.box, photo.size) for item in detections),
        tuple(item.probability for item in detections),
        tuple(relationships.values()),
    )


def build_example(model: Model, photo: DescribedPhoto, box: Any = None) -> Example:
    """Return the query for `photo`, or for the object in `box`: x, y, width and height in pixels."""
    predictor = _create_predictor(model, photo)
    if box is None:
        return Example(predict_query(predictor), photo.regions.whole_photo.astype(np.float32))
    try:
        region = np.array(box, np.float64).reshape(4)
    except TypeError, ValueError:
        region = np.zeros(4)
    if not (np.isfinite(region).all() and (region[2:] > 0).all()):
        raise InputError(f"box is {box!r}. Pass x, y, and a positive width and height, in pixels.")
    if graph := predict_region_query(predictor, region / np.tile(photo.size, 2)):
        return Example(graph, None)
    raise InputError(
        f"No object was detected in the box {region.tolist()} of this photo, which has "
        f"{photo.size[0]} by {photo.size[1]} pixels. Pass x, y, width and height around one object."
    )


def encode_query(model: Model, graph: SceneGraph, example: Example | None) -> TextEmbeddings:
    embeddings = model.encode_graph(graph)
    if example is None or example.whole_photo is None:
        return embeddings
    return ExampleEmbeddings(
        embeddings.phrases,
        embeddings.phrase_vectors,
        embeddings.captions,
        embeddings.caption_vectors,
        example.whole_photo,
    )


def _select_instances(node: Node, photo: int) -> Mask:
    """Return the instances of which each part holds. The likeliest need only be likely enough to show."""
    existence = node.existence[photo]
    parts = np.array([node.position[photo], *(values[photo] for values in node.attributes)])
    fits = (parts >= MIN_PART_PROBABILITY).all(axis=0)
    threshold = np.clip(existence.max(initial=0, where=fits), MIN_BOX_PROBABILITY, MIN_PART_PROBABILITY)
    mask, boxes = fits & (existence >= threshold) & (not node.absent), node.boxes[photo]
    areas = compute_area(boxes)
    is_nested = compute_intersection(boxes[:, None], boxes) > MIN_CONTAINMENT * np.minimum.outer(areas, areas)
    is_duplicate = is_nested & (compute_iou(boxes[:, None], boxes) > MIN_DUPLICATE_IOU)
    return mask & ~(is_duplicate & mask & (existence > existence[:, None])).any(axis=1)


def _prune_instances(
    graph: SceneGraph, nodes: Sequence[Node], edges: Sequence[Edge], photo: int
) -> tuple[list[Mask], list[np.ndarray]]:
    """Return the instances of each node that are arc consistent, and where each edge holds between them."""
    masks = [_select_instances(node, photo) for node in nodes]
    holds = [
        (table[photo] >= MIN_PART_PROBABILITY) & find_distinct(nodes[subject], nodes[target], photo)
        for subject, target, _, table in edges
    ]
    neighbors: list[dict[int, np.ndarray]] = [{} for _ in nodes]
    for (subject, target, _, table), pairs in zip(edges, holds, strict=True):
        for own, other, transpose in ((subject, target, np.asarray), (target, subject, np.transpose)):
            if nodes[other].absent:
                related = transpose(table[photo]) * nodes[other].evidence[photo]
                masks[own] &= compute_count_probability(related, 0, 0) >= MIN_PART_PROBABILITY
            else:
                neighbors[own][other] = neighbors[own].get(other, True) & transpose(pairs)
    previous_count = None
    while previous_count != (previous_count := sum(mask.sum() for mask in masks)):
        for mask, tables in zip(masks, neighbors, strict=True):
            # The two dogs of "a man with two dogs" are two nodes, which one instance cannot both satisfy.
            supports, required = defaultdict[str, Any](bool), defaultdict[str, int](int)
            for other, pairs in tables.items():
                node, support = graph.objects[other], pairs & masks[other]
                counts, min_count = support.sum(axis=1), min(node.min_count, MAX_RESOLVED_COUNT)
                mask &= (counts >= min_count) & (counts <= (node.max_count or np.inf))
                supports[node.name] |= support
                required[node.name] += min_count
            for name, support in supports.items():
                mask &= support.sum(axis=1) >= required[name]
    return masks, [
        pairs & masks[edge.subject][:, None] & masks[edge.object]
        for edge, pairs in zip(edges, holds, strict=True)
    ]


class _InstanceCollector:
    """Collects the matching instances of one photo. One that matches several nodes is listed once."""

    def __init__(self) -> None:
        self.objects: list[SceneObject] = []
        self.boxes: list[np.ndarray] = []
        self.probabilities: list[float] = []
        self.relationships: dict[Relationship, float] = {}

    def add_object(self, node: SceneObject, box: np.ndarray, probability: float) -> int:
        for index, other in enumerate(self.objects):
            if other.name == node.name and compute_iou(self.boxes[index], box) > SAME_OBJECT_IOU:
                attributes = tuple(dict.fromkeys(other.attributes + node.attributes))
                self.objects[index] = replace(other, attributes=attributes)
                self.probabilities[index] = max(self.probabilities[index], probability)
                return index
        self.objects.append(SceneObject(node.name, node.attributes))
        self.boxes.append(box)
        self.probabilities.append(probability)
        return len(self.objects) - 1

    def add_variant(
        self, graph: SceneGraph, nodes: Sequence[Node], edges: Sequence[Edge], photo: int
    ) -> None:
        masks, holds = _prune_instances(graph, nodes, edges, photo)
        if not all(
            mask.any() or node.absent or not node.min_count
            for node, mask in zip(graph.objects, masks, strict=True)
        ):
            return
        indices = {
            (index, row): self.add_object(
                graph.objects[index], node.boxes[photo, row], float(node.evidence[photo, row])
            )
            for index, node in enumerate(nodes)
            for row in np.flatnonzero(masks[index]).tolist()
        }
        for relationship, edge, pairs in zip(graph.relationships, edges, holds, strict=True):
            for row, column in np.argwhere(pairs).tolist():
                ends = indices[edge.subject, row], indices[edge.object, column]
                # The model swaps the ends of a passive predicate.
                subject, target = ends if edge.subject == relationship.subject else ends[::-1]
                self.relationships[Relationship(subject, relationship.predicate, target)] = float(
                    edge.table[photo, row, column]
                ) * prod(self.probabilities[end] for end in ends)


def find_matching_instances(
    model: Model, batch: GalleryBatch, graph: SceneGraph, embeddings: TextEmbeddings
) -> Iterator[PhotoGraph]:
    """Yield, for each photo of `batch`, every instance whose attributes and relationships fit `graph`."""
    variants = [variant.graph for variant in expand_alternatives(graph)]
    # A search considers a few instances of each name, and more only for a count.
    widened = [
        replace(
            variant,
            objects=tuple(replace(node, max_count=2 * MAX_RESOLVED_COUNT) for node in variant.objects),
        )
        for variant in variants
    ]
    truth = TruthModel(model.pack.potentials, batch.photos, embeddings, widened)
    collectors = [_InstanceCollector() for _ in batch.ids]
    for variant, widened_variant in zip(variants, widened, strict=True):
        factors = truth.get_factors(widened_variant)
        for photo, collector in enumerate(collectors):
            collector.add_variant(variant, *factors, photo)
    for photo_id, (width, height), collector in zip(batch.ids, batch.sizes.tolist(), collectors, strict=True):
        yield PhotoGraph(
            batch.directory / photo_id,
            width,
            height,
            SceneGraph(tuple(collector.objects), tuple(collector.relationships)),
            tuple(_scale_box(box, (width, height)) for box in collector.boxes),
            tuple(collector.probabilities),
            tuple(collector.relationships.values()),
        )
