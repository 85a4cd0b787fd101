"""MAP inference for one query over many photos, with any solver and on any number of threads."""

import importlib
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np
from jaxtyping import Float64, Int, Int64
from numpy.typing import ArrayLike

from sg_retrieval.core.cancellation import check_cancelled
from sg_retrieval.inference.factors.dense import PhotoFactors
from sg_retrieval.inference.factors.pairwise import compute_edge_table, validate_problem
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import (
    FUNCTION,
    MISSING,
    TOLERANCE,
    Candidates,
    Groundings,
    Query,
    allocate_groundings,
    validate_photo_indices,
)
from sg_retrieval.inference.solvers import MODULES, functions
from sg_retrieval.inference.solvers.batch import Batch, compute_capacity, compute_unary_bounds

# Photos differ widely in cost, so each thread takes several batches to balance the load.
MIN_BATCHES_PER_THREAD = 4
# Compiled code cannot be interrupted, so batches are sized to return to Python about this often.
TARGET_BATCH_SECONDS = 0.05
# Limits how far one unusually cheap batch can raise the size of the next.
MAX_BATCH_GROWTH = 8

type Shard = tuple[Query, Candidates]


def solve(
    query: Query,
    candidates: Candidates,
    options: Inference,
    photos: ArrayLike | None = None,
    threads: int = 1,
) -> Groundings:
    """Find the highest-scoring grounding of `query` in each photo.

    Args:
        query: The CRF's structure and edge parameters.
        candidates: The boxes and unary terms of the photos.
        options: The solver and its limits.
        photos: Indices into the photos of `candidates`, or None for all of them.
        threads: The number of threads. Results do not depend on it. FUNCTION edges use one.

    Returns:
        One row per entry of `photos`.
    """
    query, candidates = validate_problem(query, candidates)
    photos = validate_photo_indices(candidates, photos)
    if query.edge_form == FUNCTION:
        return functions.solve_photos(query, candidates, options, photos, solve)
    with SolverPool(options, [(query, candidates)], threads) as pool:
        return pool.solve_photos(np.zeros_like(photos), photos, np.full(len(photos), -np.inf))


def explain(
    query: Query, candidates: Candidates, photo: int, boxes: Int[np.ndarray, " nodes"]
) -> tuple[Float64[np.ndarray, " nodes"], Float64[np.ndarray, " edges"]]:
    """Return the score of each node and of each edge of `query`, for the grounding `boxes` in `photo`."""
    factors, boxes = PhotoFactors(query, candidates, photo), np.asarray(boxes, np.int64)
    query, box_count = factors.query, len(factors.boxes)
    if boxes.shape != query.node_missing.shape or ((boxes < MISSING) | (boxes >= box_count)).any():
        raise ValueError(
            f"boxes is {boxes.tolist()}. Expected one entry for each of the {len(factors.unary)} nodes: "
            f"an index into the photo's {box_count} boxes, or MISSING."
        )
    edge_scores = query.edge_missing.astype(float)
    for edge, endpoints in enumerate(boxes[query.edges]):
        if MISSING not in endpoints:
            edge_scores[edge] = compute_edge_table(query, edge, *factors.boxes[endpoints, None]).item()
    return factors.unary[np.arange(len(boxes)), boxes], edge_scores


class _BatchQueue:
    """A thread-safe queue of result rows, from which threads take batches that lie within one shard."""

    def __init__(self, shards: Sequence[Shard], shard_indices: Int64[np.ndarray, " rows"]) -> None:
        groups = ((shard, np.flatnonzero(shard_indices == index)) for index, shard in enumerate(shards))
        self._pending = deque((shard, rows) for shard, rows in groups if len(rows))
        self._lock = threading.Lock()

    def pop_batch(self, max_size: int) -> tuple[Shard, Int64[np.ndarray, " batch"]] | None:
        with self._lock:
            if not self._pending:
                return None
            shard, rows = self._pending.popleft()
            if len(rows) > max_size:
                self._pending.appendleft((shard, rows[max_size:]))
            return shard, rows[:max_size]

    def clear(self) -> None:
        with self._lock:
            self._pending.clear()


class SolverPool:
    """Threads with one solver workspace each, for `shards` that have passed `validate_problem`."""

    def __init__(self, options: Inference, shards: Sequence[Shard], thread_count: int) -> None:
        if thread_count < 1:
            raise ValueError(f"threads must be at least 1, got {thread_count}.")
        if len({_get_workspace_key(*shard) for shard in shards}) != 1:
            raise ValueError("All parts must have the same nodes, groups, edges, max_overlap and box fields.")
        query, candidates = shards[0]
        capacity = compute_capacity(max(int(np.diff(shard[1].offsets).max(initial=0)) for shard in shards))
        self._node_count, self._shards = len(query.node_missing), shards
        self._solver = importlib.import_module(MODULES[options.solver])
        self._buffers = [
            (
                np.empty((self._node_count, capacity), np.float32),
                self._solver.create_workspace(query, capacity, candidates.boxes.shape[1], options),
            )
            for _ in range(thread_count)
        ]
        self._batch_size = 1
        self._executor = ThreadPoolExecutor(thread_count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()

    def solve_photos(
        self,
        shard_indices: Int64[np.ndarray, " rows"],
        photos: Int64[np.ndarray, " rows"],
        thresholds: Float64[np.ndarray, " rows"],
        bounds_only: bool = False,
    ) -> Groundings:
        """Solve photo `photos[i]` of shard `shard_indices[i]`, for each i.

        A photo that cannot score above `thresholds[i]` may be returned without a grounding. With
        `bounds_only`, only the bounds of `compute_unary_bounds` are computed.
        """
        results = allocate_groundings(len(photos), self._node_count)
        queue = _BatchQueue(self._shards, shard_indices)
        thread_count = len(self._buffers)
        min_batch_count = MIN_BATCHES_PER_THREAD * thread_count if thread_count > 1 else 1
        max_batch_size = max(len(photos) // min_batch_count, 2)

        def get_batch_size() -> int:
            return max_batch_size if bounds_only else min(self._batch_size, max_batch_size)

        def process_batches(unary: np.ndarray, workspace: object) -> None:
            while entry := queue.pop_batch(get_batch_size()):
                check_cancelled()
                shard, rows = entry
                batch = Batch(*shard, rows, photos, thresholds, results, unary)
                if bounds_only:
                    compute_unary_bounds(batch)
                else:
                    self._search_batch(batch, workspace)

        worker_buffers = self._buffers[1 : math.ceil(len(photos) / max_batch_size)]
        futures = [self._executor.submit(process_batches, *buffers) for buffers in worker_buffers]
        try:
            process_batches(*self._buffers[0])
        finally:
            # After a cancellation or Ctrl-C, the workers stop at the end of their current batch.
            queue.clear()
        for future in futures:
            # A worker that has not started has no batch left, so do not wait for it to be scheduled.
            if not future.cancel():
                future.result()
        np.maximum(results.bounds, results.scores, out=results.bounds)
        np.greater_equal(results.scores + TOLERANCE, results.bounds, out=results.optimal)
        return results

    def _search_batch(self, batch: Batch, workspace: object) -> None:
        """Solve `batch`, and set the size of the next batch from its duration."""
        start_time = time.perf_counter()
        self._solver.search_photos(batch, workspace)
        duration = max(time.perf_counter() - start_time, TARGET_BATCH_SECONDS / MAX_BATCH_GROWTH)
        self._batch_size = max(int(len(batch.rows) * TARGET_BATCH_SECONDS / duration), 1)


def _get_workspace_key(query: Query, candidates: Candidates) -> tuple[object, ...]:
    """Return everything that a solver's workspace depends on, except the number of boxes."""
    return query.edges.tobytes(), query.node_groups.tobytes(), query.max_overlap, candidates.boxes.shape[1]
