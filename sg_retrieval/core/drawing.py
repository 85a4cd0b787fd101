"""Drawing of labeled boxes on photos, and the palette that saved images and the web page share."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from sg_retrieval.core.photos import load_thumbnail, read_photo_size


class Color(NamedTuple):
    fill: str
    text: str


# Okabe and Ito's colorblind-safe palette, with gray in place of black, which dark photos would hide.
PALETTE = (
    Color("#E69F00", "#000000"),
    Color("#56B4E9", "#000000"),
    Color("#009E73", "#000000"),
    Color("#F0E442", "#000000"),
    Color("#CC79A7", "#000000"),
    Color("#0072B2", "#FFFFFF"),
    Color("#D55E00", "#000000"),
    Color("#BBBBBB", "#000000"),
)

type Corners = tuple[float, float, float, float]

LONGEST_SIDE = 1600
MAX_STEM_LENGTH = 50


def get_color(object_index: int) -> Color:
    """Return the color of a query's object. Colors repeat, so a box always has a label too."""
    return PALETTE[object_index % len(PALETTE)]


def encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88)
    return buffer.getvalue()


def format_drawing_name(rank: int, photo_path: Path, suffix: str = "") -> str:
    return f"{rank:02}_{photo_path.stem[:MAX_STEM_LENGTH]}{suffix}.jpg"


def draw_boxes(
    path: Path,
    photo_width: int,
    labeled_boxes: Iterable[tuple[str, Sequence[float] | None]],
    longest_side: int = LONGEST_SIDE,
) -> Image.Image:
    """Draw boxes given in the pixels of a photo of `photo_width`. A None box still consumes its color."""
    image = load_thumbnail(path, longest_side)
    # The width of a very narrow thumbnail is too coarsely rounded to give the scale.
    size = read_photo_size(path)
    scale = max(image.size) / max(size) * size[0] / photo_width
    line_width = max(2, round(max(image.size) / 250))
    font = ImageFont.load_default(max(12, max(image.size) // 45))
    canvas = ImageDraw.Draw(image)

    captions = []
    for index, (label, box) in enumerate(labeled_boxes):
        if box is None:
            continue
        x, y, width, height = (value * scale for value in box)
        canvas.rectangle((x, y, x + width, y + height), outline=get_color(index).fill, width=line_width)
        captions.append((f" {label} ", x, y, get_color(index)))

    # Captions are drawn last, so that no box crosses one.
    occupied: list[Corners] = []
    for text, x, y, color in captions:
        _, _, width, height = canvas.textbbox((0, 0), text, font=font)
        corners = _position_caption(x, y, width, height + line_width, image.width, occupied)
        occupied.append(corners)
        canvas.rectangle(corners, fill=color.fill)
        canvas.text(corners[:2], text, fill=color.text, font=font)
    return image


def _position_caption(
    x: float, y: float, width: float, height: float, image_width: int, occupied: list[Corners]
) -> Corners:
    """Return a rectangle above (`x`, `y`), moved inside the image and below overlapping `occupied` ones."""
    left, top = max(0, min(x, image_width - width)), max(0, y - height)
    for other_left, other_top, other_right, other_bottom in sorted(occupied, key=lambda corners: corners[1]):
        if (
            left < other_right
            and other_left < left + width
            and top < other_bottom
            and other_top < top + height
        ):
            top = other_bottom
    return left, top, left + width, top + height
