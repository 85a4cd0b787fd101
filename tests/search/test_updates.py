"""What an update reads and writes, with thresholds that give 20 photos several segments and shards."""

import json
import os
import shutil
from collections import Counter
from datetime import datetime
from itertools import count
from pathlib import Path

import pytest

from sg_retrieval import Index, InputError
from sg_retrieval.core.photo_files import compute_content_hash, get_file_signature
from sg_retrieval.core.table import Table
from sg_retrieval.search import builder, photo_table, segment_writer
from sg_retrieval.search.builder import UpdateSummary, update_index
from sg_retrieval.search.segments import list_segment_files, open_segment_table
from tests.search.fake_model import draw_photo
from tests.search.test_building import count_rows, search_ids
from tests.search.test_damage import fill_row, get_scores

PHOTO_COUNT = 20
PHOTO_IDS = {f"{shade:02}.png" for shade in range(PHOTO_COUNT)}
UNCHANGED = UpdateSummary(PHOTO_COUNT, 0, 0, 0)


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """They fill segments of 8, 8 and 4 rows, none of which is recent."""
    monkeypatch.setattr(segment_writer, "MERGE_THRESHOLDS", (4, 8))
    monkeypatch.setattr(photo_table, "MIN_SHARD_SIZE", 8)
    monkeypatch.setattr(photo_table, "BOUNDARY_INTERVAL", 1)
    for shade in range(PHOTO_COUNT):
        draw_photo(tmp_path / "photos" / f"{shade:02}.png", shade, dog=[(0, 0)])
    return tmp_path / "photos"


def get_signatures(directory):
    paths = [directory, *directory.rglob("*")]
    return {path: get_file_signature(path) for path in paths if path.name != "lock"}


def record_calls(monkeypatch, target, name):
    calls, function = [], getattr(target, name)
    monkeypatch.setattr(target, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def damage_row(index, row_count=8):
    paths = list_segment_files(index.folder)
    path = next(path for path in paths if open_segment_table(path).columns["records"].shape[0] == row_count)
    status = path.stat()
    fill_row("records", 1, "codes")(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_update_without_changes_writes_nothing(index, photos):
    (photos / "link.jpg").symlink_to("unmounted")
    signatures = get_signatures(index.folder)
    assert update_index(photos, index.folder, prune=True) == UpdateSummary(PHOTO_COUNT, 0, 0, 1)
    assert get_signatures(index.folder) == signatures


def test_adding_photo_reads_no_other_photo_or_row_and_replaces_one_shard(index, photos, monkeypatch):
    old_paths, path = set(index.folder.glob("*/*.h5")), draw_photo(photos / "new.png", 99)
    reads = record_calls(monkeypatch, Table, "read_column")
    hashed = record_calls(monkeypatch, builder, "compute_content_hash")
    dated = record_calls(monkeypatch, builder, "read_capture_time")
    assert update_index(photos, index.folder) == UpdateSummary(PHOTO_COUNT + 1, 1, 0, 0)
    assert hashed == dated == [(path,)]
    old_columns = {name for table, name, _ in reads if table.path in old_paths}
    assert "hash_values" in old_columns and not old_columns & {"records", "summaries"}
    changed_paths = old_paths.symmetric_difference(index.folder.glob("*/*.h5"))
    assert Counter(path.parent.name for path in changed_paths) == {
        "catalogue": 2,
        "segments": 1,
        "derived": 1,
    }


def test_update_detects_changed_photo_with_same_size_and_mtime(index, photos):
    path = photos / "00.png"
    content, status = path.read_bytes(), path.stat()
    path.write_bytes(content[:-1] + b"!")  # In the checksum of the last chunk, which decoders ignore.
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert update_index(photos, index.folder) == UpdateSummary(PHOTO_COUNT, 1, 0, 0, orphan_count=1)


def test_damage_that_search_found_is_repaired_by_next_update(index, photos):
    expected, files = get_scores(index), set(index.folder.iterdir())
    damage_row(index)
    with pytest.raises(InputError, match="Index the photos again, which"):
        Index(index.folder).search("dog")
    assert update_index(photos, index.folder) == UpdateSummary(PHOTO_COUNT, 1, 0, 0)
    assert sorted(get_scores(index).values()) == pytest.approx(sorted(expected.values()))
    assert set(index.folder.iterdir()) == files


def test_search_of_read_only_index_advises_verify(index, photos):
    def refuse_write(path):
        raise PermissionError(path)

    damage_row(index)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="again with --verify"):
        patch.setattr(Path, "touch", refuse_write)
        index.search("dog")
    Index.build(photos, index.folder, verify=True)
    assert search_ids(index) == PHOTO_IDS


def test_damage_that_merge_reads_is_repaired_in_same_update(index, photos):
    damage_row(index, row_count=4)
    new_ids = {draw_photo(photos / f"new {shade}.png", shade).name for shade in range(4)}
    assert update_index(photos, index.folder) == UpdateSummary(PHOTO_COUNT + 4, 5, 0, 0)
    assert search_ids(index) == PHOTO_IDS | new_ids


def test_directories_omit_those_without_searchable_photo(index, photos):
    draw_photo(photos / "05 trip" / "day 1" / "new.png", 99)
    (photos / "10 broken").mkdir()
    (photos / "10 broken" / "empty.jpg").touch()
    update_index(photos, index.folder)
    assert index.directories == ("", "05 trip/day 1")


def test_update_restores_deleted_derived_files(index, photos):
    paths = set(index.folder.glob("derived/*"))
    shutil.rmtree(index.folder / "derived")
    assert update_index(photos, index.folder) == UNCHANGED
    assert set(index.folder.glob("derived/*")) == paths


@pytest.mark.parametrize(
    "corrupt_file", [os.unlink, lambda path: os.truncate(path, 99), fill_row("ids", 65, row=0)]
)
def test_damaged_shard_is_refused_and_rebuilt_with_exclude_patterns(index, photos, tmp_path, corrupt_file):
    draw_photo(photos / "private.png", 99)
    update_index(photos, index.folder, exclude=["private*"])
    corrupt_file(next(index.folder.glob("catalogue/*")))
    with pytest.raises(InputError, match="Index the photos again"):
        Index(index.folder)
    with pytest.raises(InputError, match="damaged list of photos"):
        update_index(draw_photo(tmp_path / "other" / "cat.png").parent, index.folder, prune=True)
    assert update_index(photos, index.folder) == UNCHANGED
    assert search_ids(Index(index.folder)) == PHOTO_IDS


@pytest.mark.parametrize("name", ["replace", "unlink"])
def test_interrupted_update_leaves_old_or_new_list_of_photos(index, photos, tmp_path, name):
    (photos / "00.png").rename(photos / "moved.png")
    new_ids, function = PHOTO_IDS - {"00.png"} | {"moved.png"}, getattr(Path, name)
    for failing_call in count():
        directory, calls = shutil.copytree(index.folder, tmp_path / str(failing_call)), count()

        def fail_once(*arguments, calls=calls, failing_call=failing_call, **options):
            if next(calls) == failing_call:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Path, name, fail_once)
            try:
                update_index(photos, directory)
                break
            except KeyboardInterrupt:
                pass
        assert set(Index(directory).photos) in (PHOTO_IDS, new_ids)
        assert update_index(photos, directory) == UNCHANGED
        assert (set(Index(directory).photos), len(list(directory.glob("catalogue/*")))) == (new_ids, 3)
    assert failing_call >= 4


def test_interrupted_first_run_hashes_no_photo_again(photos, pack, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(builder, "MIN_CACHED_FILES", PHOTO_COUNT)
    hashed = record_calls(monkeypatch, builder, "compute_content_hash")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(builder, "read_capture_time", interrupt)
        update_index(photos, tmp_path / "index", pack)
    assert update_index(photos, tmp_path / "index", pack).described_count == len(hashed) == PHOTO_COUNT
    assert not (tmp_path / "index" / "hashes.json").exists()


def test_version_3_manifest_opens_whole_and_is_converted(index, photos):
    path, ids = index.folder / "catalogue.json", sorted(PHOTO_IDS - {"01.png"} | {"01.jpg"}, reverse=True)
    values = json.loads(path.read_text())
    (photos / "01.png").rename(photos / "01.jpg").with_suffix(".NEF").write_bytes(b"sensor data")
    draw_photo(photos / "private.png", 99)
    stored = {
        "format_version": 3,
        **{name: values[name] for name in ("photo_folder", "pack_digest", "networks")},
        "photo_ids": ids,
        "content_hashes": "".join(compute_content_hash(photos / photo_id) for photo_id in ids),
        "capture_times": [None] * 17 + ["", "1931-06-05T14:30:00", None],
        "raw_files": {"01.NEF": "01.jpg"},
        "exclude": ["private*"],
    }
    path.write_text(json.dumps(stored))
    shutil.rmtree(index.folder / "catalogue")
    expected = Index(index.folder).search("dog", top=99)
    assert {match.photo for match in expected} == set(ids)
    (match,) = (match for match in expected if match.taken)
    assert (match.photo, match.taken) == ("01.jpg", datetime(1931, 6, 5, 14, 30))
    assert match.copies == (photos / "01.NEF",)
    assert update_index(photos, index.folder) == UNCHANGED
    assert (json.loads(path.read_text())["format_version"], count_rows(index.folder)) == (4, [4, 8, 8])
    assert Index(index.folder).search("dog", top=99) == expected
