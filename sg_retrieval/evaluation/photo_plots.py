"""Photos with labeled boxes, on matplotlib axes."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from sg_retrieval.core.drawing import get_color

if TYPE_CHECKING:
    from matplotlib.axes import Axes

THUMBNAIL_SIZE = 600
# A label's size for layout, in inches.
CHARACTER_WIDTH, LABEL_PADDING, LABEL_HEIGHT = 0.06, 0.07, 0.16
LEADER_STYLE: dict[str, Any] = {"linewidth": 0.8, "linestyle": "solid"}


class LabeledBox(NamedTuple):
    label: str
    color_index: int
    box: Float[np.ndarray, " 4"]
    """In fractions of the photo's size."""


def draw_label(axes: Axes, position: tuple[float, float], text: str, color_index: int, **style: Any) -> None:
    color = get_color(color_index)
    background = {"boxstyle": "round,pad=0.2", "facecolor": color.fill, "linewidth": 0}
    axes.annotate(text, position, color=color.text, bbox=background, fontsize=7, **style).set_in_layout(False)


def _position_label(
    corner: np.ndarray, size: np.ndarray, limits: np.ndarray, occupied: list[Any]
) -> np.ndarray:
    """Return a position near `corner`, within `limits`, that overlaps no (position, size) in `occupied`."""
    steps = np.dstack(np.meshgrid(*[np.arange(-8, 9)] * 2)).reshape(-1, 2) * size[1]
    steps = steps[np.argsort(np.hypot(*(steps - 0.1 * size[1]).T), kind="stable")]
    positions = np.clip(corner + steps, 0, np.maximum(limits - size, 0))
    is_free = np.ones(len(positions), bool)
    for other, other_size in occupied:
        is_free &= ((positions + 0.99 * size <= other) | (other + 0.99 * other_size <= positions)).any(axis=1)
    return positions[is_free.argmax()]


def draw_photo(
    axes: Axes,
    photo: Image.Image,
    boxes: Iterable[LabeledBox],
    title: str,
    inches: float,
    line_style: str = "solid",
) -> None:
    """`inches` is about the length of the photo's longer side in the figure."""
    from matplotlib.patches import Rectangle

    axes.imshow(photo, extent=(0, photo.width, photo.height, 0))
    occupied: list[tuple[np.ndarray, np.ndarray]] = []
    for label, color_index, box in boxes:
        x, y, width, height = box[:4] * np.tile(photo.size, 2)
        style: dict[str, Any] = {
            "color": get_color(color_index).fill,
            "linewidth": 1.3,
            "linestyle": line_style,
        }
        axes.add_patch(Rectangle((x, y), width, height, fill=False, **style))
        size = (
            max(photo.size) / inches * np.array([LABEL_PADDING + CHARACTER_WIDTH * len(label), LABEL_HEIGHT])
        )
        position = _position_label(np.array([x, y - size[1]]), size, np.array(photo.size), occupied)
        occupied.append((position, size))
        # A line joins a displaced label to the nearest point of its box.
        anchor = position + size[1] / 2
        axes.plot(
            *zip(anchor, np.clip(anchor, (x, y), (x + width, y + height)), strict=True),
            **style | LEADER_STYLE,
        )
        draw_label(axes, (position[0] + 0.2 * size[1], anchor[1]), label, color_index, va="center")
    axes.set(xlim=(0, photo.width), ylim=(photo.height, 0))
    axes.set_title(title, fontsize=9)
    axes.set_axis_off()
