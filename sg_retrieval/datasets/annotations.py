"""The form of a dataset that the workflow's jobs read: graphs, boxes and splits, without paths."""

import hashlib
import json
import shutil
from collections import Counter
from dataclasses import astuple, dataclass, fields
from functools import cache
from typing import Any

import h5py
import numpy as np

from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.core.hashing import compute_digest
from sg_retrieval.datasets.records import Dataset, Vocabulary
from sg_retrieval.datasets.splits import TRAIN, Splits

MIN_BOX_SIDE = 1e-3
MIN_RELATIONSHIP_EXAMPLES = 2
GRAPH_BATCH_SIZE = 1000


@cache
def _list_defaults(record_type: type) -> list[tuple[str, Any]]:
    return [(field.name, field.default) for field in fields(record_type)]


def _encode_fields(record: Any) -> dict[str, Any]:
    defaults = _list_defaults(record.__class__)
    return {name: value for name, default in defaults if (value := getattr(record, name)) != default}


def _decode_fields(values: dict[str, Any]) -> SceneGraph | SceneObject | Relationship:
    record_type: Any = (
        SceneGraph if "objects" in values else SceneObject if "name" in values else Relationship
    )
    return record_type(
        **{key: tuple(value) if type(value) is list else value for key, value in values.items()}
    )


def serialize_graph(graph: SceneGraph) -> str:
    """Return `graph` as JSON for the cache, with every field that differs from its default."""
    return json.dumps(graph, default=_encode_fields)


def deserialize_graph(text: str) -> SceneGraph:
    """Invert `serialize_graph`, without validation. `core.graph_json` reads users' graphs."""
    return json.loads(text, object_hook=_decode_fields)


@dataclass(frozen=True, eq=False)
class Annotations:
    ids: tuple[str, ...]
    graphs: tuple[SceneGraph, ...]
    boxes: tuple[Boxes, ...]
    """As fractions of each photo's width and height."""
    splits: Splits
    vocabulary: Vocabulary
    """The labels that every fold can model, so that a query has the same terms in every photo."""
    photos_without_relationship_labels: frozenset[int] = frozenset()
    exhaustive_names: tuple[str, ...] = ()
    """The object names of which every instance in every photo is annotated."""

    def has_relationship_labels(self, photo_index: int) -> bool:
        """Return whether a photo was annotated for relationships, so that it gives negative examples."""
        return photo_index not in self.photos_without_relationship_labels

    def get_scenes(self, fold: int, *roles: int) -> list[tuple[SceneGraph, Boxes]]:
        """Return the graph and the boxes of each photo that has one of `roles` in `fold`."""
        indices = self.splits.get_photo_indices(fold, *roles)
        return [(self.graphs[index], self.boxes[index]) for index in indices]

    def save(self, path: store.PathLike) -> str:
        """Write the annotations, and return a digest of their content."""
        values = {
            "ids": self.ids,
            "boxes": np.concatenate(self.boxes),
            "object_counts": np.array([len(graph.objects) for graph in self.graphs], np.int32),
            "roles": self.splits.roles,
            "vocabulary": json.dumps(astuple(self.vocabulary)),
            "photos_without_relationship_labels": np.array(
                sorted(self.photos_without_relationship_labels), int
            ),
            "exhaustive_names": self.exhaustive_names,
        }
        digests = [
            hashlib.sha256(value.tobytes()).hexdigest() if isinstance(value, np.ndarray) else value
            for value in values.values()
        ]
        with store.create_hdf5(path, "annotations") as file:
            store.write_group(file, values)
            graphs = file.create_dataset("graphs", len(self.graphs), h5py.string_dtype())
            for start in range(0, len(self.graphs), GRAPH_BATCH_SIZE):
                batch = slice(start, start + GRAPH_BATCH_SIZE)
                graphs[batch] = texts = list(map(serialize_graph, self.graphs[batch]))
                digests.append(compute_digest(texts))
        return compute_digest(digests)

    @classmethod
    def load(cls, path: store.PathLike) -> Annotations:
        """Load every graph, which takes gigabytes for Visual Genome. `annotation_reader` loads fewer."""
        stored = store.read_hdf5(path, "annotations")
        graphs = tuple(map(deserialize_graph, stored["graphs"]))
        boxes = np.split(stored["boxes"], stored["object_counts"].cumsum()[:-1])
        return cls(
            stored["ids"],
            graphs,
            tuple(boxes),
            Splits(stored["roles"]),
            Vocabulary(*map(tuple, json.loads(stored["vocabulary"]))),
            frozenset(stored["photos_without_relationship_labels"].tolist()),
            stored["exhaustive_names"],
        )


def select_trainable_labels(vocabulary: Vocabulary, graphs: list[SceneGraph]) -> Vocabulary:
    objects = [scene_object for graph in graphs for scene_object in graph.objects]
    names = {scene_object.name for scene_object in objects}
    attributes = {attribute for scene_object in objects for attribute in scene_object.attributes}
    counts = Counter(relationship.predicate for graph in graphs for relationship in graph.relationships)
    return Vocabulary(
        tuple(label for label in vocabulary.objects if label in names),
        tuple(label for label in vocabulary.attributes if label in attributes),
        tuple(label for label in vocabulary.predicates if counts[label] >= MIN_RELATIONSHIP_EXAMPLES),
    )


def build_annotations(dataset: Dataset, splits: Splits) -> Annotations:
    photos, vocabulary = dataset.photos, dataset.vocabulary
    graphs = tuple(photo.graph for photo in photos)
    for fold in range(splits.folds):
        training_graphs = [graphs[index] for index in splits.get_photo_indices(fold, TRAIN)]
        vocabulary = select_trainable_labels(vocabulary, training_graphs)
    lower_bounds = np.array([0, 0, MIN_BOX_SIDE, MIN_BOX_SIDE], np.float32)
    boxes = tuple(
        np.maximum(photo.boxes / np.array([photo.width, photo.height] * 2, np.float32), lower_bounds)
        for photo in photos
    )
    return Annotations(
        tuple(photo.id for photo in photos),
        graphs,
        boxes,
        splits,
        vocabulary,
        frozenset(index for index, photo in enumerate(photos) if not photo.has_relationship_labels),
        dataset.exhaustive_names,
    )


def store_annotations(source: str, output: str) -> None:
    """Copy the file that `Annotations.save` wrote while the workflow was planned."""
    with store.write_atomically(output) as temporary_path:
        shutil.copyfile(source, temporary_path)
