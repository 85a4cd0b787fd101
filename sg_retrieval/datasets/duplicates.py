"""Merging of the several boxes that annotators drew around one object."""

from dataclasses import replace

import numpy as np

from sg_retrieval.core.boxes import compute_iou_matrix
from sg_retrieval.core.graph import Relationship, SceneGraph
from sg_retrieval.core.graph_json import deduplicate_graph
from sg_retrieval.datasets.records import AnnotatedPhoto, Diagnostics

MIN_DUPLICATE_IOU = 0.5
"""Above this IoU a box counts as locating an object, so two such boxes of one name cannot be told apart."""


def _group_duplicates(photo: AnnotatedPhoto) -> list[list[int]]:
    """Return groups of object indices. Each member overlaps the group's first, which prevents chains."""
    names = np.array([scene_object.name for scene_object in photo.graph.objects])
    is_duplicate = (names == names[:, None]) & (
        compute_iou_matrix(photo.boxes, photo.boxes) > MIN_DUPLICATE_IOU
    )
    # A relationship, as in "man behind man", shows that there are two objects.
    related = {frozenset((edge.subject, edge.object)) for edge in photo.graph.relationships}
    groups = {index: [index] for index in range(len(names))}
    for index, first in np.argwhere(np.tril(is_duplicate, -1)).tolist():
        if {index, first} <= groups.keys() and related.isdisjoint(
            frozenset((index, member)) for member in groups[first]
        ):
            groups[first] += groups.pop(index)
    return list(groups.values())


def merge_duplicate_boxes(photo: AnnotatedPhoto, diagnostics: Diagnostics) -> AnnotatedPhoto:
    """Replace each group of duplicates by one object with their mean box, attributes and relationships."""
    groups, graph = _group_duplicates(photo), photo.graph
    if len(groups) == len(graph.objects):
        return photo
    objects = []
    for group in groups:
        attributes = tuple(attribute for index in group for attribute in graph.objects[index].attributes)
        objects.append(replace(graph.objects[group[0]], attributes=attributes))
        if len(group) > 1:
            location = f"{photo.path}: {objects[-1].name} ({len(group)} boxes)"
            diagnostics.record_repair("boxes around one object merged", location)
    new_indices = {index: new_index for new_index, group in enumerate(groups) for index in group}
    relationships = tuple(
        Relationship(new_indices[edge.subject], edge.predicate, new_indices[edge.object])
        for edge in graph.relationships
    )
    return replace(
        photo,
        graph=deduplicate_graph(SceneGraph(tuple(objects), relationships), lambda kind, detail: None),
        boxes=np.array([photo.boxes[group].mean(axis=0) for group in groups]),
    )
