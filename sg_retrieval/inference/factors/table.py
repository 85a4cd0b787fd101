"""The TABLE edge form: a stored score for each pair of one photo's boxes.

A parameter row is a header followed by the table, with one row per subject. Each box carries its index in the
table as a fifth field, because solvers reorder boxes.
"""

import numpy as np
from jaxtyping import Float, Float32

from sg_retrieval.core.jit import kernel

UPPER_BOUND, BOX_COUNT, HEADER_SIZE = range(3)
INDEX_FIELD = 4


def pack_table(scores: Float[np.ndarray, "boxes boxes"]) -> Float32[np.ndarray, " parameters"]:
    """Return one row of `Query.edge_parameters`, for finite `scores` of at least one box."""
    return np.concatenate([[scores.max(), len(scores)], scores.ravel()], dtype=np.float32)


def append_index_field(boxes: Float[np.ndarray, "boxes fields"]) -> Float32[np.ndarray, "boxes 5"]:
    return np.column_stack([boxes[:, :INDEX_FIELD], np.arange(len(boxes))]).astype(np.float32)


@kernel
def add_table_scores(
    parameters: np.ndarray,
    fixed_box: np.ndarray,
    fixed_is_subject: bool,
    columns: np.ndarray,
    count: int,
    totals: np.ndarray,
) -> None:
    """Implement `pairwise.add_edge_scores` for one row of table `parameters`."""
    box_count = int(parameters[BOX_COUNT])
    fixed_stride, stride = (box_count, 1) if fixed_is_subject else (1, box_count)
    # Indices are clamped, because `count` can include padding columns with arbitrary fields.
    start = HEADER_SIZE + fixed_stride * min(max(int(fixed_box[INDEX_FIELD]), 0), box_count - 1)
    for column in range(count):
        index = min(max(int(columns[INDEX_FIELD, column]), 0), box_count - 1)
        totals[column] += parameters[start + stride * index]
