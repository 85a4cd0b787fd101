"""Decoding of photos as a viewer displays them: in the EXIF orientation, as 8-bit sRGB."""

import io
import os
import struct
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from sg_retrieval.core.color import build_cicp_profile, convert_to_srgb
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.photo_files import RAW_SUFFIXES

MAX_PIXELS = 210_000_000
"""Slightly more than the largest phone cameras produce."""
MIN_RAW_PREVIEW_SIDE = 640
"""A RAW file with a smaller preview is demosaiced instead."""

PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF")
TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
"""The EXIF orientations that swap width and height."""
_ORIENTATION_BY_LIBRAW_FLIP = (1, 2, 4, 3, 5, 8, 6, 7)
_JPEG_END_MARKER = b"\xff\xd9"

# `load_thumbnail` decodes at most one large photo and four small ones at a time. Semaphores would not bound
# memory, because malloc retains freed pixel blocks in the arena of each calling thread.
_LARGE_PHOTO_PIXELS = 32_000_000
_large_photo_pool, _small_photo_pool = ThreadPoolExecutor(1), ThreadPoolExecutor(4)
_STRIP_PIXELS = 4_000_000

type PathLike = str | os.PathLike[str]


class _UnsupportedPhotoError(Exception):
    """The file may be valid, but is outside what the decoders accept. The message says why."""


@dataclass
class _Source:
    """An open photo whose pixels may not be decoded yet."""

    size: tuple[int, int]
    decode: Callable[[], Image.Image]
    orientation: int = 1
    exif: Image.Exif = field(default_factory=Image.Exif)
    icc_profile: bytes | None = None
    decoder_applies_orientation: bool = False
    capture_time: datetime | None = None
    jpeg: Image.Image | None = None
    """Set if the decoder can reduce the resolution."""

    @property
    def pending_orientation(self) -> int:
        return 1 if self.decoder_applies_orientation else self.orientation

    def reduce_resolution(self, min_side: int) -> None:
        if self.jpeg:
            self.jpeg.draft(None, (min_side, min_side))
            self.size = self.jpeg.size

    def apply_orientation(self, image: Image.Image) -> Image.Image:
        transposition = TRANSPOSITIONS.get(self.pending_orientation)
        return image if transposition is None else image.transpose(transposition)


def open_photo(path: PathLike, min_side: int | None = None) -> Image.Image:
    """Decode a photo. With `min_side`, a JPEG may be reduced, but no side below that many pixels."""
    with _open_source(path) as source:
        if min_side:
            source.reduce_resolution(min_side)
        with closing(source.decode()) as image:
            photo = convert_to_srgb(image, source.icc_profile)
        return source.apply_orientation(photo)


def load_thumbnail(path: PathLike, longest_side: int) -> Image.Image:
    """Decode a photo and shrink it to at most `longest_side`. Concurrent calls share a memory bound."""
    with _open_source(path) as source:
        scale = min(1, longest_side / max(source.size))
        width, height = (max(1, round(side * scale)) for side in source.size)
        source.reduce_resolution(longest_side)
        is_large = source.size[0] * source.size[1] > _LARGE_PHOTO_PIXELS
        pool = _large_photo_pool if is_large else _small_photo_pool
        return source.apply_orientation(pool.submit(_decode_thumbnail, source, (width, height)).result())


def _decode_thumbnail(source: _Source, size: tuple[int, int]) -> Image.Image:
    with closing(source.decode()) as image:
        return _shrink_image(image, size, source.icc_profile)


def _shrink_image(image: Image.Image, size: tuple[int, int], icc_profile: bytes | None) -> Image.Image:
    """Convert and reduce `image` in strips, so that no full-size copy is made."""
    if image.width * image.height <= _STRIP_PIXELS:
        return convert_to_srgb(image, icc_profile).resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    x_factor, y_factor = max(1, image.width // size[0] // 2), max(1, image.height // size[1] // 2)
    strip_height = max(1, _STRIP_PIXELS // image.width // y_factor) * y_factor
    reduced = Image.new("RGB", (-(-image.width // x_factor), -(-image.height // y_factor)))
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        reduced.paste(convert_to_srgb(strip, icc_profile).reduce((x_factor, y_factor)), (0, top // y_factor))
    box = (0, 0, image.width / x_factor, image.height / y_factor)
    return reduced.resize(size, Image.Resampling.BICUBIC, box)


def read_photo_size(path: PathLike) -> tuple[int, int]:
    """Return the displayed width and height from the header."""
    with _open_source(path) as source:
        return source.size[::-1] if source.pending_orientation in TRANSPOSING_ORIENTATIONS else source.size


def read_photo_orientation(path: PathLike) -> int:
    """Return the EXIF orientation, 1 to 8, that maps the stored pixels to those of `open_photo`."""
    with _open_source(path) as source:
        return source.orientation


def read_capture_time(path: PathLike) -> datetime | None:
    """Return the EXIF date taken, as the camera's naive local time, or None if it is missing or invalid."""
    with _open_source(path) as source:
        with suppress(Exception):  # Pillow reports corrupt EXIF with many exception types.
            text = source.exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal]
            digits = "".join(filter(str.isdigit, text[:19]))  # Editors vary the separators.
            return datetime.strptime(digits, "%Y%m%d%H%M%S")
        return source.capture_time


class _PillowLimits:
    """Replaces Pillow's process-wide limits while any thread is reading a photo, and then restores them."""

    def __init__(self) -> None:
        self._lock, self._reader_count = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._reader_count:
                self._original_limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
                Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = (
                    MAX_PIXELS,
                    PngImagePlugin.MAX_TEXT_MEMORY,
                )
            self._reader_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._reader_count -= 1
            if not self._reader_count:
                Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = self._original_limits


_pillow_limits = _PillowLimits()


@contextmanager
def _open_source(path: PathLike) -> Iterator[_Source]:
    try:
        with _pillow_limits, Path(path).open("rb") as file:
            if not file.peek(1):
                raise EOFError("the file is empty")
            source = (Path(path).suffix.lower() in RAW_SUFFIXES and _open_raw(file)) or _open_by_signature(
                file
            )
            _check_pixel_count(*source.size)
            yield source
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: has more than {MAX_PIXELS:,} pixels. Scale it down.") from error
    except _UnsupportedPhotoError as error:
        raise InputError(f"{path}: {error}. Convert it to JPEG or PNG, or remove it.") from error
    except MemoryError:
        raise
    except Exception as error:  # The decoders report corruption with many exception types.
        cause = getattr(error, "strerror", None) or str(error).strip()
        raise InputError(f"{path}: cannot be read as a photo ({cause}). Replace or remove it.") from error


def _check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def _open_by_signature(file: BinaryIO) -> _Source:
    with suppress(UnidentifiedImageError):
        return _wrap_pillow_image(Image.open(file, formats=PILLOW_FORMATS), file)
    import imagecodecs
    import pillow_heif

    file.seek(0)
    signature = file.read(32)
    file.seek(0)
    if pillow_heif.is_supported(signature):
        return _wrap_pillow_image(pillow_heif.HeifImageFile(file), file)
    if imagecodecs.jpegxl_check(signature):
        return _open_jpeg_xl(file.read())
    if signature.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return _open_tiff_array(file.read())
    raise _UnsupportedPhotoError(
        "has an unsupported format or an invalid header. The supported formats are JPEG, PNG, WebP, GIF, "
        "TIFF, BMP, AVIF, HEIF, JPEG XL and camera RAW"
    )


def _parse_exif(info: dict) -> tuple[Image.Exif, int]:
    """Return the EXIF tags in a Pillow `info` dictionary, and their orientation."""
    # A bare image has no pixels for PNG's `getexif` to decode, and no XMP, whose orientation viewers ignore.
    image = Image.Image()
    image.info = {key: info[key] for key in ("exif", "Raw profile type exif") if key in info}
    with suppress(Exception):  # Viewers display a photo with corrupt EXIF as it is stored.
        return image.getexif(), _validate_orientation(image.getexif().get(ExifTags.Base.Orientation))
    return Image.Exif(), 1


def _validate_orientation(value: int | None) -> int:
    return int(value) if value is not None and value in TRANSPOSITIONS else 1


def _wrap_pillow_image(image: Image.Image, file: BinaryIO) -> _Source:
    def decode_image() -> Image.Image:
        image.load()
        return image

    exif, orientation = _parse_exif(image.info)
    source = _Source(image.size, decode_image, orientation, exif, image.info.get("icc_profile"))
    if image.format in ("JPEG", "MPO"):
        source.jpeg, source.decode = image, lambda: _decode_jpeg(image, file)
    elif image.format == "TIFF":
        image.info.pop("xmp", None)
        source.exif, source.decoder_applies_orientation = image.getexif(), True
        source.orientation = _validate_orientation(source.exif.get(ExifTags.Base.Orientation))
        _describe_tiff_samples(image, source.exif)
    elif image.format == "AVIF":
        import imagecodecs

        file.seek(0)
        info = imagecodecs.avif_info(file.read(), index=0)
        source.icc_profile = build_cicp_profile(info["primaries"], info["transfer"], source.icc_profile)
    elif nclx := image.info.get("nclx_profile"):
        primaries, transfer = nclx["color_primaries"], nclx["transfer_characteristics"]
        source.icc_profile = build_cicp_profile(primaries, transfer, source.icc_profile)
    return source


def _describe_tiff_samples(image: Image.Image, tags: Image.Exif) -> None:
    """Record what Pillow ignores for gray samples above 8 bits, for `convert_to_srgb`."""
    image.info["is_white_zero"] = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    if tags.get(ExifTags.Base.BitsPerSample) in (12, (12,)):
        image.info["max_sample"] = 2**12 - 1


def _decode_jpeg(image: Image.Image, file: BinaryIO) -> Image.Image:
    """Decode a JPEG, accepting one that lacks only its end marker."""
    try:
        image.load()
    except OSError as error:
        if error.errno:
            raise
        file.seek(0)
        data = file.read()
        # The decoder ignores padding after a complete scan, and decodes it as pixels after a truncated one.
        if _hash_jpeg_luma(data) != _hash_jpeg_luma(data + bytes(range(1, 255, 3))):
            raise
        return _open_terminated_jpeg(data, None, image.size)
    return image


def _hash_jpeg_luma(data: bytes) -> int:
    return hash(_open_terminated_jpeg(data, "L", None).tobytes())


def _open_terminated_jpeg(data: bytes, mode: str | None, min_size: tuple[int, int] | None) -> Image.Image:
    image = Image.open(io.BytesIO(data + _JPEG_END_MARKER), formats=["JPEG"])
    image.draft(mode, min_size)
    return image


def _convert_array(samples: np.ndarray, max_sample: float) -> Image.Image:
    """Convert gray or RGB `samples` from 0 to `max_sample`, with optional alpha, to an 8-bit image."""
    if samples.dtype != np.uint8 or max_sample != 255:
        scaled = np.multiply(samples, 255 / max_sample, dtype=np.float32)
        samples = (
            np.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)
        )
    return Image.fromarray(samples)


def _open_jpeg_xl(data: bytes) -> _Source:
    import imagecodecs

    options: dict[str, Any] = {"keeporientation": True, "planar": False}
    info = imagecodecs.jpegxl_info(data, **options)
    if info["xyb"] and info["transfer"] is None:  # The default output would be linear, and lose dark tones.
        options |= {
            "primaries": imagecodecs.JPEGXL.PRIMARIES.SRGB,
            "transfer": imagecodecs.JPEGXL.TRANSFER_FUNCTION.SRGB,
        }
        info = imagecodecs.jpegxl_info(data, **options)
    height, width = info["shape"][info["frames"] > 1 :][:2]
    channel_count = 1 if info["colorspace"] == imagecodecs.JPEGXL.COLOR_SPACE.GRAY else 3
    channel_count += tuple(info["extrachannels"][:1]) == (imagecodecs.JPEGXL.CHANNEL.ALPHA,)

    def decode_image() -> Image.Image:
        samples = imagecodecs.jpegxl_decode(data, 0, **options).reshape(height, width, -1)
        max_sample = 1 if samples.dtype.kind == "f" else 2 ** info["bitspersample"] - 1
        return _convert_array(
            samples[..., 0] if channel_count == 1 else samples[..., :channel_count], max_sample
        )

    # The codestream's orientation overrides that of the EXIF box.
    exif, _ = _parse_exif({"exif": _read_jpeg_xl_exif(data) if info["usecontainer"] else b""})
    icc_profile = build_cicp_profile(info["primaries"], info["transfer"], info["iccprofile"])
    return _Source((width, height), decode_image, int(info["orientation"]), exif, icc_profile)


def _read_jpeg_xl_exif(data: bytes) -> bytes:
    """Return the payload of the container's Exif box, which may be Brotli-compressed."""
    import imagecodecs

    offset = 0
    with suppress(struct.error, RuntimeError, ValueError):
        while (header := struct.unpack_from(">I4s4s", data, offset))[0] >= 8:
            box_size, box_type, inner_type = header
            if box_type == b"Exif":
                return data[offset + 12 : offset + box_size]
            if (box_type, inner_type) == (b"brob", b"Exif"):
                return bytes(
                    imagecodecs.brotli_decode(data[offset + 12 : offset + box_size], out=1 << 20)[4:]
                )
            offset += box_size
    return b""


def _open_tiff_array(data: bytes) -> _Source:
    """Open a TIFF whose sample format Pillow lacks, such as floating-point RGB."""
    import imagecodecs

    info = imagecodecs.tiff_info(data)
    photometric, dtype = imagecodecs.TIFF.PHOTOMETRIC(info["photometric"]), info["dtype"]
    channel_count = {"MINISBLACK": 1, "RGB": 3}.get(photometric.name)
    if not channel_count or dtype.kind not in "fu" or len(info["extrasamples"]) > 1:
        raise _UnsupportedPhotoError(f"has an unsupported TIFF sample format ({photometric.name}, {dtype})")

    def decode_image() -> Image.Image:
        samples = imagecodecs.tiff_decode(data)
        if samples.ndim == 3 and info["planarconfig"] == imagecodecs.TIFF.PLANARCONFIG.SEPARATE:
            samples = np.moveaxis(samples, 0, -1)
        bit_count = info["bitspersample"] or 8 * dtype.itemsize
        return _convert_array(samples, 1 if dtype.kind == "f" else 2**bit_count - 1)

    size, orientation = (info["imagewidth"], info["imagelength"]), _validate_orientation(info["orientation"])
    return _Source(size, decode_image, orientation, _parse_exif({"exif": data})[0], info["iccprofile"])


def _open_raw(file: BinaryIO) -> _Source | None:
    """Open the embedded preview of a RAW file. Return None if LibRaw does not recognize the file."""
    import rawpy

    raw = rawpy.RawPy()
    with raw:
        try:
            raw.open_buffer(file)
        except rawpy.LibRawFileUnsupportedError, rawpy.LibRawIOError:
            return None
        source = None
        with suppress(rawpy.LibRawError, UnidentifiedImageError):
            preview = raw.extract_thumb().data
            if isinstance(preview, bytes):
                buffer = io.BytesIO(preview)
                source = _wrap_pillow_image(Image.open(buffer, formats=["JPEG"]), buffer)
            else:
                source = _wrap_pillow_image(Image.fromarray(preview), file)
        sizes = raw.sizes
        orientation = _ORIENTATION_BY_LIBRAW_FLIP[sizes.flip & 7]
        timestamp = raw.other.timestamp
        if source is None or max(source.size) < MIN_RAW_PREVIEW_SIDE:
            _check_pixel_count(sizes.raw_width, sizes.raw_height)
            pixels = raw.postprocess(half_size=True, use_camera_wb=True, user_flip=0, gamma=(2.4, 12.92))
            source = _wrap_pillow_image(Image.fromarray(pixels), file)
    if source.orientation == 1:
        source.orientation = orientation
    source.capture_time = timestamp if timestamp.timestamp() > 0 else None
    return source
