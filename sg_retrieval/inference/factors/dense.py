"""One photo's factors as dense NumPy arrays, for marginals, alternative groundings and score breakdowns.

A node's states are the photo's boxes followed by MISSING, so MISSING (-1) indexes its own state.
"""

import numpy as np
from jaxtyping import Float32, Float64

from sg_retrieval.core.boxes import compute_iou_matrix
from sg_retrieval.inference.factors.pairwise import compute_edge_table, validate_problem
from sg_retrieval.inference.problem import Candidates, Query, compute_exclusion_matrix, validate_photo_indices

type PairTables = dict[tuple[int, int], Float64[np.ndarray, "states states"]]


class PhotoFactors:
    """The CRF that `query` defines on the photo with index `photo` in `candidates`."""

    query: Query
    boxes: Float32[np.ndarray, "boxes fields"]
    unary: Float64[np.ndarray, "nodes states"]

    def __init__(self, query: Query, candidates: Candidates, photo: int) -> None:
        self.query, candidates = validate_problem(query, candidates)
        (photo,) = validate_photo_indices(candidates, photo)
        box_slice = slice(*candidates.offsets[photo : photo + 2])
        self.boxes = candidates.boxes[box_slice]
        self.unary = np.empty((len(self.query.node_missing), len(self.boxes) + 1))
        self.unary[:, -1] = self.query.node_missing
        for node, scores in enumerate(self.unary):
            terms = self.query.node_terms[slice(*self.query.node_offsets[node : node + 2])]
            scores[:-1] = candidates.term_scores[terms, box_slice].sum(axis=0)

    def compute_overlaps(self) -> Float64[np.ndarray, "states states"]:
        """Return the IoU of every two states. It is 0 if either is MISSING."""
        boxes = self.boxes[:, :4].astype(float)
        return np.pad(compute_iou_matrix(boxes, boxes), (0, 1))

    def count_pairs(self) -> int:
        """Return the number of tables that `compute_pair_tables` would return."""
        adjacency = compute_exclusion_matrix(self.query)
        adjacency[*np.sort(self.query.edges).T] = True
        return int(np.triu(adjacency).sum())

    def compute_pair_tables(self) -> PairTables:
        """Return the summed scores of each pair of nodes (i < j) that has an edge or is exclusive."""
        query = self.query
        tables: PairTables = {}
        if exclusive_pairs := np.argwhere(np.triu(compute_exclusion_matrix(query))).tolist():
            penalties = np.where(self.compute_overlaps() > query.max_overlap, -np.inf, 0.0)
            tables = dict.fromkeys(((first, second) for first, second in exclusive_pairs), penalties)
        for edge, (subject, object_) in enumerate(query.edges.tolist()):
            table = compute_edge_table(query, edge, self.boxes, self.boxes).astype(float)
            table = np.pad(table, (0, 1), constant_values=query.edge_missing[edge])
            pair, table = ((subject, object_), table) if subject < object_ else ((object_, subject), table.T)
            tables[pair] = tables.get(pair, 0.0) + table
        return tables

    def build_problem(self, unary: Float64[np.ndarray, "nodes states"]) -> tuple[Query, Candidates]:
        """Return a one-photo problem with these edges and the node scores `unary`. -inf forbids a state."""
        terms = np.arange(len(unary) + 1, dtype=np.int32)
        query = self.query._replace(node_offsets=terms, node_terms=terms[:-1], node_missing=unary[:, -1])
        peaks = unary[:, :-1].max(axis=1, keepdims=True, initial=-np.inf)
        return query, Candidates(np.array([0, len(self.boxes)]), self.boxes, unary[:, :-1], peaks)
