"""Reading segments of format versions 1 and 2, which stored 8 bits of every feature."""

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.core.table import Table
from sg_retrieval.features.regions import Regions
from sg_retrieval.search.codec import Codec, Records

MAX_CODE = 127
MIN_RANGE = 1e-12

_FEATURE_FIELDS = {"boxes": "boxes", "centers": "centres", "steps": "steps", "codes": "codes"}
"""Columns of version 2, and the fields of version 1's `records` that hold them."""
_MAX_WHOLE_PHOTO_ZEROS = 8
_MAX_ZERO_CODES = 200

type Columns = dict[str, np.ndarray]


def get_hash_column(table: Table) -> str:
    return "contents" if table.version == 1 else "content_hashes"


def _validate_version_1_rows(rows: Columns) -> np.ndarray:
    """Return which rows satisfy the invariants of the quantization, since version 1 has no checksums."""
    codes, box_counts = rows["codes"], rows["box_counts"]
    is_padding = np.arange(codes.shape[1]) >= box_counts[:, None]
    # The minimum and the maximum of each feature have the extreme codes, which zeroed bytes destroy.
    spans_range = (codes.max(axis=1) == MAX_CODE) & (codes.min(axis=1) == -MAX_CODE)
    is_constant = rows["steps"] < MIN_RANGE
    # About 1% of a box's codes are zero, apart from those of constant features.
    zero_counts = (codes == 0).sum(axis=2, dtype=np.int16) - is_constant.sum(axis=1, keepdims=True)
    conditions = [
        *(np.isfinite(array) for array in rows.values() if array.dtype.kind == "f"),
        np.array([len(text) == 16 and text.isalnum() for text in rows["content_hashes"]]),
        rows["sizes"] > 0,
        (box_counts > 0) & (box_counts <= codes.shape[1]),
        (rows["whole_photos"] == 0).sum(axis=1) <= _MAX_WHOLE_PHOTO_ZEROS,
        (zero_counts <= _MAX_ZERO_CODES) | is_padding,
        (rows["boxes"][..., 2:] > 0).all(axis=2) | is_padding,
        rows["steps"] > 0,
        spans_range | is_constant,
    ]
    return np.all([condition.reshape(len(condition), -1).all(axis=1) for condition in conditions], axis=0)


def read_legacy_columns(table: Table, rows: np.ndarray) -> tuple[Columns, np.ndarray]:
    """Return the columns of version 2, and whether each of `rows` is valid in all of them."""
    names = ["sizes", "box_counts", "whole_photos", *(["records"] if table.version == 1 else _FEATURE_FIELDS)]
    arrays, masks = zip(
        *(table.read_column(name, rows) for name in [get_hash_column(table), *names]), strict=True
    )
    columns = dict(zip(["content_hashes", *names], arrays, strict=True))
    if table.version > 1:
        return columns, np.all(masks, axis=0)
    records = columns.pop("records")
    if records.dtype.names != tuple(_FEATURE_FIELDS.values()):
        raise store.DamagedFileError(f"{table.path}: has malformed records.")
    columns |= {name: records[field] for name, field in _FEATURE_FIELDS.items()}
    return columns, _validate_version_1_rows(columns)


def convert_legacy_columns(columns: Columns, codec: Codec) -> Records:
    """Return the current records of `columns`, whose rows must be valid."""
    records = []
    for row, box_count in enumerate(columns["box_counts"]):
        features = columns["centers"][row] + columns["steps"][row] * columns["codes"][row, :box_count]
        regions = Regions(columns["boxes"][row, :box_count], features, columns["whole_photos"][row])
        records.append(codec.encode_regions(regions, columns["content_hashes"][row], columns["sizes"][row]))
    return np.concatenate(records)
