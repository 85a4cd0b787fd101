"""The photos of an index as columns, and the files that store them.

A Python object for each of a million photos would take seconds to build, so texts are decoded on demand.
The table is stored in shards that are named by their contents. An update rewrites only those that differ.
"""

import hashlib
from binascii import unhexlify
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Int64, UInt8, UInt64

from sg_retrieval.core import store
from sg_retrieval.core.photo_files import RAW_SUFFIXES, get_sort_key
from sg_retrieval.core.table import Table, write_table

SHARD_KIND = "photo table shard"
MIN_SHARD_SIZE, BOUNDARY_INTERVAL = 4096, 16_384
"""A shard starts at a content hash that is a multiple of the interval, so an insertion shifts no other."""
SLOTS_PER_HASH = 2
UNREAD_TIME = np.datetime64(np.iinfo(np.int64).min + 1, "us")
"""The capture time of a photo that has not been read yet. One that has none gets NaT."""

_TEXT_CODEC = "utf-8", "surrogatepass"
_RAW_SEPARATOR = "//"
_COLUMN_TYPES = {
    "ids": np.uint8,
    "raw_ids": np.uint8,
    "hash_values": np.uint64,
    "file_keys": np.uint64,
    "capture_times": np.int64,
    "starts_directory": np.uint8,
}

type Hashes = UInt64[np.ndarray, " count"]


def decode_hashes(joined_hashes: bytes) -> Hashes:
    """Return hashes of 16 hexadecimal digits as 64-bit integers, which sort and compare quickly."""
    return np.frombuffer(unhexlify(joined_hashes), "<u8")


def parse_hashes(hashes: Iterable[str]) -> Hashes:
    return decode_hashes("".join(hashes).encode())


def format_hash(hash_value: np.uint64) -> str:
    return int(hash_value).to_bytes(8, "little").hex()


def find_hashes(targets: Hashes, hash_values: Hashes) -> Int64[np.ndarray, " count"]:
    """Return an index into `hash_values` for each of `targets`, or -1 for one that it lacks."""
    if not (len(targets) and len(hash_values)):
        return np.full(len(targets), -1)
    # A hash table is several times as fast as sorting. The values that lose their slot get a smaller table.
    table = np.zeros(SLOTS_PER_HASH * len(hash_values) + 1, np.int32)
    slots = (hash_values % len(table)).view(np.int64)
    table[slots] = np.arange(len(hash_values), dtype=np.int32)
    displaced = np.flatnonzero(hash_values.take(table.take(slots)) != hash_values)
    indices = table.take((targets % len(table)).view(np.int64)).astype(np.int64)
    missed = np.flatnonzero(hash_values.take(indices) != targets)
    indices[missed] = np.append(displaced, -1)[find_hashes(targets[missed], hash_values[displaced])]
    return indices


def select_distinct(hash_values: Hashes) -> Int64[np.ndarray, " distinct"]:
    """Return the index of the first occurrence of each value, in ascending order."""
    return np.sort(np.unique(hash_values, return_index=True)[1])


class TextColumn:
    """Strings in one buffer, each terminated by a zero byte."""

    def __init__(self, buffer: UInt8[np.ndarray, " bytes"]) -> None:
        self.buffer = buffer

    @cached_property
    def offsets(self) -> Int64[np.ndarray, " count_plus_one"]:
        return np.concatenate([[0], np.flatnonzero(self.buffer == 0) + 1])

    def slice_buffer(self, start: int, stop: int) -> UInt8[np.ndarray, " bytes"]:
        return self.buffer[self.offsets[start] : self.offsets[stop]]

    def get_text(self, position: int) -> str:
        return str(self.slice_buffer(position, position + 1)[:-1].data, *_TEXT_CODEC)

    def list_texts(self) -> list[str]:
        return str(self.buffer.data, *_TEXT_CODEC).split("\0")[:-1]


def _encode_texts(texts: Iterable[str]) -> UInt8[np.ndarray, " bytes"]:
    return np.frombuffer("\0".join([*texts, ""]).encode(*_TEXT_CODEC), np.uint8)


class PhotoTable:
    """Photos in the order of `get_sort_key`. A photo is searchable once a segment has a row for its hash."""

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self._columns = columns
        self.ids, self._raw_ids = TextColumn(columns["ids"]), TextColumn(columns["raw_ids"])
        self.hash_values: Hashes = columns["hash_values"]
        self.file_keys: Hashes = columns["file_keys"]
        """Each file's `compute_file_key` when it was hashed, or 0 if that is unknown."""
        self.capture_times = columns["capture_times"].view("datetime64[us]")

    @classmethod
    def build(
        cls,
        ids: Sequence[str],
        hash_values: Hashes,
        capture_times: np.ndarray,
        file_keys: Hashes | None = None,
        raw_files: Mapping[str, str] | None = None,
    ) -> Self:
        """`ids` can have any order. `raw_files` maps a RAW file's id to that of the photo beside it."""
        if not len(ids) == len(hash_values) == len(capture_times):
            raise ValueError("its columns differ in length")
        order = np.argsort(np.array(list(map(get_sort_key, ids)), object), kind="stable")
        ids = np.array(ids, object)[order].tolist()
        raw_ids: dict[str, list[str]] = {}
        for raw_id, photo_id in (raw_files or {}).items():
            raw_ids.setdefault(photo_id, []).append(raw_id)
        directories = (photo_id.rpartition("/")[0] for photo_id in ids)
        changes = (current != previous for previous, current in pairwise(chain([None], directories)))
        return cls(
            {
                "ids": _encode_texts(ids),
                "raw_ids": _encode_texts(_RAW_SEPARATOR.join(raw_ids.get(photo_id, ())) for photo_id in ids),
                "hash_values": hash_values[order],
                "file_keys": np.zeros(len(ids), np.uint64) if file_keys is None else file_keys[order],
                "capture_times": capture_times.astype("datetime64[us]").view(np.int64)[order],
                "starts_directory": np.fromiter(changes, np.uint8),
            }
        )

    def __len__(self) -> int:
        return len(self.hash_values)

    def get_raw_ids(self, position: int) -> list[str]:
        """Return the ids of the RAW files that the photo at `position` represents."""
        return list(filter(None, self._raw_ids.get_text(position).split(_RAW_SEPARATOR)))

    def _bisect_ids(self, photo_id: str) -> int:
        return bisect_left(
            range(len(self)), get_sort_key(photo_id), key=lambda other: get_sort_key(self.ids.get_text(other))
        )

    def find_id(self, photo_id: str) -> int | None:
        """Return the position of the photo with `photo_id`."""
        position = self._bisect_ids(photo_id)
        return position if position < len(self) and self.ids.get_text(position) == photo_id else None

    def find_raw_id(self, raw_id: str) -> int | None:
        """Return the position of the photo that represents the RAW file `raw_id`, whose stem it shares."""
        stem, _, suffix = raw_id.rpartition(".")
        if f".{suffix.lower()}" not in RAW_SUFFIXES:
            return None
        positions = range(self._bisect_ids(f"{stem}."), self._bisect_ids(f"{stem}0"))  # "0" follows ".".
        return next((position for position in positions if raw_id in self.get_raw_ids(position)), None)

    @cached_property
    def directory_runs(self) -> tuple[list[str], Int64[np.ndarray, " runs"]]:
        """The directory and the length of each run of photos in one directory."""
        starts = np.flatnonzero(self._columns["starts_directory"])
        names = [self.ids.get_text(start).rpartition("/")[0] for start in starts.tolist()]
        return names, np.diff(starts, append=len(self))

    def _slice_columns(self, start: int, stop: int) -> dict[str, np.ndarray]:
        columns = {name: column[start:stop] for name, column in self._columns.items()}
        # A shard must not depend on its neighbors, which can change or be damaged.
        columns["starts_directory"] = np.r_[np.uint8(1), columns["starts_directory"][1:]]
        return columns | {
            "ids": self.ids.slice_buffer(start, stop),
            "raw_ids": self._raw_ids.slice_buffer(start, stop),
        }

    def write_shards(self, directory: Path) -> list[str]:
        """Write the shards that `directory` lacks. Return the file names of all shards, in order."""
        starts, names = [0], []
        for boundary in np.flatnonzero(self.hash_values % BOUNDARY_INTERVAL == 0).tolist():
            if boundary - starts[-1] >= MIN_SHARD_SIZE:
                starts.append(boundary)
        for start, stop in pairwise([*starts, len(self)] if len(self) else []):
            columns, digest = self._slice_columns(start, stop), hashlib.sha256()
            for name in _COLUMN_TYPES:
                digest.update(columns[name].data)
            names.append(f"{digest.hexdigest()[:32]}.h5")
            if not (directory / names[-1]).exists():
                rows = {name: column[None] for name, column in columns.items()}
                write_table(directory / names[-1], SHARD_KIND, store.FORMAT_VERSION, rows, durable=True)
        return names

    @classmethod
    def join_shards(cls, shards: Sequence[Mapping[str, np.ndarray]]) -> Self:
        return cls(
            {
                name: np.concatenate([np.zeros(0, dtype), *(shard[name] for shard in shards)])
                for name, dtype in _COLUMN_TYPES.items()
            }
        )


def read_shard(path: Path) -> dict[str, np.ndarray]:
    if not path.exists():
        raise store.DamagedFileError(f"{path}: is missing.")
    table, first_row = Table(path, SHARD_KIND, store.FORMAT_VERSION), np.zeros(1, np.int64)
    return {name: table.read_verified(name, first_row)[0] for name in _COLUMN_TYPES}
