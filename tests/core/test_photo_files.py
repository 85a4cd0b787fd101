import hashlib
import logging
import os

import pytest

from sg_retrieval.core.errors import EscapingFormatter, InputError
from sg_retrieval.core.photo_files import ExcludePatterns, compute_content_hash, map_files_cached, scan_photos


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_photo_names(directory, exclude=()):
    return [path.relative_to(directory).as_posix() for path in scan_photos(directory, exclude).paths]


def test_scan_photos_sorts_and_skips_previews_snapshots_and_trash(tmp_path):
    photos = [
        "A.photoslibrary/originals/0/a.jpeg",
        "B.aplibrary/Masters/a.jpg",
        "a/x.HEIC",
        "b.jpg",
        "resources/e.png",
    ]
    ignored_directories = [
        *("__MACOSX", ".cache", "@eaDir", "#snapshot/1", "@Recycle", "@Recently-Snapshot", "$RECYCLE.BIN"),
        *("Catalog Previews.lrdata", "A.photoslibrary/resources/derivatives/masters", "B.aplibrary/Previews"),
    ]
    create_files(tmp_path, [*photos[::-1], "._b.jpg", "Thumbs.db", "a.txt"])
    create_files(tmp_path, [f"{directory}/b.jpg" for directory in ignored_directories])
    assert list_photo_names(tmp_path) == photos
    assert list_photo_names(tmp_path / "A.photoslibrary") == ["originals/0/a.jpeg"]


def test_scan_photos_lists_camera_formats_and_counts_unsupported_ones(tmp_path):
    photos = ["a.HIF", "b.mpo", "c.jxl", "d.DNG", "e.JPG", "other/e.cr3"]
    create_files(tmp_path, [*photos, "e.CR3", "f.psd", "g.MOV", "h.mov", "e.xmp"])
    scan = scan_photos(tmp_path)
    assert scan.paths == [tmp_path / name for name in photos]
    assert scan.raw_files == {"e.CR3": "e.JPG"}
    assert scan.format_warnings() == ["Skipped images and videos in unsupported formats: 2 .mov, 1 .psd."]


@pytest.mark.parametrize(
    ("pattern", "excluded"),
    [
        ("*.png", ["trip/b.PNG"]),
        ("private", ["Private/c.jpg", "trip/private/d.jpg"]),
        ("trip/private/", ["trip/private/d.jpg"]),
        ("./trip/*", ["trip/b.PNG", "trip/private/d.jpg"]),
        ("**/d.jpg", ["trip/private/d.jpg"]),
        ("2024 [old]", ["2024 [old]/e.jpg"]),
        ("album/Private", ["Private/c.jpg"]),
        ("{root}/Private", ["Private/c.jpg"]),
        ("~/album/Private", ["Private/c.jpg"]),
        ("album", []),
        ("privat", []),
    ],
)
def test_scan_photos_applies_exclude_pattern(tmp_path, monkeypatch, pattern, excluded):
    names = ["2024 [old]/e.jpg", "Private/c.jpg", "a.jpg", "trip/b.PNG", "trip/private/d.jpg"]
    create_files(root := tmp_path / "album", names)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    patterns = [pattern.format(root=root)]
    assert list_photo_names(root, patterns) == [name for name in names if name not in excluded]
    assert list(filter(ExcludePatterns(root, patterns).match_path, names)) == excluded
    assert scan_photos(root, patterns).unmatched_patterns == ([] if excluded else patterns)


def test_scan_photos_follows_directory_symlinks_once(tmp_path):
    create_files(tmp_path, ["album/z/1.jpg", "external/1.jpg"])
    for name, target in {"link": "external", "duplicate": "album/z", "loop": "album"}.items():
        (tmp_path / "album" / name).symlink_to(tmp_path / target)
    assert list_photo_names(tmp_path / "album") == ["link/1.jpg", "z/1.jpg"]
    assert list_photo_names(tmp_path / "album", ["z"]) == ["link/1.jpg"]


def test_errors_name_missing_directory_or_file(tmp_path):
    with pytest.raises(InputError, match="missing: is not a directory"):
        scan_photos(tmp_path / "missing")
    with pytest.raises(InputError, match=r"missing.jpg: cannot be read"):
        compute_content_hash(tmp_path / "missing.jpg")


def test_errors_and_logs_escape_terminal_codes_in_file_names(tmp_path):
    name, escaped_name = "猫\u202f\x1b[2J\r\x9b\u202e\udcff.jpg", "猫\u202f\\x1b[2J\\r\\x9b\\u202e\\udcff.jpg"
    with pytest.raises(InputError) as error:
        compute_content_hash(tmp_path / name)
    assert str(error.value).startswith(f"{tmp_path}/{escaped_name}: ")
    record = logging.makeLogRecord({"msg": "%s\nline 2", "args": (name,)})
    assert EscapingFormatter().format(record) == f"{escaped_name}\nline 2"


def test_map_files_cached_reads_each_file_once(tmp_path):
    (path := tmp_path / "a.jpg").touch()
    calls = []
    for _ in range(2):
        results = map_files_cached(
            lambda path: calls.append(path) or 7, [path, path], tmp_path / "cache.json"
        )
        assert results == [7, 7]
    assert calls == [path]


def test_map_files_cached_detects_change_with_same_size_and_mtime(tmp_path):
    path, cache_file = tmp_path / "a.jpg", tmp_path / "cache.json"
    cache_file.write_text("{trunca")
    previous_ctime = None
    for data in (b"one", b"two"):
        path.write_bytes(data)
        os.utime(path, (1, 1))
        while path.stat().st_ctime_ns == previous_ctime:  # The file system's clock has a coarse resolution.
            os.utime(path, (1, 1))
        previous_ctime = path.stat().st_ctime_ns
        expected_hash = hashlib.sha256(data).hexdigest()[:16]
        assert map_files_cached(compute_content_hash, [path], cache_file) == [expected_hash]
