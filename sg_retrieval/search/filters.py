"""The arguments that name photos of a gallery, or restrict a search to some of them."""

import os
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time
from pathlib import Path
from typing import Any

import numpy as np

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.store import PathLike
from sg_retrieval.search.gallery import Gallery, Indices
from sg_retrieval.search.results import Match

type PhotoReference = Match | PathLike
"""A match, a photo's id or a photo's path."""


def convert_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} has type {type(value).__name__}. Pass a str or a Path.")
    return Path(os.path.expanduser(value))  # noqa: PTH111


def _parse_time(name: str, value: str | date) -> datetime:
    """Return the first instant of `value`, without a time zone, like the capture times."""
    if isinstance(value, datetime):
        return value.replace(tzinfo=None)
    if isinstance(value, date):
        return datetime.combine(value, time())
    if isinstance(value, str):
        for suffix in ("", "-01", "-01-01"):
            with suppress(ValueError):
                return datetime.fromisoformat(value.strip() + suffix).replace(tzinfo=None)
    raise InputError(
        f"{name} is {value!r}. Pass a date such as 2024, 2024-06, 2024-06-30 or 2024-06-30T18:00."
    )


def find_photo_index(gallery: Gallery, photo: PhotoReference) -> int:
    if not isinstance(photo, Match | str | os.PathLike):
        raise InputError(f"A photo has type {type(photo).__name__}. Pass a Match, a photo's id or its path.")
    return gallery.find_photo(photo.photo if isinstance(photo, Match) else photo)


class PhotoFilter:
    """The validated arguments of `Index.search` that restrict which photos are scored."""

    def __init__(
        self, among: Any, subdirectory: PathLike | None, after: str | date | None, before: str | date | None
    ) -> None:
        # A retry iterates again, so an iterator is copied. `find_photo_index` rejects an invalid value.
        is_collection = isinstance(among, Iterable) and not isinstance(among, str)
        self._among = None if among is None else list(among) if is_collection else [among]
        self._subdirectory = None if subdirectory is None else convert_path("subdirectory", subdirectory)
        self._has_time_range = after is not None or before is not None
        self._start = datetime.min if after is None else _parse_time("after", after)
        self._stop = datetime.max if before is None else _parse_time("before", before)
        if self._start >= self._stop:
            raise InputError(
                f"No time is after {self._start} and before {self._stop}. Swap or change the dates."
            )

    def select_photos(self, gallery: Gallery) -> tuple[Indices, list[str]]:
        """Return one copy of each photo that passes, and notes for the user."""
        if self._among is None and self._subdirectory is None:
            indices = gallery.distinct_indices
        else:
            is_selected = np.full(len(gallery), self._among is None)
            is_selected[[find_photo_index(gallery, photo) for photo in self._among or ()]] = True
            if self._subdirectory is not None:
                is_selected &= gallery.match_subdirectory(self._subdirectory)
            indices = gallery.drop_copies(np.flatnonzero(is_selected))
        if not self._has_time_range:
            return indices, []
        times = gallery.capture_times[indices]
        is_in_range = (np.datetime64(self._start) <= times) & (times < np.datetime64(self._stop))
        undated_count = int(np.isnat(times).sum())
        note = f"Photos that were omitted because they have no capture date: {undated_count:,}."
        return indices[is_in_range], [note] if undated_count else []
