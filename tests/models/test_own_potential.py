"""The contract between the workflow and the file of `pairwise_potential`."""

import numpy as np
import pytest

from sg_retrieval.config.load import load_settings
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.datasets.annotations import Annotations
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.datasets.splits import TRAIN, Splits
from sg_retrieval.models.own_potential import fit_own_potential, load_parameters
from tests.workflows import ROOT

TORCH_SOURCE = """
import torch

def fit_parameters(scenes, seed):
    return {"on/off": torch.tensor([1.0, 2.0]), "seed": seed}

def score_pairs(parameters, triplet, subjects, objects):
    offsets = torch.from_numpy(subjects - objects)[:, :2]
    return torch.nn.functional.logsigmoid(offsets @ torch.from_numpy(parameters["on/off"]))
"""


@pytest.fixture
def fit_source(tmp_path):
    graph = SceneGraph((SceneObject("cup"), SceneObject("table")), (Relationship(0, "on", 1),))
    boxes, splits = np.array([[0, 0, 1, 1], [0, 1, 1, 1]], np.float32), Splits(np.array([[TRAIN]]))
    vocabulary = Vocabulary(("cup", "table"), (), ("on",))
    Annotations(("a",), (graph,), (boxes,), splits, vocabulary).save(tmp_path / "annotations")

    def fit_parameters(source, encoding="utf-8"):
        (tmp_path / "source").write_text(source, encoding, newline="\r\n")
        fit_own_potential(str(tmp_path / "source"), tmp_path / "annotations", 0, 7, tmp_path / "output")
        return load_parameters(tmp_path / "output")

    return fit_parameters


def test_pytorch_file_with_byte_order_mark_is_fitted_and_stored(fit_source):
    parameters = fit_source(TORCH_SOURCE, "utf-8-sig")
    assert {name: value.tolist() for name, value in parameters.items()} == {"on/off": [1, 2], "seed": 7}


@pytest.mark.parametrize(
    ("parameters", "scores", "expected_message"),
    [
        ("None", "0", "returned NoneType. Expected a dict"),
        ("{'model': object()}", "0", "'model' with dtype object"),
        ("{('a', 'b'): 1}", "0", "Keys must be strings"),
        ("{}", "subjects[:, 2]", r"for \('cup', 'on', 'table'\), returned 1. Expected log probabilities"),
    ],
)
def test_invalid_results_are_refused_when_fitting(fit_source, parameters, scores, expected_message):
    with pytest.raises(InputError, match=expected_message):
        fit_source(
            f"def fit_parameters(scenes, seed): return {parameters}\n"
            f"def score_pairs(parameters, triplet, subjects, objects): return {scores}"
        )


def test_open_vocabulary_refuses_own_potential():
    with pytest.raises(InputError, match="pairwise_potential needs preset classic or paper"):
        load_settings(ROOT / "config", {"preset": "modern", "pairwise_potential": "mine.py"})
