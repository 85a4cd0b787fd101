"""Running the parts of one search in parallel."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ContextDecorator, ExitStack, suppress
from contextvars import copy_context
from functools import cached_property
from typing import Any

from threadpoolctl import ThreadpoolController


class _BlasLimit(ContextDecorator):
    """Keeps BLAS at one thread while any search runs, and restores the caller's setting after the last.

    A search has its own threads, and idle BLAS workers would spin on the cores that the text encoders need.
    """

    def __init__(self) -> None:
        self._lock, self._search_count, self._limits = threading.Lock(), 0, ExitStack()

    @cached_property
    def _controller(self) -> ThreadpoolController:
        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._search_count:
                self._limits.enter_context(self._controller.limit(limits=1, user_api="blas"))
            self._search_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._search_count -= 1
            if not self._search_count:
                self._limits.close()


limit_blas_threads = _BlasLimit()


_pool = ThreadPoolExecutor(thread_name_prefix="search")
"""Shared by all searches, since starting threads for each step takes a twentieth of a search."""


def map_in_threads[T, R](function: Callable[[T], R], arguments: Iterable[T], thread_count: int) -> list[R]:
    """Like `map`. The calling thread works too, so it never waits for a busy pool.

    The other threads inherit the context, so they can be cancelled.
    """
    pending = deque(enumerate(arguments))
    results: list[Any] = [None] * len(pending)

    def run_pending() -> None:
        try:
            while task := _pop_task(pending):
                results[task[0]] = function(task[1])
        finally:
            pending.clear()

    workers = [
        _pool.submit(copy_context().run, run_pending) for _ in range(min(thread_count, len(pending)) - 1)
    ]
    try:
        run_pending()
    finally:
        started = [worker for worker in workers if not worker.cancel()]
        wait(started)
    for worker in started:
        worker.result()
    return results


def _pop_task[T](pending: deque[T]) -> T | None:
    with suppress(IndexError):
        return pending.popleft()
    return None
