"""Photo discovery in a directory tree, content hashes, and a per-file result cache."""

import hashlib
import json
import logging
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, filterfalse
from pathlib import Path, PurePosixPath
from typing import Any

from sg_retrieval.core.errors import InputError, escape_control_characters
from sg_retrieval.core.store import PathLike, write_text


def _parse_suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


RAW_SUFFIXES = _parse_suffixes(
    "3fr arw cr2 cr3 crw dcr dng erf fff iiq kdc mef mos mrw nef nrw orf pef raf rw2 rwl sr2 srf srw"
)
_CAMERA_SUFFIXES = _parse_suffixes("heic heif hif jpeg jpg")
"""What a camera writes beside a RAW file of the same exposure."""
PHOTO_SUFFIXES = (
    RAW_SUFFIXES | _CAMERA_SUFFIXES | _parse_suffixes("avif bmp gif jfif jpe jxl mpo png tif tiff webp")
)
UNSUPPORTED_SUFFIXES = _parse_suffixes(
    "afphoto apng avifs bpg dcm dds eps exr fits gpr hdr heics ico insp j2k jp2 jpf jps jpx jxr kra pbm pcd "
    "pcx pgm pnm ppm psb psd qoi raw svg tga wdp x3f xcf "
    "3g2 3gp avi flv insv m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv vob webm wmv"
)
"""Image and video formats that are reported but not read."""

# Metadata, previews, snapshots and trash of operating systems and of Synology, QNAP and NetApp servers.
_IGNORED_NAMES = frozenset(
    {
        *("__macosx", "thumbs.db", "desktop.ini", "system volume information", "network trash folder"),
        *("$recycle.bin", "recycler", "#recycle", "@recycle"),
        *("#snapshot", "@sharesnap", "@recently-snapshot", "~snapshot"),
        *("@eadir", "@__thumb", "@transcode"),
    }
)
_LIGHTROOM_CACHE_SUFFIXES = (".lrdata", ".lrcat-data")
# Apple Photos, iPhoto, Aperture and Capture One keep previews and edits beside a directory of originals.
_LIBRARY_SUFFIXES = _parse_suffixes(
    "photoslibrary photolibrary migratedphotolibrary aplibrary migratedaplibrary cocatalog"
)
_ORIGINALS_NAMES = ("originals", "masters")
_MAX_READER_THREADS = 4

logger = logging.getLogger(__name__)


def is_ignored_name(name: str) -> bool:
    """Return whether a file or directory `name` is hidden, or holds previews, snapshots or trash."""
    name = name.lower()
    return name.startswith(".") or name in _IGNORED_NAMES or name.endswith(_LIGHTROOM_CACHE_SUFFIXES)


def has_photo_suffix(path: Path) -> bool:
    return path.suffix.lower() in PHOTO_SUFFIXES


def _normalize_path(path: str) -> PurePosixPath:
    return PurePosixPath(unicodedata.normalize("NFC", path).casefold())


class ExcludePatterns:
    """Case-insensitive globs that exclude files, and whole directories, below `root`.

    A pattern without a slash matches a name at any depth. Any other matches the path relative to `root`,
    the absolute path, or the path from the working directory (which is what shell completion produces).
    """

    def __init__(self, root: PathLike, patterns: Iterable[str]) -> None:
        self._prefixes = ("", os.path.abspath(root), os.path.relpath(root))  # noqa: PTH100
        self._globs = {pattern: _normalize_path(os.path.expanduser(pattern)) for pattern in patterns}  # noqa: PTH111
        self.unmatched_patterns = list(self._globs)

    def match_path(self, relative_path: str) -> bool:
        """Return whether a pattern matches `relative_path` or one of its parent directories."""
        if not self._globs:
            return False
        path = PurePosixPath(relative_path)
        candidates = [
            _normalize_path(candidate)
            for ancestor in (path, *path.parents[:-1])
            for candidate in (ancestor.name, *(str(prefix / ancestor) for prefix in self._prefixes))
        ]
        # Equality covers literal names with glob characters, such as "2024 [private]".
        matches = [
            pattern
            for pattern, glob in self._globs.items()
            if any(candidate == glob or candidate.full_match(glob) for candidate in candidates)
        ]
        self.unmatched_patterns = [pattern for pattern in self.unmatched_patterns if pattern not in matches]
        return bool(matches)


def _walk_relative_paths(
    directory: PathLike, skip: Path | None, exclude: ExcludePatterns | None
) -> Iterator[str]:
    root = Path(directory)
    if not root.is_dir():
        raise InputError(f"{directory}: is not a directory. Check the path.")
    visited = {skip.resolve()} - {root.resolve()} if skip else set()
    pending = [""]
    pending_symlinks: list[str] = []
    # Symbolic links come last, so that a file with two paths is listed under its real one.
    while pending or pending_symlinks:
        prefix = (pending or pending_symlinks).pop()
        if (real_path := (root / prefix).resolve()) in visited:
            continue
        visited.add(real_path)
        for entry in _list_entries(root / prefix):
            relative_path = prefix + entry.name
            if exclude and exclude.match_path(relative_path):
                if entry.is_dir(follow_symlinks=False):
                    visited.add(real_path / entry.name)  # A symbolic link must not include it again.
            elif entry.is_symlink() and Path(entry).is_dir():
                pending_symlinks.append(f"{relative_path}/")
            elif entry.is_dir(follow_symlinks=False):
                pending.append(f"{relative_path}/")
            elif entry.is_symlink() or entry.is_file():  # The reader of a broken link reports it.
                yield relative_path


def walk_files(directory: PathLike, skip: Path | None = None) -> Iterator[Path]:
    """Yield the files below `directory`, without ignored names and the directory `skip`.

    Symbolic links are followed, and each directory is visited once.
    """
    return map(Path(directory).joinpath, _walk_relative_paths(directory, skip, None))


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        name = escape_control_characters(str(directory))
        logger.warning("%s: skipped, because it cannot be listed (%s).", name, error.strerror)
        return []
    if directory.absolute().suffix.lower() in _LIBRARY_SUFFIXES:
        return [entry for entry in entries if entry.name.lower() in _ORIGINALS_NAMES]
    return [entry for entry in entries if not is_ignored_name(entry.name)]


@dataclass(frozen=True, slots=True)
class PhotoScan:
    """The photos of a directory tree, and a summary of what was skipped."""

    directory: Path
    ids: list[str]
    """Paths relative to `directory`. A `Path` for each of a million photos costs more than the scan."""
    unsupported_counts: dict[str, int]
    """Number of unread image and video files by lower-case suffix, in descending order."""
    raw_files: dict[str, str]
    """The RAW files that are not in `ids`, each mapped to the JPEG or HEIF file with the same stem."""
    unmatched_patterns: list[str]

    @property
    def paths(self) -> list[Path]:
        return [self.directory / photo_id for photo_id in self.ids]

    def format_warnings(self) -> list[str]:
        """Return one sentence for the unsupported files, and one for each unmatched exclude pattern."""
        warnings = []
        if self.unsupported_counts:
            counts = ", ".join(f"{count:,} {suffix}" for suffix, count in self.unsupported_counts.items())
            warnings.append(f"Skipped images and videos in unsupported formats: {counts}.")
        warnings += [f"Exclude pattern {pattern!r} matches no path." for pattern in self.unmatched_patterns]
        return warnings


def get_sort_key(relative_path: str) -> str:
    """Order as `Path` does, without the list of parts that it caches for each comparison's operands."""
    return relative_path.replace("/", "\0")


def scan_photos(directory: PathLike, exclude: Iterable[str] = ()) -> PhotoScan:
    """List the photos below `directory` in sorted order. `exclude` holds globs for `ExcludePatterns`."""
    patterns = ExcludePatterns(directory, exclude)
    ids_by_suffix: dict[str, list[str]] = defaultdict(list)
    for file_id in _walk_relative_paths(directory, None, patterns):
        ids_by_suffix[file_id[file_id.rfind(".") :].lower()].append(file_id)

    def select_ids(suffixes: frozenset[str]) -> Iterator[str]:
        return chain.from_iterable(ids for suffix, ids in ids_by_suffix.items() if suffix in suffixes)

    raw_stems = {raw_id: raw_id.rpartition(".")[0] for raw_id in select_ids(RAW_SUFFIXES)}
    camera_ids = sorted(select_ids(_CAMERA_SUFFIXES)) if raw_stems else []
    by_stem = {photo_id.rpartition(".")[0]: photo_id for photo_id in camera_ids}
    raw_files = {raw_id: by_stem[stem] for raw_id, stem in raw_stems.items() if stem in by_stem}
    unsupported = {
        suffix: len(ids) for suffix, ids in ids_by_suffix.items() if suffix in UNSUPPORTED_SUFFIXES
    }
    return PhotoScan(
        Path(directory),
        sorted(filterfalse(raw_files.__contains__, select_ids(PHOTO_SUFFIXES)), key=get_sort_key),
        dict(Counter(unsupported).most_common()),
        raw_files,
        patterns.unmatched_patterns,
    )


def compute_content_hash(path: Path) -> str:
    """Return the first 16 hexadecimal digits of the file's SHA-256."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Replace or remove it.") from error


def map_files_cached[T](
    function: Callable[[Path], T], paths: Sequence[Path], cache_file: PathLike
) -> list[T]:
    """Apply `function` to each of `paths`, caching its JSON-serializable result until the file changes."""
    cache = _read_cache(Path(cache_file))
    keys = [str(path.absolute()) for path in paths]
    signatures = {key: get_file_signature(key) for key in keys}
    stale_keys = [
        key
        for key, signature in signatures.items()
        if not signature or cache.get(key, [None])[0] != signature
    ]
    if stale_keys:
        from tqdm import tqdm  # Not needed by a search, whose startup time matters.

        with ThreadPoolExecutor(min(_MAX_READER_THREADS, os.process_cpu_count() or 1)) as pool:
            results = pool.map(function, map(Path, stale_keys), buffersize=64)
            progress = tqdm(results, "Reading photos", len(stale_keys), leave=False, delay=2, disable=None)
            try:
                for key, result in zip(stale_keys, progress, strict=True):
                    cache[key] = [signatures[key], result]
            finally:  # An interrupted run keeps its partial results.
                write_text(cache_file, json.dumps(cache))
    return [cache[key][1] for key in keys]


def get_file_signature(path: PathLike) -> list[int]:
    """Return a value that changes whenever the file does, or an empty list if `path` does not exist."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return []
    # Copy tools can preserve the size and the mtime, but none can set the ctime.
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def compute_file_keys(directory: Path, file_ids: Iterable[str]) -> Iterator[str]:
    """Yield 16 hexadecimal digits per file below `directory`, which change with its path or signature."""
    prefix = os.path.join(directory.resolve(), "")  # noqa: PTH118
    for path in map(prefix.__add__, file_ids):
        yield hashlib.blake2b(os.fsencode(f"{get_file_signature(path)}{path}"), digest_size=8).hexdigest()


def _read_cache(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError, ValueError:
        return {}
