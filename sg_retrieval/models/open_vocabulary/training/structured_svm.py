"""A structured SVM, trained with cutting planes in the 1-slack form (Joachims, Finley and Yu, 2009)."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize

TOLERANCE = 1e-4
MAX_PLANES = 200


def _solve_master(planes: np.ndarray, margins: np.ndarray, cost: float, lower: np.ndarray) -> np.ndarray:
    """Minimise |w|² / 2 + cost · slack, where planes · w + slack ≥ margins. Returns w, then the slack."""
    rows = np.column_stack([planes, np.ones(len(planes))])
    return minimize(
        lambda x: (x[:-1] @ x[:-1] / (2 * cost) + x[-1], np.append(x[:-1] / cost, 1)),
        np.append(np.zeros(planes.shape[1]), max(margins.max(), 0)),
        jac=True,
        method="SLSQP",
        bounds=[(low, None) for low in (*lower, 0)],
        constraints={"type": "ineq", "fun": lambda x: rows @ x - margins, "jac": lambda _: rows},
        options={"ftol": 1e-10, "maxiter": 500},
    ).x


def fit_structured_svm(
    advantages: Sequence[Float[np.ndarray, "negatives features"]],
    prior: Float[np.ndarray, " features"],
    margin: float,
    cost: float,
) -> Float[np.ndarray, " features"]:
    """Weights near `prior`, none negative, under which each example beats its best negative by `margin`.

    An example's advantages are its true answer's features minus those of each negative. Each weight moves in
    proportion to its prior, so one that starts at 0 stays there.
    """
    scaled = [rows * prior for rows in advantages if len(rows)]
    change, slack = np.zeros(len(prior)), 0.0
    planes, margins = [], []
    for _ in range(MAX_PLANES if scaled else 0):
        worst = np.array([rows[(rows @ (1 + change)).argmin()] for rows in scaled])
        violated = worst[worst @ (1 + change) < margin]
        planes.append(violated.sum(axis=0) / len(scaled))
        margins.append(margin * len(violated) / len(scaled) - planes[-1].sum())
        if margins[-1] - planes[-1] @ change <= slack + TOLERANCE:
            break
        *moved, slack = _solve_master(np.array(planes), np.array(margins), cost, np.full(len(prior), -1.0))
        change = np.array(moved)
    return prior * np.maximum(1 + change, 0)
