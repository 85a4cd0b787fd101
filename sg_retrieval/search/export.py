"""Search results as a dataset: COCO JSON, CSV, the project's JSON Lines, or cropped images."""

import csv
import io
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sg_retrieval.core import store
from sg_retrieval.core.drawing import MAX_STEM_LENGTH
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.photo_files import compute_content_hash
from sg_retrieval.core.photos import open_photo, read_photo_orientation, read_photo_size
from sg_retrieval.datasets.formats import lines
from sg_retrieval.search.results import BOX_COLUMNS, Match, PhotoGraph, Results, list_box_rows

FORMAT_VERSION = 1
RECORD_FILE = ".sg-retrieval-export.json"
"""Lists the content hash of each file that an export wrote, so that the next one may replace it."""
JPEG_QUALITY = 95

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    match: Match
    instances: PhotoGraph


def list_entries(results: Results) -> list[Entry]:
    """Return the matches with their instances. A dataset would read a photo without any as a negative."""
    requires_boxes = any(node.min_count and not node.absent for node in results.query.objects)
    entries = map(Entry, results, results.find_instances(), strict=True)
    return [entry for entry in entries if entry.instances.boxes or not requires_boxes]


def _escape_cell(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value


def _format_rows(rows: Sequence[dict[str, Any]], columns: Sequence[str]) -> str:
    buffer = io.StringIO()
    # With all text quoted, a spreadsheet that splits at semicolons cannot start a cell inside a name.
    writer = csv.DictWriter(buffer, [*columns, "format_version"], quoting=csv.QUOTE_STRINGS)
    writer.writeheader()
    for row in rows:
        cells = {key: round(value, 4) if isinstance(value, float) else value for key, value in row.items()}
        writer.writerow(
            {key: _escape_cell(value) for key, value in cells.items()} | {"format_version": FORMAT_VERSION}
        )
    # Without a byte order mark, Excel does not decode UTF-8.
    return "\ufeff" + buffer.getvalue()


def _format_csv(entries: Sequence[Entry]) -> str:
    return _format_rows([row for entry in entries for row in list_box_rows(*entry)], BOX_COLUMNS)


def _format_dataset(entries: Sequence[Entry]) -> str:
    """An empty list of relationships is omitted, because it would claim that the photo has none."""
    records = (instances.to_dict() for _, instances in entries)
    return "".join(
        json.dumps({key: value for key, value in record.items() if value or key != "relationships"}) + "\n"
        for record in records
    )


def _format_coco(entries: Sequence[Entry]) -> str:
    names = sorted({node.name for _, instances in entries for node in instances.graph.objects})
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, (match, instances) in enumerate(entries, start=1):
        images.append(
            {
                "id": image_id,
                "file_name": str(instances.path),
                "width": instances.width,
                "height": instances.height,
                "probability": match.probability,
            }
        )
        graph, first_id = instances.graph, len(annotations) + 1
        for index, (node, box) in enumerate(zip(graph.objects, instances.boxes, strict=True)):
            annotations.append(
                {
                    "id": first_id + index,
                    "image_id": image_id,
                    "category_id": names.index(node.name) + 1,
                    "bbox": box,
                    "area": round(box[2] * box[3], 2),
                    "iscrowd": 0,
                    "segmentation": [],
                    "score": instances.probabilities[index],
                    "attributes": dict.fromkeys(node.attributes, True),
                    "relationships": [
                        {"predicate": edge.predicate, "object_id": first_id + edge.object}
                        for edge in graph.relationships
                        if edge.subject == index
                    ],
                }
            )
    document = {
        "info": {"description": "Boxes predicted by sg-retrieval", "format_version": FORMAT_VERSION},
        "licenses": [],
        "categories": [{"id": number, "name": name} for number, name in enumerate(names, start=1)],
        "images": images,
        "annotations": annotations,
    }
    return json.dumps(document) + "\n"


class TextFormat(NamedTuple):
    file_name: str
    format_entries: Callable[[Sequence[Entry]], str]
    photo_directory: str | None
    """The subdirectory that holds copies of the photos, when the output is a directory."""


TEXT_FORMATS = {
    "coco": TextFormat("annotations.json", _format_coco, "images"),
    "csv": TextFormat("boxes.csv", _format_csv, None),
    "dataset": TextFormat(lines.FILE_NAME, _format_dataset, lines.PHOTO_DIRECTORY),
}


def _encode_text(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def encode_entries(entries: Sequence[Entry], format_name: str) -> bytes:
    """Return the annotations alone. They refer to the original photos by absolute path."""
    return _encode_text(TEXT_FORMATS[format_name].format_entries(entries))


def write_file(entries: Sequence[Entry], format_name: str, path: Path) -> None:
    with store.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_entries(entries, format_name))
        check_new_file(path)


def check_new_file(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path}: exists, and is not overwritten. Remove it, or pass another --output.")


def _copy_photo(match: Match, directory: Path, must_be_plain: bool) -> Path:
    """Copy a photo into `directory`, and return its path relative to that.

    With `must_be_plain`, anything but an upright JPEG or PNG is converted: COCO's readers ignore EXIF.
    """
    is_plain = match.path.suffix.lower() in (".jpg", ".jpeg", ".png")
    is_converted = must_be_plain and not (is_plain and read_photo_orientation(match.path) == 1)
    target = directory / match.photo
    if is_converted and target.suffix.lower() not in (".jpg", ".jpeg"):
        target = target.with_name(f"{target.name}.jpg")
    while target.exists():
        target = target.with_stem(f"{target.stem}_")
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_converted:
        open_photo(match.path).save(target, "JPEG", quality=JPEG_QUALITY)
    else:
        shutil.copyfile(match.path, target)
    return target.relative_to(directory)


def _format_path_component(text: str) -> str:
    return "".join(char if char.isalnum() or char == "-" else "_" for char in text)[:MAX_STEM_LENGTH]


def _save_crops(entry: Entry, rank: int, directory: Path) -> list[dict[str, Any]]:
    """Save each box in the subdirectory of its name, and return the rows that describe them."""
    image, rows = open_photo(entry.match.path), list_box_rows(*entry)
    scale, stem = image.width / entry.match.width, _format_path_component(entry.match.path.stem)
    for row, box in zip(rows, entry.instances.boxes, strict=True):
        row["crop"] = f"{_format_path_component(row['name'])}/{rank:04}_{stem}_{row['object']}.jpg"
        x, y, width, height = (round(value * scale) for value in box)
        (directory / row["crop"]).parent.mkdir(exist_ok=True)
        crop = image.crop((x, y, x + max(width, 1), y + max(height, 1)))
        crop.save(directory / row["crop"], quality=JPEG_QUALITY)
    return rows


def _stage_files(entries: Sequence[Entry], format_name: str, directory: Path) -> list[Entry]:
    """Write an export into the empty `directory`. Return `entries` without the unreadable photos."""
    text_format = TEXT_FORMATS["csv" if format_name == "crops" else format_name]
    staged, crop_rows = [], []
    for rank, (match, instances) in enumerate(entries, start=1):
        try:
            if format_name != "csv" and read_photo_size(match.path) != (match.width, match.height):
                raise InputError(f"{match.path}: has changed in size since it was indexed.")
            if format_name == "crops":
                crop_rows += _save_crops(Entry(match, instances), rank, directory)
            elif name := text_format.photo_directory:
                instances = replace(instances, path=_copy_photo(match, directory / name, name == "images"))
        except InputError as error:
            logger.warning("%s It was not exported.", error)
        else:
            staged.append(Entry(match, instances))
    text = (
        _format_rows(crop_rows, ("crop", *BOX_COLUMNS))
        if format_name == "crops"
        else text_format.format_entries(staged)
    )
    (directory / text_format.file_name).write_bytes(_encode_text(text))
    return staged


def _read_record(directory: Path) -> set[tuple[str, str]]:
    """Return the name and content hash of each file that an earlier export wrote below `directory`."""
    path = directory / RECORD_FILE
    try:
        record = json.loads(path.read_bytes())
        version, files = record["format_version"], {(name, digest) for name, digest in record["files"]}
    except FileNotFoundError:
        return set()
    except ValueError, LookupError, TypeError:
        raise InputError(f"{path}: is damaged. Pass another directory to --output.") from None
    if version != FORMAT_VERSION:
        raise InputError(f"{path}: has format version {version}. Upgrade sg-retrieval.")
    root = directory.resolve()
    return {
        (name, digest)
        for name, digest in files
        if (file := directory / name).is_file()
        and file.resolve().is_relative_to(root)
        and compute_content_hash(file) == digest
    }


def write_directory(entries: Sequence[Entry], format_name: str, directory: Path, query: dict) -> list[Entry]:
    """Replace the previous export in `directory`, and return the entries that were written.

    Only files that an export wrote, and that are unchanged since, are ever replaced or deleted.
    """

    def write_record(files: set[tuple[str, str]]) -> None:
        record = {"format_version": FORMAT_VERSION, "format": format_name, "query": query}
        store.write_text(directory / RECORD_FILE, json.dumps(record | {"files": sorted(files)}))

    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory) as staging_name:
        staging = Path(staging_name)
        staged = _stage_files(entries, format_name, staging)
        new_files = {
            (path.relative_to(staging).as_posix(), compute_content_hash(path))
            for path in staging.rglob("*")
            if path.is_file()
        }
        old_files = _read_record(directory)
        old_names, new_names = ({name for name, _ in files} for files in (old_files, new_files))
        for name in sorted(new_names - old_names):
            check_new_file(directory / name)
        for name in new_names:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
        # After an interruption, the next export must recognize the files of both.
        write_record(old_files | new_files)
        for name in old_names - new_names:
            (directory / name).unlink()
            for parent in Path(name).parents[:-1]:
                if not any(other.startswith(f"{parent.as_posix()}/") for other in new_names):
                    with suppress(OSError):  # It is not empty.
                        (directory / parent).rmdir()
        for name in new_names:
            (staging / name).replace(directory / name)
        write_record(new_files)
    return staged
