"""Matching of each scene to a decodable photo file."""

import errno
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import compute_source_digest
from sg_retrieval.core.photo_files import compute_content_hash, map_files_cached
from sg_retrieval.core.photos import open_photo, read_photo_orientation, read_photo_size
from sg_retrieval.datasets.directory import DatasetDirectory, is_absolute_name
from sg_retrieval.datasets.fingerprints import THUMBNAIL_SIDE, compute_fingerprint
from sg_retrieval.datasets.formats.base import Scene
from sg_retrieval.datasets.records import Diagnostics

JPEG_REDUCTION_FACTORS = (1, 2, 4, 8)
# A corrupt header can make a decoder seek to an invalid offset, which is EINVAL.
_PERMANENT_ERRNOS = (None, errno.EACCES, errno.EPERM, errno.EINVAL)
_BROKEN_LINK_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


@dataclass(frozen=True, slots=True, eq=False)
class MatchedScene:
    scene: Scene
    photo_id: str
    path: Path
    content_hash: str
    size: tuple[int, int]
    orientation: int
    fingerprint: str


def match_photos(
    scenes: Iterable[Scene], directory: DatasetDirectory, work_directory: Path, diagnostics: Diagnostics
) -> list[MatchedScene]:
    """Return the scenes whose photo exists and can be decoded, without duplicates."""
    located = _locate_photos(scenes, directory, diagnostics)
    cache_file = work_directory / f"photos-{compute_source_digest(__name__)}.json"
    results = map_files_cached(_inspect_photo, [path for _, _, path in located], cache_file)
    matches = []
    for (scene, photo_id, path), result in zip(located, results, strict=True):
        if isinstance(result, str):
            diagnostics.record_skipped_photo("photo that cannot be read", result)
        else:
            content_hash, width, height, *details = result
            matches.append(MatchedScene(scene, photo_id, path, content_hash, (width, height), *details))
    return matches


def _locate_photos(
    scenes: Iterable[Scene], directory: DatasetDirectory, diagnostics: Diagnostics
) -> list[tuple[Scene, str, Path]]:
    located: dict[tuple[str, Path], tuple[Scene, str, Path]] = {}
    for scene in scenes:
        is_absolute = is_absolute_name(scene.photo_name)
        if not (match := directory.find_photo(scene.photo_name, scene.directories, scene.location)):
            is_outside = is_absolute and Path(scene.photo_name).is_file()
            kind = "photo outside the dataset directory" if is_outside else "photo whose file is missing"
            diagnostics.record_skipped_photo(kind, f"{scene.location}: not in {scene.directories[0]}")
            continue
        photo_id, path = match
        if photo_id != scene.photo_name and not (is_absolute and scene.photo_name.endswith(f"/{photo_id}")):
            diagnostics.record_repair("photo found under a different name", f"{scene.location}: {photo_id}")
        first_scene, _, _ = located.setdefault((scene.split, path), (scene, photo_id, path))
        if first_scene is scene:
            continue
        if first_scene.graph != scene.graph or not np.array_equal(first_scene.boxes, scene.boxes):
            raise InputError(
                f"{scene.location}: lists the same photo as {first_scene.location}, with other annotations. "
                "Merge the two records, or remove one."
            )
        diagnostics.record_repair("photo listed twice counted once", scene.location)
    listed_paths = {path for _, _, path in located.values()}
    for path in sorted(path for path in directory.photos if path not in listed_paths):
        diagnostics.record_skip("photo with no annotations", str(path))
    # Two annotation files of one split can each have their own "1.jpg".
    id_counts = Counter((scene.split, photo_id) for scene, photo_id, _ in located.values())
    return [
        (
            scene,
            photo_id
            if id_counts[scene.split, photo_id] == 1
            else path.relative_to(directory.root).as_posix(),
            path,
        )
        for scene, photo_id, path in located.values()
    ]


def _inspect_photo(path: Path) -> list[Any] | str:
    """Return the photo's content hash, width, height, orientation and fingerprint, or why it is unusable."""
    try:
        # Only decoding detects truncation, which would otherwise fail a job late in the run.
        photo, size = open_photo(path, min_side=THUMBNAIL_SIDE), read_photo_size(path)
        reduced_sizes = [
            tuple(math.ceil(side / factor) for side in size) for factor in JPEG_REDUCTION_FACTORS
        ]
        if photo.size not in reduced_sizes:
            return f"{path}: declares the size {size}, but decodes to {photo.size}. Replace or remove it."
        content_hash = compute_content_hash(path)
        return [content_hash, *size, read_photo_orientation(path), compute_fingerprint(photo, content_hash)]
    except InputError as error:
        cause = error.__cause__
        if not isinstance(cause, OSError) or cause.errno in _PERMANENT_ERRNOS:
            return str(error)
        if cause.errno in _BROKEN_LINK_ERRNOS and path.is_symlink():
            return str(error)
        # Results are cached until the file changes, so a transient error would drop the photo permanently.
        raise InputError(
            f"{path}: is temporarily unreadable ({cause.strerror}). Check its drive and run again."
        ) from cause
