"""A consistent view of an index that another process may be writing."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.photo_files import get_file_signature
from sg_retrieval.core.store import DamagedFileError
from sg_retrieval.search.gallery import Gallery
from sg_retrieval.search.manifest import (
    DAMAGE_MARKER_FILE,
    MANIFEST_FILE,
    find_pack,
    lock_index,
    read_manifest,
    write_manifest,
)
from sg_retrieval.search.model import Model, is_built_in_pack
from sg_retrieval.search.photo_table import select_distinct
from sg_retrieval.search.segments import Segment, list_segment_files
from sg_retrieval.search.threads import limit_blas_threads

type Signatures = dict[Path, list[int]]

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Snapshot:
    """An index at one moment. `signatures` of the manifest and the segments show when it is outdated."""

    signatures: Signatures
    model: Model
    gallery: Gallery


class SnapshotReader:
    """It is thread-safe."""

    def __init__(self, index_directory: Path, device: str = "auto", map_sketches: bool = False) -> None:
        self._directory, self._device, self._map_sketches = index_directory, device, map_sketches
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None

    def _get_signatures(self) -> Signatures:
        paths = self._directory / MANIFEST_FILE, *list_segment_files(self._directory)
        return {path: get_file_signature(path) for path in paths}

    def _load_snapshot(self, signatures: Signatures, previous: Snapshot | None) -> Snapshot:
        """Load the index, and reuse the model and the unchanged segments of `previous`."""
        manifest_path, *segment_paths = signatures
        unchanged = {
            path for path in signatures if previous and previous.signatures.get(path) == signatures[path]
        }
        manifest = (
            previous.gallery.manifest
            if previous and manifest_path in unchanged
            else read_manifest(self._directory)
        )
        if previous and (manifest.pack_digest, manifest.networks) == (
            previous.gallery.manifest.pack_digest,
            previous.gallery.manifest.networks,
        ):
            model, reusable = previous.model, {segment.path: segment for segment in previous.gallery.segments}
        else:
            model, reusable = Model(find_pack(self._directory, manifest), self._device, manifest.networks), {}
        segments = [
            reusable[path]
            if path in unchanged and path in reusable
            else Segment(path, model, self._map_sketches)
            for path in segment_paths
        ]
        if previous is None and any(segment.is_legacy for segment in segments):
            logger.warning(
                "%s: has an older format, which is slow to search. `sg-retrieval index` converts it to one "
                "that takes a third of the space, and describes no photo again.",
                self._directory,
            )
        if manifest.pack_digest != model.pack_digest:
            # The index moves to the current built-in pack, only in memory if it is locked or read-only.
            with suppress(OSError), lock_index(self._directory, blocking=False):
                if get_file_signature(manifest_path) == signatures[manifest_path]:
                    write_manifest(
                        self._directory, replace(manifest, pack_digest=model.pack_digest), model.pack_file
                    )
        return Snapshot(signatures, model, Gallery(manifest, segments))

    @limit_blas_threads
    def read_snapshot[T](self, read: Callable[[Snapshot], T]) -> T:
        """Call `read` on the current snapshot. Retry if it fails because a writer has replaced a file."""
        while True:
            signatures: Signatures = {}
            try:
                with self._lock:
                    signatures = self._get_signatures()
                    if self._snapshot is None or self._snapshot.signatures != signatures:
                        self._snapshot = self._load_snapshot(signatures, self._snapshot)
                    snapshot = self._snapshot
                return read(snapshot)
            except InputError as error:
                if signatures != self._get_signatures():
                    continue
                if isinstance(error, DamagedFileError):
                    raise InputError(f"{error} {self._request_repair()}") from error
                raise

    def _request_repair(self) -> str:
        """Make the next update verify the whole index, and return advice for the user."""
        try:
            (self._directory / DAMAGE_MARKER_FILE).touch()
        except OSError:
            return "Index the photos again with --verify, which describes only the affected ones."
        return "Index the photos again, which describes only the affected ones."


def summarize_index(index_directory: Path, snapshot: Snapshot) -> dict[str, Any]:
    gallery, manifest = snapshot.gallery, snapshot.gallery.manifest
    times = gallery.capture_times[~np.isnat(gallery.capture_times)]
    return {
        "index": str(index_directory),
        "photo_directory": manifest.photo_directory,
        "photos": len(gallery),
        "distinct_photos": len(gallery.distinct_indices),
        "undescribed_photos": len(manifest.photos) - len(gallery),
        "prunable_descriptions": len(select_distinct(gallery.stored_hashes)) - len(gallery.distinct_indices),
        "dated_photos": len(times),
        "first_taken": times.min().item().isoformat() if len(times) else None,
        "last_taken": times.max().item().isoformat() if len(times) else None,
        "exclude": list(manifest.exclude),
        "pack": "built-in" if is_built_in_pack(manifest.pack_digest) else "custom",
        "pack_digest": snapshot.model.pack_digest,
        "bytes": sum(sum(get_file_signature(path)[:1]) for path in index_directory.rglob("*.*")),
    }
