"""Immutable files with one row per photo: network output in `segments/`, pack output in `derived/`.

A row is keyed by content hash, so a moved file keeps its row. Derived files are a cache: they are recomputed
from their segment when missing, damaged or from another pack.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.store import DamagedFileError
from sg_retrieval.core.table import Table, write_table
from sg_retrieval.search import legacy_segments
from sg_retrieval.search.codec import Records, load_codec, stack_fields
from sg_retrieval.search.manifest import DERIVED_DIRECTORY, SEGMENT_DIRECTORY, lock_index
from sg_retrieval.search.model import DERIVATION_VERSION, Model, derive_arrays
from sg_retrieval.search.photo_table import decode_hashes
from sg_retrieval.search.sketches import SKETCH_VERSION, build_sketches

SEGMENT_KIND, SEGMENT_VERSION = "index segment", 3
DERIVED_KIND = "derived index arrays"
NAME_PATTERN = "[0-9a-f]" * 32
CHUNK_SIZE = 128
"""Rows that are read at a time, which bounds temporary memory."""
FIRST_ROW = np.zeros(1, np.int64)
"""An array that is always read whole is stored as one row, since a checksum per photo would be slow."""

_derivation_lock = threading.RLock()
"""The threads of a search must not compute one file twice, or find the index locked by each other."""


class IncompatiblePackError(InputError):
    """A segment was written with a pack that selects other boxes."""

    def __init__(self, index_directory: Path, model: Model) -> None:
        super().__init__(
            f"{index_directory}: was built with another pack, which selects other boxes than "
            f"{model.pack_file}. Omit --model, or pass a new directory to --index."
        )


def split_chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + CHUNK_SIZE] for start in range(0, len(rows), CHUNK_SIZE))


def list_segment_files(index_directory: Path) -> list[Path]:
    return sorted((index_directory / SEGMENT_DIRECTORY).glob(f"{NAME_PATTERN}.h5"))


def open_segment_table(path: Path) -> Table:
    return Table(path, SEGMENT_KIND, SEGMENT_VERSION, min_checksum_version=2)


def get_derived_path(segment_path: Path, model: Model, name: str) -> Path:
    file_name = f"{segment_path.stem}.{model.pack_digest[:16]}.{DERIVATION_VERSION}.{name}.h5"
    return segment_path.parent.parent / DERIVED_DIRECTORY / file_name


def write_derived(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    write_table(path, DERIVED_KIND, store.FORMAT_VERSION, columns)


def summarize_records(model: Model, records: Records) -> np.ndarray:
    """Return `PhotoBatch.summaries` of `records`, as a structured array."""
    codec, parts = load_codec(model.pack.potentials.detector), []
    for chunk in split_chunks(records):
        summaries = derive_arrays(model.pack, list(map(codec.decode_regions, chunk)))
        if any(np.isnan(array).any() for array in summaries.values()):
            raise InputError(f"{model.pack_file}: computes NaN from finite features. Use another pack.")
        # HDF5 has no empty fields, and a pack without colors never reads that one.
        parts.append(stack_fields({name: array for name, array in summaries.items() if array.size}))
    return np.concatenate(parts)


def write_segment(path: Path, model: Model, records: Records, summaries: np.ndarray, durable: bool) -> None:
    # The derived file comes first, so that a concurrent reader never has to compute it.
    write_derived(get_derived_path(path, model, "summaries"), {"summaries": summaries})
    columns = {
        "records": records,
        "hash_values": decode_hashes(records["content_hashes"].tobytes())[None],
        "selection_digests": np.array([model.selection_digest]),
        "codec_digests": np.array([load_codec(model.pack.potentials.detector).digest]),
    }
    write_table(path, SEGMENT_KIND, SEGMENT_VERSION, columns, durable)


class DerivedFile:
    """Columns that are computed from a segment, and saved if the index is neither locked nor read-only."""

    def __init__(self, path: Path, segment_path: Path, compute: Callable[[], dict[str, np.ndarray]]) -> None:
        self.path, self._segment_path, self._compute = path, segment_path, compute
        self._unsaved: dict[str, np.ndarray] | None = None

    @cached_property
    def _table(self) -> Table:
        return Table(self.path, DERIVED_KIND, store.FORMAT_VERSION)

    def read_saved(self, name: str, rows: np.ndarray) -> np.ndarray | None:
        """Return `rows` of the column `name`, or None if the file is missing or damaged."""
        with suppress(InputError):
            return self._table.read_verified(name, rows)
        self.__dict__.pop("_table", None)
        return None

    def load_row(self, name: str, row: int, memory_map: bool) -> np.ndarray:
        rows = np.array([row])
        if memory_map:
            self.prefetch_rows(name, rows)
            with suppress(InputError):
                return self._table.map_row(name, row)
        return self.read_column(name, rows)[0]

    def prefetch_rows(self, name: str, rows: np.ndarray) -> None:
        with suppress(InputError):
            self._table.prefetch_rows(name, rows)

    def read_column(self, name: str, rows: np.ndarray) -> np.ndarray:
        if self._unsaved is None and (saved := self.read_saved(name, rows)) is not None:
            return saved
        with _derivation_lock:
            if (columns := self._unsaved) is None:
                if (saved := self.read_saved(name, rows)) is not None:
                    return saved
                columns = self._compute()
                try:
                    with lock_index(self.path.parent.parent, blocking=False):
                        self._segment_path.stat()  # A concurrent prune may have erased the segment.
                        write_derived(self.path, columns)
                except OSError:
                    self._unsaved = columns
        return columns[name][rows]

    def repair(self) -> None:
        """Write the file unless all of it is valid. The caller holds the index's lock."""
        with suppress(InputError):
            for name, column in self._table.columns.items():
                self._table.read_verified(name, np.arange(column.shape[0]))
            if self._table.columns:
                return
        self.__dict__.pop("_table", None)
        write_derived(self.path, self._compute())


class Segment:
    """A thread-safe reader of one segment. It verifies each row, and converts those of an old version."""

    def __init__(self, path: Path, model: Model, map_sketches: bool = False) -> None:
        self.path, self._model, self._map_sketches = path, model, map_sketches
        self.codec = load_codec(model.pack.potentials.detector)
        self._table = open_segment_table(path)
        self.version = self._table.version
        self.all_rows = np.arange(self._table.get_column("sizes" if self.is_legacy else "records").shape[0])
        self._check_compatibility()
        self._color_sketches: dict[int, np.ndarray] = {}
        self.summaries, self.sketches = (
            DerivedFile(get_derived_path(path, model, name), path, compute)
            for name, compute in (
                ("summaries", lambda: {"summaries": self.compute_summaries(self.all_rows)}),
                (f"sketches{SKETCH_VERSION}", self._build_sketches),
            )
        )

    @property
    def is_legacy(self) -> bool:
        return self.version < SEGMENT_VERSION

    def _read_digests(self, name: str) -> set[bytes]:
        """A damaged digest is left out, since it must not cost the descriptions."""
        digests, is_valid = self._table.read_column(name, np.arange(self._table.get_column(name).shape[0]))
        return set(digests[is_valid].tolist())

    def _check_compatibility(self) -> None:
        if self.version == 1:
            detector, (columns, _) = self._model.pack.potentials.detector, self._read_rows(FIRST_ROW)
            is_compatible = columns["codes"].shape[1:] == (detector.box_count, len(detector.objectness))
        else:
            is_compatible = self._read_digests("selection_digests") <= {self._model.selection_digest}
        if not is_compatible:
            raise IncompatiblePackError(self.path.parent.parent, self._model)
        if not (self.is_legacy or self._read_digests("codec_digests") <= {self.codec.digest}):
            raise InputError(f"{self.path}: was written with another feature basis. Reinstall sg-retrieval.")

    def _read_rows(self, rows: np.ndarray) -> tuple[Records | legacy_segments.Columns, np.ndarray]:
        if self.is_legacy:
            return legacy_segments.read_legacy_columns(self._table, rows)
        records, is_valid = self._table.read_column("records", rows)
        return records, np.array(is_valid, bool)

    def prefetch_rows(self, rows: np.ndarray) -> None:
        if not self.is_legacy:
            self._table.prefetch_rows("records", rows)
            self.summaries.prefetch_rows("summaries", rows)

    def read_records(self, rows: np.ndarray) -> Records:
        if not self.is_legacy:
            return self._table.read_verified("records", rows)
        parts = []
        for chunk in split_chunks(rows):
            columns, is_valid = legacy_segments.read_legacy_columns(self._table, chunk)
            if not is_valid.all():
                raise DamagedFileError(f"{self.path}: row {chunk[is_valid.argmin()]} is damaged.")
            parts.append(legacy_segments.convert_legacy_columns(columns, self.codec))
        return np.concatenate(parts)

    @cached_property
    def hash_values(self) -> np.ndarray:
        """Each row's content hash, as `decode_hashes` returns it."""
        if not self.is_legacy:
            return self._table.read_verified("hash_values", FIRST_ROW)[0]
        texts = self._table.read_verified(legacy_segments.get_hash_column(self._table), self.all_rows)
        try:
            return decode_hashes(texts.tobytes())
        except ValueError:
            raise DamagedFileError(f"{self.path}: has a damaged content hash.") from None

    def find_valid_rows(self) -> dict[int, str]:
        """Verify every row, and return the content hash of each valid one."""
        valid_rows: dict[int, str] = {}
        for chunk in split_chunks(self.all_rows):
            values, is_valid = self._read_rows(chunk)
            if is_valid.any():
                content_hashes = values["content_hashes"][is_valid].astype(str).tolist()
                valid_rows.update(zip(chunk[is_valid].tolist(), content_hashes, strict=True))
        return valid_rows

    def needs_rewrite(self) -> bool:
        """Return whether the segment has an old version, or damage outside its rows."""
        with suppress(DamagedFileError):
            return self.is_legacy or len(self.hash_values) != len(self.all_rows)
        return True

    def compute_summaries(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [summarize_records(self._model, self.read_records(chunk)) for chunk in split_chunks(rows)]
        )

    @cached_property
    def sketch_blocks(self) -> dict[str, np.ndarray]:
        """The fields of the column `blocks` of `build_sketches`, which stay in memory."""
        row = self.sketches.load_row("blocks", 0, self._map_sketches)
        return {name: row[name] for name in row.dtype.names or ()}

    def load_color_sketch(self, color: int) -> np.ndarray:
        """Return one row of the column `colors`, which then stays in memory."""
        if color not in self._color_sketches:
            self._color_sketches[color] = self.sketches.load_row("colors", color, self._map_sketches)
        return self._color_sketches[color]

    def _build_sketches(self) -> dict[str, np.ndarray]:
        summaries = self.summaries.read_column("summaries", self.all_rows)
        return build_sketches(self._model.pack.potentials, self.read_records(self.all_rows), summaries)
