"""Conversion of decoded pixels of any bit depth, color space and dynamic range to 8-bit sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

# Code points of ITU-T H.273 (CICP), which HEIF, AVIF and JPEG XL use in place of an ICC profile.
_PQ, _HLG = 16, 18
_SRGB_PRIMARIES = (0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
_P3_PRIMARIES = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
_WIDE_PRIMARIES = {9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046), 11: _P3_PRIMARIES, 12: _P3_PRIMARIES}
_D65_WHITE_POINT = (0.3127, 0.3290)

# ITU-R BT.2408 places diffuse white at these levels.
_PQ_WHITE_NITS = 203
_HLG_WHITE_SIGNAL = 0.75
_TONE_MAPPING_KNEE = 0.75
"""Linear values below this fraction of diffuse white are unchanged, and higher ones are compressed."""


def convert_to_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Return `image` in mode RGB and without metadata, on white where it is transparent.

    Gray samples above 8 bits are interpreted by `image.info["max_sample"]` and `["is_white_zero"]`, if set.
    """
    if image.mode.startswith("I") or image.mode == "F":
        image = _reduce_bit_depth(image)
    alpha = None
    if image.has_transparency_data:
        base_mode = "L" if image.mode in ("L", "LA") else "RGB"
        image = image if image.mode == f"{base_mode}A" else image.convert(f"{base_mode}A")
        alpha, image = image.getchannel("A"), image.convert(base_mode)
    elif image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    transform = _build_transform(icc_profile, image.mode) if isinstance(icc_profile, bytes) else None
    photo = transform.apply(image) if transform else image.convert("RGB")
    if alpha:
        photo.paste((255, 255, 255), mask=alpha.point(lambda value: 255 - value))
    # Other libraries would apply the orientation and the profile a second time.
    photo.info.clear()
    return photo


def _reduce_bit_depth(image: Image.Image) -> Image.Image:
    # `convert` alone would clip at 255.
    scale = 255 / image.info.get("max_sample", 1 if image.mode == "F" else 2**16 - 1)
    slope, offset = (-scale, 255.5) if image.info.get("is_white_zero") else (scale, 0.5)
    image = image if image.mode in ("I;16", "F") else image.convert("I")
    reduced = image.point(lambda value: value * slope + offset).convert("L")
    reduced.info.clear()  # A transparent color key refers to the original samples.
    return reduced


@lru_cache(maxsize=16)
def _build_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if it changes nothing or if viewers would ignore the profile."""
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(icc_profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    # Most embedded profiles are sRGB, up to rounding.
    probe = Image.frombytes(mode, (256, 1), np.random.default_rng(0).bytes(256 * len(mode)))
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if abs(difference).mean() > 0.5 else None


def build_cicp_profile(
    primaries: int | None, transfer: int | None, icc_profile: bytes | None
) -> bytes | None:
    """Return an ICC profile for the H.273 codes `primaries` and `transfer` that tone-maps HDR to SDR.

    The file's own `icc_profile` takes precedence, except for HDR.
    """
    if transfer not in (_PQ, _HLG) and (icc_profile or primaries not in _WIDE_PRIMARIES):
        return icc_profile
    return _build_rgb_profile(_WIDE_PRIMARIES.get(primaries or 0, _SRGB_PRIMARIES), transfer)


@lru_cache(maxsize=16)
def _build_rgb_profile(chromaticities: tuple[float, ...], transfer: int | None) -> bytes:
    import imagecodecs

    signal = np.linspace(0, 1, 1024)
    curve: np.ndarray | str = "srgb"
    if transfer == _PQ:
        curve = _compress_highlights(_decode_pq(signal) / _PQ_WHITE_NITS)
    elif transfer == _HLG:
        curve = _compress_highlights(_decode_hlg(signal) / _decode_hlg(np.array(_HLG_WHITE_SIGNAL)))
    return imagecodecs.cms_profile(
        "rgb", whitepoint=_D65_WHITE_POINT, primaries=chromaticities, transferfunction=curve
    )


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    """Return the luminance in cd/m2 (SMPTE ST 2084)."""
    power = signal ** (32 / 2523)
    return 10_000 * (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)


def _decode_hlg(signal: np.ndarray) -> np.ndarray:
    """Return the relative scene light (ITU-R BT.2100)."""
    return np.where(
        signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    )


def _compress_highlights(linear: np.ndarray) -> np.ndarray:
    headroom = 1 - _TONE_MAPPING_KNEE
    excess = np.maximum(linear - _TONE_MAPPING_KNEE, 0)
    return (linear - excess + headroom * excess / (excess + headroom)).astype(np.float32)
