"""The registry of MAP solvers. A solver's module is imported and compiled only when it is used.

Each module defines `create_workspace(query, capacity, field_count, options)`, which allocates one thread's
buffers, and `search_photos(batch, workspace)`, which fills `batch.results`.
"""

from typing import Literal

MODULES = {
    "beam": "sg_retrieval.inference.solvers.beam",
    "max_product": "sg_retrieval.inference.solvers.message_passing",
    "exact": "sg_retrieval.inference.solvers.exact",
    "dual": "sg_retrieval.inference.solvers.message_passing",
}

SolverName = Literal[*MODULES]  # type: ignore[valid-type]
