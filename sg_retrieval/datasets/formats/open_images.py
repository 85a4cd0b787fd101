"""The visual relationships of Open Images (Kuznetsova et al., 2020), with boxes as fractions of the photo."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.core.json_input import Field, clean_label, translate_read_errors
from sg_retrieval.datasets.directory import DatasetDirectory
from sg_retrieval.datasets.formats import base
from sg_retrieval.datasets.records import Diagnostics

FILE_PATTERN = "*-vrd.csv"
LABEL_FILE_PATTERNS = ("*class*-description*.csv", "*attribute*-description*.csv")
DELIMITER_SEARCH_LENGTH = 1000
ATTRIBUTE_PREDICATE = "is"
PREDICATE_REPLACEMENTS = {
    "catch": "catching",
    "contain": "contains",
    "cut": "cutting",
    "drink": "drinking",
    "eat": "eating",
    "hits": "hitting",
    "holds": "holding",
    "hug": "hugging",
    "inside of": "inside",
    "interacts with": "interacting with",
    "kick": "kicking",
    "kiss": "kissing",
    "plays": "playing",
    "read": "reading",
    "ride": "riding",
    "throw": "throwing",
    "wears": "wearing",
}

# As in "Orange (fruit)" and "(made of)Leather".
_QUALIFIER = re.compile(r"\([^()]*\)")


@dataclass(slots=True)
class _SceneBuilder:
    """The rows of one photo. Objects have no ids, so a name and a box identify one."""

    location: str
    indices: dict[tuple[str, base.Box], int] = field(default_factory=dict)
    attributes: dict[int, tuple[str, ...]] = field(default_factory=lambda: defaultdict(tuple))
    relationships: list[Relationship] = field(default_factory=list)

    def register_object(self, name: str, box: base.Box) -> int:
        return self.indices.setdefault((name, box), len(self.indices))


def read_scenes(directory: DatasetDirectory, diagnostics: Diagnostics) -> Iterator[base.Scene]:
    labels = _read_labels(directory)
    normalizer = base.PredicateNormalizer(PREDICATE_REPLACEMENTS, diagnostics)
    # Image ids are unique across splits, and the photos come in many directories.
    directories = tuple(sorted({path.parent for path in directory.photos})) or (directory.root,)
    for path, split in base.assign_splits(directory.find_files(FILE_PATTERN), directory.root).items():
        builders: dict[str, _SceneBuilder] = {}
        for row in _read_records(path):
            image_id = row.get("imageid").read_string()
            if image_id not in builders:
                builders[image_id] = _SceneBuilder(f"{row.location} ({image_id})")
            builder = builders[image_id]
            subject_index = builder.register_object(
                _look_up_label(row.get("labelname1"), labels), _read_box(row, 1)
            )
            target_label = _look_up_label(row.get("labelname2"), labels)
            predicate = row.get("relationshiplabel", "relationlabel").read_required_label()
            if predicate == ATTRIBUTE_PREDICATE:
                builder.attributes[subject_index] += (target_label,)
            else:
                object_index = builder.register_object(target_label, _read_box(row, 2))
                builder.relationships.append(
                    Relationship(subject_index, normalizer.normalize_predicate(predicate), object_index)
                )
        for image_id, builder in builders.items():
            objects = tuple(
                SceneObject(name, builder.attributes[index]) for (name, _), index in builder.indices.items()
            )
            graph = SceneGraph(objects, tuple(builder.relationships))
            boxes = base.stack_boxes([box for _, box in builder.indices])
            yield base.Scene(builder.location, f"{image_id}.jpg", directories, split, None, graph, boxes)


def _read_rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and the cells of each non-blank row."""
    with translate_read_errors(path), path.open(encoding="utf-8-sig", newline="") as file:
        # A spreadsheet may save a subset with another delimiter. The first cell, an id, contains none.
        delimiter = next((text for text in file.read(DELIMITER_SEARCH_LENGTH) if text in ",;\t"), ",")
        file.seek(0)
        reader = csv.reader(file, delimiter=delimiter)
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield f"{path}, line {reader.line_num}", [cell.strip() for cell in cells]
        except csv.Error as error:
            raise InputError(
                f"{path}, line {reader.line_num}: is not valid CSV ({error}). Replace it."
            ) from error


def _read_records(path: Path) -> Iterator[Field]:
    rows = _read_rows(path)
    columns = [cell.lower() for cell in next(rows, ("", []))[1]]
    if "imageid" not in columns:
        raise InputError(f"{path}: must start with the header: ImageID,LabelName1,LabelName2,XMin1,...")
    for location, cells in rows:
        if len(cells) != len(columns):
            raise InputError(
                f"{location}: has {len(cells)} cells, but the header has {len(columns)}. Correct the row."
            )
        yield Field(dict(zip(columns, cells, strict=True)), location)


def _read_labels(directory: DatasetDirectory) -> dict[str, str]:
    """Return the display name of each class id and attribute id, such as "/m/0bt9lr"."""
    return {
        cells[0].lower(): clean_label(_QUALIFIER.sub(" ", cells[1]))
        for path in directory.find_files(*LABEL_FILE_PATTERNS)
        for _, cells in _read_rows(path)
        if len(cells) > 1
    }


def _look_up_label(cell: Field, labels: dict[str, str]) -> str:
    return labels.get(cell.read_string().lower()) or cell.raise_error(
        f"{cell.value} has no name. Add class-descriptions-boxable.csv and oidv6-attributes-description.csv."
    )


def _read_box(row: Field, box_number: int) -> base.Box:
    left, right, top, bottom = (
        base.read_coordinate(row.get(f"{edge}{box_number}")) for edge in ("xmin", "xmax", "ymin", "ymax")
    )
    return left, top, right - left, bottom - top


FORMAT = base.Format(
    "Open Images", (FILE_PATTERN,), read_scenes, box_order="XMin, XMax, YMin, YMax, from 0 to 1", box_extent=1
)
