import shutil
import zipfile

import pytest

from sg_retrieval.core.errors import InputError
from sg_retrieval.datasets import archive
from tests.datasets.writers import build_record, get_contents, load_source, write_scene_graphs


@pytest.fixture
def archive_path(directory):
    write_scene_graphs(directory, [build_record("1.jpg", split="train"), build_record("café.jpg")])
    shutil.make_archive(directory.parent / "sg_dataset", "zip", directory.parent, directory.name)
    return directory.parent / "sg_dataset.zip"


def add_member(path, name, data=b"x"):
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as file:
        file.writestr(name, data)


def test_load_dataset_extracts_archive_once(directory, archive_path):
    add_member(archive_path, "__MACOSX/my data/._sg_test_annotations.json")
    first = load_source(archive_path)
    assert (first.name, get_contents(first)) == ("sg_dataset", get_contents(load_source(directory)))
    assert (
        load_source(archive_path.rename(archive_path.with_name("moved.zip"))).photos[0].path
        == first.photos[0].path
    )


def test_archive_accepts_macos_and_windows_member_names(directory, archive_path):
    class Unflagged(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.replace("/", "\\").encode(), 0

    with zipfile.ZipFile(archive_path, "w") as file:
        for path in directory.rglob("*.*"):
            file.writestr(Unflagged(path.relative_to(directory).as_posix()), path.read_bytes())
    assert get_contents(load_source(archive_path)) == get_contents(load_source(directory))


@pytest.mark.parametrize(
    "name", ["../../../out.txt", "a/../../../../out.txt", "..\\out.txt", "C:/out.txt", "{}/out.txt"]
)
def test_archive_rejects_path_traversal(tmp_path, archive_path, name):
    add_member(archive_path, name.format(tmp_path))
    with pytest.raises(InputError, match=r"sg_dataset.zip: .*out.txt.* points outside the archive"):
        load_source(archive_path)
    assert not list(tmp_path.rglob("*out.txt"))


def test_archive_extracts_symlink_as_regular_file(tmp_path, archive_path):
    relationship = zipfile.ZipInfo("relationship")
    relationship.external_attr = 0o120777 << 16
    add_member(archive_path, relationship, str(tmp_path))
    load_source(archive_path)
    assert next(tmp_path.rglob("relationship")).is_file(follow_symlinks=False)


@pytest.mark.parametrize(
    ("limit", "value"),
    [("MAX_UNPACKED_BYTES", 10**6), ("MAX_MEMBERS", 3), ("RATIO_CHECK_THRESHOLD_BYTES", 0)],
)
def test_archive_over_limit_is_rejected_before_extraction(monkeypatch, tmp_path, archive_path, limit, value):
    add_member(archive_path, "zeros", bytes(10**7))
    monkeypatch.setattr(archive, limit, value)
    with pytest.raises(InputError, match=r"sg_dataset.zip: .*the limit.*Extract it manually"):
        load_source(archive_path)
    assert not (tmp_path / "work").exists()


@pytest.mark.parametrize(
    "corrupt_data", [lambda data: data[:-100], lambda data: data[:400] + bytes(200) + data[600:]]
)
def test_corrupt_archive_leaves_no_partial_output(tmp_path, archive_path, corrupt_data):
    archive_path.write_bytes(corrupt_data(archive_path.read_bytes()))
    with pytest.raises(InputError, match=r"sg_dataset.zip: cannot be extracted"):
        load_source(archive_path)
    assert not list(tmp_path.glob("work/unpacked/*/"))
