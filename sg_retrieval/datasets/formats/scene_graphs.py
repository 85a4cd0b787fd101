"""Real-World Scene Graphs (Johnson et al., 2015)."""

from collections.abc import Iterator

from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.core.json_input import Field, split_labels, stream_json_list
from sg_retrieval.datasets.directory import DatasetDirectory
from sg_retrieval.datasets.formats import base
from sg_retrieval.datasets.records import Diagnostics, Split

FILE_NAMES: dict[Split, str] = {"train": "sg_train_annotations.json", "test": "sg_test_annotations.json"}


def read_scenes(directory: DatasetDirectory, diagnostics: Diagnostics) -> Iterator[base.Scene]:
    for split, file_name in FILE_NAMES.items():
        if not (path := directory.find_file(file_name)):
            continue
        fallback_directories = (*directory.find_photo_directories("images"), path.parent)
        directories = directory.find_photo_directories(f"sg_{split}_images") or fallback_directories
        for record in stream_json_list(path, "photo"):
            photo_name = record.get("filename", "photo_id").read_string()
            record.name += f" ({photo_name})"
            objects = record.get("objects").read_items("object")
            relationships = record.get("relationships").read_items("relationship")
            graph = SceneGraph(
                tuple(_read_object(field, diagnostics) for field in objects),
                tuple(_read_relationship(field, len(objects)) for field in relationships),
            )
            boxes = base.stack_boxes([base.read_box_mapping(field.get("bbox")) for field in objects])
            graph, boxes = base.remove_blank_labels(graph, boxes, record.location, diagnostics)
            size = base.read_declared_size(record)
            yield base.Scene(
                record.location,
                photo_name,
                directories,
                split,
                size,
                graph,
                boxes,
                overlaps_visual_genome=True,
            )


def _read_object(record: Field, diagnostics: Diagnostics) -> SceneObject:
    texts = (
        (entry.get("attribute") if isinstance(entry.value, dict) else entry).read_label()
        for entry in record.get("attributes").read_items("attribute")
    )
    attributes = tuple(label for text in texts for label in split_labels(text))
    return SceneObject(base.read_first_name(record, diagnostics), attributes)


def _read_relationship(record: Field, object_count: int) -> Relationship:
    endpoints = record.get("objects")
    if not isinstance(endpoints.value, list) or len(endpoints.value) != 2:
        endpoints.raise_expected("the indices of two objects: [subject, object]")
    subject_index, object_index = (
        Field(value, record.name, record.parent).read_index(object_count, "object")
        for value in endpoints.value
    )
    return Relationship(subject_index, record.get("relationship").read_label(), object_index)


FORMAT = base.Format("Real-World Scene Graphs", tuple(FILE_NAMES.values()), read_scenes)
