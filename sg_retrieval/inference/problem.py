"""The input and output arrays of inference, and their validation.

A grounding assigns each node of a query to one box of a photo, or to MISSING. Its score is the sum of the
node scores and the edge scores, and higher is better. Two nodes of one group are *exclusive*: a grounding in
which their boxes *conflict* (have an IoU above `max_overlap`) is infeasible.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Float64, Int32, Int64
from numpy.typing import ArrayLike, DTypeLike

MISSING = -1

# Values of `Query.edge_form`. Each has a module of its name in `factors`.
MIXTURE = 0
NETWORK = 1
TABLE = 2
FUNCTION = 3

TOLERANCE = 1e-4
"""Scores are sums of float32 terms, so two orders of summation can differ by about this much."""


class Candidates(NamedTuple):
    """The concatenated candidate boxes of several photos, and their unary terms."""

    offsets: Int64[np.ndarray, " photos+1"]
    """The boxes of photo p are `boxes[offsets[p] : offsets[p + 1]]`."""
    boxes: Float32[np.ndarray, "boxes fields"]
    """x, y, width and height (both positive), then any further fields that the edge form reads."""
    term_scores: Float32[np.ndarray, "terms boxes"]
    """Finite log potentials, such as log P(dog | box)."""
    term_peaks: Float32[np.ndarray, "terms photos"]
    """The maximum of `term_scores` in each photo."""


class Query(NamedTuple):
    """The structure and the edge parameters of a CRF."""

    node_offsets: Int32[np.ndarray, " nodes+1"]
    node_terms: Int32[np.ndarray, " entries"]
    """Node n scores a box by the sum of the terms `node_terms[node_offsets[n] : node_offsets[n + 1]]`."""
    node_missing: Float32[np.ndarray, " nodes"]
    """The score of assigning each node to MISSING. -inf forbids it."""
    node_groups: Int32[np.ndarray, " nodes"]
    """Two nodes of one group cannot take boxes whose IoU exceeds `max_overlap`."""
    max_overlap: float
    """1 allows nodes to share a box."""
    edges: Int32[np.ndarray, "edges 2"]
    """Subject node and object node, which must differ. A pair may have several edges, in either direction."""
    edge_form: int
    """MIXTURE, NETWORK, TABLE or FUNCTION."""
    edge_parameters: Float32[np.ndarray, "edges parameters"]
    """Rows from `pack_mixture`, `pack_networks`, `pack_table` or `pack_functions`."""
    edge_missing: Float32[np.ndarray, " edges"]
    """The finite score of each edge when either endpoint is MISSING."""


class Groundings(NamedTuple):
    """One grounding per photo. If none was found, the score is -inf and every box is MISSING."""

    scores: Float64[np.ndarray, " photos"]
    boxes: Int32[np.ndarray, "photos nodes"]
    """The index of each node's box within its photo, or MISSING."""
    bounds: Float64[np.ndarray, " photos"]
    """An upper bound on the score of every grounding in the photo."""
    optimal: Bool[np.ndarray, " photos"]
    """Whether the score is within TOLERANCE of the bound."""


def allocate_groundings(photo_count: int, node_count: int) -> Groundings:
    """Return `Groundings` with no grounding and no finite bound for any photo."""
    return Groundings(
        scores=np.full(photo_count, -np.inf),
        boxes=np.full((photo_count, node_count), MISSING, np.int32),
        bounds=np.full(photo_count, np.inf),
        optimal=np.zeros(photo_count, bool),
    )


def compute_exclusion_matrix(query: Query) -> Bool[np.ndarray, "nodes nodes"]:
    """Return whether each two different nodes of `query` are exclusive."""
    same_group = query.node_groups[:, None] == query.node_groups
    return same_group & ~np.eye(len(same_group), dtype=bool) & (query.max_overlap < 1)


def _convert_array(values: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    # Numba compiles separately for read-only arrays, such as memory maps, so all arrays are made read-only.
    view = np.ascontiguousarray(values, dtype).view()
    view.flags.writeable = False
    return view


def _are_in_range(indices: np.ndarray, count: int) -> bool:
    return indices.size == 0 or (indices.min() >= 0 and indices.max() < count)


def _are_valid_offsets(offsets: np.ndarray, total: int) -> bool:
    return _are_in_range(offsets, total + 1) and bool((np.diff(offsets) >= 0).all())


def validate_candidates(candidates: Candidates) -> Candidates:
    """Return `candidates` as read-only contiguous arrays of the declared dtypes, or raise `ValueError`."""
    offsets = _convert_array(candidates.offsets, np.int64)
    boxes, scores, peaks = (_convert_array(array, np.float32) for array in candidates[1:])
    if boxes.ndim != 2 or boxes.shape[1] < 4:
        raise ValueError(f"boxes has shape {boxes.shape}. Expected one row per box, with at least 4 fields.")
    if scores.ndim != 2 or scores.shape[1] != len(boxes):
        raise ValueError(f"term_scores has shape {scores.shape}. Expected (terms, {len(boxes)}).")
    if peaks.shape != (expected_shape := (len(scores), len(offsets) - 1)):
        raise ValueError(f"term_peaks has shape {peaks.shape}. Expected {expected_shape}.")
    if not _are_valid_offsets(offsets, len(boxes)):
        raise ValueError(f"offsets must be nondecreasing and between 0 and {len(boxes)}, the box count.")
    return Candidates(offsets, boxes, scores, peaks)


def validate_query(query: Query, term_count: int) -> Query:
    """Return `query` as read-only contiguous arrays of the declared dtypes, or raise `ValueError`."""
    has_functions = query.edge_form == FUNCTION
    parameters = _convert_array(query.edge_parameters, object if has_functions else np.float32)
    query = Query(
        node_offsets=_convert_array(query.node_offsets, np.int32),
        node_terms=_convert_array(query.node_terms, np.int32),
        node_missing=_convert_array(query.node_missing, np.float32),
        node_groups=_convert_array(query.node_groups, np.int32),
        max_overlap=float(query.max_overlap),
        edges=_convert_array(query.edges, np.int32).reshape(-1, 2),
        edge_form=int(query.edge_form),
        edge_parameters=parameters if len(parameters) else parameters.reshape(0, 0),
        edge_missing=_convert_array(query.edge_missing, np.float32),
    )
    node_count, entry_count, edges = len(query.node_missing), len(query.node_terms), query.edges
    if len(query.node_offsets) != node_count + 1 or not _are_valid_offsets(query.node_offsets, entry_count):
        raise ValueError(f"node_offsets must be {node_count + 1} nondecreasing values, 0 to {entry_count}.")
    if not _are_in_range(query.node_terms, term_count):
        raise ValueError(f"node_terms must be indices into the {term_count} terms.")
    if len(query.node_groups) != node_count:
        raise ValueError(f"node_groups has {len(query.node_groups)} entries. Expected {node_count}.")
    if not (query.node_missing < np.inf).all():
        raise ValueError("node_missing must be finite or -inf.")
    if not _are_in_range(edges, node_count) or (edges[:, 0] == edges[:, 1]).any():
        raise ValueError(f"Each row of edges must be two different indices into the {node_count} nodes.")
    if not len(parameters) == len(query.edge_missing) == len(edges):
        raise ValueError(f"edge_parameters and edge_missing must each have {len(edges)} rows, one per edge.")
    if not np.isfinite(query.edge_missing).all():
        raise ValueError("edge_missing must be finite.")
    if query.edge_parameters.ndim != 2 or (not has_functions and np.isnan(parameters).any()):
        raise ValueError("edge_parameters must be a two-dimensional array without NaN.")
    return query


def validate_photo_indices(candidates: Candidates, photos: ArrayLike | None) -> Int64[np.ndarray, " photos"]:
    """Return `photos` as an index array, or the indices of all photos of `candidates` if it is None."""
    photo_count = len(candidates.offsets) - 1
    indices = np.arange(photo_count) if photos is None else np.array(photos, np.int64, ndmin=1)
    if indices.ndim != 1 or not _are_in_range(indices, photo_count):
        raise ValueError(f"photos must be indices into the {photo_count} photos, got {indices}.")
    return indices
