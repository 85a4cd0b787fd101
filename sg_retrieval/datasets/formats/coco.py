"""COCO's object detection JSON (Lin et al., 2014), and PSG's scene graphs on COCO (Yang et al., 2022)."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from sg_retrieval.core.boxes import from_corners
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.core.json_input import Field, stream_json_sections
from sg_retrieval.datasets.directory import DatasetDirectory
from sg_retrieval.datasets.formats import base
from sg_retrieval.datasets.records import Diagnostics, Split

# The names that COCO, CVAT, Roboflow and Label Studio use.
FILE_PATTERNS = ("instances*.json", "*coco.json", "result.json", "annotations.json")
PSG_FILE_PATTERN = "psg*.json"
PSG_BOX_ORDER = "xmin, ymin, xmax, ymax"


def read_scenes(directory: DatasetDirectory, diagnostics: Diagnostics) -> Iterator[base.Scene]:
    for path, split in base.assign_splits(directory.find_files(*FILE_PATTERNS), directory.root).items():
        # The photos of "instances_val2017.json" are in "val2017".
        split_directories = directory.find_photo_directories(path.stem.lower().removeprefix("instances_"))
        nearby_directories = (path.parent / "images", path.parent, path.parent.parent / "images")
        directories = (*split_directories, *nearby_directories, directory.root)
        yield from _read_file(path, split, directories, diagnostics)


def _read_file(
    path: Path, split: Split, directories: tuple[Path, ...], diagnostics: Diagnostics
) -> Iterator[base.Scene]:
    images: dict[str, Field] = {}
    categories: dict[str, Field] = {}
    instances_by_image: dict[str, list[tuple[str, base.Box]]] = defaultdict(list)
    for section, record in stream_json_sections(path):
        if section in ("images", "categories"):
            records = images if section == "images" else categories
            first_record = records.setdefault(record.get("id").read_string(), record)
            if first_record.value != record.value:
                record.raise_error(f"has the same id as {first_record.name}. Give each a unique id.")
        elif section == "annotations":
            if (is_crowd := record.get("iscrowd")).value in (1, "1"):
                diagnostics.record_skip("box around a crowd of objects", is_crowd.location)
            else:
                instance = record.get("category_id").read_string(), base.read_box_list(record.get("bbox"))
                instances_by_image[record.get("image_id").read_string()].append(instance)
    for image_id in sorted(instances_by_image.keys() - images.keys()):
        diagnostics.record_skip("annotations of an unlisted image", f"{path}: image {image_id}")
    names = {
        category_id: record.get("name").read_required_label() for category_id, record in categories.items()
    }
    for image_id, record in images.items():
        photo_name = record.get("file_name").read_string()
        record.name += f" ({photo_name})"
        instances = instances_by_image.get(image_id, [])
        for category_id, _ in instances:
            if category_id not in names:
                record.raise_error(
                    f'has an annotation with category_id {category_id}. Add it to "categories".'
                )
        yield base.Scene(
            record.location,
            photo_name,
            directories,
            split,
            base.read_declared_size(record),
            SceneGraph(tuple(SceneObject(names[category_id]) for category_id, _ in instances)),
            base.stack_boxes([box for _, box in instances]),
            has_relationship_labels=False,
            # Visual Genome took about half of its photos from the official COCO.
            overlaps_visual_genome=bool(re.search("cocodataset|mscoco", str(record.get("coco_url").value))),
        )


def read_psg_scenes(directory: DatasetDirectory, diagnostics: Diagnostics) -> Iterator[base.Scene]:
    if not (path := directory.find_file(PSG_FILE_PATTERN)):
        return
    sections: dict[str, list[Field]] = defaultdict(list)
    for section, record in stream_json_sections(path):
        sections[section].append(record)
    names = [field.read_required_label() for field in sections["thing_classes"]]
    names += [_normalize_stuff_name(field.read_required_label()) for field in sections["stuff_classes"]]
    predicates = [field.read_required_label() for field in sections["predicate_classes"]]
    test_ids = {field.read_string() for field in sections["test_image_ids"]}
    # File names start with COCO's "train2017/" or "val2017/".
    coco_directories = (child.parent for child in directory.find_photo_directories("train2017", "val2017"))
    directories = tuple(
        dict.fromkeys((*coco_directories, *directory.find_photo_directories("coco"), directory.root))
    )
    for record in sections["data"]:
        photo_name = record.get("file_name").read_string()
        record.name += f" ({photo_name})"
        fields = record.get("annotations").read_items("annotation")
        objects = tuple(
            SceneObject(names[field.get("category_id").read_index(len(names), "category")])
            for field in fields
        )
        corners = [base.read_box_list(field.get("bbox"), PSG_BOX_ORDER) for field in fields]
        relationships = tuple(
            _read_psg_relation(field, len(objects), predicates)
            for field in record.get("relations").read_items("relation")
        )
        yield base.Scene(
            record.location,
            photo_name,
            directories,
            "test" if record.get("image_id").read_string() in test_ids else "train",
            base.read_declared_size(record),
            SceneGraph(objects, relationships),
            from_corners(base.stack_boxes(corners)),
            has_relationship_labels=bool(relationships),
            overlaps_visual_genome=True,
        )


def _normalize_stuff_name(name: str) -> str:
    """Convert COCO's panoptic names: "sky-other-merged" to "sky", and "wall-brick" to "brick wall"."""
    if name == "window-blind":
        return "window blind"
    return (
        " ".join(word for word in name.split("-")[::-1] if word not in ("merged", "other", "stuff")) or name
    )


def _read_psg_relation(field: Field, object_count: int, predicates: list[str]) -> Relationship:
    if not isinstance(field.value, list) or len(field.value) != 3:
        field.raise_expected("three indices: [subject, object, predicate]")
    subject, target, predicate = (Field(value, field.name, field.parent) for value in field.value)
    return Relationship(
        subject.read_index(object_count, "object"),
        predicates[predicate.read_index(len(predicates), "predicate")],
        target.read_index(object_count, "object"),
    )


FORMAT = base.Format("COCO", FILE_PATTERNS, read_scenes)
PSG_FORMAT = base.Format("PSG", (PSG_FILE_PATTERN,), read_psg_scenes, box_order=PSG_BOX_ORDER)
