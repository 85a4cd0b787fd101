"""Solve a grounding problem with toulbar2, a general exact solver for cost function networks."""

from collections.abc import Callable

import numpy as np
import pytoulbar2

from sg_retrieval.inference.factors.dense import PhotoFactors
from sg_retrieval.inference.problem import Candidates, Query

DECIMALS = 6
# toulbar2's costs are integers, so larger costs, including infinite ones, are clipped to this value.
MAX_COST = 1000.0


def solve_with_toulbar2(
    query: Query, candidates: Candidates, photo: int, clock: Callable[[], float]
) -> tuple[float, float]:
    """Return the optimum and the search time in seconds, which excludes building and loading the tables."""
    factors = PhotoFactors(query, candidates, photo)
    network = pytoulbar2.CFN(resolution=DECIMALS)
    node_count, state_count = factors.unary.shape
    network.AddVariables(node_count, "node", 0, state_count - 1)
    network.AddFunctions(np.arange(node_count), np.minimum(-factors.unary, MAX_COST))
    if tables := factors.compute_pair_tables():
        network.AddFunctions(np.array([*tables]), np.minimum(-np.array([*tables.values()]), MAX_COST))
    start_time = clock()
    _, cost, _ = network.Solve()
    return -cost, clock() - start_time
