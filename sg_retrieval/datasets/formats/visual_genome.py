"""Visual Genome (Krishna et al., 2017), and GQA's cleaned version of it (Hudson and Manning, 2019)."""

from collections.abc import Iterator
from pathlib import Path

from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.graph import SceneGraph, SceneObject
from sg_retrieval.core.json_input import Field, stream_json_list, stream_json_object
from sg_retrieval.datasets.directory import DatasetDirectory
from sg_retrieval.datasets.formats import base
from sg_retrieval.datasets.records import Diagnostics, Split

FILE_NAME = "scene_graphs.json"
# GQA does not publish its test graphs, so its validation split is the test split.
GQA_FILE_NAMES: dict[Split, str] = {"train": "train_sceneGraphs.json", "test": "val_sceneGraphs.json"}
GQA_PREDICATE_REPLACEMENTS = {"to the left of": "left of", "to the right of": "right of"}

type AttributesByObject = dict[str, tuple[str, ...]]


def read_scenes(directory: DatasetDirectory, diagnostics: Diagnostics) -> Iterator[base.Scene]:
    if not (path := directory.find_file(FILE_NAME)):
        return
    directories = (
        *directory.find_photo_directories("vg_100k", "vg_100k_2", "images", "images2"),
        path.parent,
    )
    size_path, attribute_path = directory.find_file("image_data.json"), directory.find_file("attributes.json")
    size_records = stream_json_list(size_path, "photo") if size_path else ()
    sizes = {_read_image_id(record): base.read_declared_size(record) for record in size_records}
    attributes = _read_attributes(attribute_path) if attribute_path else {}
    image_ids = set()
    for record in stream_json_list(path, "photo"):
        image_id = _read_image_id(record)
        image_ids.add(image_id)
        record.name += f" ({image_id})"
        graph, boxes = _read_graph(record, attributes.get(image_id, {}), diagnostics)
        photo_name, size = f"{image_id}.jpg", sizes.get(image_id)
        yield base.Scene(
            record.location, photo_name, directories, "test", size, graph, boxes, overlaps_visual_genome=True
        )
    for image_id in sorted(attributes.keys() - image_ids):
        diagnostics.record_skip(
            "attributes of an image with no scene graph", f"{attribute_path}: image {image_id}"
        )


def _read_image_id(record: Field) -> str:
    return record.get("image_id", "id").read_string()


def _read_object_id(record: Field) -> str:
    return record.get("object_id", "id").read_string()


def _read_attributes(path: Path) -> dict[str, AttributesByObject]:
    by_image: dict[str, AttributesByObject] = {}
    for record in stream_json_list(path, "photo"):
        for field in record.get("attributes").read_items("object"):
            if labels := field.get("attributes").read_labels("attribute"):
                by_object, object_id = by_image.setdefault(_read_image_id(record), {}), _read_object_id(field)
                by_object[object_id] = by_object.get(object_id, ()) + labels
    return by_image


def _read_graph(
    record: Field, attributes: AttributesByObject, diagnostics: Diagnostics
) -> tuple[SceneGraph, Boxes]:
    objects: list[SceneObject] = []
    boxes: list[base.Box] = []
    indices: dict[str, int] = {}
    for field in record.get("objects").read_items("object"):
        object_id, name = _read_object_id(field), base.read_first_name(field, diagnostics)
        if object_id in indices:
            # The official loader also keeps the first.
            diagnostics.record_skip("object with a duplicate id", f"{field.location}: {name} ({object_id})")
            continue
        indices[object_id] = len(objects)
        # Some releases list the same attributes in both files.
        labels = field.get("attributes").read_labels("attribute")
        labels += tuple(label for label in attributes.get(object_id, ()) if label not in labels)
        objects.append(SceneObject(name, labels))
        boxes.append(base.read_box_mapping(field))
    for object_id in sorted(attributes.keys() - indices.keys()):
        diagnostics.record_skip(
            "attributes of an unlisted object",
            f"{record.location}: {', '.join(attributes[object_id])} ({object_id})",
        )
    triplets = (
        (
            field.get("subject_id").read_string(),
            field.get("predicate").read_label(),
            field.get("object_id").read_string(),
        )
        for field in record.get("relationships").read_items("relationship")
    )
    graph = SceneGraph(
        tuple(objects), base.resolve_relationships(triplets, indices, record.location, diagnostics)
    )
    return base.remove_blank_labels(graph, base.stack_boxes(boxes), record.location, diagnostics)


def read_gqa_scenes(directory: DatasetDirectory, diagnostics: Diagnostics) -> Iterator[base.Scene]:
    normalizer = base.PredicateNormalizer(GQA_PREDICATE_REPLACEMENTS, diagnostics)
    for split, file_name in GQA_FILE_NAMES.items():
        if not (path := directory.find_file(file_name)):
            continue
        directories = (*directory.find_photo_directories("images", "vg_100k", "vg_100k_2"), path.parent)
        for image_id, record in stream_json_object(path, "photo"):
            graph, boxes = _read_gqa_graph(record, normalizer, diagnostics)
            photo_name, size = f"{image_id}.jpg", base.read_declared_size(record)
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


def _read_gqa_graph(
    record: Field, normalizer: base.PredicateNormalizer, diagnostics: Diagnostics
) -> tuple[SceneGraph, Boxes]:
    fields = record.get("objects").read_entries("object")
    objects = tuple(
        SceneObject(field.get("name").read_label(), field.get("attributes").read_labels("attribute"))
        for field in fields.values()
    )
    triplets = (
        (
            object_id,
            normalizer.normalize_predicate(relation.get("name").read_label()),
            relation.get("object").read_string(),
        )
        for object_id, field in fields.items()
        for relation in _read_gqa_relations(field.get("relations"))
    )
    indices = {object_id: index for index, object_id in enumerate(fields)}
    graph = SceneGraph(objects, base.resolve_relationships(triplets, indices, record.location, diagnostics))
    boxes = base.stack_boxes([base.read_box_mapping(field) for field in fields.values()])
    return base.remove_blank_labels(graph, boxes, record.location, diagnostics)


def _read_gqa_relations(field: Field) -> list[Field]:
    # The files hold a list, and the example on GQA's download page holds an object.
    if isinstance(field.value, dict):
        return list(field.read_entries("relation").values())
    return field.read_items("relation")


FORMAT = base.Format(
    "Visual Genome", (FILE_NAME,), read_scenes, skips_size_mismatches=True, has_duplicate_boxes=True
)
GQA_FORMAT = base.Format("GQA", tuple(GQA_FILE_NAMES.values()), read_gqa_scenes, skips_size_mismatches=True)
