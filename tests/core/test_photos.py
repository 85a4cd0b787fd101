import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from sg_retrieval.core import photos
from sg_retrieval.core.drawing import draw_boxes
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.photos import load_thumbnail, open_photo, read_capture_time, read_photo_size
from tests.core.photo_writers import (
    STORED_PIXELS,
    build_tiff_tags,
    encode_dng,
    encode_image,
    encode_png_header,
    encode_tiff,
)

QUADRANTS = np.array([[(210, 50, 40), (60, 180, 70)], [(50, 70, 200), (120, 120, 120)]], np.uint8)
UPRIGHT = QUADRANTS.repeat(32, axis=0).repeat(48, axis=1)
RAMP = np.arange(256).reshape(16, 16)
NOISE = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
# Linear sRGB to other primaries, from ITU-R BT.2087 and from the Adobe RGB (1998) specification.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_ADOBE_RGB = np.array([[0.7152, 0.2848, 0], [0, 1, 0], [0, 0.0412, 0.9588]])
LINEAR = ((UPRIGHT / 255 + 0.055) / 1.055) ** 2.4


@pytest.fixture
def write_file(tmp_path):
    def write_bytes(name, data):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write_bytes


def sample_quadrants(photo):
    return np.asarray(photo, dtype=int)[
        photo.height // 4 :: photo.height // 2, photo.width // 4 :: photo.width // 2
    ]


def assert_upright(path, size=(96, 64), tolerance=8):
    photo, thumbnail = open_photo(path), load_thumbnail(path, 24)
    assert (photo.mode, photo.size, read_photo_size(path), thumbnail.size) == ("RGB", size, size, (24, 16))
    assert sample_quadrants(photo) == pytest.approx(QUADRANTS, abs=tolerance)
    assert sample_quadrants(thumbnail) == pytest.approx(QUADRANTS, abs=tolerance)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "heic", "avif"])
@pytest.mark.parametrize("orientation", STORED_PIXELS)
def test_open_photo_applies_exif_orientation(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"photo.{suffix}"
    Image.fromarray(STORED_PIXELS[orientation](UPRIGHT)).save(path, exif=exif.tobytes())
    assert_upright(path)


@pytest.mark.parametrize(
    "exif", [b"Exif\0\0garbage", b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01" + bytes(11)]
)
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_open_photo_ignores_corrupt_exif_and_orientation_zero(write_file, exif, image_format):
    path = write_file("photo", encode_image(UPRIGHT, image_format, exif=exif))
    assert_upright(path)
    assert read_capture_time(path) is None


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP", "AVIF"])
def test_open_photo_ignores_xmp_orientation(write_file, image_format):
    assert_upright(write_file("photo", encode_image(UPRIGHT, image_format, xmp=b'<x tiff:Orientation="6"/>')))


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [
        ("GIF", "P"),
        ("PNG", "P"),
        ("PNG", "RGBA"),
        ("BMP", "RGB"),
        ("JPEG", "CMYK"),
        ("TIFF", "CMYK"),
        ("HEIF", "RGB"),
    ],
)
@pytest.mark.parametrize("name", ["photo.jpg", "photo.dng"])
def test_open_photo_reads_any_format_and_mode_under_any_suffix(tmp_path, image_format, mode, name):
    Image.fromarray(UPRIGHT).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name, image_format)
    assert_upright(tmp_path / name)


def test_open_photo_reads_first_frame_of_mpo(write_file):
    second_frame = Image.new("RGB", (96, 64))
    assert_upright(
        write_file("a.mpo", encode_image(UPRIGHT, "MPO", save_all=True, append_images=[second_frame]))
    )


@pytest.mark.parametrize(
    ("suffix", "dtype", "scale"),
    [
        ("png", "u1", 1),
        ("png", "<u2", 257),
        ("tiff", ">u2", 257),
        ("tiff", "i4", 257),
        ("tiff", "f4", 1 / 255),
    ],
)
def test_open_photo_scales_gray_samples_to_eight_bits(tmp_path, suffix, dtype, scale):
    Image.fromarray((RAMP * scale).astype(dtype)).save(path := tmp_path / f"photo.{suffix}")
    np.testing.assert_array_equal(open_photo(path), np.dstack([RAMP] * 3))


@pytest.mark.parametrize(("bit_count", "photometric"), [(12, 1), (16, 0), (8, 0)])
def test_open_photo_reads_12_bit_and_white_is_zero_tiff(write_file, bit_count, photometric):
    samples = np.rint((RAMP if photometric else 255 - RAMP) / 255 * (2**bit_count - 1)).astype(int)
    if bit_count == 12:
        strip = bytes.fromhex("".join(f"{sample:03x}" for sample in samples.flat))
    else:
        strip = samples.astype(f"<u{bit_count // 8}").tobytes()
    path = write_file("a.tif", encode_tiff((strip, build_tiff_tags(RAMP, bit_count, photometric))))
    np.testing.assert_array_equal(open_photo(path), np.dstack([RAMP] * 3))
    np.testing.assert_array_equal(load_thumbnail(path, 16), np.dstack([RAMP] * 3))


@pytest.mark.parametrize("dtype", ["<f2", "<f4"])
def test_open_photo_reads_floating_point_rgb_tiff(write_file, dtype):
    samples = (STORED_PIXELS[6](UPRIGHT) / 255).astype(dtype)
    tags = build_tiff_tags(samples, 8 * samples.itemsize, 2) | {339: 3, 274: 6}
    assert_upright(write_file("a.tif", encode_tiff((samples.tobytes(), tags))), tolerance=1)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("RGBA", "png"), ("LA", "png"), ("RGBA", "gif"), ("RGBA", "tiff"), ("RGBA", "jxl"), ("LA", "jxl")],
)
def test_open_photo_composites_transparency_on_white(tmp_path, mode, suffix):
    image = Image.fromarray(np.array([[(0, 0, 0, 0), (40, 40, 40, 255)]], np.uint8)).convert(mode)
    path = tmp_path / f"photo.{suffix}"
    path.write_bytes(imagecodecs.jpegxl_encode(np.asarray(image))) if suffix == "jxl" else image.save(path)
    assert np.asarray(open_photo(path)).tolist() == [[[255] * 3, [40] * 3]]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF", "JXL", "lossy JXL"])
def test_open_photo_applies_icc_profile(write_file, image_format):
    pixels = np.rint(255 * (LINEAR @ TO_ADOBE_RGB.T) ** (256 / 563)).astype(np.uint8)
    assert abs(pixels.astype(int) - UPRIGHT).max() > 40
    profile = imagecodecs.cms_profile("adobergb")
    if image_format.endswith("JXL"):
        data = imagecodecs.jpegxl_encode(pixels, 101 if image_format == "JXL" else 95, iccprofile=profile)
    else:
        data = encode_image(
            pixels, image_format, icc_profile=profile, **({} if image_format == "TIFF" else {"quality": 95})
        )
    assert_upright(write_file("photo", data))


@pytest.mark.parametrize(
    "profile",
    [imagecodecs.cms_profile("srgb"), imagecodecs.cms_profile("sgray"), b"corrupt"],
    ids=["srgb", "gray", "corrupt"],
)
def test_open_photo_keeps_pixels_with_srgb_or_unusable_profile(write_file, profile):
    np.testing.assert_array_equal(
        open_photo(write_file("a.png", encode_image(NOISE, "PNG", icc_profile=profile))), NOISE
    )


def encode_pq(linear):
    power = (linear * 203 / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def encode_hlg(linear):
    scene_light = 12 * 0.265 * linear
    logarithmic = 0.17883277 * np.log(np.maximum(scene_light, 1) - 0.28466892) + 0.55991073
    return np.where(scene_light <= 1, np.sqrt(scene_light) / 2, logarithmic)


@pytest.mark.parametrize(("transfer", "encode_signal"), [(16, encode_pq), (18, encode_hlg)])
@pytest.mark.parametrize("suffix", ["heic", "avif", "jxl"])
def test_open_photo_maps_hdr_to_srgb(tmp_path, suffix, transfer, encode_signal):
    samples = np.rint(encode_signal(LINEAR @ TO_BT2020.T) * 65535).astype("<u2")
    path, codes = tmp_path / f"photo.{suffix}", {"primaries": 9, "transfer": transfer}
    if suffix == "heic":
        image = pillow_heif.from_bytes("RGB;16", (96, 64), samples.tobytes())
        image.save(
            path, quality=95, color_primaries=9, transfer_characteristics=transfer, matrix_coefficients=9
        )
    elif suffix == "avif":
        path.write_bytes(imagecodecs.avif_encode(samples >> 6, bitspersample=10, speed=10, **codes))
    else:
        path.write_bytes(imagecodecs.jpegxl_encode(samples, **codes))
    assert_upright(path, tolerance=10)


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (UPRIGHT, {"level": 90}),
        (UPRIGHT.astype("u2") * 257, {}),
        (UPRIGHT.astype("u2") * 16, {"bitspersample": 12}),
        (LINEAR.astype("f4"), {}),
        (np.stack([UPRIGHT, 0 * UPRIGHT]), {}),
    ],
)
def test_open_photo_reads_jpeg_xl(write_file, samples, options):
    assert_upright(write_file("a.jxl", imagecodecs.jpegxl_encode(samples, **options)))


def test_open_photo_reads_jpeg_xl_transcoded_from_rotated_jpeg(write_file):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2024:06:01 12:30:05"
    jpeg = encode_image(STORED_PIXELS[6](UPRIGHT), "JPEG", exif=exif)
    assert_upright(path := write_file("a.jxl", imagecodecs.jpegxl_encode_jpeg(jpeg)))
    assert read_capture_time(path) == datetime(2024, 6, 1, 12, 30, 5)


@pytest.mark.parametrize("orientation", STORED_PIXELS)
def test_open_photo_reads_raw_preview(write_file, orientation):
    preview = STORED_PIXELS[orientation](UPRIGHT.repeat(7, axis=0).repeat(7, axis=1))
    path = write_file("a.DNG", encode_dng(np.zeros((700, 700, 3), np.uint8), preview, orientation))
    assert_upright(path, size=(672, 448))
    assert read_capture_time(path) == datetime(2024, 6, 1, 12, 30, 5)


def test_open_photo_demosaics_raw_with_small_preview(write_file):
    path = write_file("a.dng", encode_dng(STORED_PIXELS[6](UPRIGHT), NOISE[:16, :16], orientation=6))
    assert open_photo(path).size == read_photo_size(path) == (48, 32)
    assert sample_quadrants(open_photo(path)).argmax(axis=2).flatten()[:3].tolist() == [0, 1, 2]


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 3}])
@pytest.mark.parametrize("min_side", [None, 8])
def test_open_photo_accepts_missing_jpeg_end_marker_but_not_truncation(write_file, options, min_side):
    data = encode_image(NOISE, "JPEG", **options)
    expected = open_photo(write_file("complete.jpg", data), min_side)
    np.testing.assert_array_equal(open_photo(write_file("a.jpg", data[:-2]), min_side), expected)
    with pytest.raises(InputError, match="truncated"):
        open_photo(write_file("a.jpg", data[:-100]), min_side)


def test_open_photo_reads_png_with_large_metadata(write_file):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    assert_upright(write_file("a.png", encode_image(UPRIGHT, "PNG", pnginfo=metadata)))


@pytest.mark.parametrize(
    ("size", "decoded_size"), [((2000, 1000), (500, 250)), ((1, 1), (1, 1)), ((20000, 100), (20000, 100))]
)
def test_open_photo_reduces_jpeg_no_further_than_min_side(tmp_path, size, decoded_size):
    Image.new("RGB", size).save(path := tmp_path / "photo.jpg")
    assert open_photo(path, min_side=200).size == decoded_size
    assert read_photo_size(path) == size


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "JXL"])
@pytest.mark.parametrize(("fraction", "cause"), [(0, "empty"), (0.7, "Replace or remove")])
def test_open_photo_names_empty_or_truncated_file(write_file, image_format, fraction, cause):
    data = imagecodecs.jpegxl_encode(NOISE) if image_format == "JXL" else encode_image(NOISE, image_format)
    with pytest.raises(InputError, match=f"corrupt.jpg: .*{cause}"):
        open_photo(write_file("corrupt.jpg", data[: int(fraction * len(data))]))


@pytest.mark.parametrize(
    "data",
    [
        encode_image(NOISE, "PPM"),
        encode_tiff((bytes(64 * 64 * 12), build_tiff_tags(NOISE, 32, 2) | {339: 2})),
    ],
    ids=["PPM", "signed TIFF"],
)
def test_open_photo_reports_unsupported_format(write_file, data):
    with pytest.raises(InputError, match=r"a.tif: has an unsupported .*Convert it"):
        open_photo(write_file("a.tif", data))


def test_read_photo_size_names_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"missing.jpg: .*No such file"):
        read_photo_size(tmp_path / "missing.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("height", [14001, 40000])
def test_pixel_limit_admits_200_megapixels(write_file, height):
    assert read_photo_size(write_file("phone.png", encode_png_header(16384, 12288))) == (16384, 12288)
    with pytest.raises(InputError, match=r"huge.png: has more than 210,000,000 pixels"):
        open_photo(write_file("huge.png", encode_png_header(15000, height)))


def test_open_photo_leaves_pillow_configuration_unchanged(write_file):
    script = """
import sys, warnings
from PIL import Image, PngImagePlugin
Image.init()
def get_state():
    limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    return limits, set(Image.OPEN), str(warnings.filters).count("Bomb")
state = get_state()
from sg_retrieval.core.photos import open_photo
print(open_photo(sys.argv[1]).size, get_state() == state)
"""
    path = write_file("a.hif", encode_image(UPRIGHT, "HEIF"))
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "(96, 64) True\n"


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024:06:01 12:30:05", datetime(2024, 6, 1, 12, 30, 5)),
        ("2024-06-01T12:30:05+02:00", datetime(2024, 6, 1, 12, 30, 5)),
        ("0000:00:00 00:00:00", None),
        ("    :  :     :  :  ", None),
    ],
)
def test_read_capture_time_returns_date_taken(write_file, image_format, text, expected):
    exif = Image.Exif()
    exif[ExifTags.Base.DateTime] = "2026:01:01 00:00:00"
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = text
    assert (
        read_capture_time(write_file("photo", encode_image(NOISE, image_format, exif=exif.tobytes())))
        == expected
    )


@pytest.mark.parametrize(("size", "expected_size"), [((3000, 1), (1600, 1)), ((1, 3000), (1, 1600))])
def test_draw_boxes_handles_one_pixel_wide_photo(tmp_path, size, expected_size):
    Image.new("RGB", size, "white").save(path := tmp_path / "line.png")
    image = draw_boxes(path, size[0], [("", (0, 0, *np.divide(size, 2)))])
    assert image.size == expected_size
    assert np.flatnonzero(np.asarray(image).min(axis=2) < 255).max() == 800


def test_load_thumbnail_has_no_seams_between_strips(write_file, monkeypatch):
    path = write_file("a.png", encode_image(np.dstack([NOISE, NOISE[..., 0]])[:61], "PNG"))
    expected = load_thumbnail(path, 10)
    monkeypatch.setattr(photos, "_STRIP_PIXELS", 500)
    np.testing.assert_array_equal(load_thumbnail(path, 10), expected)


def test_load_thumbnail_decodes_one_large_photo_at_a_time_without_blocking_small_ones(
    write_file, monkeypatch
):
    large, small = (write_file(f"{side}.png", encode_image(NOISE[:side, :side], "PNG")) for side in (64, 8))
    decoded_sizes, release, shrink_image = [], threading.Event(), photos._shrink_image

    def shrink_after_release(image, *arguments):
        decoded_sizes.append(image.width)
        assert image.width == 8 or release.wait(timeout=30)
        return shrink_image(image, *arguments)

    monkeypatch.setattr(photos, "_LARGE_PHOTO_PIXELS", 1000)
    monkeypatch.setattr(photos, "_shrink_image", shrink_after_release)
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(load_thumbnail, large, 4) for _ in range(3)]
        while not decoded_sizes and not futures[0].done():
            time.sleep(0.01)
        load_thumbnail(small, 4)
        time.sleep(0.05)
        sizes_before_release = list(decoded_sizes)
        release.set()
    assert sizes_before_release == [64, 8]
    assert [future.result().size for future in futures] == [(4, 4)] * 3
