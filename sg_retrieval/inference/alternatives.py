"""Alternative groundings in one photo: M-best, diverse M-best and approximate samples.

Each function solves the photo repeatedly with modified node scores, using the solver in `options`. All take
`query`, `candidates`, the index `photo` into `candidates`, and `count`, the number of groundings to return.
"""

import heapq
import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float64, Int32

from sg_retrieval.inference.factors.dense import PhotoFactors
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import Candidates, Query
from sg_retrieval.inference.solve import solve

EXACT = Inference(solver="exact")


class Alternatives(NamedTuple):
    """One grounding per row. There are fewer than `count` rows if the photo has no more groundings."""

    scores: Float64[np.ndarray, " rows"]
    """The scores in the original problem, without noise or penalties."""
    boxes: Int32[np.ndarray, "rows nodes"]
    optimal: bool
    """Whether every subproblem was solved to optimality."""


class _Solution(NamedTuple):
    score: float
    boxes: Int32[np.ndarray, " nodes"]


class _PerturbedSolver:
    """Solves one photo with offsets added to its node scores, and tracks whether every solve was optimal."""

    def __init__(self, query: Query, candidates: Candidates, photo: int, options: Inference) -> None:
        self.factors, self._options, self._optimal = PhotoFactors(query, candidates, photo), options, True
        self.nodes, self.shape = np.arange(len(self.factors.unary)), self.factors.unary.shape

    def find_solution(self, offsets: Float64[np.ndarray, "nodes states"]) -> _Solution | None:
        """Return the best grounding with `offsets` added, or None. Its score excludes `offsets`."""
        result = solve(*self.factors.build_problem(self.factors.unary + offsets), self._options)
        self._optimal &= bool(result.optimal[0])
        score, boxes = result.scores[0], result.boxes[0]
        return _Solution(score - offsets[self.nodes, boxes].sum(), boxes) if score > -np.inf else None

    def build_alternatives(self, solutions: list[_Solution]) -> Alternatives:
        scores = np.array([solution.score for solution in solutions])
        boxes = np.array([solution.boxes for solution in solutions], np.int32)
        return Alternatives(scores, boxes.reshape(len(solutions), len(self.nodes)), self._optimal)


def m_best(
    query: Query, candidates: Candidates, photo: int, count: int, options: Inference = EXACT
) -> Alternatives:
    """Return the `count` highest-scoring groundings in `photo`, in descending order (Lawler's method)."""
    solver = _PerturbedSolver(query, candidates, photo, options)
    solutions: list[_Solution] = []
    heap: list[tuple[float, int, _Solution, np.ndarray, int]] = []
    tie_breakers = itertools.count()

    def push_subproblem(constraints: np.ndarray, first_free_node: int) -> None:
        if solution := solver.find_solution(constraints):
            heapq.heappush(
                heap, (-solution.score, next(tie_breakers), solution, constraints, first_free_node)
            )

    push_subproblem(np.zeros(solver.shape), 0)
    while heap and len(solutions) < count:
        _, _, solution, constraints, first_free_node = heapq.heappop(heap)
        solutions.append(solution)
        if len(solutions) == count:
            break
        # Partition the subproblem's other groundings by the first node at which they differ from `solution`.
        for node in solver.nodes[first_free_node:]:
            child_constraints = constraints.copy()
            child_constraints[node, solution.boxes[node]] = -np.inf
            push_subproblem(child_constraints, node)
            constraints[node] = -np.inf
            constraints[node, solution.boxes[node]] = 0
    return solver.build_alternatives(solutions)


def diverse_m_best(
    query: Query,
    candidates: Candidates,
    photo: int,
    count: int,
    penalty: float = 2.0,
    options: Inference = EXACT,
) -> Alternatives:
    """Return `count` groundings in `photo`, each penalized for overlapping the earlier ones (DivMBest).

    For each earlier grounding, a node loses `penalty` times the IoU of its box with its earlier box, or the
    whole `penalty` if it is MISSING in both. A grounding repeats if it is still the best after its penalty.
    """
    if not 0 <= penalty < np.inf:
        raise ValueError(f"penalty must be finite and at least 0, got {penalty}.")
    solver = _PerturbedSolver(query, candidates, photo, options)
    similarity, offsets = solver.factors.compute_overlaps(), np.zeros(solver.shape)
    similarity[-1, -1] = 1
    solutions: list[_Solution] = []
    while len(solutions) < count and (solution := solver.find_solution(offsets)):
        solutions.append(solution)
        offsets -= penalty * similarity[solution.boxes]
    return solver.build_alternatives(solutions)


def approximate_samples(
    query: Query,
    candidates: Candidates,
    photo: int,
    count: int,
    rng: np.random.Generator,
    options: Inference = EXACT,
) -> Alternatives:
    """Sample `count` groundings in `photo`, approximately in proportion to exp(score), by perturb-and-MAP.

    Gumbel noise from `rng` perturbs only the node scores, so the distribution is exact only for a query with
    no edges and no exclusive nodes.
    """
    solver = _PerturbedSolver(query, candidates, photo, options)
    samples = (solver.find_solution(rng.gumbel(size=solver.shape)) for _ in range(count))
    return solver.build_alternatives([sample for sample in samples if sample])
