"""Search results and their drawings. A box is x, y, width and height in pixels, after EXIF rotation."""

import base64
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.parsing.formatting import format_graph, get_object_labels

if TYPE_CHECKING:
    import pandas as pd
    from PIL import Image

DRAWING_SIDE = 1600
THUMBNAIL_SIDE = 360

BOX_COLUMNS = (
    *("photo", "id", "photo_width", "photo_height", "taken", "photo_probability", "object", "name"),
    *("attributes", "x", "y", "width", "height", "probability", "relationships"),
)

type PixelBox = tuple[float, float, float, float]


def _round_box(box: PixelBox) -> list[float]:
    return [round(value, 1) for value in box]


class Instance(NamedTuple):
    box: PixelBox
    probability: float
    """That the box holds an object with the name, the attributes and the position that the query asks for."""


@dataclass(frozen=True, slots=True)
class ObjectMatch:
    """One query object in one photo. `box` is None if it is doubtful, absent or an unused alternative."""

    box: PixelBox | None
    confidence: float
    """The probability that `box` holds an object of this name, or 0 without a box."""
    score: float
    """Its term of the grounding's score."""
    probability: float
    """The probability that the photo has the object in the required number and position, or else lacks it."""
    attribute_probabilities: tuple[float, ...] = ()
    """That each attribute is true of `box`, and then that each negated attribute is false."""
    instances: tuple[Instance, ...] = ()
    """Every likely box for this object, likeliest first."""


@dataclass(frozen=True, slots=True)
class Grounding:
    """An assignment of boxes to the query's objects. Objects and relationships are in the query's order."""

    score: float
    objects: tuple[ObjectMatch, ...]
    relationship_scores: tuple[float, ...]
    relationship_probabilities: tuple[float, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            "grounding_score": self.score,
            "boxes": [match.box and _round_box(match.box) for match in self.objects],
            "confidences": [match.confidence for match in self.objects],
            "object_scores": [match.score for match in self.objects],
            "relationship_scores": list(self.relationship_scores),
            "object_probabilities": [match.probability for match in self.objects],
            "attribute_probabilities": [list(match.attribute_probabilities) for match in self.objects],
            "relationship_probabilities": list(self.relationship_probabilities),
            "instances": [
                [{"box": _round_box(box), "probability": probability} for box, probability in match.instances]
                for match in self.objects
            ],
        }


@dataclass(frozen=True, slots=True)
class Match:
    """A photo and its best grounding. `photo` is its id: its path relative to the photo directory."""

    photo: str
    path: Path
    width: int
    height: int
    score: float
    whole_photo_score: float
    grounding: Grounding
    taken: datetime | None = field(default=None, kw_only=True)
    """The capture time in the photo's EXIF data, in the camera's local time."""
    copies: tuple[Path, ...] = field(default=(), kw_only=True)
    """Other files of this photo: those with identical bytes, and its RAW file."""

    @property
    def probability(self) -> float:
        """The probability that the whole query is true of the photo. `score` is its log odds."""
        return (1 + math.tanh(self.score / 2)) / 2

    @property
    def is_likely(self) -> bool:
        """Whether `probability` is at least one half, so that the photo is a match, not just the nearest."""
        return self.score >= 0

    def to_dict(self) -> dict[str, Any]:
        return {
            "photo": str(self.path),
            "id": self.photo,
            "width": int(self.width),
            "height": int(self.height),
            "taken": self.taken.isoformat() if self.taken else None,
            "copies": list(map(str, self.copies)),
            "probability": self.probability,
            "score": float(self.score),
            "whole_photo_score": float(self.whole_photo_score),
            **self.grounding.to_dict(),
        }


@dataclass(frozen=True, slots=True)
class PhotoGraph:
    """A scene graph of one photo, with a box and a probability for each object."""

    path: Path
    width: int
    height: int
    graph: SceneGraph
    boxes: tuple[PixelBox, ...]
    probabilities: tuple[float, ...]
    relationship_probabilities: tuple[float, ...]
    """That both objects exist and are so related. For a predicted graph, they are not calibrated."""

    def to_dict(self, probabilities: bool = False) -> dict[str, Any]:
        """Return a line of the dataset format. `probabilities` adds a key that the dataset reader ignores."""
        line = {"photo": str(self.path), "width": self.width, "height": self.height, **self.graph.to_dict()}
        for record, box in zip(line["objects"], self.boxes, strict=True):
            record["box"] = list(box)
        if probabilities:
            values = self.probabilities + self.relationship_probabilities
            for record, value in zip(line["objects"] + line["relationships"], values, strict=True):
                record["probability"] = round(value, 4)
        return line


def list_box_rows(match: Match, instances: PhotoGraph) -> list[dict[str, Any]]:
    """Return a row of `BOX_COLUMNS` for each box. A photo without boxes has one, of the photo's columns."""
    photo = str(match.path), match.photo, match.width, match.height, match.taken, match.probability
    graph, rows = instances.graph, list[tuple]()
    for index, node in enumerate(graph.objects):
        relationships = "; ".join(
            f"{edge.predicate} {graph.objects[edge.object].name} #{edge.object}"
            for edge in graph.relationships
            if edge.subject == index
        )
        box, probability = instances.boxes[index], instances.probabilities[index]
        rows.append((*photo, index, node.name, "; ".join(node.attributes), *box, probability, relationships))
    return [dict(zip(BOX_COLUMNS, row, strict=False)) for row in rows or [photo]]


@dataclass(frozen=True, slots=True)
class Results(Sequence[Match]):
    """The matches in order. `notes` report how the query was interpreted, and which photos were omitted."""

    query: SceneGraph
    matches: tuple[Match, ...]
    notes: tuple[str, ...] = ()
    _instance_finder: Callable[[SceneGraph, Sequence[Match]], list[PhotoGraph]] | None = field(
        default=None, repr=False, compare=False
    )

    def __len__(self) -> int:
        return len(self.matches)

    @overload
    def __getitem__(self, position: int) -> Match: ...
    @overload
    def __getitem__(self, position: slice) -> Results: ...
    def __getitem__(self, position: int | slice) -> Match | Results:
        if isinstance(position, slice):
            return replace(self, matches=self.matches[position])
        return self.matches[position]

    def to_dict(self) -> dict[str, Any]:
        """Return the form that `search --json` prints."""
        return {
            "query": self.query.to_dict(),
            "results": [match.to_dict() for match in self.matches],
            "notes": list(self.notes),
        }

    def find_instances(self) -> list[PhotoGraph]:
        """Return, for each match, every instance whose attributes and relationships fit the query."""
        if self._instance_finder is None:
            raise InputError("These Results have no index to read boxes from. Use those of Index.search.")
        return self._instance_finder(self.query, self.matches)

    def to_dataframe(self) -> pd.DataFrame:
        """Return one row for each box of `find_instances`, with the columns `BOX_COLUMNS`."""
        import pandas as pd

        rows = [
            row
            for match, instances in zip(self.matches, self.find_instances(), strict=True)
            if instances.boxes
            for row in list_box_rows(match, instances)
        ]
        return pd.DataFrame(rows, columns=BOX_COLUMNS)

    def _repr_html_(self) -> str:
        notes = "".join(f"<p><em>{escape(note)}</em></p>" for note in self.notes)
        figures = "".join(
            f'<figure style="margin:0;max-width:{THUMBNAIL_SIDE}px">{_render_thumbnail(self.query, match)}'
            f"<figcaption>{rank}. {escape(match.photo)} ({match.probability:.0%})</figcaption></figure>"
            for rank, match in enumerate(self, start=1)
        )
        return (
            f"<p><strong>{escape(format_graph(self.query))}</strong></p>{notes}"
            f'<div style="display:flex;flex-wrap:wrap;gap:12px;align-items:end">{figures}</div>'
        )


def draw_match(query: SceneGraph, match: Match, longest_side: int = DRAWING_SIDE) -> Image.Image:
    """Return the photo with the box, name and confidence of each object, or of each one counted."""
    from sg_retrieval.core.drawing import draw_boxes  # A search without drawings does not import Pillow.

    objects = list(zip(get_object_labels(query), query.objects, match.grounding.objects, strict=True))
    labeled_boxes = [
        (f"{label} {object_match.confidence:.0%}", object_match.box) for label, _, object_match in objects
    ]
    labeled_boxes += [
        (f"{label} {probability:.0%}", box)
        for label, node, object_match in objects
        if node.min_count > 1
        for box, probability in object_match.instances[: node.max_count]
        if box != object_match.box
    ]
    return draw_boxes(match.path, match.width, labeled_boxes, longest_side)


def _render_thumbnail(query: SceneGraph, match: Match) -> str:
    from sg_retrieval.core.drawing import encode_jpeg

    try:
        encoded = base64.b64encode(encode_jpeg(draw_match(query, match, THUMBNAIL_SIDE))).decode()
    except InputError as error:
        # One unreadable photo must not hide the others.
        return f"<p>{escape(str(error))}</p>"
    return f'<img alt="{escape(match.photo)}" src="data:image/jpeg;base64,{encoded}">'
