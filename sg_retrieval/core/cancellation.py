"""Cooperative cancellation: the web server stops a search that has timed out or has lost its client."""

import threading
from collections.abc import Callable
from contextvars import ContextVar

_cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


class CancelledError(Exception):
    """The `cancel_event` of the enclosing `run_cancellable` call was set."""


def run_cancellable[T](function: Callable[[], T], cancel_event: threading.Event) -> T:
    """Call `function`. Once `cancel_event` is set, its next `check_cancelled` call raises."""
    with _cancel_event.set(cancel_event):
        return function()


def check_cancelled() -> None:
    """Raise `CancelledError` if this thread's call was cancelled. Long loops call this between batches."""
    if (cancel_event := _cancel_event.get()) is not None and cancel_event.is_set():
        raise CancelledError
