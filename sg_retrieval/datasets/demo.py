"""A generated dataset of colored shapes with exact scene graphs.

Photos come in groups of ten that show the same shapes. A group has four color assignments, shared by one,
two, three and four photos, and photos with the same colors differ only in layout. So names alone leave ten
photos tied, attributes leave at most four, and relationships leave one.
"""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, cycle, islice, permutations
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from sg_retrieval.core.hashing import compute_digest, compute_source_digest, derive_seed
from sg_retrieval.datasets.directory import create_directory_atomically
from sg_retrieval.datasets.formats.lines import FILE_NAME, PHOTO_DIRECTORY

DEMO_PHOTO_COUNT = 150
PHOTOS_PER_COLOR_ASSIGNMENT = (4, 3, 2, 1)
PHOTO_SIDE = 256
SUPERSAMPLING = 2
FRAME = "frame"
FRAME_LINE_FRACTION = 0.11
COLORS = {
    "red": (215, 35, 35),
    "green": (30, 155, 55),
    "blue": (30, 80, 220),
    "yellow": (245, 195, 10),
    "black": (35, 35, 35),
}

type Cell = tuple[int, int]
"""A column and a row of a 2 x 2 grid."""

CELLS: tuple[Cell, ...] = ((0, 0), (0, 1), (1, 0), (1, 1))
CELL_SIDE = PHOTO_SIDE // 2


def _build_polygon(vertex_count: int, radii: Sequence[float] = (1,)) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    return np.stack([np.sin(angles), -np.cos(angles)], axis=1) * np.resize(radii, vertex_count)[:, None]


def _build_heart() -> np.ndarray:
    t = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    return np.stack(
        [np.sin(t) ** 3, 5 * np.cos(2 * t) + 2 * np.cos(3 * t) + np.cos(4 * t) - 13 * np.cos(t)], 1
    )


_CROSS = [(1, 0), (2, 0), (2, 1), (3, 1), (3, 2), (2, 2), (2, 3), (1, 3), (1, 2), (0, 2), (0, 1), (1, 1)]
OUTLINES = {
    "circle": _build_polygon(64),
    "triangle": _build_polygon(3),
    "star": _build_polygon(10, (1, 0.45)),
    "cross": np.array(_CROSS),
    "heart": _build_heart(),
}
UNFRAMED_SHAPE_SETS = [names for count in (3, 4) for names in combinations(OUTLINES, count)]
FRAMED_SHAPE_SETS = [(FRAME, *names) for names in UNFRAMED_SHAPE_SETS]


@dataclass(frozen=True, slots=True)
class Shape:
    name: str
    color: str
    cell: Cell
    is_framed: bool


type Box = tuple[int, int, int, int]


def get_demo_directory(work_directory: Path, seed: int) -> Path:
    """Return the directory of the default demo, which is generated on first use."""
    key = compute_digest([compute_source_digest(__name__), seed])
    return create_directory_atomically(work_directory / "demo" / key, partial(write_demo, seed=seed))


def write_demo(folder: Path, photos: int = DEMO_PHOTO_COUNT, seed: int = 0, train_photos: int = 0) -> Path:
    """Write a JSON Lines dataset of `photos` test photos and `train_photos` training photos to `folder`."""
    (folder / PHOTO_DIRECTORY).mkdir(parents=True, exist_ok=True)
    lines = []
    for split, photo_count in (("test", photos), ("train", train_photos)):
        rng = random.Random(derive_seed("demo", seed, split))
        for index, shapes in enumerate(islice(_generate_scenes(rng), photo_count)):
            name = f"{split if train_photos else 'scene'}_{index:04}.jpg"
            boxes = [_sample_box(shape, rng) for shape in shapes]
            _draw_scene(shapes, boxes, rng).save(folder / PHOTO_DIRECTORY / name, quality=92)
            record: dict[str, Any] = {"photo": name, "split": split} if train_photos else {"photo": name}
            record["objects"] = [
                {"name": shape.name, "attributes": [shape.color], "box": box}
                for shape, box in zip(shapes, boxes, strict=True)
            ]
            record["relationships"] = [
                {"subject": subject_index, "predicate": predicate, "object": object_index}
                for subject_index, predicate, object_index in _generate_relationships(shapes, rng)
            ]
            lines.append(json.dumps(record) + "\n")
    (folder / FILE_NAME).write_text("".join(lines), encoding="utf-8")
    return folder


def _generate_scenes(rng: random.Random) -> Iterator[list[Shape]]:
    # Framed and unframed sets alternate, so that even a small demo has every predicate.
    shuffled = [rng.sample(sets, len(sets)) for sets in (FRAMED_SHAPE_SETS, UNFRAMED_SHAPE_SETS)]
    for names in cycle(names for pair in zip(*shuffled, strict=True) for names in pair):
        # A group keeps its cells, so no photo's relationships hold in another photo with the same colors.
        cells = rng.sample(CELLS, len(names) - (FRAME in names))
        assignments = rng.sample(list(permutations(COLORS, len(names))), len(PHOTOS_PER_COLOR_ASSIGNMENT))
        for colors, photo_count in zip(assignments, PHOTOS_PER_COLOR_ASSIGNMENT, strict=True):
            for layout in rng.sample(_list_layouts(names, cells), photo_count):
                yield [
                    Shape(name, color, *position)
                    for name, color, position in zip(names, colors, layout, strict=True)
                ]


def _list_layouts(names: tuple[str, ...], cells: list[Cell]) -> list[list[tuple[Cell, bool]]]:
    """Return every assignment of `names` to `cells`, with whether each shape is inside the frame."""
    if FRAME not in names:
        return [[(cell, False) for cell in order] for order in permutations(cells)]
    return [
        [(frame_cell, False), *((cell, cell == frame_cell) for cell in order)]
        for frame_cell in cells
        for order in permutations(cells)
    ]


def _sample_box(shape: Shape, rng: random.Random) -> Box:
    side_range = (112, 120) if shape.name == FRAME else (58, 66) if shape.is_framed else (76, 104)
    side = rng.randint(*side_range)
    jitter = 3 if shape.is_framed else (CELL_SIDE - side) // 2 - 4
    x, y = (
        index * CELL_SIDE + (CELL_SIDE - side) // 2 + rng.randint(-jitter, jitter) for index in shape.cell
    )
    return x, y, side, side


def _generate_relationships(shapes: list[Shape], rng: random.Random) -> Iterator[tuple[int, str, int]]:
    """Yield one relationship per adjacent pair, in a random direction, and one for a framed shape."""
    for (first_index, first), (second_index, second) in permutations(enumerate(shapes), 2):
        offset = second.cell[0] - first.cell[0], second.cell[1] - first.cell[1]
        if first.is_framed or second.is_framed:
            if first.is_framed and offset == (0, 0):
                yield first_index, "inside", second_index
        elif offset == (1, 0):
            yield rng.choice(
                [(first_index, "left of", second_index), (second_index, "right of", first_index)]
            )
        elif offset == (0, 1):
            yield rng.choice([(first_index, "above", second_index), (second_index, "below", first_index)])


def _draw_scene(shapes: Sequence[Shape], boxes: Sequence[Box], rng: random.Random) -> Image.Image:
    """Draw each shape to fill its box exactly, on a light gradient."""
    corner_pixels = bytes(
        gray + rng.randint(-4, 4) for gray in rng.choices(range(205, 240), k=4) for _ in "RGB"
    )
    image = Image.frombytes("RGB", (2, 2), corner_pixels)
    image = image.resize((PHOTO_SIDE * SUPERSAMPLING,) * 2, Image.Resampling.BILINEAR)
    canvas = ImageDraw.Draw(image)
    for shape, box in zip(shapes, boxes, strict=True):
        fill = tuple(min(255, channel + rng.randint(-10, 15)) for channel in COLORS[shape.color])
        x, y, width, height = (value * SUPERSAMPLING for value in box)
        if shape.name == FRAME:
            line_width = round(FRAME_LINE_FRACTION * width)
            canvas.rectangle((x, y, x + width - 1, y + height - 1), outline=fill, width=line_width)
        else:
            outline = OUTLINES[shape.name]
            unit_outline = (outline - outline.min(axis=0)) / np.ptp(outline, axis=0)
            canvas.polygon((unit_outline * (width - 1, height - 1) + (x, y)).ravel().tolist(), fill=fill)
    return image.reduce(SUPERSAMPLING)
