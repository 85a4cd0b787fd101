import errno
import os
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from sg_retrieval.core.errors import InputError
from sg_retrieval.datasets.load import load_dataset
from tests.core.photo_writers import encode_image
from tests.datasets.writers import (
    JSON_WRITERS,
    build_record,
    get_contents,
    list_diagnostic_kinds,
    load_source,
    write_lines,
    write_photo,
    write_records,
    write_scene_graphs,
    write_vrd,
)


def list_ids(dataset):
    return [photo.id for photo in dataset.photos]


@pytest.mark.parametrize(
    ("listed", "actual"),
    [
        ("a.jpg", "a.gif"),
        ("a.jpg", "A.JPEG"),
        ("a", "a.png"),
        ("v1.2", "v1.2.jpg"),
        (".\\trip\\a.jpg", "trip/a.jpg"),
        ("café.jpg", unicodedata.normalize("NFD", "café.jpg")),
    ],
)
def test_photo_name_matches_despite_spelling_differences(directory, listed, actual):
    write_records(directory, [build_record(listed)])
    write_photo(directory / "photos" / actual)
    dataset = load_source(directory)
    assert list_ids(dataset) == [actual]
    assert list_diagnostic_kinds(dataset)[0] == "photo found under a different name"


def test_ambiguous_photo_name_is_rejected(directory):
    write_records(directory, [build_record("a.jpg")])
    for name in ("a.png", "a.gif"):
        write_photo(directory / name)
    with pytest.raises(InputError, match=r'line 1.*"a.jpg" could be a.gif or a.png'):
        load_source(directory)


def test_special_and_similar_photo_names_stay_distinct(directory):
    names = [
        "a b,{c}.jpg",
        "100%25 [1].jpg",
        "=$(x);'.jpg",
        "猫 кот.jpg",
        "x/1.jpg",
        "y/1.jpg",
        "1.jpg",
        "1.png",
    ]
    write_lines(directory, [build_record(name) for name in names])
    assert {photo.id: photo.path for photo in load_source(directory).photos} == {
        name: directory / "photos" / name for name in names
    }


def test_same_name_in_both_splits_matches_two_photos(directory):
    write_scene_graphs(directory, [build_record(split="train"), build_record(split="test")])
    write_photo(directory / "sg_train_images" / "1.jpg", kind="PNG")
    assert [photo.path.parent.name for photo in load_source(directory).photos] == [
        "sg_test_images",
        "sg_train_images",
    ]


def test_photo_outside_dataset_is_not_loaded(directory):
    outside = write_photo(directory.parent / "outside.jpg")
    write_photo(directory / "1.jpg")
    write_records(
        directory, [build_record("1.jpg"), build_record("../outside.jpg"), build_record(str(outside))]
    )
    assert list_ids(load_source(directory)) == ["1.jpg"]


@pytest.mark.parametrize("write_dataset", JSON_WRITERS)
def test_skipped_photos_are_reported_with_cause(directory, write_dataset):
    write_dataset(
        directory,
        [*(build_record(f"{n}.jpg") for n in range(4)), build_record("4.jpg", objects=[], relationships=[])],
    )
    paths = {path.stem: path for path in directory.rglob("*.jpg")}
    paths["1"].unlink()
    paths["2"].write_bytes(b"")
    paths["3"].write_bytes(paths["3"].read_bytes()[:-40])
    write_photo(paths["0"].with_name("unlisted.jpg"))
    dataset = load_source(directory)
    assert [photo.path.name for photo in dataset.photos] == ["0.jpg"]
    report = [
        f"{diagnostic.kind}: {diagnostic.location}"
        for diagnostic in dataset.diagnostics
        if diagnostic.action == "skipped"
    ]
    expected = [
        ("file is missing", "1"),
        ("no annotations", "unlisted.jpg"),
        ("the file is empty", "2.jpg"),
        ("truncated", "3.jpg"),
        ("no objects", "4"),
    ]
    assert all(
        cause in line and name in line for line, (cause, name) in zip(report[:5], expected, strict=True)
    )


def create_failing_function(code):
    def raise_error(*_, **__):
        raise OSError(code, os.strerror(code))

    return raise_error


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENOENT])
def test_transient_error_fails_load_and_is_not_cached(directory, monkeypatch, code):
    write_lines(directory, [build_record("1.jpg")])
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", create_failing_function(code))
        with pytest.raises(InputError, match=r"1.jpg: is temporarily unreadable"):
            load_source(directory)
    assert list_ids(load_source(directory)) == ["1.jpg"]


def test_broken_symlink_and_unreadable_file_are_skipped(directory, monkeypatch):
    write_lines(directory, [build_record(f"{number}.jpg") for number in range(3)])
    (directory / "photos" / "1.jpg").unlink()
    (directory / "photos" / "1.jpg").symlink_to("nowhere")
    open_image, deny_access = Image.open, create_failing_function(errno.EACCES)
    monkeypatch.setattr(
        Image,
        "open",
        lambda file, **options: (deny_access if file.name.endswith("2.jpg") else open_image)(file, **options),
    )
    assert list_ids(load_source(directory)) == ["0.jpg"]


def test_photo_with_wrong_header_size_is_skipped(directory):
    write_lines(directory, [build_record("1.jpg"), build_record("2.heic", width=None)])
    data = bytearray(encode_image(np.zeros((80, 120, 3), np.uint8), "HEIF"))
    data[data.index(b"ispe") + 10] = 0x10
    (directory / "photos" / "2.heic").write_bytes(data)
    dataset = load_source(directory)
    assert (list_ids(dataset), list_diagnostic_kinds(dataset)[0]) == (["1.jpg"], "photo that cannot be read")


def test_split_without_usable_photo_is_rejected(directory):
    write_scene_graphs(directory, [build_record("1.jpg", split="train"), build_record("2.jpg", split="test")])
    shutil.rmtree(directory / "sg_train_images")
    with pytest.raises(InputError, match=r"no photo of the train split can be used.*file is missing.*1.jpg"):
        load_source(directory)


def test_duplicate_record_is_merged_unless_it_conflicts(directory):
    write_lines(directory, [build_record(), build_record()])
    dataset = load_source(directory)
    assert (list_ids(dataset), list_diagnostic_kinds(dataset)[0]) == (
        ["1.jpg"],
        "photo listed twice counted once",
    )
    write_lines(directory, [build_record(), build_record(relationships=[])])
    with pytest.raises(InputError, match=r"line 2 .* the same photo as .*line 1 "):
        load_source(directory)


def test_duplicate_json_key_does_not_hide_record(directory):
    write_vrd(directory, [build_record()])
    path = directory / "json_dataset" / "annotations_test.json"
    path.write_text(path.read_text().replace("{", '{"1.jpg": [],', 1))
    with pytest.raises(InputError, match=r"photo 1 .* the same photo as .*photo 0 "):
        load_source(directory)


@pytest.mark.parametrize("name", ["1.jpg", "copy.jpg"])
def test_test_photo_is_removed_from_training_split(directory, name):
    write_scene_graphs(
        directory,
        [build_record("1.jpg"), build_record(name, split="train"), build_record("2.jpg", split="train")],
    )
    shutil.copy(directory / "sg_test_images" / "1.jpg", directory / "sg_train_images" / name)
    dataset = load_source(directory)
    assert [(photo.split, photo.id) for photo in dataset.photos] == [("test", "1.jpg"), ("train", "2.jpg")]
    assert "training photo that is also a test photo" in list_diagnostic_kinds(dataset)


def test_load_dataset_ignores_system_files_and_writes_nothing(directory):
    write_scene_graphs(directory, [build_record("1.jpg"), build_record("2.jpg")])
    clean = get_contents(load_source(directory))
    for name in ("sg_test_images/._1.jpg", "sg_test_images/Thumbs.db", "__MACOSX/sg_test_annotations.json"):
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(b"\0\5\26\7")
    before = sorted(directory.rglob("*"))
    for path in (directory, *before):
        path.chmod(0o555)
    dataset = load_source(directory)
    assert (get_contents(dataset), dataset.diagnostics, sorted(directory.rglob("*"))) == (clean, (), before)


def test_work_directory_inside_dataset_is_ignored(directory):
    write_lines(directory, [build_record("1.jpg"), build_record("2.jpg")])
    write_photo(directory / "work" / "drawn.jpg")
    assert load_dataset(str(directory), directory / "work").diagnostics == ()


def test_unwritable_work_directory_is_reported(directory):
    write_lines(directory, [build_record()])
    with pytest.raises(InputError, match=r"work directory .* writable"):
        load_dataset(str(directory), directory / "annotations.jsonl" / "work")


@pytest.mark.parametrize(
    "prefix", ["{directory}/photos/", "/previous/location/photos/", "C:\\data\\photos\\"]
)
def test_absolute_photo_paths_load_same_dataset(directory, prefix):
    names = ["1.jpg", "trip/1.jpg"]
    write_lines(directory, [build_record(name) for name in names])
    expected = get_contents(load_source(directory))
    write_records(directory, [build_record(prefix.format(directory=directory) + name) for name in names])
    assert get_contents(load_source(directory)) == expected


def test_absolute_path_does_not_match_different_photo_with_same_name(directory):
    write_lines(directory, [build_record("1.jpg"), build_record("2.jpg")])
    outside = write_photo(directory.parent / "2.jpg", kind="PNG")
    write_records(directory, [build_record("1.jpg"), build_record(str(outside))])
    dataset = load_source(directory)
    assert (list_ids(dataset), list_diagnostic_kinds(dataset)[0]) == (
        ["1.jpg"],
        "photo outside the dataset directory",
    )
