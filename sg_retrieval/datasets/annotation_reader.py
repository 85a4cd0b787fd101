"""Access to single photos of stored annotations, for jobs whose memory must not grow with the dataset."""

import json
from collections.abc import Iterable, Iterator

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.datasets.annotations import Annotations, deserialize_graph
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.datasets.splits import Splits

type Scene = tuple[SceneGraph, Boxes]


class AnnotationReader:
    """Reads the file that `Annotations.save` wrote. Graphs and boxes stay on disk until requested."""

    def __init__(self, path: store.PathLike) -> None:
        self._path = path
        with store.open_hdf5(path, "annotations") as file:
            self._box_offsets = np.append(0, file["object_counts"][()].cumsum())
            self.splits = Splits(file["roles"][()])
            self.vocabulary = Vocabulary(*map(tuple, json.loads(file["vocabulary"][()])))
            self.exhaustive_names: tuple[str, ...] = store.read_node(file["exhaustive_names"])
            self.is_exhaustive = bool(self.exhaustive_names)
            self.photo_count = len(file["graphs"])
            self.has_relationship_labels = np.ones(self.photo_count, bool)
            self.has_relationship_labels[file["photos_without_relationship_labels"][()]] = False

    def read_ids(self) -> tuple[str, ...]:
        with store.open_hdf5(self._path, "annotations") as file:
            return store.read_node(file["ids"])

    def iterate_scenes(self, photo_indices: Iterable[int]) -> Iterator[Scene]:
        with store.open_hdf5(self._path, "annotations") as file:
            graphs, boxes = file["graphs"], file["boxes"]
            for index in photo_indices:
                start, stop = self._box_offsets[index : index + 2]
                yield deserialize_graph(graphs[index]), boxes[start:stop]


def load_gallery(path: store.PathLike) -> Annotations:
    """Return the annotations of the test photos alone, so that photo i is photo i of the gallery."""
    reader = AnnotationReader(path)
    gallery, ids = reader.splits.gallery, reader.read_ids()
    graphs, boxes = zip(*reader.iterate_scenes(gallery), strict=True)
    return Annotations(
        tuple(ids[index] for index in gallery),
        graphs,
        boxes,
        Splits(reader.splits.roles[:, gallery]),
        reader.vocabulary,
        frozenset(np.flatnonzero(~reader.has_relationship_labels[gallery]).tolist()),
        reader.exhaustive_names,
    )
