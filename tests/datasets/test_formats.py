import json
import re
from pathlib import Path

import numpy as np
import pytest

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from tests.datasets.writers import (
    BOXES,
    GRAPH,
    JSON_WRITERS,
    WRITERS,
    build_record,
    get_contents,
    list_diagnostic_kinds,
    load_source,
    rewrite_json,
    write_coco,
    write_gqa,
    write_json,
    write_label_studio,
    write_lines,
    write_open_images,
    write_photo,
    write_psg,
    write_scene_graphs,
    write_visual_genome,
    write_vrd,
)


@pytest.mark.parametrize("write_dataset", WRITERS)
def test_every_format_loads_same_dataset(tmp_path, write_dataset):
    records = [build_record("2.jpg"), build_record("1.jpg")]
    write_dataset(tmp_path / "data", records)
    has_attributes = write_dataset not in (write_vrd, write_coco, write_psg)
    expected_graph = SceneGraph(
        tuple(
            scene_object if has_attributes else SceneObject(scene_object.name)
            for scene_object in GRAPH.objects
        ),
        () if write_dataset is write_coco else GRAPH.relationships,
    )
    dataset = load_source(tmp_path / "data")
    prefix = "train2017/" if write_dataset is write_psg else ""
    assert [photo.id for photo in dataset.photos] == [f"{prefix}1.jpg", f"{prefix}2.jpg"]
    for photo in dataset.photos:
        assert (photo.width, photo.height, photo.split, photo.graph) == (120, 80, "test", expected_graph)
        assert photo.has_relationship_labels == (write_dataset is not write_coco)
        np.testing.assert_allclose(photo.boxes, BOXES, atol=1e-4)
    assert dataset.vocabulary.objects == ("boat", "man", "traffic light")
    assert set(list_diagnostic_kinds(dataset)) <= {"predicate normalized"}


@pytest.mark.parametrize("write_dataset", [writer for writer in WRITERS if writer is not write_visual_genome])
@pytest.mark.parametrize(
    ("splits", "expected_splits"), [(["test", "train"], ["test", "train"]), (["train"] * 2, ["test"] * 2)]
)
def test_load_dataset_keeps_splits_and_tests_single_split(directory, write_dataset, splits, expected_splits):
    write_dataset(
        directory, [build_record(f"{number}.jpg", split=split) for number, split in enumerate(splits)]
    )
    assert [photo.split for photo in load_source(directory).photos] == expected_splits


def create_value_variant(kind, change):
    def transform_value(value):
        if isinstance(value, dict):
            value = {key: transform_value(item) for key, item in value.items()}
        elif isinstance(value, list):
            value = [transform_value(item) for item in value]
        return change(value) if isinstance(value, kind) else value

    return lambda path: rewrite_json(path, transform_value)


def create_byte_variant(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


VARIANTS = {
    "byte-order mark": create_byte_variant(lambda data: b"\xef\xbb\xbf" + data),
    "CRLF": create_byte_variant(lambda data: data.replace(b"\n", b"\r\n")),
    "blank lines": create_byte_variant(lambda data: b"\n" + data.replace(b"\n", b"\n \n")),
    "upper-case values": create_value_variant(str, str.upper),
    "upper-case keys": create_value_variant(
        dict, lambda value: {key.upper(): item for key, item in value.items()}
    ),
    "upper-case file names": lambda path: path.rename(path.with_name(path.name.upper())),
    "stray spaces": create_value_variant(str, lambda text: f" {text.replace(' ', '  ')}\N{NO-BREAK SPACE}"),
    "underscores": create_value_variant(str, lambda text: text.replace(" ", "_")),
    "numbers as strings": create_value_variant(int, str),
    "numbers as floats": create_value_variant(int, float),
    "null for an empty list": create_value_variant(list, lambda items: items or None),
    "optional keys missing": create_value_variant(
        dict,
        lambda value: {
            k: v for k, v in value.items() if v != [] and (k not in ("width", "height") or "x" in value)
        },
    ),
}


@pytest.mark.parametrize("write_dataset", JSON_WRITERS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_file_variants_load_same_dataset(directory, write_dataset, variant):
    write_dataset(directory, [build_record("1.jpg"), build_record("2.jpg")])
    clean = get_contents(load_source(directory))
    for path in list(directory.rglob("*.json*")):
        VARIANTS[variant](path)
    assert get_contents(load_source(directory)) == clean


@pytest.mark.parametrize("write_dataset", JSON_WRITERS)
@pytest.mark.parametrize(
    ("corrupt_data", "cause"),
    [
        (lambda data: data[:-9], "is not valid JSON"),
        (lambda data: data.decode().encode("utf-16"), "is not UTF-8 text"),
        (lambda data: b"<html>Not Found</html>", "is not valid JSON"),
        (lambda data: data[:1] + b'"a":' * data.startswith(b"{") + b"[" * 500_000, "is not valid JSON"),
        (lambda data: data.strip() * 2, "is not valid JSON"),
        (lambda data: b"7", "must hold|Expected a"),
    ],
)
def test_corrupt_file_error_names_file(directory, write_dataset, corrupt_data, cause):
    write_dataset(directory, [build_record()])
    for path in directory.rglob("*.json*"):
        create_byte_variant(corrupt_data)(path)
    with pytest.raises(InputError, match=rf"\.json.*({cause})"):
        load_source(directory)


@pytest.mark.parametrize("write_dataset", [write_lines, write_scene_graphs])
@pytest.mark.parametrize("index", [3, -1])
def test_index_error_names_file_photo_and_relationship(directory, write_dataset, index):
    write_dataset(
        directory, [build_record(relationships=[{"subject": 0, "predicate": "on", "object": index}])]
    )
    message = rf"annotations.json.*\(1.jpg\), relationship 0.*object {index}, but .* are 0 to 2"
    with pytest.raises(InputError, match=message):
        load_source(directory)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"split": "val"}, 'Expected "train" or "test"'),
        ({}, 'only some photos have a "split"'),
        ({"split": "test", "relations": []}, 'Did you mean "relationships"'),
        ({"split": "test", "objects": [{"name": "dog"}], "relationships": []}, "box: is missing"),
        ({"split": "test", "width": "12,5"}, "width: is '12,5'. Expected a number"),
    ],
)
def test_json_lines_error_names_line(directory, changes, cause):
    write_lines(directory, [build_record("1.jpg", split="train"), build_record("2.jpg", **changes)])
    with pytest.raises(InputError, match=f"annotations.jsonl, line 2.*{cause}"):
        load_source(directory)


def test_documented_example_loads(directory):
    page = (Path(__file__).parents[2] / "docs" / "datasets.md").read_text(encoding="utf-8")
    lines = re.search(r"```jsonl\n(.*?)```", page, re.DOTALL)[1]
    for line in lines.splitlines():
        write_photo(directory / "photos" / json.loads(line)["photo"], size=(640, 480))
    (directory / "annotations.jsonl").write_text(lines, encoding="utf-8")
    graph = load_source(directory).photos[0].graph
    assert graph.get_triplet(graph.relationships[0]) == ("man", "on", "boat")


def test_visual_genome_skips_and_reports_inconsistent_records(directory):
    write_visual_genome(directory, [build_record("1.jpg"), build_record("2.jpg", width=300)])

    def add_inconsistencies(graphs):
        objects, relationships = graphs[0]["objects"], graphs[0]["relationships"]
        objects[0]["names"] += ["sailor"]
        objects += [objects[0] | {"x": 0}, objects[0] | {"object_id": 1, "names": [""]}]
        relationships += [relationships[0] | {"object_id": 77}, relationships[0] | {"predicate": " "}]
        return graphs

    rewrite_json(directory / "scene_graphs.json", add_inconsistencies)
    orphans = [
        {"image_id": image, "attributes": [{"object_id": 5, "attributes": ["red"]}]} for image in (1, 9)
    ]
    rewrite_json(directory / "attributes.json", lambda records: records + orphans)
    dataset = load_source(directory)
    assert [(photo.graph, photo.boxes.tolist()) for photo in dataset.photos] == [(GRAPH, BOXES)]
    assert set(list_diagnostic_kinds(dataset)) >= {
        "additional name of an object",
        "object with a duplicate id",
        "object with no name",
        "relationship of an unlisted object",
        "relationship with no predicate",
        "attributes of an unlisted object",
        "attributes of an image with no scene graph",
        "photo whose size is not the declared one",
    }


def test_gqa_accepts_relations_as_object(directory):
    write_photo(directory / "images" / "7.jpg")
    box = {"x": 1, "y": 2, "w": 30, "h": 40}
    chair = {"name": "chair", "relations": {"32452": {"name": "near", "object": "2"}}}
    write_json(
        directory / "val_sceneGraphs.json", {"7": {"objects": {"1": chair | box, "2": {"name": "bed"} | box}}}
    )
    assert load_source(directory).photos[0].graph.relationships == (Relationship(0, "near", 1),)


def test_vrd_takes_precedence_over_scene_graphs(directory):
    write_vrd(directory, [build_record()])
    write_scene_graphs(directory / "sg_dataset", [build_record()])
    dataset = load_source(directory)
    assert dataset.format == "VRD"
    assert "annotations in a second format" in list_diagnostic_kinds(dataset)


def test_load_dataset_rejects_two_datasets_in_one_directory(directory):
    for name in ("a", "b"):
        write_lines(directory / name, [build_record()])
    with pytest.raises(InputError, match=r"both .*a/annotations.jsonl and .*b/annotations.jsonl"):
        load_source(directory)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent", "does not exist"),
        ("photos", "holds no annotations"),
        ("annotations.jsonl", "Pass the directory"),
    ],
)
def test_load_dataset_rejects_invalid_source(directory, name, cause):
    write_lines(directory, [build_record()])
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        load_source(directory / name)


@pytest.mark.parametrize("write_dataset", [write_lines, write_scene_graphs, write_visual_genome, write_gqa])
def test_comma_separated_attributes_are_split(directory, write_dataset):
    record = build_record()
    record["objects"][0]["attributes"] = ["red, small", "1,000 kg; old, and wet"]
    write_dataset(directory, [record])
    assert load_source(directory).photos[0].graph.objects[0].attributes == (
        "red",
        "small",
        "1,000 kg",
        "old",
        "wet",
    )


def test_json_lines_accepts_attributes_as_one_string(directory):
    record = build_record()
    record["objects"][0]["attributes"] = "tall, standing"
    write_lines(directory, [record])
    assert load_source(directory).photos[0].graph == GRAPH


def test_streamed_json_rejects_duplicate_key_in_record(directory):
    write_scene_graphs(directory, [build_record()])
    path = directory / "sg_test_annotations.json"
    path.write_text(path.read_text().replace('"x":', '"x": 0, "x":', 1))
    with pytest.raises(InputError, match='has the key "x" twice'):
        load_source(directory)


def test_coco_skips_crowds_and_reads_one_file_per_split_directory(directory):
    image = {"id": 1, "file_name": "1.jpg"}
    annotations = [
        {"image_id": 1, "category_id": 1, "bbox": BOXES[crowd], "iscrowd": crowd} for crowd in (0, 1)
    ]
    for index, name in enumerate(("test", "train", "valid")):
        write_photo(directory / name / "1.jpg", size=(120 + index, 80))
        sections = {"categories": [{"id": 1, "name": name}], "annotations": annotations, "images": [image]}
        write_json(directory / name / "_annotations.coco.json", sections)
    dataset = load_source(directory)
    assert [(photo.split, photo.path.parent.name, photo.graph.objects) for photo in dataset.photos] == [
        (split, name, (SceneObject(name),))
        for split, name in [("test", "test"), ("train", "train"), ("train", "valid")]
    ]
    assert len({photo.id for photo in dataset.photos if photo.split == "train"}) == 2
    assert list_diagnostic_kinds(dataset).count("box around a crowd of objects") == 3


@pytest.mark.parametrize(
    "url",
    [
        "/data/local-files/?d=trip/a%20b.jpg",
        "http://localhost:8080/data/local-files/?d=trip/a%20b.jpg",
        "s3://bucket/trip/a b.jpg",
        "https://example.com/trip/a%20b.jpg?signature=1",
        "trip/a b.jpg",
    ],
)
def test_label_studio_resolves_photo_url(directory, url):
    write_label_studio(directory, [build_record("trip/a b.jpg")])
    rewrite_json(
        directory / "project-3-test.json", lambda tasks: [tasks[0] | {"data": {"title": "x", "img": url}}]
    )
    assert [photo.id for photo in load_source(directory).photos] == ["trip/a b.jpg"]


def test_label_studio_reads_rotation_directions_and_last_annotation(directory):
    write_label_studio(directory, [build_record()])

    def edit_tasks(tasks):
        [annotation] = tasks[0]["annotations"]
        results = annotation["result"]
        # 30 x 16 pixels at (60, 20). A clockwise quarter turn about that corner extends it to the left.
        results[4]["value"] |= {"x": 50, "y": 25, "width": 25, "height": 20, "rotation": 90}
        results[5]["direction"], results[6]["direction"] = "left", "bi"
        tasks[0]["annotations"] = [{"result": []}, annotation, {"result": [], "was_cancelled": True}]
        return tasks

    rewrite_json(directory / "project-3-test.json", edit_tasks)
    dataset = load_source(directory)
    [photo] = dataset.photos
    assert photo.boxes[2] == pytest.approx([44, 20, 16, 30])
    assert photo.graph.relationships == (
        Relationship(1, "on", 0),
        Relationship(0, "left of", 2),
        Relationship(2, "left of", 0),
    )
    assert "additional annotation of a task" in list_diagnostic_kinds(dataset)


@pytest.mark.parametrize("variant", ["byte-order mark", "CRLF", "blank lines", "upper-case file names"])
def test_open_images_file_variants_load_same_dataset(directory, variant):
    write_open_images(directory, [build_record("1.jpg"), build_record("2.jpg")])
    expected = get_contents(load_source(directory))
    for path in list(directory.glob("*.csv")):
        VARIANTS[variant](path)
    assert get_contents(load_source(directory)) == expected


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_open_images_accepts_spreadsheet_delimiters(directory, delimiter):
    write_open_images(directory, [build_record()])
    expected = get_contents(load_source(directory))
    for path in directory.glob("*.csv"):
        path.write_text(path.read_text().replace(",", delimiter))
    assert get_contents(load_source(directory)) == expected


@pytest.mark.parametrize(
    ("corrupt_data", "expected_message"),
    [
        (lambda data: data.replace(b",", b"|"), "must start with the header"),
        (lambda data: data[:-30], "line 6: has .* cells, but the header has 12"),
        (lambda data: data.replace(b"/m/02x", b"/m/zz"), "line 2, labelname2: /m/zz has no name"),
    ],
)
def test_open_images_error_names_line(directory, corrupt_data, expected_message):
    write_open_images(directory, [build_record()])
    create_byte_variant(corrupt_data)(directory / "oidv6-test-annotations-vrd.csv")
    with pytest.raises(InputError, match=f"vrd.csv.*{expected_message}"):
        load_source(directory)


@pytest.mark.parametrize("angle", [90, 180, 270])
def test_label_studio_boxes_do_not_depend_on_rotation_of_view(directory, angle):
    def rotate_view(tasks):
        for result in tasks[0]["annotations"][0]["result"]:
            result["image_rotation"] = angle
        return tasks

    write_label_studio(directory, [build_record()])
    rewrite_json(directory / "project-3-test.json", rotate_view)
    dataset = load_source(directory)
    np.testing.assert_allclose(dataset.photos[0].boxes, BOXES, atol=1e-3)
    assert any("rotation of the editor's view" in kind for kind in list_diagnostic_kinds(dataset))


@pytest.mark.parametrize(("write_dataset", "expected_count"), [(write_visual_genome, 4), (write_lines, 6)])
def test_only_visual_genome_merges_boxes_around_one_object(directory, write_dataset, expected_count):
    objects = [
        ("man", ["tall"], [10, 10, 40, 40]),
        ("shirt", [], [10, 10, 40, 40]),
        ("young man", ["tall", "wet"], [14, 10, 40, 40]),
        ("man", [], [12, 10, 40, 40]),  # Distinct, since it is related to the one before.
        ("man", [], [26, 10, 40, 40]),  # Its IoU is 0.43 with the first, though 0.54 with the third.
        ("man", [], [12, 13, 40, 40]),
    ]
    relationships = [(0, "wearing", 1), (2, "wearing", 1), (3, "behind", 2), (5, "near", 4)]
    record = build_record(
        objects=[dict(zip(("name", "attributes", "box"), row, strict=True)) for row in objects],
        relationships=[
            dict(zip(("subject", "predicate", "object"), row, strict=True)) for row in relationships
        ],
    )
    write_dataset(directory, [record])
    (photo,) = load_source(directory).photos
    assert len(photo.graph.objects) == expected_count
    if write_dataset is write_visual_genome:
        assert photo.graph.objects[0] == SceneObject("man", ("tall", "wet"))
        assert photo.boxes[:, :2].tolist() == [[12, 11], [10, 10], [12, 10], [26, 10]]
        expected = (0, "wearing", 1), (2, "behind", 0), (0, "near", 3)
        assert photo.graph.relationships == tuple(Relationship(*row) for row in expected)
