"""What both model families offer to evaluation: a model bound to some photos."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float32, Float64

from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import Candidates, Query

GRAPH_BATCH_SIZE = 100


class Problem(NamedTuple):
    """One graph against some photos, as a solver takes it."""

    query: Query
    candidates: Candidates
    photo_scores: Float64[np.ndarray, " photos"]
    """What each photo scores whatever its grounding."""
    objects: list[int]
    """The graph's object that each node stands for. A closed vocabulary omits some."""


class Scorer(Protocol):
    def build_problems(self, graphs: Sequence[SceneGraph]) -> Iterator[Problem]:
        """Yield each graph's CRF. Graphs come in batches, so that their words are scored in one product."""

    def score_names(self, names: Sequence[str]) -> Candidates:
        """Return every box, with one term for each of `names`, which are in the vocabulary."""

    def score_photos(self, graphs: Sequence[SceneGraph], inference: Inference) -> list[np.ndarray]:
        """Return, for each graph, the score by which photos are ranked."""
        # Importing the compiled solvers takes longer than a short query does.
        from sg_retrieval.inference.solve import solve

        problems = self.build_problems(graphs)
        return [
            solve(query, candidates, inference).scores + offsets for query, candidates, offsets, _ in problems
        ]


def build_candidates(offsets: np.ndarray, boxes: np.ndarray, term_scores: np.ndarray) -> Candidates:
    return Candidates(offsets, boxes, term_scores, np.maximum.reduceat(term_scores, offsets[:-1], axis=1))


def compute_offsets(groups: Sequence[Sequence | np.ndarray], dtype: type = np.int64) -> np.ndarray:
    return np.cumsum([0, *map(len, groups)], dtype=dtype)


def get_edges(graph: SceneGraph) -> np.ndarray:
    return np.array([(edge.subject, edge.object) for edge in graph.relationships], np.int32).reshape(-1, 2)


def score_graphs(
    scorer: Scorer, graphs: Sequence[SceneGraph], inference: Inference, threads: int = 1
) -> Float32[np.ndarray, "graphs photos"]:
    # Threads divide the graphs and not the photos, so that scoring the words is parallel too.
    with ThreadPoolExecutor(threads) as pool:
        batches = batched(graphs, GRAPH_BATCH_SIZE, strict=False)
        parts = pool.map(lambda batch: scorer.score_photos(batch, inference), batches)
        return np.array([row for part in parts for row in part], np.float32)
