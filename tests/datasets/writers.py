"""Small datasets, written in each format as its authors document it."""

import csv
import json
import zlib

import numpy as np
from PIL import Image

from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.datasets.load import load_dataset

SIZE = (120, 80)
BOXES = [[10, 5, 30, 50], [4, 45, 110, 30], [90, 8, 20, 12]]
GRAPH = SceneGraph(
    (SceneObject("man", ("tall", "standing")), SceneObject("boat", ("white",)), SceneObject("traffic light")),
    (Relationship(0, "on", 1), Relationship(0, "left of", 2)),
)


def build_record(photo="1.jpg", **changes):
    """Return a JSON Lines record, which the other writers convert."""
    record = {"photo": photo, "width": SIZE[0], "height": SIZE[1], **GRAPH.to_dict()}
    for scene_object, box in zip(record["objects"], BOXES, strict=True):
        scene_object["box"] = list(box)
    return record | changes


def write_photo(path, size=SIZE, kind="JPEG"):
    """Write a uniform color that depends on the file's name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, tuple(zlib.crc32(path.name.encode()).to_bytes(4))[:3]).save(path, kind)
    return path


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1), encoding="utf-8")


def write_records(directory, records):
    directory.mkdir(parents=True, exist_ok=True)
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    (directory / "annotations.jsonl").write_text(lines, encoding="utf-8")


def write_lines(directory, records):
    for record in records:
        write_photo(directory / "photos" / record["photo"])
    write_records(directory, records)


def group_by_split(records):
    for split in ("train", "test"):
        if split_records := [record for record in records if record.get("split", "test") == split]:
            yield split, split_records


def convert_box_to_mapping(box):
    return dict(zip("xywh", box, strict=True))


def write_scene_graphs(directory, records):
    for split, split_records in group_by_split(records):
        records = []
        for record in split_records:
            write_photo(directory / f"sg_{split}_images" / record["photo"])
            objects = [
                {
                    "names": [scene_object["name"]],
                    "bbox": convert_box_to_mapping(scene_object["box"]),
                    "attributes": [
                        {"attribute": label, "text": ["it", "is", label]}
                        for label in scene_object["attributes"]
                    ],
                }
                for scene_object in record["objects"]
            ]
            relationships = [
                {
                    "objects": [relationship["subject"], relationship["object"]],
                    "relationship": relationship["predicate"],
                }
                for relationship in record["relationships"]
            ]
            size = {"width": record["width"], "height": record["height"]}
            records.append(
                {"filename": record["photo"], **size, "objects": objects, "relationships": relationships}
            )
        write_json(directory / f"sg_{split}_annotations.json", records)


def write_vrd(directory, records):
    names = sorted(
        {scene_object["name"] for record in records for scene_object in record["objects"]}, reverse=True
    )
    labels = sorted(
        {relationship["predicate"] for record in records for relationship in record["relationships"]}
    )
    predicates = {label: f"on the {label}" if label.endswith("t of") else label for label in labels}
    write_json(directory / "json_dataset" / "objects.json", names)
    write_json(directory / "json_dataset" / "predicates.json", list(predicates.values()))

    def encode_object(scene_object):
        x, y, width, height = scene_object["box"]
        return {"category": names.index(scene_object["name"]), "bbox": [y, y + height, x, x + width]}

    for split, split_records in group_by_split(records):
        records = {}
        for record in split_records:
            write_photo(directory / "sg_dataset" / f"sg_{split}_images" / record["photo"])
            records[record["photo"]] = [
                {
                    "predicate": list(predicates).index(relationship["predicate"]),
                    "subject": encode_object(record["objects"][relationship["subject"]]),
                    "object": encode_object(record["objects"][relationship["object"]]),
                }
                for relationship in record["relationships"]
            ]
        write_json(directory / "json_dataset" / f"annotations_{split}.json", records)


def write_visual_genome(directory, records):
    graphs, attributes, images = [], [], []
    for index, record in enumerate(records):
        write_photo(directory / ("VG_100K_2" if index % 2 else "VG_100K") / record["photo"])
        image = {"image_id": int(record["photo"].removesuffix(".jpg"))}
        objects, attribute_records = [], []
        for index, scene_object in enumerate(record["objects"]):
            name = {"name": scene_object["name"]} if index % 2 else {"names": [scene_object["name"]]}
            objects.append(
                {
                    "object_id": 900 - index,
                    **name,
                    **convert_box_to_mapping(scene_object["box"]),
                    "synsets": [],
                }
            )
            attribute_records.append(
                objects[-1]
                | ({"attributes": scene_object["attributes"]} if scene_object["attributes"] else {})
            )
        relationships = [
            {
                "subject_id": 900 - relationship["subject"],
                "predicate": relationship["predicate"].upper(),
                "object_id": 900 - relationship["object"],
            }
            for relationship in record["relationships"]
        ]
        graphs.append(image | {"objects": objects, "relationships": relationships})
        attributes.append(image | {"attributes": attribute_records})
        images.append(image | {"width": record["width"], "height": record["height"], "coco_id": None})
    write_json(directory / "scene_graphs.json", graphs)
    write_json(directory / "attributes.json", attributes[::-1])
    write_json(directory / "image_data.json", images)


def write_gqa(directory, records):
    for split, split_records in group_by_split(records):
        records = {}
        for record in split_records:
            write_photo(directory / "images" / record["photo"])
            objects = {
                str(900 - index): {
                    "name": scene_object["name"],
                    "attributes": scene_object["attributes"],
                    "relations": [],
                }
                | convert_box_to_mapping(scene_object["box"])
                for index, scene_object in enumerate(record["objects"])
            }
            for relationship in record["relationships"]:
                name = relationship["predicate"].replace("left of", "to the left of")
                relation = {"name": name, "object": str(900 - relationship["object"])}
                objects[str(900 - relationship["subject"])]["relations"].append(relation)
            size = {"width": record["width"], "height": record["height"]}
            records[record["photo"].removesuffix(".jpg")] = size | {"objects": objects}
        write_json(directory / f"{'train' if split == 'train' else 'val'}_sceneGraphs.json", records)


def list_labels(records):
    return sorted(
        {scene_object["name"] for record in records for scene_object in record["objects"]}, reverse=True
    )


def write_coco(directory, records):
    names = list_labels(records)
    for split, split_records in group_by_split(records):
        subset, images, annotations = "train2017" if split == "train" else "val2017", [], []
        for image_id, record in enumerate(split_records, start=40):
            write_photo(directory / subset / record["photo"])
            images.append(
                {
                    "id": image_id,
                    "file_name": record["photo"],
                    "width": record["width"],
                    "height": record["height"],
                }
            )
            annotations += [
                {
                    "image_id": image_id,
                    "category_id": 7 * names.index(scene_object["name"]),
                    "bbox": scene_object["box"],
                    "iscrowd": 0,
                }
                for scene_object in record["objects"]
            ]
        categories = [{"id": 7 * index, "name": name} for index, name in enumerate(names)]
        sections = {
            "info": {"year": 2017},
            "images": images,
            "annotations": annotations,
            "categories": categories,
        }
        write_json(directory / "annotations" / f"instances_{subset}.json", sections)


def write_psg(directory, records):
    names, data = list_labels(records), []
    predicates = sorted({edge["predicate"] for record in records for edge in record["relationships"]})
    for image_id, record in enumerate(records):
        write_photo(directory / "coco" / "train2017" / record["photo"])
        annotations = []
        for scene_object in record["objects"]:
            x, y, width, height = scene_object["box"]
            annotations.append(
                {
                    "bbox": [x, y, x + width, y + height],
                    "bbox_mode": 0,
                    "category_id": names.index(scene_object["name"]),
                }
            )
        relations = [
            [edge["subject"], edge["object"], predicates.index(edge["predicate"])]
            for edge in record["relationships"]
        ]
        image = {
            "file_name": f"train2017/{record['photo']}",
            "width": record["width"],
            "height": record["height"],
        }
        data.append(image | {"image_id": str(image_id), "annotations": annotations, "relations": relations})
    test_ids = [str(index) for index, record in enumerate(records) if record.get("split") != "train"]
    classes = {
        "thing_classes": names[:-1],
        "stuff_classes": [f"{names[-1]}-other-merged"],
        "predicate_classes": predicates,
    }
    write_json(directory / "psg" / "psg.json", {"data": data, **classes, "test_image_ids": test_ids})


def write_label_studio(directory, records):
    for split, split_records in group_by_split(records):
        tasks = []
        for record in split_records:
            write_photo(directory / "photos" / record["photo"])
            size, results = {"original_width": record["width"], "original_height": record["height"]}, []
            for index, scene_object in enumerate(record["objects"]):
                percentages = (np.divide(scene_object["box"], SIZE * 2) * 100).tolist()
                value = dict(zip(("x", "y", "width", "height"), percentages, strict=True)) | {"rotation": 0}
                for result_type, labels in (
                    ("rectanglelabels", [scene_object["name"]]),
                    ("choices", scene_object["attributes"]),
                ):
                    if labels:
                        results.append(
                            {
                                "id": f"r{index}",
                                "type": result_type,
                                **size,
                                "value": value | {result_type: labels},
                            }
                        )
            results += [
                {
                    "type": "relation",
                    "from_id": f"r{edge['subject']}",
                    "to_id": f"r{edge['object']}",
                    "direction": "right",
                    "labels": [edge["predicate"]],
                }
                for edge in record["relationships"]
            ]
            data = {"image": f"/data/upload/3/0a1b2c3d-{record['photo']}"}
            tasks.append({"data": data, "annotations": [{"result": results, "was_cancelled": False}]})
        write_json(directory / f"project-3-{split}.json", tasks)


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def write_open_images(directory, records):
    names = list_labels(records)
    attributes = sorted(
        {
            label
            for record in records
            for scene_object in record["objects"]
            for label in scene_object["attributes"]
        }
    )
    label_ids = {label: f"/m/0{index}x" for index, label in enumerate(names + attributes)}
    write_csv(
        directory / "class-descriptions-boxable.csv", [(label_ids[name], name.title()) for name in names]
    )
    write_csv(
        directory / "oidv6-attributes-description.csv",
        [(label_ids[label], f"(made of){label}") for label in attributes],
    )

    def encode_box(scene_object):
        x, y, width, height = np.divide(scene_object["box"], SIZE * 2).tolist()
        return x, x + width, y, y + height

    header = [
        "ImageID",
        "LabelName1",
        "LabelName2",
        *(edge + number for number in "12" for edge in ("XMin", "XMax", "YMin", "YMax")),
    ]
    for split, split_records in group_by_split(records):
        rows = [[*header, "RelationshipLabel"]]
        for record in split_records:
            write_photo(directory / split / record["photo"])
            objects = record["objects"]
            triplets = [
                (objects[edge["subject"]], edge["predicate"], objects[edge["object"]])
                for edge in record["relationships"]
            ]
            triplets += [
                (scene_object, "is", scene_object | {"name": label})
                for scene_object in objects
                for label in scene_object["attributes"]
            ]
            rows += [
                [
                    record["photo"].removesuffix(".jpg"),
                    label_ids[first["name"]],
                    label_ids[second["name"]],
                    *encode_box(first),
                    *encode_box(second),
                    predicate.replace(" ", "_"),
                ]
                for first, predicate, second in triplets
            ]
        write_csv(directory / f"oidv6-{split}-annotations-vrd.csv", rows)


JSON_WRITERS = [
    write_lines,
    write_scene_graphs,
    write_vrd,
    write_visual_genome,
    write_gqa,
    write_coco,
    write_psg,
    write_label_studio,
]
WRITERS = [*JSON_WRITERS, write_open_images]


def rewrite_json(path, change):
    """Replace a JSON or JSON Lines file's value by `change` of it."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".jsonl":
        write_records(path.parent, change([json.loads(line) for line in text.splitlines()]))
    else:
        write_json(path, change(json.loads(text)))


def load_source(source):
    return load_dataset(str(source), source.parent / "work")


def get_contents(dataset):
    """Return everything about a dataset that a result depends on."""
    return dataset.vocabulary, [
        (
            photo.id,
            photo.content_hash,
            photo.width,
            photo.height,
            photo.split,
            photo.graph,
            photo.boxes.astype(float).round(3).tolist(),
        )
        for photo in dataset.photos
    ]


def list_diagnostic_kinds(dataset):
    return [diagnostic.kind for diagnostic in dataset.diagnostics]
