"""The compact form of a photo's box features, and products with it that need no decoding."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import ClassVar

import numpy as np
from jaxtyping import Float16, Float32, UInt8

from sg_retrieval.core import store
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.open_vocabulary.pack import Detector

BASIS_FILE = Path(__file__).with_name("feature_basis.h5")
"""Stored rows depend on this file, so it must never change. benchmarks/search_basis.py wrote it."""
PHOTOS_PER_PRODUCT = 4
"""The float32 codes of this many photos fit in a core's cache."""

type Records = np.ndarray
"""A structured array with one element per photo, whose fields are named in `Codec.encode_regions`."""


def stack_fields(fields: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return a structured array of `fields`, which share their first axis. Each row takes one read."""
    dtype = [(name, values.dtype, values.shape[1:]) for name, values in fields.items()]
    structured = np.empty(len(next(iter(fields.values()))), dtype)
    for name, values in fields.items():
        structured[name] = values
    return structured


def concatenate_records(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Join structured arrays of one dtype. Finding a common dtype would take longer than the copy."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=parts[0].dtype)


def quantize_columns(
    values: Float32[np.ndarray, "rows columns"], max_code: int, range_type: type[np.floating]
) -> tuple[np.ndarray, np.ndarray, UInt8[np.ndarray, "rows columns"]]:
    """Return `lows`, `steps` and `codes`, such that `values` is about `lows + steps * codes`."""
    lows = values.min(axis=0).astype(range_type)
    steps = np.maximum((values.max(axis=0) - lows) / max_code, np.finfo(range_type).tiny).astype(range_type)
    codes = np.rint((values - lows.astype(np.float32)) / steps.astype(np.float32)).clip(0, max_code)
    return lows, steps, codes.astype(np.uint8)


def pack_nibbles(codes: UInt8[np.ndarray, "rows columns"]) -> UInt8[np.ndarray, "rows half"]:
    """Put the first half of the 4-bit `codes` in the low bits of each byte, and the second in the high."""
    low, high = np.hsplit(codes, 2)
    return low | (high << 4)


def compute_network_digest(detector: Detector) -> str:
    return hashlib.sha256(detector.text_to_box.astype("<f2").tobytes()).hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class FeatureBasis:
    """The directions of one network's features that matter most to any text. No label went into it."""

    LAYOUT: ClassVar = store.Layout(
        "feature basis", network_digest="network_digest", mean="mean", encoder="encoder", decoder="decoder"
    )

    network_digest: str
    mean: Float32[np.ndarray, " width"]
    encoder: Float16[np.ndarray, "width axes"]
    decoder: Float16[np.ndarray, "axes width"]


class Codec:
    """Stores 8 bits of each feature, for networks without a basis. Each photo has its own ranges."""

    max_code = 255
    range_type: type[np.floating] = np.float32
    digest = b"8 bits"

    def __init__(self, box_capacity: int) -> None:
        self.box_capacity = box_capacity

    def encode_features(self, features: np.ndarray) -> np.ndarray:
        return features

    def _decode_features(self, coordinates: np.ndarray) -> np.ndarray:
        return coordinates

    def encode_weights(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return weights and biases that give the same products on coordinates as `weights` on features."""
        return weights, np.zeros(len(weights), np.float32)

    def _pack_codes(self, codes: np.ndarray) -> np.ndarray:
        return codes

    def _unpack_codes(self, packed: np.ndarray) -> list[np.ndarray]:
        """Return the codes of consecutive ranges of coordinates."""
        return [packed]

    def encode_regions(
        self, selected: Regions, content_hash: str = "", size: Sequence[int] = (1, 1)
    ) -> Records:
        """Return the record of one photo, whose `size` is its width and height in pixels."""
        coordinates = self.encode_features(selected.features.astype(np.float32))
        lows, steps, codes = quantize_columns(coordinates, self.max_code, self.range_type)
        padding = (0, self.box_capacity - len(codes)), (0, 0)
        fields = {
            "content_hashes": np.array(content_hash, "S16"),
            "sizes": np.array(size, np.int32),
            "box_counts": np.array(len(codes), np.int32),
            "boxes": np.pad(selected.boxes.astype(np.float32), padding),
            "lows": lows,
            "steps": steps,
            "whole_photos": np.asarray(selected.whole_photo, np.float16),
            "codes": np.pad(self._pack_codes(codes), padding),
        }
        return stack_fields({name: values[None] for name, values in fields.items()})

    def decode_regions(self, record: np.void) -> Regions:
        """Return the selected boxes of one photo, with float32 features."""
        box_count = record["box_counts"]
        codes = np.hstack(self._unpack_codes(record["codes"][:box_count]))
        coordinates = record["lows"].astype(np.float32) + record["steps"].astype(np.float32) * codes
        return Regions(
            record["boxes"][:box_count], self._decode_features(coordinates), record["whole_photos"]
        )

    def project_records(
        self, records: Records, weights: Float32[np.ndarray, "terms width"]
    ) -> Float32[np.ndarray, "photos box_capacity terms"]:
        """Return the products of `weights` with the features of every box, including the padding."""
        weights, biases = self.encode_weights(weights.astype(np.float32))
        columns, packed = np.ascontiguousarray(weights.T), records["codes"]
        lows, steps = (records[name].astype(np.float32) for name in ("lows", "steps"))
        products = np.empty((*packed.shape[:2], len(weights)), np.float32)
        # One product per photo keeps its result independent of the other photos.
        products[:] = lows[:, None] @ columns + biases
        for start in range(0, len(records), PHOTOS_PER_PRODUCT):
            photos = slice(start, start + PHOTOS_PER_PRODUCT)
            scaled = (steps[photos, None] * weights).mT
            for part, codes in enumerate(self._unpack_codes(packed[photos])):
                width = codes.shape[2]
                products[photos] += codes.astype(np.float32) @ scaled[:, part * width : (part + 1) * width]
        return products


class BasisCodec(Codec):
    """Stores 4 bits of each coordinate in a `FeatureBasis`."""

    max_code = 15
    range_type = np.float16

    def __init__(self, box_capacity: int, basis: FeatureBasis) -> None:
        super().__init__(box_capacity)
        self._basis, self._decoder = basis, basis.decoder.astype(np.float32)
        self.digest = hashlib.sha256(basis.decoder.astype("<f2").tobytes()).hexdigest()[:16].encode()

    @cached_property
    def _encoder(self) -> np.ndarray:
        return self._basis.encoder.astype(np.float32)

    def encode_features(self, features: np.ndarray) -> np.ndarray:
        return (features - self._basis.mean) @ self._encoder

    def _decode_features(self, coordinates: np.ndarray) -> np.ndarray:
        return coordinates @ self._decoder + self._basis.mean

    def encode_weights(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return weights @ self._decoder.T, weights @ self._basis.mean

    def _pack_codes(self, codes: np.ndarray) -> np.ndarray:
        return pack_nibbles(codes)

    def _unpack_codes(self, packed: np.ndarray) -> list[np.ndarray]:
        return [packed & 15, packed >> 4]


@lru_cache(maxsize=8)
def load_codec(detector: Detector) -> Codec:
    """Return the codec for the features of `detector`, which is the same for all packs of one network."""
    basis = store.load_record(BASIS_FILE, FeatureBasis)
    if basis.network_digest == compute_network_digest(detector):
        return BasisCodec(detector.box_count, basis)
    return Codec(detector.box_count)
