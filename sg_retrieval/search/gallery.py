"""A snapshot of an index's photos: their metadata, and batches for scoring.

A search does no work in Python for each photo of the index, since a million steps take too long.
"""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from itertools import compress, pairwise
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float32, Int64

from sg_retrieval.core.errors import InputError
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.open_vocabulary.photo_batch import PhotoBatch
from sg_retrieval.search.codec import Codec, Records, concatenate_records
from sg_retrieval.search.manifest import Manifest
from sg_retrieval.search.photo_table import UNREAD_TIME, Hashes, PhotoTable, find_hashes, parse_hashes
from sg_retrieval.search.segments import Segment

type Indices = Int64[np.ndarray, " selected"]
"""Indices of a gallery's photos, in ascending order."""


def _project_boxes(
    codec: Codec, records: Records, is_box: np.ndarray, weights: Float32[np.ndarray, "terms width"]
) -> Float32[np.ndarray, "terms boxes"]:
    products = codec.project_records(records, weights).reshape(-1, len(weights))
    return np.ascontiguousarray((products if is_box.all() else products[is_box.ravel()]).T)


class GalleryBatch:
    """Some photos of a gallery, verified and in memory. Scoring sees storage only through this class."""

    def __init__(
        self, directory: Path, ids: Sequence[str], codec: Codec, records: Records, summaries: np.ndarray
    ) -> None:
        self.directory, self.ids, self.sizes = directory, ids, records["sizes"]
        self._codec, self._records = codec, records
        is_box = np.arange(codec.box_capacity) < records["box_counts"][:, None]
        self.photos = PhotoBatch(
            np.concatenate([[0], np.cumsum(records["box_counts"], dtype=np.int64)]),
            records["boxes"].reshape(-1, 4) if is_box.all() else records["boxes"][is_box],
            partial(_project_boxes, codec, records, is_box),
            records["whole_photos"].astype(np.float32),
            {name: summaries[name] for name in summaries.dtype.names or ()},
        )

    def get_regions(self, photo: int) -> Regions:
        """Return the boxes and float32 features of the batch's photo number `photo`."""
        return self._codec.decode_regions(self._records[photo])


def _match_rows(photos: PhotoTable, stored_hashes: Hashes) -> tuple[np.ndarray, np.ndarray]:
    """Return each searchable photo's position in `photos` and its row in `stored_hashes`, by row."""
    rows = find_hashes(photos.hash_values, stored_hashes)
    # Sorting both in one integer is faster than an indirect sort. A photo without a row is negative.
    pairs = np.sort(rows << 32 | np.arange(len(rows)))
    pairs = pairs[np.searchsorted(pairs, 0) :]
    positions, rows = pairs & 0xFFFFFFFF, pairs >> 32
    # The original usually has the shortest path: "a.jpg" before "a copy.jpg" and "backup/a.jpg".
    if len(repeats := np.flatnonzero(rows[1:] == rows[:-1])):
        copies, lengths = np.union1d(repeats, repeats + 1), np.diff(photos.ids.offsets)
        positions[copies] = positions[copies[np.lexsort((lengths[positions[copies]], rows[copies]))]]
    return positions, rows


def join_hash_values(segments: Iterable[Segment]) -> Hashes:
    return np.concatenate([parse_hashes(()), *(segment.hash_values for segment in segments)])


class Gallery:
    """The searchable photos in storage order. It is thread-safe, and copies of a photo share one row."""

    def __init__(self, manifest: Manifest, segments: Iterable[Segment]) -> None:
        self.manifest, self.directory, self.segments = (
            manifest,
            Path(manifest.photo_directory),
            list(segments),
        )
        self._segment_starts = np.cumsum([0, *(len(segment.hash_values) for segment in self.segments)])
        self.stored_hashes = join_hash_values(self.segments)
        self._photos = manifest.photos
        self._positions, self.rows = _match_rows(self._photos, self.stored_hashes)
        """`rows` counts through all segments."""
        self._cached_batches: dict[bytes, GalleryBatch] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def get_id(self, index: int) -> str:
        return self._photos.ids.get_text(self._positions[index])

    @cached_property
    def _indices(self) -> Int64[np.ndarray, " positions"]:
        """The inverse of `_positions`, with -1 for a photo that is not searchable."""
        indices = np.full(len(self._photos), -1)
        indices[self._positions] = np.arange(len(self))
        return indices

    def _get_index(self, position: int | None) -> int | None:
        return None if position is None or self._indices[position] < 0 else int(self._indices[position])

    def find_id(self, photo_id: str) -> int | None:
        """Return the index of the searchable photo with exactly `photo_id`, or None."""
        return self._get_index(self._photos.find_id(photo_id))

    @cached_property
    def sorted_ids(self) -> tuple[str, ...]:
        return tuple(sorted(compress(self._photos.ids.list_texts(), (self._indices >= 0).tolist())))

    def get_copies(self, index: int) -> tuple[Path, ...]:
        """Return the other files with the same bytes as a photo, then the RAW files beside any of them."""
        start, stop = np.searchsorted(self.rows, self.rows[index] + np.arange(2))
        positions = sorted(self._positions[start:stop].tolist())
        ids = [self._photos.ids.get_text(other) for other in positions if other != self._positions[index]]
        ids += [raw_id for position in positions for raw_id in self._photos.get_raw_ids(position)]
        return tuple(self.directory / other for other in ids)

    def get_capture_time(self, index: int) -> datetime | None:
        """A version 1 index records no capture times until it is updated, so they are read from the files."""
        if (time := self._photos.capture_times[self._positions[index]]) != UNREAD_TIME:
            return time.item()
        from sg_retrieval.core.photos import read_capture_time

        with suppress(InputError):
            return read_capture_time(self.directory / self.get_id(index))
        return None

    @cached_property
    def capture_times(self) -> np.ndarray:
        """Of all photos, with NaT for one that has none."""
        times = self._photos.capture_times[self._positions]
        for index in np.flatnonzero(times == UNREAD_TIME).tolist():
            times[index] = self.get_capture_time(index)
        return times

    def _list_relative_paths(self, path: str | os.PathLike[str]) -> Iterator[str]:
        """Yield the readings of `path` below the photo directory: as an id, then as a file system path."""
        yield Path(path).as_posix()
        absolute = Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
        for candidate in (absolute, absolute.parent.resolve() / absolute.name, absolute.resolve()):
            if candidate.is_relative_to(self.directory):
                yield candidate.relative_to(self.directory).as_posix()

    def find_photo(self, photo: str | os.PathLike[str]) -> int:
        """Return the index of a photo, given its id or its path."""
        for photo_id in self._list_relative_paths(photo):
            for find_position in (self._photos.find_id, self._photos.find_raw_id):
                if (index := self._get_index(find_position(photo_id))) is not None:
                    return index
        raise InputError(
            f"{os.fspath(photo)!r}: is not in the index. Pass a photo's path, or its id, "
            f"which is relative to {self.directory}."
        )

    def find_content(self, content_hash: str) -> int | None:
        """Return the index of a searchable photo with `content_hash`, or None."""
        indices = np.flatnonzero(self.stored_hashes[self.rows] == parse_hashes([content_hash]))
        return int(indices[0]) if len(indices) else None

    @cached_property
    def _directory_prefixes(self) -> list[str]:
        """One for each run of photos. macOS stores decomposed accents, and keyboards type composed ones."""
        return [unicodedata.normalize("NFC", f"{name}/") for name in self._photos.directory_runs[0]]

    @cached_property
    def directories(self) -> tuple[str, ...]:
        names, lengths = self._photos.directory_runs
        has_searchable_photo = np.logical_or.reduceat(self._indices >= 0, lengths.cumsum() - lengths)
        return tuple(sorted(set(compress(names, has_searchable_photo))))

    def match_subdirectory(self, subdirectory: str | os.PathLike[str]) -> Bool[np.ndarray, " photos"]:
        """Return whether each photo is below `subdirectory`."""
        for relative_path in self._list_relative_paths(subdirectory):
            prefix = "" if relative_path == "." else unicodedata.normalize("NFC", f"{relative_path}/")
            is_run_below = np.array([name.startswith(prefix) for name in self._directory_prefixes], bool)
            if (is_below := is_run_below.repeat(self._photos.directory_runs[1])[self._positions]).any():
                return is_below
        raise InputError(
            f"subdirectory {os.fspath(subdirectory)!r} holds no indexed photo. "
            f"Pass a directory below {self.directory}."
        )

    def drop_copies(self, indices: Indices) -> Indices:
        """Keep the first of each group of identical files, which are adjacent."""
        return indices[np.diff(self.rows[indices], prepend=-1) != 0]

    @cached_property
    def distinct_indices(self) -> Indices:
        return self.drop_copies(np.arange(len(self)))

    def group_rows(self, indices: Indices) -> list[tuple[Segment, np.ndarray]]:
        """Return the segments that hold the photos `indices`, each with their rows in it."""
        rows = self.rows[indices]
        bounds = pairwise(np.searchsorted(rows, self._segment_starts).tolist())
        return [
            (segment, rows[start:stop] - first_row)
            for segment, first_row, (start, stop) in zip(
                self.segments, self._segment_starts, bounds, strict=False
            )
            if start < stop
        ]

    def load_batch(self, indices: Indices, keep: bool = False) -> GalleryBatch:
        """Read the photos `indices`. With `keep`, the batch is cached for the life of the gallery."""
        if cached := self._cached_batches.get(indices.tobytes()):
            return cached
        groups = self.group_rows(indices)
        for segment, rows in groups:
            if rows[-1] - rows[0] >= len(rows):
                segment.prefetch_rows(rows)
        batch = GalleryBatch(
            self.directory,
            list(map(self.get_id, indices.tolist())),
            groups[0][0].codec,
            concatenate_records([segment.read_records(rows) for segment, rows in groups]),
            concatenate_records(
                [segment.summaries.read_column("summaries", rows) for segment, rows in groups]
            ),
        )
        if keep:
            self._cached_batches[indices.tobytes()] = batch
        return batch
