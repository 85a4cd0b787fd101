"""The choice of MAP solver and its limits."""

from pydantic import BaseModel, ConfigDict, PositiveInt

from sg_retrieval.inference.solvers import SolverName


class Inference(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    solver: SolverName = "beam"
    beam_width: PositiveInt = 5
    """Number of partial groundings that `beam` keeps."""
    iterations: PositiveInt = 30
    """Maximum number of message-passing iterations for `max_product` and `dual`."""
    budget: PositiveInt = 50_000_000
    """Number of pairwise scores that `exact` may read per photo before it returns its best grounding."""
