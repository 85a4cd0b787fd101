"""Creating and updating an index by running the networks."""

import logging
import os
import sys
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import compress
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import compute_file_digest
from sg_retrieval.core.photo_files import (
    PhotoScan,
    compute_content_hash,
    compute_file_keys,
    map_files_cached,
    scan_photos,
)
from sg_retrieval.core.photos import open_photo, read_capture_time, read_photo_size
from sg_retrieval.features.regions import Regions
from sg_retrieval.search.codec import Records, load_codec
from sg_retrieval.search.manifest import (
    HASH_CACHE_FILE,
    PACK_FILE,
    Manifest,
    check_same_collection,
    find_pack,
    lock_index,
    read_exclude_patterns,
    read_previous_manifest,
    write_manifest,
)
from sg_retrieval.search.model import Model
from sg_retrieval.search.photo_table import (
    UNREAD_TIME,
    Hashes,
    PhotoTable,
    find_hashes,
    format_hash,
    parse_hashes,
    select_distinct,
)
from sg_retrieval.search.segment_writer import SegmentWriter, update_segments
from sg_retrieval.search.segments import (
    IncompatiblePackError,
    list_segment_files,
    open_segment_table,
)

PROGRESS_LOG_INTERVAL = 30
"""Seconds between progress lines when standard error is not a terminal."""

MIN_CACHED_FILES = 100
"""Fewer files than this are quickly hashed again after an interruption."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class UpdateSummary:
    indexed_count: int
    described_count: int
    removed_count: int
    """Photos that this run removed from the search results."""
    skipped_count: int
    orphan_count: int = 0
    """Descriptions of photos that are gone. A run with `prune` has erased them."""
    orphan_bytes: int = field(default=0, compare=False)


def check_index_location(photo_directory: Path, index_directory: Path) -> None:
    if index_directory.resolve().is_relative_to(photo_directory.resolve()):
        raise InputError(
            f"{index_directory}: is inside {photo_directory}, which is never written to. "
            "Pass a directory outside it to --index."
        )


def list_photo_files(directory: Path, exclude: Iterable[str] = ()) -> PhotoScan:
    """An unmounted drive looks empty, so a directory without photos is an error."""
    scan = scan_photos(directory, exclude)
    for warning in scan.format_warnings():
        logger.warning("%s", warning)
    if not scan.ids:
        raise InputError(f"{directory}: holds no photos, so nothing was changed. Is its drive mounted?")
    return scan


def _hash_if_readable(path: Path) -> str | None:
    with suppress(InputError):
        return compute_content_hash(path)
    return None


def _look_up_values(targets: Hashes, keys: Hashes, values: np.ndarray, default: object) -> np.ndarray:
    """Return the element of `values` at the position of each of `targets` in `keys`, or `default`."""
    return np.append(values, np.array(default, values.dtype))[find_hashes(targets, keys)]


def _hash_photos(scan: PhotoScan, file_keys: Hashes, previous: PhotoTable, cache_file: Path) -> Hashes:
    """Return each photo's content hash, or 0 if it is unreadable. Only changed files are read."""
    hash_values = _look_up_values(file_keys, previous.file_keys, previous.hash_values, 0)
    positions = np.flatnonzero(hash_values == 0).tolist()
    paths = [scan.directory / scan.ids[position] for position in positions]
    is_cached = len(paths) >= MIN_CACHED_FILES
    cached_hashes = (
        map_files_cached(_hash_if_readable, paths, cache_file) if is_cached else [None] * len(paths)
    )
    for position, path, cached_hash in zip(positions, paths, cached_hashes, strict=True):
        try:
            # A cached failure may have been transient.
            (hash_values[position],) = parse_hashes([cached_hash or compute_content_hash(path)])
        except InputError as error:
            logger.warning("%s", error)
    if not hash_values.any():
        raise InputError(f"{scan.directory}: none of its photos can be read, so nothing was changed.")
    return hash_values


def _has_version_1_segment(index_directory: Path) -> bool:
    paths = list_segment_files(index_directory)
    return any(open_segment_table(path).version == 1 for path in paths)


def check_pack_replacement(index_directory: Path, previous: Manifest | None, model: Model) -> None:
    """Version 1 segments do not record their box selection, so `model` is compared with the index's pack."""
    pack_copy = index_directory / PACK_FILE
    if previous is None and not list_segment_files(index_directory):
        if pack_copy.exists() and compute_file_digest(pack_copy) != model.pack_digest:
            raise InputError(f"{index_directory}: is not an index, and contains another {PACK_FILE}.")
        return
    if previous and previous.pack_digest == model.pack_digest:
        return
    try:
        previous_model = Model(find_pack(index_directory, previous))
    except InputError:
        # The index's pack is lost. Later versions are checked when their segments are opened.
        if previous and _has_version_1_segment(index_directory):
            raise
        return
    if previous_model.selection_digest != model.selection_digest:
        raise IncompatiblePackError(index_directory, model)


def _read_capture_times(
    directory: Path, ids: Sequence[str], hash_values: Hashes, previous: PhotoTable
) -> np.ndarray:
    """Only files whose content `previous` lacks are opened."""
    times = _look_up_values(hash_values, previous.hash_values, previous.capture_times, UNREAD_TIME)
    for position in tqdm(
        np.flatnonzero(times == UNREAD_TIME), "Reading dates", leave=False, delay=2, disable=None
    ):
        with suppress(InputError):  # Describing the photo reports the cause.
            times[position] = read_capture_time(directory / ids[position])
    return times


def find_new_photos(photos: PhotoTable, stored_hashes: Hashes) -> np.ndarray:
    """Return the position of one photo for each content hash that is not among `stored_hashes`."""
    positions = np.flatnonzero(find_hashes(photos.hash_values, stored_hashes) < 0)
    return positions[select_distinct(photos.hash_values[positions])]


def _sort_newest_first(directory: Path, photos: PhotoTable, positions: np.ndarray) -> list[int]:
    """Sort by capture time, or by modification time for a photo without one."""

    def get_time(position: int) -> datetime:
        if (time := photos.capture_times[position]) > UNREAD_TIME:
            return time.item()
        with suppress(OSError, OverflowError, ValueError):
            return datetime.fromtimestamp((directory / photos.ids.get_text(position)).stat().st_mtime)
        return datetime.min

    return sorted(positions.tolist(), key=get_time, reverse=True)


def encode_photo(model: Model, content_hash: str, path: Path, regions: Regions) -> Records:
    if not all(np.isfinite(array).all() for array in (regions.boxes, regions.features, regions.whole_photo)):
        raise InputError(f"{path}: the networks returned NaN or infinity for this photo, so it was skipped.")
    detector = model.pack.potentials.detector
    return load_codec(detector).encode_regions(
        detector.select_boxes(regions), content_hash, read_photo_size(path)
    )


def build_row(model: Model, content_hash: str, path: Path, regions: Regions) -> Records | None:
    """Return the row of one photo, or log why it is skipped and return None."""
    try:
        return encode_photo(model, content_hash, path, regions)
    except InputError as error:
        logger.warning("%s", error)
        return None


def _describe_photo(model: Model, content_hash: str, path: Path) -> Records | None:
    try:
        photo = open_photo(path, model.features.photo_size)
    except InputError as error:
        logger.warning("%s", error)
        return None
    return build_row(model, content_hash, path, model.extract_regions(photo))


def _describe_photos(
    model: Model, directory: Path, photos: PhotoTable, positions: Sequence[int], threads: int
) -> Generator[Records]:
    def describe_position(position: int) -> Records | None:
        path = directory / photos.ids.get_text(position)
        return _describe_photo(model, format_hash(photos.hash_values[position]), path)

    pool = ThreadPoolExecutor(threads)
    # One photo per core is faster than all cores on one photo.
    with threadpool_limits(1), logging_redirect_tqdm():
        try:
            rows = pool.map(describe_position, positions, buffersize=2 * threads)
            interval = 0.1 if sys.stderr.isatty() else PROGRESS_LOG_INTERVAL
            progress = tqdm(
                rows, "Indexing", len(positions), unit="photo", mininterval=interval, smoothing=0.05
            )
            yield from (row for row in progress if row is not None)
        finally:
            pool.shutdown(cancel_futures=True)


def _get_photos(manifest: Manifest | None) -> PhotoTable:
    return manifest.photos if manifest else PhotoTable.join_shards([])


def build_manifest(
    directory: Path,
    ids: Sequence[str],
    hash_values: Hashes,
    file_keys: Hashes | None,
    raw_files: Mapping[str, str],
    exclude: Sequence[str],
    model: Model,
    previous: Manifest | None,
) -> Manifest:
    times = _read_capture_times(directory, ids, hash_values, _get_photos(previous))
    return Manifest(
        str(directory.resolve()),
        model.pack_digest,
        list(map(str, model.networks)),
        PhotoTable.build(ids, hash_values, times, file_keys, raw_files),
        list(exclude),
    )


def _find_orphans(
    stored_hashes: Hashes, photos: PhotoTable, previous: PhotoTable, unreadable_ids: Iterable[str]
) -> Hashes:
    """Return the stored hashes whose photos are gone. A listed file that could not be read is not gone."""
    unreadable = [position for position in map(previous.find_id, unreadable_ids) if position is not None]
    present_hashes = np.concatenate([photos.hash_values, previous.hash_values[unreadable]])
    orphan_hashes = stored_hashes[find_hashes(stored_hashes, present_hashes) < 0]
    return orphan_hashes[select_distinct(orphan_hashes)]


def _count_removed_photos(photos: PhotoTable, previous: PhotoTable, orphan_hashes: Hashes) -> int:
    """A photo whose file has changed leaves an orphan too, but keeps its id."""
    positions = np.flatnonzero(find_hashes(previous.hash_values, orphan_hashes) >= 0)
    if not len(positions):
        return 0
    return len(set(map(previous.ids.get_text, positions.tolist())).difference(photos.ids.list_texts()))


def update_index(
    photo_directory: Path,
    index_directory: Path,
    pack_file: Path | None = None,
    *,
    device: str = "auto",
    networks: Sequence[Path] = (),
    threads: int | None = None,
    exclude: Sequence[str] | None = None,
    prune: bool = False,
    verify: bool = False,
) -> UpdateSummary:
    """Describe new and changed photos. Descriptions of missing photos are kept, unless `prune` is set.

    `exclude` replaces the globs that the index has recorded, and None keeps them.
    `verify` reads all stored data to find damage, as does the first update after a search has found some.
    """
    check_index_location(photo_directory, index_directory)
    exclude = list(filter(None, read_exclude_patterns(index_directory) if exclude is None else exclude))
    scan = list_photo_files(photo_directory, exclude)
    with lock_index(index_directory):
        previous = read_previous_manifest(index_directory)
        model = Model(
            pack_file or find_pack(index_directory, previous),
            device,
            networks or (previous.networks if previous else ()),
        )
        if networks:
            model.check_networks()
        check_pack_replacement(index_directory, previous, model)
        previous_photos, cache_file = _get_photos(previous), index_directory / HASH_CACHE_FILE
        file_keys = parse_hashes(compute_file_keys(photo_directory, scan.ids))
        hash_values = _hash_photos(scan, file_keys, previous_photos, cache_file)
        is_readable = hash_values != 0
        columns = list(compress(scan.ids, is_readable)), hash_values[is_readable], file_keys[is_readable]
        manifest = build_manifest(photo_directory, *columns, scan.raw_files, exclude, model, previous)
        check_same_collection(index_directory, previous, manifest, prune)
        photos, described_count = manifest.photos, 0

        def update(writer: SegmentWriter) -> UpdateSummary:
            nonlocal described_count
            write_manifest(index_directory, manifest, model.pack_file)
            cache_file.unlink(missing_ok=True)
            stored_hashes = writer.hash_values
            if positions := _sort_newest_first(
                photo_directory, photos, find_new_photos(photos, stored_hashes)
            ):
                thread_count = threads or os.process_cpu_count() or 1
                with closing(
                    _describe_photos(model, photo_directory, photos, positions, thread_count)
                ) as rows:
                    for row in rows:
                        described_count += 1
                        writer.add_records(row)
            orphans = _find_orphans(stored_hashes, photos, previous_photos, compress(scan.ids, ~is_readable))
            orphan_bytes = writer.estimate_size(orphans)
            writer.compact_segments(orphans if prune else None)
            indexed_count = int(np.count_nonzero(find_hashes(photos.hash_values, writer.hash_values) >= 0))
            return UpdateSummary(
                indexed_count,
                described_count,
                _count_removed_photos(photos, previous_photos, orphans),
                len(scan.ids) - indexed_count,
                len(orphans),
                orphan_bytes,
            )

        return update_segments(index_directory, model, update, verify)
