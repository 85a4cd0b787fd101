"""HDF5 files whose rows are read at random, and verified by a checksum for each."""

import math
import mmap
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from io import FileIO
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from zlib_ng.zlib_ng import crc32  # Seven times as fast as the standard library's.

from sg_retrieval.core.store import (
    DamagedFileError,
    PathLike,
    create_hdf5,
    open_hdf5,
    translate_read_errors,
    write_group,
)

CHECKSUM_GROUP = "checksums"


@cache
def _compute_layout_checksum(dtype: np.dtype, row_shape: tuple[int, ...]) -> int:
    layout = f"{dtype.str} {row_shape}"
    for name, (field_type, offset, *_) in (dtype.fields or {}).items():
        layout += f" {name} {field_type.base.str} {field_type.shape} {offset}"
    return crc32(layout.encode())


def _compute_row_checksums(array: np.ndarray) -> np.ndarray:
    """Return each row's CRC-32. It covers the dtype and shape too, which a damaged header could change."""
    seed = _compute_layout_checksum(array.dtype, array.shape[1:])
    rows = np.ascontiguousarray(array).reshape(len(array), math.prod(array.shape[1:])).view(np.uint8)
    return np.array([crc32(row, seed) for row in rows], np.uint32)


def write_table(
    path: PathLike, kind: str, version: int, columns: Mapping[str, np.ndarray], durable: bool = False
) -> None:
    """Store arrays, which can be structured, with a checksum for each row of each array."""
    with create_hdf5(path, kind, version, durable=durable) as file:
        write_group(file, columns)
        write_group(file, {CHECKSUM_GROUP: {name: _compute_row_checksums(columns[name]) for name in columns}})


@cache
def _decode_dtype(encoded_type: bytes) -> np.dtype:
    """The files of an index share their types, and converting a structured one is slow."""
    return h5py.h5t.decode(encoded_type).dtype


class Column(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    checksums: np.ndarray | None
    checksum_seed: int
    row_size: int


class Table:
    """Thread-safe random access to the rows of a file that `write_table` wrote.

    Rows are read with system calls. With a memory map, truncating the file would kill the reader by SIGBUS.
    """

    def __init__(self, path: Path, kind: str, max_version: int, min_checksum_version: int = 1) -> None:
        """Files of a version below `min_checksum_version` have no checksums."""
        self.path, self._kind = path, kind
        self.columns: dict[str, Column] = {}
        with open_hdf5(path, kind, max_version) as file, translate_read_errors(path, kind):
            self.version = int(file.attrs["format_version"])
            checksum_group = (
                h5py.h5g.open(file.id, CHECKSUM_GROUP.encode())
                if self.version >= min_checksum_version
                else None
            )
            # The low-level interface is several times as fast, and a large index has hundreds of files.
            for name in set(file.id) - {CHECKSUM_GROUP.encode()}:
                dataset, checksums = h5py.h5d.open(file.id, name), None
                dtype, shape = _decode_dtype(dataset.get_type().encode()), dataset.shape
                if checksum_group is not None:
                    stored = h5py.h5d.open(checksum_group, name)
                    if stored.shape != shape[:1]:
                        raise ValueError(f"its column {name.decode()} does not match its checksums")
                    checksums = np.empty(shape[:1], np.uint32)
                    stored.read(h5py.h5s.ALL, h5py.h5s.ALL, checksums, h5py.h5t.NATIVE_UINT32)
                if dtype.hasobject or not shape:
                    raise ValueError(f"its column {name.decode()} is malformed")
                seed, size = _compute_layout_checksum(dtype, shape[1:]), dtype.itemsize * math.prod(shape[1:])
                self.columns[name.decode()] = Column(
                    dtype, shape, dataset.get_offset() or 0, checksums, seed, size
                )

    def get_column(self, name: str) -> Column:
        if name not in self.columns:
            raise DamagedFileError(f"{self.path}: cannot be read as {self._kind} (it has no column {name}).")
        return self.columns[name]

    def read_column(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, list[bool]]:
        """Return `rows` of the column `name`, and whether each matches its checksum, if it has one.

        A search reads a few rows from each of hundreds of files, so this avoids NumPy's overhead per call.
        """
        dtype, shape, offset, checksums, seed, size = self.get_column(name)
        row_list = rows.tolist()
        starts = [index for index, row in enumerate(row_list) if not index or row != row_list[index - 1] + 1]
        with translate_read_errors(self.path, self._kind), FileIO(self.path) as file:
            content = np.empty(len(rows) * size, np.uint8)
            values, view = np.ndarray((len(rows), *shape[1:]), dtype, content), content.data
            for start, stop in pairwise([*starts, len(rows)]):
                file.seek(offset + row_list[start] * size)
                if file.readinto(view[start * size : stop * size]) != (stop - start) * size:
                    raise ValueError("it is truncated")
            return values, [
                checksums is None
                or crc32(view[index * size : (index + 1) * size], seed) == checksums.item(row)
                for index, row in enumerate(row_list)
            ]

    def map_row(self, name: str, row: int) -> np.ndarray:
        """Like `read_verified`, without a copy. If the file is later truncated, using the row is fatal."""
        dtype, shape, offset, checksums, seed, size = self.get_column(name)
        with translate_read_errors(self.path, self._kind), FileIO(self.path) as file:
            # Numba would compile each kernel again for a read-only array.
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY, trackfd=False)
            content = np.frombuffer(pages, np.uint8, size, offset + row * size)
            if checksums is None or crc32(content.data, seed) != checksums[row]:
                raise DamagedFileError(f"{self.path}: row {row} of {name} is damaged.")
            return np.ndarray(shape[1:], dtype, content)

    def prefetch_rows(self, name: str, rows: np.ndarray) -> None:
        """Ask Linux to start reading `rows`, since reads in sequence would each wait for the disk."""
        if sys.platform == "linux":
            _, _, offset, _, _, size = self.get_column(name)
            with suppress(OSError), FileIO(self.path) as file:
                for row in rows.tolist():
                    os.posix_fadvise(file.fileno(), offset + row * size, size, os.POSIX_FADV_WILLNEED)

    def read_verified(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return `rows` of the column `name`. Raise DamagedFileError if any does not match its checksum."""
        values, is_valid = self.read_column(name, rows)
        if not all(is_valid):
            raise DamagedFileError(f"{self.path}: row {rows[is_valid.index(False)]} of {name} is damaged.")
        return values
