"""A dataset's directory: its creation, and file lookup that tolerates nesting and spelling differences."""

import filecmp
import os
import shutil
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath

from filelock import FileLock

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.photo_files import PHOTO_SUFFIXES, has_photo_suffix, walk_files


def create_directory_atomically(directory: Path, populate: Callable[[Path], object]) -> Path:
    """Create `directory` with `populate` unless it exists. Concurrent callers wait for the first."""
    if directory.is_dir():
        return directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_name(f".{directory.name}.lock")):
        if not directory.is_dir():
            temporary_directory = directory.with_name(f".{directory.name}.partial")
            shutil.rmtree(temporary_directory, ignore_errors=True)  # Left by a killed process.
            temporary_directory.mkdir()
            try:
                populate(temporary_directory)
                temporary_directory.rename(directory)
            finally:
                shutil.rmtree(temporary_directory, ignore_errors=True)
    return directory


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("\\", "/").removeprefix("./").strip()


def _remove_photo_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix in PHOTO_SUFFIXES else name


def is_absolute_name(name: str) -> bool:
    """Return whether `name` is an absolute POSIX or Windows path."""
    return name.startswith(("/", "\\")) or name[1:3] in (":/", ":\\")


class PhotoNames:
    """A set of relative paths. Case, slashes, Unicode normalization and the suffix only break ties."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)

    def find_name(self, listed_name: str, location: str) -> str | None:
        """Return the name that `listed_name` refers to. `location` prefixes the ambiguity error."""
        if listed_name in self._names:
            return listed_name
        normalized = _normalize_name(listed_name)
        candidates = self._names_by_stem.get(_remove_photo_suffix(normalized), [])
        matches = [name for name in candidates if _normalize_name(name) == normalized] or candidates
        if len(matches) > 1:
            raise InputError(
                f'{location}: "{listed_name}" could be {" or ".join(matches)}. Use the exact name.'
            )
        return matches[0] if matches else None

    @cached_property
    def _names_by_stem(self) -> dict[str, list[str]]:
        names_by_stem = defaultdict(list)
        for name in sorted(self._names):
            names_by_stem[_remove_photo_suffix(_normalize_name(name))].append(name)
        return names_by_stem


class DatasetDirectory:
    """The files below `root`, except those in the directory `skip`."""

    def __init__(self, root: Path, skip: Path | None = None) -> None:
        self.root = root
        self.photos: list[Path] = []
        self.other_files: list[Path] = []
        for path in walk_files(root, skip):
            (self.photos if has_photo_suffix(path) else self.other_files).append(path)
        self._photo_directories = defaultdict(list)
        parents = {path.parent for path in self.photos}
        for directory in sorted({ancestor for parent in parents for ancestor in (parent, *parent.parents)}):
            if directory.is_relative_to(root):
                self._photo_directories[directory.name.lower()].append(directory)
        self._listings: dict[Path, tuple[PhotoNames, dict[str, Path]]] = {}

    def find_files(self, *patterns: str) -> list[Path]:
        """Return the sorted non-photo files whose paths end in one of the case-insensitive `patterns`."""
        return sorted(
            path
            for path in self.other_files
            if any(path.match(glob, case_sensitive=False) for glob in patterns)
        )

    def find_file(self, pattern: str) -> Path | None:
        """Return the least nested match of `pattern`, which must be unique."""
        matches = self.find_files(pattern)
        min_depth = min((len(path.parts) for path in matches), default=0)
        matches = [path for path in matches if len(path.parts) == min_depth]
        if len(matches) > 1:
            raise InputError(
                f"{self.root}: holds both {matches[0]} and {matches[1]}. Pass the directory of one dataset."
            )
        return matches[0] if matches else None

    def find_photo_directories(self, *names: str) -> tuple[Path, ...]:
        """Return the directories with photos that have one of the lower-case `names`, in that order."""
        return tuple(directory for name in names for directory in self._photo_directories.get(name, ()))

    def find_photo(self, name: str, directories: Sequence[Path], location: str) -> tuple[str, Path] | None:
        """Return the id and the path of the photo `name`, from the first of `directories` that has it."""
        if is_absolute_name(name):
            return self._find_absolute_photo(name, directories, location)
        for directory in directories:
            names, paths = self._list_photos(directory)
            if photo_id := names.find_name(name, location):
                return photo_id, paths[photo_id]
        return None

    def _find_absolute_photo(
        self, name: str, directories: Sequence[Path], location: str
    ) -> tuple[str, Path] | None:
        """Match the longest trailing part of `name`, because the dataset may have moved."""
        parts = PureWindowsPath(name).parts[1:]
        for start in range(len(parts)):
            if match := self.find_photo("/".join(parts[start:]), directories, location):
                path = match[1]
                if Path(name).is_file() and path.is_file() and not filecmp.cmp(name, path):
                    return None  # A different photo, outside the dataset.
                parent = next(directory for directory in directories if path.is_relative_to(directory))
                return path.relative_to(parent).as_posix(), path
        return None

    def _list_photos(self, directory: Path) -> tuple[PhotoNames, dict[str, Path]]:
        if directory not in self._listings:
            # Path.relative_to would take seconds on a large dataset.
            prefix = str(directory / "_")[:-1]
            paths = {
                str(path).removeprefix(prefix).replace(os.sep, "/"): path
                for path in self.photos
                if str(path).startswith(prefix)
            }
            self._listings[directory] = PhotoNames(paths), paths
        return self._listings[directory]
