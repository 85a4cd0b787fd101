import numpy as np
import pytest

from sg_retrieval.core import store
from sg_retrieval.datasets.annotations import Annotations
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.datasets.splits import TEST, Splits


@pytest.fixture
def create_gallery():
    """Return a function that makes a dataset of test photos, in one fold, from their graphs."""

    def create_annotations(graphs):
        ids, splits = tuple(map(str, range(len(graphs)))), Splits(np.full((1, len(graphs)), TEST))
        boxes = tuple(np.full((len(graph.objects), 4), 0.25) for graph in graphs)
        return Annotations(ids, tuple(graphs), boxes, splits, Vocabulary((), (), ()))

    return create_annotations


@pytest.fixture
def write_hdf5(tmp_path):
    """Return a function that stores values in a new file of some kind, and returns its path."""

    def write_values(kind, **values):
        path = str(tmp_path / f"{len(list(tmp_path.iterdir()))}.h5")
        store.write_hdf5(path, kind, **values)
        return path

    return write_values
