"""Adding, migrating, repairing, merging and pruning segments.

A new photo gets its own segment, so a killed run loses no finished work. Small segments are then merged,
and the sources are deleted only after the result is on the disk. A migration is such a merge.
"""

import logging
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from jaxtyping import Bool
from tqdm import tqdm

from sg_retrieval.core.photo_files import get_file_signature
from sg_retrieval.core.store import DamagedFileError
from sg_retrieval.search.codec import Records, concatenate_records, load_codec
from sg_retrieval.search.gallery import join_hash_values
from sg_retrieval.search.manifest import DAMAGE_MARKER_FILE, DERIVED_DIRECTORY, SEGMENT_DIRECTORY
from sg_retrieval.search.model import Model
from sg_retrieval.search.photo_table import Hashes, find_hashes, select_distinct
from sg_retrieval.search.segments import (
    NAME_PATTERN,
    DerivedFile,
    Segment,
    list_segment_files,
    summarize_records,
    write_segment,
)
from sg_retrieval.search.sketches import MAX_UNSKETCHED_PHOTOS

MERGE_THRESHOLDS = (32, 512, 8192)
"""Segments with fewer rows than a threshold are merged once their total reaches it."""

logger = logging.getLogger(__name__)


def _list_files(segment: Segment) -> tuple[Path, ...]:
    return segment.path, segment.summaries.path, segment.sketches.path


def _split_rows(
    segments: Iterable[Segment], is_selected: Bool[np.ndarray, " rows"]
) -> Iterator[tuple[Segment, np.ndarray]]:
    """Yield each segment with its selected rows. `is_selected` counts through all of `segments`."""
    start = 0
    for segment in segments:
        yield segment, np.flatnonzero(is_selected[start : start + len(segment.all_rows)])
        start += len(segment.all_rows)


def _is_recent(segment: Segment) -> bool:
    """Such a segment is merged by each update that adds photos, and may not have been flushed to the disk."""
    return len(segment.all_rows) < MERGE_THRESHOLDS[-2]


def _find_valid_rows(segment: Segment) -> np.ndarray:
    try:
        rows = np.fromiter(segment.find_valid_rows(), np.int64)
    except DamagedFileError as error:
        logger.warning("%s Its photos will be described again.", error)
        return segment.all_rows[:0]
    if damaged_count := len(segment.all_rows) - len(rows):
        logger.warning("%s: damaged rows, which will be described again: %d.", segment.path, damaged_count)
    return rows


class SegmentWriter:
    """The caller holds the index's lock."""

    def __init__(self, index_directory: Path, model: Model, verify: bool = False) -> None:
        """Drop damaged rows, so that their photos are described again.

        Without `verify`, only the recent segments are read whole, and damage to another raises
        DamagedFileError in the method that needs its rows.
        """
        self._index_directory, self._model, self._verifies_all = index_directory, model, verify
        # Dicts serve as ordered sets. Adding a photo visits only the small and the unsketched segments.
        self._segments: dict[Segment, None] = {}
        self._small_segments: dict[Segment, None] = {}
        self._unsketched_segments: dict[Segment, None] = {}
        self._row_count = 0
        # Outside the loop, since a damaged installation must not pass for damaged segments.
        self.codec = load_codec(model.pack.potentials.detector)
        errors = {}
        for path in list_segment_files(index_directory):
            try:
                self._register_segment(Segment(path, model))
            except DamagedFileError as error:
                errors[path] = error
        for path, cause in errors.items():
            logger.warning("%s Its photos will be described again.", cause)
            path.unlink()
        for segment in tqdm(list(self._segments), "Checking segments", leave=False, delay=2, disable=None):
            self._repair_segment(segment)

    def _register_segment(self, segment: Segment) -> None:
        self._segments[segment] = self._unsketched_segments[segment] = None
        if len(segment.all_rows) < MERGE_THRESHOLDS[-1]:
            self._small_segments[segment] = None
        self._row_count += len(segment.all_rows)

    def _delete_segment(self, segment: Segment) -> None:
        for path in _list_files(segment):
            path.unlink(missing_ok=True)
        for segments in (self._segments, self._small_segments, self._unsketched_segments):
            segments.pop(segment, None)
        self._row_count -= len(segment.all_rows)

    def _repair_segment(self, segment: Segment) -> None:
        needs_rewrite, rows = segment.needs_rewrite(), segment.all_rows
        if needs_rewrite or self._verifies_all or _is_recent(segment):
            rows = _find_valid_rows(segment)
        if needs_rewrite or len(rows) < len(segment.all_rows):
            self._merge_segments({segment: rows})
        else:
            self._repair_derived_file(segment, segment.summaries)

    def _repair_derived_file(self, segment: Segment, file: DerivedFile) -> None:
        if self._verifies_all or _is_recent(segment) or not file.path.exists():
            file.repair()

    @property
    def hash_values(self) -> Hashes:
        """Of all rows. A killed merge leaves duplicates."""
        return join_hash_values(self._segments)

    def estimate_size(self, hash_values: Hashes) -> int:
        """Return the bytes that the rows of `hash_values` occupy."""
        is_selected = find_hashes(self.hash_values, hash_values) >= 0
        return sum(
            sum(sum(get_file_signature(path)[:1]) for path in _list_files(segment))
            * len(rows)
            // len(segment.all_rows)
            for segment, rows in _split_rows(self._segments, is_selected)
            if len(rows)
        )

    def add_records(self, records: Records, summaries: np.ndarray | None = None) -> None:
        """`summaries` are by default computed from `records`."""
        summaries = summarize_records(self._model, records) if summaries is None else summaries
        self._write_segment(records, summaries, durable=len(records) >= MERGE_THRESHOLDS[-2])
        self._merge_small_segments()

    def compact_segments(self, erased_hashes: Hashes | None = None) -> None:
        """Drop `erased_hashes`, duplicate rows and outdated derived files. Merge the recent segments."""
        segments = sorted(self._segments, key=lambda segment: -len(segment.all_rows))
        hash_values = join_hash_values(segments)
        is_kept = np.zeros(len(hash_values), bool)
        is_kept[select_distinct(hash_values)] = True
        if erased_hashes is not None:
            is_kept &= find_hashes(hash_values, erased_hashes) < 0
        pending = {
            segment: rows
            for segment, rows in _split_rows(segments, is_kept)
            if _is_recent(segment) or len(rows) < len(segment.all_rows)
        }
        rest = self._merge_groups(pending, MERGE_THRESHOLDS[-2])
        if len(rest) > 1 or any(len(kept) < len(segment.all_rows) for segment, kept in rest.items()):
            self._merge_segments(rest)
        self._merge_small_segments()
        derived_files = set((self._index_directory / DERIVED_DIRECTORY).glob(f"{NAME_PATTERN}.*.h5"))
        for path in derived_files.difference(*map(_list_files, self._segments)):
            path.unlink()

    def _merge_small_segments(self) -> None:
        """Apply `MERGE_THRESHOLDS`, and give the segments of a large index their sketches."""
        for threshold in MERGE_THRESHOLDS:
            small = {
                segment: segment.all_rows
                for segment in self._small_segments
                if len(segment.all_rows) < threshold
            }
            self._merge_groups(small, threshold)
        if self._row_count > MAX_UNSKETCHED_PHOTOS:
            for segment in self._unsketched_segments:
                self._repair_derived_file(segment, segment.sketches)
            self._unsketched_segments.clear()

    def _merge_groups(
        self, kept_rows: Mapping[Segment, np.ndarray], min_size: int
    ) -> dict[Segment, np.ndarray]:
        """Merge groups of just over `min_size` rows, which bounds the memory. Return the remainder."""
        group = {}
        for segment, rows in kept_rows.items():
            group[segment] = rows
            if sum(map(len, group.values())) >= min_size:
                self._merge_segments(group)
                group = {}
        return group

    def _write_segment(self, records: Records, summaries: np.ndarray, durable: bool) -> None:
        path = self._index_directory / SEGMENT_DIRECTORY / f"{uuid.uuid4().hex}.h5"
        write_segment(path, self._model, records, summaries, durable)
        self._register_segment(Segment(path, self._model))

    def _merge_segments(self, kept_rows: Mapping[Segment, np.ndarray]) -> None:
        records, summaries = [], []
        for segment, rows in kept_rows.items():
            if len(rows):
                records.append(segment.read_records(rows))
                saved = segment.summaries.read_saved("summaries", rows)
                summaries.append(summarize_records(self._model, records[-1]) if saved is None else saved)
        if records:
            self._write_segment(concatenate_records(records), np.concatenate(summaries), durable=True)
        for segment in kept_rows:
            self._delete_segment(segment)


def update_segments[T](
    index_directory: Path, model: Model, update: Callable[[SegmentWriter], T], verify: bool = False
) -> T:
    """Call `update` with a writer, which verifies everything if a search or `update` itself reads damage.

    `update` can be called twice. The caller holds the index's lock.
    """
    damage_marker = index_directory / DAMAGE_MARKER_FILE
    if not (verify or damage_marker.exists()):
        with suppress(DamagedFileError):
            return update(SegmentWriter(index_directory, model))
    writer = SegmentWriter(index_directory, model, verify=True)
    damage_marker.unlink(missing_ok=True)
    return update(writer)
