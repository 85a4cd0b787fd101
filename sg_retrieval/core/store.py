"""Atomic file writes, and HDF5 files that record their kind and format version."""

import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Protocol, get_type_hints

import h5py
import numpy as np

from sg_retrieval.core.errors import InputError

FORMAT_VERSION = 1
"""The version of each kind of file that does not declare its own."""

type PathLike = str | os.PathLike[str]


class DamagedFileError(InputError):
    """A file has invalid contents. Unlike a permission error, an I/O error or a newer format, it is final."""


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def write_atomically(path: PathLike, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block completes.

    The data is flushed to the disk first if `path` exists or `durable` is set, so that a power failure
    cannot lose both the old and the new contents.
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.partial{target.suffix}")
    try:
        yield temporary_path
        if durable or target.exists():
            _sync_path(temporary_path)
        temporary_path.replace(target)
        if durable:
            with suppress(OSError):  # Some network file systems cannot sync a directory.
                _sync_path(target.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


@contextmanager
def create_hdf5(
    path: PathLike, kind: str, version: int = FORMAT_VERSION, /, *, durable: bool = False, **provenance: Any
) -> Iterator[h5py.File]:
    """Create a file of `kind` atomically. Each `provenance` value becomes a JSON attribute."""
    # Through a Python file object, a full disk raises OSError. HDF5's own driver can crash the process.
    with (
        write_atomically(path, durable) as temporary_path,
        temporary_path.open("w+b") as stream,
        h5py.File(stream, "w") as file,
    ):
        file.attrs.update(kind=kind, format_version=version)
        file.attrs.update({name: json.dumps(value) for name, value in provenance.items()})
        yield file


@contextmanager
def translate_read_errors(path: PathLike, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, LookupError, ValueError, TypeError, RuntimeError) as error:  # h5py raises all of these.
        error_type = InputError if getattr(error, "errno", None) else DamagedFileError
        raise error_type(f"{path}: cannot be read as {kind} ({error}).") from error


@contextmanager
def open_hdf5(path: PathLike, kind: str, max_version: int = FORMAT_VERSION) -> Iterator[h5py.File]:
    with translate_read_errors(path, kind):
        # HDF5's locks fail on some network file systems, and no file is read while it is written.
        file = h5py.File(path, "r", locking=False)
    with file:
        with translate_read_errors(path, kind):
            if file.attrs.get("kind") != kind:
                raise DamagedFileError(f"{path}: holds {file.attrs.get('kind', 'unknown data')}, not {kind}.")
            if (version := file.attrs["format_version"]) > max_version:
                raise InputError(
                    f"{path}: has format version {version}, and this release reads up to {max_version}. "
                    "Upgrade sg-retrieval."
                )
        yield file


def write_group(group: h5py.Group, values: Mapping[str, Any]) -> None:
    """Store arrays, numbers, strings, tuples of strings, and dicts of those."""
    for name, value in values.items():
        if isinstance(value, dict):
            write_group(group.create_group(name), value)
        else:
            is_text = isinstance(value, str | tuple)
            group.create_dataset(name, data=np.array(value, dtype=h5py.string_dtype()) if is_text else value)


def read_node(node: h5py.Dataset | h5py.Group) -> Any:
    """Return the value that `write_group` stored as `node`."""
    if isinstance(node, h5py.Group):
        return {name: read_node(child) for name, child in node.items()}
    if h5py.check_string_dtype(node.dtype):
        text = node.asstr()[()]
        return text if isinstance(text, str) else tuple(text)
    return node[()] if node.ndim else node[()].item()


def write_hdf5(path: PathLike, kind: str, **values: Any) -> None:
    with create_hdf5(path, kind) as file:
        write_group(file, values)


def read_hdf5(path: PathLike, kind: str, max_version: int = FORMAT_VERSION) -> dict[str, Any]:
    with open_hdf5(path, kind, max_version) as file, translate_read_errors(path, kind):
        return read_node(file)


class Layout:
    """The stored names of a dataclass, written out so that renaming a class or a field changes no file."""

    def __init__(self, kind: str, *migrations: Callable[[dict[str, Any]], None], **stored_names: str) -> None:
        """`stored_names` maps each field to the name of its HDF5 dataset or group.

        Migration i updates the stored values of format version i + 1 to the next version, in place.
        """
        self.kind, self.migrations, self.stored_names = kind, migrations, stored_names
        self.version = FORMAT_VERSION + len(migrations)


class Record(Protocol):
    """A dataclass whose fields are values that `write_group` accepts, or other records."""

    LAYOUT: ClassVar[Layout]


def encode_record(record: Record) -> dict[str, Any]:
    values = {name: getattr(record, field) for field, name in record.LAYOUT.stored_names.items()}
    return {
        name: encode_record(value) if hasattr(value, "LAYOUT") else value for name, value in values.items()
    }


_get_field_types = cache(get_type_hints)


def decode_record[T: Record](values: Mapping[str, Any], record_type: type[T]) -> T:
    field_types = _get_field_types(record_type)
    arguments = {}
    for field, name in record_type.LAYOUT.stored_names.items():
        is_record = hasattr(field_types[field], "LAYOUT")
        arguments[field] = decode_record(values[name], field_types[field]) if is_record else values[name]
    return record_type(**arguments)


def save_record(path: PathLike, record: Record) -> None:
    with create_hdf5(path, record.LAYOUT.kind, record.LAYOUT.version) as file:
        write_group(file, encode_record(record))


def load_record[T: Record](path: PathLike, record_type: type[T]) -> T:
    layout = record_type.LAYOUT
    with open_hdf5(path, layout.kind, layout.version) as file, translate_read_errors(path, layout.kind):
        values = read_node(file)
        for migrate in layout.migrations[file.attrs["format_version"] - 1 :]:
            migrate(values)
        return decode_record(values, record_type)


def load_field(path: PathLike, record_type: type[Record], field: str) -> Any:
    """Read one field of a stored record, without reading the others."""
    layout = record_type.LAYOUT
    with open_hdf5(path, layout.kind, layout.version) as file:
        return read_node(file[layout.stored_names[field]])


def memory_map_dataset(dataset: h5py.Dataset) -> np.ndarray:
    """Map a large array into memory, so that concurrent jobs share one copy in the page cache."""
    if not dataset.size:
        return dataset[()]
    return np.asarray(
        np.memmap(dataset.file.filename, dataset.dtype, "r", dataset.id.get_offset(), dataset.shape)
    )
