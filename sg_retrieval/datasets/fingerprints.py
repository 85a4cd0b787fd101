"""Perceptual hashes, which find a photo in another dataset even if it was resized or compressed again."""

import hashlib
from collections.abc import Sequence
from itertools import batched

import numpy as np
from jaxtyping import Bool
from PIL import Image

THUMBNAIL_SIDE = 64
FREQUENCY_COUNT = 16
FINGERPRINT_BYTES = FREQUENCY_COUNT**2 // 8
MAX_DISTANCE = 32
"""The largest number of bits, of 256, in which the fingerprints of two copies differ."""
MIN_CONTRAST = 2
BATCH_SIZE = 2048

# The cosine transform's lowest frequencies, without the constant one.
_COSINES = np.cos(
    np.outer(np.arange(1, FREQUENCY_COUNT + 1), np.arange(THUMBNAIL_SIDE) + 0.5) * np.pi / THUMBNAIL_SIDE
)


def compute_fingerprint(photo: Image.Image, content_hash: str) -> str:
    """Return the signs of the photo's low frequencies as hexadecimal digits."""
    thumbnail = photo.convert("L").resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.LANCZOS)
    coefficients = _COSINES @ np.asarray(thumbnail, np.float64) @ _COSINES.T
    # All blank photos would have the same signs, so such a photo matches only identical files.
    if np.median(abs(coefficients)) < MIN_CONTRAST:
        return hashlib.shake_256(content_hash.encode()).hexdigest(FINGERPRINT_BYTES)
    return np.packbits(coefficients > 0).tobytes().hex()


def _convert_to_signs(fingerprints: Sequence[str]) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(bytes.fromhex("".join(fingerprints)), np.uint8))
    return bits.reshape(-1, 8 * FINGERPRINT_BYTES).astype(np.float32) * 2 - 1


def find_copies(fingerprints: Sequence[str], others: Sequence[str]) -> Bool[np.ndarray, " fingerprints"]:
    """Return whether each of `fingerprints` is that of a photo in `others`."""
    is_copy = np.zeros(len(fingerprints), bool)
    for other_batch in map(_convert_to_signs, batched(others, BATCH_SIZE, strict=False)):
        for start in range(0, len(fingerprints), BATCH_SIZE):
            products = _convert_to_signs(fingerprints[start : start + BATCH_SIZE]) @ other_batch.T
            is_copy[start : start + BATCH_SIZE] |= (
                products.max(axis=1) >= 8 * FINGERPRINT_BYTES - 2 * MAX_DISTANCE
            )
    return is_copy
