"""The project's own format: one JSON line per photo, with a scene graph and a box on each object."""

from collections.abc import Iterator

from sg_retrieval.core.graph_json import read_graph_record
from sg_retrieval.core.json_input import Field, read_json_lines
from sg_retrieval.datasets.directory import DatasetDirectory
from sg_retrieval.datasets.formats import base
from sg_retrieval.datasets.records import Diagnostics, Split

FILE_NAME = "annotations.jsonl"
PHOTO_DIRECTORY = "photos"
MAX_LINE_LENGTH = 10_000_000
SPLITS: dict[str, Split] = {"train": "train", "test": "test"}


def read_scenes(directory: DatasetDirectory, diagnostics: Diagnostics) -> Iterator[base.Scene]:
    if not (path := directory.find_file(FILE_NAME)):
        return
    candidates = directory.find_photo_directories(PHOTO_DIRECTORY, "images")
    directories = (*(candidate for candidate in candidates if candidate.parent == path.parent), path.parent)
    has_splits = None
    for record in read_json_lines(path, MAX_LINE_LENGTH):
        photo_name = record.get("photo").read_string()
        record.name += f" ({photo_name})"
        split = record.get("split")
        if has_splits is None:
            has_splits = not split.is_missing
        if has_splits == split.is_missing:
            record.raise_error('only some photos have a "split". Set it on every line, or on none.')
        reporter = base.create_graph_reporter(record.location, diagnostics)
        graph = read_graph_record(record, reporter, ("photo", "split", "width", "height"))
        boxes = [_read_box(field.get("box")) for field in record.get("objects").read_items("object")]
        yield base.Scene(
            record.location,
            photo_name,
            directories,
            SPLITS.get(split.read_label() if has_splits else "test")
            or split.raise_expected('"train" or "test"'),
            base.read_declared_size(record),
            graph,
            base.stack_boxes(boxes),
            has_relationship_labels=not record.get("relationships").is_missing,
        )


def _read_box(field: Field) -> base.Box:
    return base.read_box_mapping(field) if isinstance(field.value, dict) else base.read_box_list(field)


FORMAT = base.Format("JSON Lines", (FILE_NAME,), read_scenes, ignores_orientation=False)
