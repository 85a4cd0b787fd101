"""A pairwise potential from the user's own Python file, in place of the closed vocabulary's mixtures."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.datasets.annotations import Annotations
from sg_retrieval.datasets.query_set import restrict_query
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.datasets.splits import TRAIN, VALIDATION
from sg_retrieval.features.regions import Regions
from sg_retrieval.inference.factors.function import compute_function_table, pack_functions
from sg_retrieval.inference.problem import FUNCTION, Candidates
from sg_retrieval.models.loading import ClosedVocabularyModel
from sg_retrieval.models.scorer import Problem, Scorer

SIGNATURES = {
    "fit_parameters": "fit_parameters(scenes, seed)",
    "score_pairs": "score_pairs(parameters, triplet, subjects, objects)",
}
PARAMETERS_KIND = "pairwise potential"

type Parameters = dict[str, np.ndarray]


def copy_source(path: str, digest: str, output: str) -> None:
    """Later stages read this copy, so that a finished run is unaffected by edits to the file at `path`."""
    source = Path(path).read_bytes()
    if hashlib.sha256(source).hexdigest() != digest:
        raise InputError(f"{path} changed while the workflow ran. Run it again.")
    with store.write_atomically(output) as temporary_path:
        temporary_path.write_bytes(source)


@cache
def _execute_source(source: bytes, path: str) -> ModuleType:
    module = ModuleType(f"pairwise_potential_{hashlib.sha256(source).hexdigest()[:16]}")
    # Dataclasses look up their module by name.
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), vars(module))
    for name, signature in SIGNATURES.items():
        if not callable(getattr(module, name, None)):
            raise InputError(f"The file of pairwise_potential must define {signature}.")
    return module


def load_module(path: str) -> ModuleType:
    return _execute_source(Path(path).read_bytes(), path)


def save_parameters(path: str, parameters: Mapping[str, ArrayLike]) -> None:
    if not isinstance(parameters, Mapping):
        raise InputError(f"fit_parameters returned {type(parameters).__name__}. Expected a dict of arrays.")
    arrays = {name: np.asarray(value) for name, value in parameters.items()}
    for name, array in arrays.items():
        if not isinstance(name, str) or array.dtype.kind not in "biuf":
            raise InputError(
                f"fit_parameters returned the key {name!r} with dtype {array.dtype}. Keys must be strings, "
                "and values must be numeric arrays."
            )
    # Arrays are stored by index, because a label in a name can contain HDF5's path separator.
    indexed = {str(index): array for index, array in enumerate(arrays.values())}
    store.write_hdf5(path, PARAMETERS_KIND, names=tuple(arrays), arrays=indexed)


def load_parameters(path: str) -> Parameters:
    stored = store.read_hdf5(path, PARAMETERS_KIND)
    return {name: np.asarray(stored["arrays"][str(index)]) for index, name in enumerate(stored["names"])}


@dataclass(frozen=True, slots=True, eq=False)
class TripletFunction:
    """The `EdgeFunction` of one relationship."""

    module: ModuleType
    parameters: Parameters
    triplet: tuple[str, str, str]

    def __call__(self, subjects: Boxes, objects: Boxes) -> ArrayLike:
        return self.module.score_pairs(self.parameters, self.triplet, subjects, objects)

    def __repr__(self) -> str:
        return f"score_pairs of pairwise_potential, for {self.triplet},"


def fit_own_potential(source: str, annotations: str, fold: int, seed: int, output: str) -> None:
    dataset, module = Annotations.load(annotations), load_module(source)
    scenes = dataset.get_scenes(fold, TRAIN, VALIDATION)
    save_parameters(output, module.fit_parameters(scenes, seed))
    # One call reports a faulty score_pairs now, and not after all features are extracted.
    for graph, boxes in scenes:
        scored_graph = restrict_query(graph, dataset.vocabulary).graph
        if scored_graph.relationships:
            triplet = scored_graph.get_triplet(scored_graph.relationships[0])
            compute_function_table(TripletFunction(module, load_parameters(output), triplet), boxes, boxes)
            return


@dataclass(frozen=True, eq=False)
class OwnPotentialScorer(Scorer):
    """Replaces the edge scores in the problems of `scorer`, and keeps the rest."""

    scorer: Scorer
    vocabulary: Vocabulary
    module: ModuleType
    parameters: Parameters

    def build_problems(self, graphs: Sequence[SceneGraph]) -> Iterator[Problem]:
        for graph, problem in zip(graphs, self.scorer.build_problems(graphs), strict=True):
            scored_graph = restrict_query(graph, self.vocabulary).graph
            triplets = map(scored_graph.get_triplet, scored_graph.relationships)
            functions = [TripletFunction(self.module, self.parameters, triplet) for triplet in triplets]
            query = problem.query._replace(edge_form=FUNCTION, edge_parameters=pack_functions(functions))
            # The photo scores put the folds on one scale, and must have no term for the replaced mixtures.
            (unary_problem,) = self.scorer.build_problems([replace(scored_graph, relationships=())])
            yield problem._replace(query=query, photo_scores=unary_problem.photo_scores)

    def score_names(self, names: Sequence[str]) -> Candidates:
        return self.scorer.score_names(names)


@dataclass(frozen=True, slots=True)
class OwnPotentialModel(ClosedVocabularyModel):
    source: str
    parameters: str

    def create_scorer(self, photos: Iterable[Regions], device: str) -> Scorer:
        return OwnPotentialScorer(
            super().create_scorer(photos, device),
            self.load_vocabulary(),
            load_module(self.source),
            load_parameters(self.parameters),
        )
