"""The files at the top of an index directory: the manifest, the copy of the pack and the lock."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import compute_file_digest
from sg_retrieval.core.photo_files import is_ignored_name
from sg_retrieval.search import model
from sg_retrieval.search.photo_table import UNREAD_TIME, PhotoTable, find_hashes, parse_hashes, read_shard

FORMAT_VERSION = 4
MANIFEST_FILE = "catalogue.json"
PACK_FILE = "pack.h5"
LOCK_FILE = "lock"
HASH_CACHE_FILE = "hashes.json"
"""The content hashes of a run that has not yet written its manifest."""
DAMAGE_MARKER_FILE = "damaged"
"""An empty file, by which a search that read damaged data makes the next update verify everything."""
SHARD_DIRECTORY = "catalogue"
SEGMENT_DIRECTORY = "segments"
DERIVED_DIRECTORY = "derived"
_SUBDIRECTORIES = SHARD_DIRECTORY, SEGMENT_DIRECTORY, DERIVED_DIRECTORY
INDEX_ENTRIES = {MANIFEST_FILE, PACK_FILE, LOCK_FILE, HASH_CACHE_FILE, DAMAGE_MARKER_FILE, *_SUBDIRECTORIES}

_STORED_NAMES = {
    "photo_directory": "photo_folder",
    "pack_digest": "pack_digest",
    "networks": "networks",
    "exclude": "exclude",
}
_SHARD_NAME_PATTERN = "[0-9a-f]" * 32 + ".h5"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Manifest:
    """The photos that an index covers, and the models that describe them."""

    photo_directory: str
    pack_digest: str
    networks: list[str]
    """The directories of the pretrained models, so that a search need not import the hub's client."""
    photos: PhotoTable
    exclude: list[str] = field(default_factory=list)
    is_complete: bool = True
    """False if `photos` lacks those of a damaged shard."""


def _convert_legacy_photos(values: dict[str, Any]) -> PhotoTable:
    """Versions 1 and 2 map ids to content hashes, and version 2 those to times. Version 3 has columns."""
    if values["format_version"] < 3:
        hashes, times_by_hash = dict(values["photos"]), dict(values.get("capture_times", {}))
        ids, hash_values = list(hashes), parse_hashes(hashes.values())
        texts = np.array([times_by_hash.get(content_hash, "") for content_hash in hashes.values()], object)
    else:
        ids, hash_values = values["photo_ids"], parse_hashes([values["content_hashes"]])
        texts = np.array(values["capture_times"], object)
    times = np.where(texts == "", UNREAD_TIME, texts.astype("datetime64[us]"))
    return PhotoTable.build(ids, hash_values, times, raw_files=values.get("raw_files"))


@contextmanager
def _parse_manifest_file(index_directory: Path) -> Iterator[dict[str, Any]]:
    """Yield the stored values, and report an exception that their use raises as damage."""
    path = index_directory / MANIFEST_FILE
    try:
        values = json.loads(path.read_bytes())
        if (version := values["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{index_directory}: has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade sg-retrieval, or index the photos into a new directory."
            )
        yield values
    except InputError:
        raise
    except FileNotFoundError, NotADirectoryError:
        raise InputError(
            f"{index_directory}: holds no index. "
            f"Build one with `sg-retrieval index PHOTOS --index {index_directory}`."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path}: is damaged ({error}). Delete that file and index the photos again, "
            "which reuses their descriptions."
        ) from error


def read_manifest(index_directory: Path, drop_damaged: bool = False) -> Manifest:
    """`drop_damaged` deletes damaged shards instead of raising DamagedFileError, and needs the lock."""
    with _parse_manifest_file(index_directory) as values:
        settings = {name: values[key] for name, key in _STORED_NAMES.items() if key in values}
        if values["format_version"] < 4:
            return Manifest(**settings, photos=_convert_legacy_photos(values))
        shards = []
        for name in values["shards"]:
            if not fnmatchcase(name, _SHARD_NAME_PATTERN):
                raise ValueError(f"{name!r} is not the name of a shard")
            path = index_directory / SHARD_DIRECTORY / name
            try:
                shards.append(read_shard(path))
            except store.DamagedFileError as error:
                if not drop_damaged:
                    raise
                logger.warning("%s The photos that it lists will be hashed again.", error)
                path.unlink(missing_ok=True)
        is_complete = len(shards) == len(values["shards"])
        return Manifest(**settings, photos=PhotoTable.join_shards(shards), is_complete=is_complete)


def read_previous_manifest(index_directory: Path) -> Manifest | None:
    """Return the undamaged part of the manifest that an update replaces. The caller holds the lock."""
    is_present = (index_directory / MANIFEST_FILE).exists()
    return read_manifest(index_directory, drop_damaged=True) if is_present else None


def read_exclude_patterns(index_directory: Path) -> list[str]:
    if not (index_directory / MANIFEST_FILE).exists():
        return []
    with _parse_manifest_file(index_directory) as values:
        return list(values.get("exclude", []))


def check_same_collection(
    index_directory: Path, previous: Manifest | None, current: Manifest, prune: bool
) -> None:
    """A photo directory may move, but a mistyped or partly unmounted one must not replace the index."""
    has_moved = previous and previous.photo_directory != current.photo_directory
    if previous is None or not (has_moved or prune):
        return
    if not previous.is_complete:
        raise InputError(
            f"{index_directory}: has a damaged list of photos. Index {previous.photo_directory} once "
            f"without --prune first. If that directory has moved, delete {MANIFEST_FILE}."
        )
    total = len(previous.photos)
    dropped_count = np.count_nonzero(find_hashes(previous.photos.hash_values, current.photos.hash_values) < 0)
    if 2 * dropped_count <= total:
        return
    summary = (
        f"{current.photo_directory} lacks {dropped_count:,} of its {total:,} photos, so nothing was changed"
    )
    if has_moved:
        raise InputError(
            f"{index_directory}: is the index of {previous.photo_directory}. {summary}. "
            "Pass that directory, or a new index."
        )
    raise InputError(
        f"{index_directory}: {summary}. If they are really gone, index once without --prune first."
    )


def write_manifest(index_directory: Path, manifest: Manifest, pack_file: Path) -> None:
    """Write `manifest` and a copy of `pack_file`, where the files differ. The caller holds the lock."""
    if _compute_pack_copy_digest(index_directory) != manifest.pack_digest:
        with store.write_atomically(index_directory / PACK_FILE, durable=True) as temporary_path:
            shutil.copyfile(pack_file, temporary_path)
    path, shard_directory = index_directory / MANIFEST_FILE, index_directory / SHARD_DIRECTORY
    shard_names = manifest.photos.write_shards(shard_directory)
    settings = {key: getattr(manifest, name) for name, key in _STORED_NAMES.items()}
    content = json.dumps({"format_version": FORMAT_VERSION, **settings, "shards": shard_names}).encode()
    if not path.exists() or path.read_bytes() != content:
        # Durable, since the shards that the previous contents name are deleted next.
        with store.write_atomically(path, durable=True) as temporary_path:
            temporary_path.write_bytes(content)
    for shard_path in list(shard_directory.glob(_SHARD_NAME_PATTERN)):
        if shard_path.name not in shard_names:
            shard_path.unlink()


def _compute_pack_copy_digest(index_directory: Path) -> str | None:
    path = index_directory / PACK_FILE
    return compute_file_digest(path) if path.is_file() else None


def find_pack(index_directory: Path, manifest: Manifest | None) -> Path:
    """Return the pack of an index. Every built-in pack resolves to the current one, even without its copy."""
    copy_digest = _compute_pack_copy_digest(index_directory)
    digest = manifest.pack_digest if manifest else copy_digest
    if digest is None:
        if any((index_directory / SEGMENT_DIRECTORY).glob("*.h5")):
            raise InputError(
                f"{index_directory}: has descriptions, but neither {MANIFEST_FILE} nor {PACK_FILE} "
                "to identify their pack. Pass that pack to `index --model`. "
                f"The built-in one is {model.DEFAULT_PACK}."
            )
        return model.DEFAULT_PACK
    if model.is_built_in_pack(digest):
        return model.DEFAULT_PACK
    if copy_digest != digest:
        raise InputError(
            f"{index_directory / PACK_FILE}: is {'damaged or replaced' if copy_digest else 'missing'}. Run "
            "`sg-retrieval index` with `--model` and the pack that built this index "
            f"(SHA-256 {digest[:16]}...), which reuses the descriptions."
        )
    return index_directory / PACK_FILE


def _check_entries(index_directory: Path) -> None:
    names = {path.name for path in index_directory.iterdir() if not is_ignored_name(path.name)}
    is_index = MANIFEST_FILE in names and bool(names & {PACK_FILE, SEGMENT_DIRECTORY})
    if (unexpected := sorted(names - INDEX_ENTRIES)) and not is_index:
        raise InputError(
            f"{index_directory}: is not an index, and contains {', '.join(unexpected[:3])}. "
            "Pass a new directory, an empty one or an existing index to --index."
        )


@contextmanager
def lock_index(index_directory: Path, blocking: bool = True) -> Iterator[None]:
    """Hold the writer's lock, which the operating system releases if the process is killed.

    Without `blocking`, a lock that another process holds raises TimeoutError.
    """
    from filelock import FileLock

    index_directory.mkdir(parents=True, exist_ok=True)
    _check_entries(index_directory)
    lock = FileLock(index_directory / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except TimeoutError:
        if not blocking:
            raise
        logger.warning("%s: another run is writing this index. Waiting for it to end.", index_directory)
        lock.acquire()
    try:
        for subdirectory in ("", *_SUBDIRECTORIES):
            for temporary_path in (index_directory / subdirectory).glob(".*.partial.*"):
                temporary_path.unlink()
        yield
    finally:
        lock.release()
