"""Encoders for photo files that Pillow cannot write, built from the formats' specifications."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
from PIL import Image

pillow_heif.register_heif_opener()

# How a camera stores an upright image under each EXIF orientation, from the standard's table.
STORED_PIXELS = {
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def encode_image(pixels, image_format, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_tiff(*pages):
    """Each page is its one strip and its tags, whose values are an integer, a string or at most 4 bytes."""
    data, pointer_offset = bytearray(b"II*\0" + bytes(4)), 4
    for strip, page_tags in pages:
        tags = page_tags | {273: len(data), 278: page_tags[257], 279: len(strip)}
        data += strip + bytes(len(strip) % 2)
        entries = b""
        for tag, value in sorted(tags.items()):
            if isinstance(value, str):
                entries += struct.pack("<HHII", tag, 2, len(value) + 1, len(data))
                data += value.encode() + bytes(2 - len(value) % 2)
            elif isinstance(value, bytes):
                entries += struct.pack("<HHI4s", tag, 1, len(value), value)
            else:
                entries += struct.pack("<HHII", tag, 4 if tag in (254, 273, 279) else 3, 1, value)
        struct.pack_into("<I", data, pointer_offset, len(data))
        data += struct.pack("<H", len(tags)) + entries + bytes(4)
        pointer_offset = len(data) - 4
    return bytes(data)


def build_tiff_tags(pixels, bit_count, photometric, compression=1):
    height, width, *channels = pixels.shape
    return {
        256: width,
        257: height,
        258: bit_count,
        259: compression,
        262: photometric,
        277: max([1, *channels]),
    }


def encode_dng(sensor_pixels, preview_pixels, orientation=1):
    """Return a DNG with an RGGB mosaic of `sensor_pixels` and a JPEG preview of `preview_pixels`."""
    rows, columns = np.indices(sensor_pixels.shape[:2])
    mosaic = sensor_pixels[rows, columns, rows % 2 + columns % 2].astype("<u2") * 257
    camera = {271: "Generic", 272: "Camera", 274: orientation, 306: "2024:06:01 12:30:05", 50706: b"\1\4\0\0"}
    return encode_tiff(
        (encode_image(preview_pixels, "JPEG"), build_tiff_tags(preview_pixels, 8, 6, 7) | {254: 1} | camera),
        (mosaic.tobytes(), build_tiff_tags(mosaic, 16, 32803) | {254: 0, 33422: b"\0\1\1\2"}),
    )


def encode_png_header(width, height):
    """Return a one-pixel PNG whose header declares another size."""
    data = encode_image(np.zeros((1, 1), np.uint8), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
