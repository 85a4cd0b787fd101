import numpy as np
import pytest
from PIL import ExifTags, Image

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.photos import open_photo
from tests.core.photo_writers import STORED_PIXELS
from tests.datasets.writers import (
    BOXES,
    GRAPH,
    build_record,
    list_diagnostic_kinds,
    load_source,
    write_label_studio,
    write_lines,
    write_open_images,
    write_photo,
    write_records,
    write_scene_graphs,
    write_vrd,
)


def find_bright_box(pixels):
    rows, columns = np.nonzero(np.asarray(pixels)[..., 0] > 127)
    return [int(value) for value in (columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1)]


def load_rotated_patch(
    directory, write_dataset, orientation, frame, box=(10, 20, 30, 15), declared=True, suffix="png"
):
    """Load a photo with one bright patch, annotated on its stored or its displayed pixels."""
    displayed = np.zeros((80, 120, 3), np.uint8)
    displayed[box[1] : box[1] + box[3], box[0] : box[0] + box[2]] = 255
    stored = STORED_PIXELS[orientation](displayed)
    annotated = stored if frame == "stored" else displayed
    height, width = annotated.shape[:2] if declared else (None, None)
    patch = {"name": "patch", "attributes": [], "box": find_bright_box(annotated)}
    write_dataset(
        directory,
        [build_record(f"1.{suffix}", width=width, height=height, objects=[patch], relationships=[])],
    )
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(stored).save(next(directory.rglob(f"1.{suffix}")), exif=exif)
    dataset = load_source(directory)
    [photo] = dataset.photos
    assert (photo.width, photo.height) == (120, 80)
    assert photo.boxes.tolist() == [find_bright_box(open_photo(photo.path))] == [list(box)]
    return dataset


@pytest.mark.parametrize("write_dataset", [write_lines, write_scene_graphs])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("frame", ["stored", "displayed"])
@pytest.mark.parametrize("suffix", ["jpg", "tiff"])
def test_declared_size_selects_box_frame(directory, write_dataset, orientation, frame, suffix):
    dataset = load_rotated_patch(directory, write_dataset, orientation, frame, suffix=suffix)
    assert ("boxes rotated with their photo" in list_diagnostic_kinds(dataset)) == (frame == "stored")


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("frame", ["stored", "displayed"])
def test_box_extent_selects_frame_without_declared_size(directory, orientation, frame):
    load_rotated_patch(directory, write_lines, orientation, frame, box=(5, 20, 100, 15), declared=False)


@pytest.mark.parametrize(
    ("write_dataset", "frame", "label"),
    [(write_lines, "displayed", "displayed"), (write_scene_graphs, "stored", "stored")],
)
@pytest.mark.parametrize("orientation", [2, 3, 4])
def test_ambiguous_frame_uses_format_default_and_is_reported(
    directory, write_dataset, frame, label, orientation
):
    assert (
        f"assumed to refer to the {label} pixels"
        in list_diagnostic_kinds(load_rotated_patch(directory, write_dataset, orientation, frame))[0]
    )


@pytest.mark.parametrize("declared", [(60, 40), (80, 120), (0, 0), (121, 79)])
def test_incompatible_declared_size_is_ignored(directory, declared):
    write_lines(directory, [build_record(width=declared[0], height=declared[1])])
    [photo] = load_source(directory).photos
    assert (photo.width, photo.height, photo.boxes.tolist()) == (120, 80, BOXES)


def test_load_dataset_scales_boxes_to_resized_photos(directory):
    corner = [{"name": "dog", "box": [2, 4, 10, 20]}]
    write_lines(directory, [build_record("1.jpg"), build_record("2.jpg", objects=corner, relationships=[])])
    for path in directory.glob("photos/*"):
        write_photo(path, size=(60, 40))
    dataset = load_source(directory)
    np.testing.assert_array_equal(dataset.photos[0].boxes, np.divide(BOXES, 2))
    assert dataset.photos[1].boxes.tolist() == [[1, 2, 5, 10]]
    assert list_diagnostic_kinds(dataset).count("boxes scaled to a resized photo") == 2


@pytest.mark.parametrize(("size", "cause"), [((240, 160), "could refer to either"), ((60, 80), "do not fit")])
def test_load_dataset_rejects_ambiguous_size(directory, size, cause):
    write_lines(directory, [build_record()])
    write_photo(directory / "photos" / "1.jpg", size=size)
    with pytest.raises(
        InputError, match=rf"line 1 \(1.jpg\): declares 120 x 80 .* has {size[0]} x {size[1]}.*{cause}"
    ):
        load_source(directory)


def test_load_dataset_clips_overflowing_box(directory):
    record = build_record()
    record["objects"][1]["box"] = [-2, 45, 125, 37]
    write_lines(directory, [record])
    dataset = load_source(directory)
    assert dataset.photos[0].boxes.tolist() == [BOXES[0], [0, 45, 120, 35], BOXES[2]]
    assert list_diagnostic_kinds(dataset).count("box clipped to the photo") == 1


@pytest.mark.parametrize(
    ("box", "kind"),
    [
        ([5, 5, 0, 9], "box with no area"),
        ([50, 5, -9, 9], "box with no area"),
        ([130, 5, 9, 9], "box outside the photo"),
    ],
)
def test_invalid_box_is_removed_with_its_relationships(directory, box, kind):
    record = build_record()
    record["objects"][1]["box"] = box
    write_lines(directory, [record])
    dataset = load_source(directory)
    [photo] = dataset.photos
    assert photo.graph.objects == GRAPH.objects[::2]
    assert [photo.graph.get_triplet(relationship) for relationship in photo.graph.relationships] == [
        ("man", "left of", "traffic light")
    ]
    assert photo.boxes.tolist() == BOXES[::2]
    assert list_diagnostic_kinds(dataset)[:2] == [kind, "relationship of a skipped object"]


def test_load_dataset_removes_duplicates_and_self_relationships(directory):
    record = build_record()
    record["objects"][0]["attributes"] += ["Tall"]
    record["relationships"] += [record["relationships"][0], {"subject": 1, "predicate": "near", "object": 1}]
    write_lines(directory, [record])
    dataset = load_source(directory)
    assert dataset.photos[0].graph == GRAPH
    assert [
        (diagnostic.action, diagnostic.location.split(": ")[-1]) for diagnostic in dataset.diagnostics[:3]
    ] == [
        ("repaired", "tall standing tall man"),
        ("repaired", "man on boat"),
        ("skipped", "boat near boat"),
    ]


@pytest.mark.parametrize(
    ("write_dataset", "convert_box", "expected_message"),
    [
        (
            write_lines,
            lambda x, y, w, h: [x, y, x + w, y + h],
            "another order. Write them as x, y, width, height",
        ),
        (write_lines, lambda x, y, w, h: [x / 120, y / 80, w / 120, h / 80], "fractions of the photo"),
        (
            write_vrd,
            lambda x, y, w, h: [x + w, x, y + h - x - w, y - x],
            "Write them as ymin, ymax, xmin, xmax",
        ),
    ],
)
def test_load_dataset_rejects_other_box_conventions(directory, write_dataset, convert_box, expected_message):
    records = [build_record(f"{number}.jpg") for number in range(3)]
    for scene_object in (scene_object for record in records for scene_object in record["objects"]):
        scene_object["box"] = convert_box(*scene_object["box"])
    write_dataset(directory, records)
    with pytest.raises(InputError, match=expected_message):
        load_source(directory)


@pytest.mark.parametrize("size", [(1, 1), (30000, 20)])
def test_extreme_photo_sizes_keep_their_boxes(directory, size):
    write_lines(directory, [{"photo": "1.jpg", "objects": [{"name": "sky", "box": [0, 0, *size]}]}])
    write_photo(directory / "photos" / "1.jpg", size=size)
    [photo] = load_source(directory).photos
    assert photo.boxes.tolist() == [[0, 0, photo.width, photo.height]] == [[0, 0, *size]]


@pytest.mark.parametrize(
    ("box", "size", "is_rejected"),
    [
        ([18.75, 45.83, 43.75, 33.33], (320, 240), True),
        ([19, 46, 44, 33], (1600, 1200), True),
        ([19, 46, 44, 33], (320, 240), False),
        ([18.75, 45.83, 43.75, 33.33], (120, 120), False),
        ([18.75, 45.83, 143.75, 33.33], (1600, 1200), False),
    ],
)
def test_load_dataset_rejects_percent_boxes(directory, box, size, is_rejected):
    names = ["1.jpg", "2.jpg", "3.jpg"]
    write_records(directory, [{"photo": name, "objects": [{"name": "dog", "box": box}]} for name in names])
    for name in names:
        write_photo(directory / name, size=size)
    if is_rejected:
        with pytest.raises(InputError, match=r"line 1 .*probably percentages"):
            load_source(directory)
    else:
        assert load_source(directory).photos[0].boxes[0] == pytest.approx(box)


@pytest.mark.parametrize(
    ("write_dataset", "frame"), [(write_label_studio, "displayed"), (write_open_images, "stored")]
)
def test_relative_boxes_follow_format_orientation(directory, write_dataset, frame):
    # The stored pixels are 120 x 80, and orientation 6 displays them as 80 x 120.
    write_dataset(directory, [build_record(width=80, height=120)])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (120, 80)).save(next(directory.rglob("1.jpg")), exif=exif)
    expected = {"stored": [25, 10, 50, 30], "displayed": [20 / 3, 7.5, 20, 75]}[frame]
    assert load_source(directory).photos[0].boxes[0] == pytest.approx(expected)
