import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from sg_retrieval import Index, InputError
from sg_retrieval.core import store
from sg_retrieval.core.photo_files import compute_content_hash, get_file_signature
from sg_retrieval.core.photos import open_photo
from sg_retrieval.search import ranking, segment_writer
from sg_retrieval.search.assembly import assemble_index, extract_index_row
from sg_retrieval.search.builder import UpdateSummary, update_index
from sg_retrieval.search.manifest import read_manifest
from sg_retrieval.search.model import Model
from sg_retrieval.search.segments import list_segment_files, open_segment_table
from tests.search.fake_model import draw_photo, extract_regions, write_pack

ALBUM = {"dog on sofa.png", "trip/sofa on dog.png", "two cats.png"}


def search_ids(index):
    return {match.photo for match in index.search("dog", top=999)}


def count_rows(directory):
    return sorted(
        open_segment_table(path).columns["records"].shape[0] for path in list_segment_files(directory)
    )


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.*") if path.is_file()}


def test_update_index_skips_unchanged_photos(index, photos, described_photos):
    files = read_files(index.folder)
    assert update_index(photos, index.folder) == UpdateSummary(3, 0, 0, 0)
    assert len(described_photos) == 3
    assert read_files(index.folder) == files


def test_open_index_tracks_new_changed_moved_copied_and_deleted_photos(index, photos):
    draw_photo(photos / "new.png", sofa=[(0, 0)])
    draw_photo(photos / "two cats.png", cat=[(1, 0)])
    (photos / "dog on sofa.png").rename(photos / "trip" / "moved.png")
    shutil.copy(photos / "new.png", photos / "copy.png")
    (photos / "trip" / "sofa on dog.png").unlink()
    assert update_index(photos, index.folder) == UpdateSummary(4, 2, 1, 0, orphan_count=2)
    assert index.photos == ("copy.png", "new.png", "trip/moved.png", "two cats.png")
    assert index.search("cat")[0].grounding.objects[0].box == (20, 0, 20, 10)
    with pytest.raises(KeyError):
        index.path_of("dog on sofa.png")


def test_update_index_describes_newest_photos_first(tmp_path, pack, described_photos):
    photos = tmp_path / "photos"
    draw_photo(photos / "a.png", 1, taken="2001:01:01 00:00:00")
    draw_photo(photos / "b.png", 2, taken="2020:01:01 00:00:00")
    os.utime(draw_photo(photos / "c.png", 3), (1.3e9, 1.3e9))  # In 2011.
    update_index(photos, tmp_path / "index", pack, threads=1)
    assert [photo.getpixel((0, 0))[0] for photo in described_photos] == [2, 3, 1]


def test_update_index_keeps_descriptions_of_unmounted_subdirectory(index, photos, tmp_path):
    (photos / "trip").rename(tmp_path / "unmounted")
    for removed_count in (1, 0, 0):
        assert update_index(photos, index.folder) == UpdateSummary(2, 0, removed_count, 0, orphan_count=1)
    assert search_ids(index) == ALBUM - {"trip/sofa on dog.png"}
    (tmp_path / "unmounted").rename(photos / "trip")
    assert update_index(photos, index.folder) == UpdateSummary(3, 0, 0, 0)


def test_prune_erases_every_trace_even_from_full_segment(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(segment_writer, "MERGE_THRESHOLDS", (4, 20))
    photos, directory = tmp_path / "photos", tmp_path / "index"
    for shade in range(19):
        draw_photo(photos / f"{shade}.png", shade)
    secret = draw_photo(photos / "secret.png", 99, taken="1987:06:05 04:03:02")
    traces = (
        b"secret",
        np.datetime64("1987-06-05T04:03:02", "us").tobytes(),
        compute_content_hash(secret).encode(),
    )
    update_index(photos, directory, pack)
    assert all(trace in b"".join(read_files(directory).values()) for trace in traces)
    secret.unlink()
    kept = update_index(photos, directory)
    size = sum(path.stat().st_size for path in directory.glob("[sd]*/*.h5"))
    assert (count_rows(directory), kept.orphan_bytes) == ([20], size // 20)
    assert update_index(photos, directory, prune=True) == UpdateSummary(19, 0, 0, 0, orphan_count=1)
    assert not any(trace in b"".join(read_files(directory).values()) for trace in traces)
    assert (count_rows(directory), len(list(directory.glob("derived/*")))) == ([19], 1)


def test_prune_keeps_description_of_temporarily_unreadable_photo(index, photos):
    (photos / "two cats.png").unlink()
    (photos / "two cats.png").symlink_to("unmounted")
    update_index(photos, index.folder, prune=True)
    assert count_rows(index.folder) == [3]


@pytest.mark.parametrize("prune", [False, True])
def test_update_index_refuses_root_that_drops_most_photos(index, photos, prune):
    with pytest.raises(InputError, match="lacks 2 of its 3 photos"):
        update_index(photos / "trip", index.folder, prune=prune)
    assert search_ids(index) == ALBUM


def test_prune_of_most_photos_needs_previous_run(index, photos):
    for path in photos.glob("*.png"):
        path.unlink()
    with pytest.raises(InputError, match="index once without --prune"):
        update_index(photos, index.folder, prune=True)
    assert update_index(photos, index.folder).orphan_count == 2
    update_index(photos, index.folder, prune=True)
    assert count_rows(index.folder) == [1]


def test_exclude_persists_until_replaced(index, photos):
    for exclude, expected in [(["trip"], 2), (None, 2), (["*cats*", "dog*"], 1), ([""], 3)]:
        assert update_index(photos, index.folder, exclude=exclude).described_count == 0
        assert len(index) == expected


def test_update_index_counts_unsupported_files(index, photos, caplog):
    for name in ("a.mov", "b.MOV", "c.psd", "notes.txt"):
        (photos / name).touch()
    update_index(photos, index.folder)
    assert "2 .mov, 1 .psd." in caplog.text


def test_update_index_follows_moved_photos_and_index(index, photos, pack, tmp_path):
    pack.unlink()
    photos, directory = photos.rename(tmp_path / "pictures"), index.folder.rename(tmp_path / "elsewhere")
    assert update_index(photos, directory).described_count == 0
    assert Index(directory).path_of("two cats.png") == photos / "two cats.png"


def test_update_index_reports_and_skips_unreadable_files(photos, pack, tmp_path, caplog):
    (photos / "empty.jpg").touch()
    (photos / "text.png").write_text("no photo")
    (photos / "link.jpg").symlink_to("nowhere")
    for described_count in (3, 0):
        caplog.clear()
        assert update_index(photos, tmp_path / "index", pack) == UpdateSummary(3, described_count, 0, 3)
        empty, link, text = sorted(caplog.messages)
        assert "empty.jpg: cannot be read as a photo (the file is empty)" in empty
        assert "link.jpg: cannot be read (No such file" in link
        assert "text.png: has an unsupported format" in text
    assert search_ids(Index(tmp_path / "index")) == ALBUM


def test_update_index_skips_photo_with_nan_features(index, photos, monkeypatch, caplog):
    regions = extract_regions(open_photo(draw_photo(photos / "new.png", 1)))
    regions.features[3, 1] = np.nan
    monkeypatch.setattr(Model, "extract_regions", lambda *_: regions)
    assert update_index(photos, index.folder) == UpdateSummary(3, 0, 0, 1)
    assert "new.png: the networks returned NaN" in caplog.text


def test_search_of_only_unreadable_files_is_empty(pack, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "empty.jpg").touch()
    assert len(Index.build(tmp_path / "photos", tmp_path / "index", pack).search("dog")) == 0


def test_update_index_accepts_any_bytes_in_file_name(index, photos):
    name = os.fsdecode(b"caf\xe9\n.png")
    draw_photo(photos / name, shade=1)
    update_index(photos, index.folder)
    assert search_ids(index) == ALBUM | {name}


def test_update_index_refuses_empty_missing_or_unrelated_directory(index, photos, tmp_path):
    other = draw_photo(tmp_path / "other" / "two cats.png", cat=[(2, 2)]).parent
    with pytest.raises(InputError, match="lacks 3 of its 3 photos"):
        update_index(other, index.folder)
    shutil.rmtree(photos)
    with pytest.raises(InputError, match="is not a directory"):
        update_index(photos, index.folder)
    photos.mkdir()
    with pytest.raises(InputError, match="holds no photos"):
        update_index(photos, index.folder)
    (photos / "link.jpg").symlink_to("unmounted")
    with pytest.raises(InputError, match="none of its photos can be read"):
        update_index(photos, index.folder)
    assert search_ids(index) == ALBUM


def test_index_never_writes_into_photo_directory(photos, pack, tmp_path):
    signatures = {path: get_file_signature(path) for path in [photos, *photos.rglob("*")]}
    with pytest.raises(InputError, match="is inside"):
        update_index(photos, photos / "trip" / "index", pack)
    Index.build(photos, tmp_path / "index", pack).search("dog")
    assert {path: get_file_signature(path) for path in [photos, *photos.rglob("*")]} == signatures


def test_update_index_refuses_directory_with_other_files(photos, pack, tmp_path):
    with pytest.raises(InputError, match="not an index, and contains model, photos"):
        update_index(photos, tmp_path, pack)
    with pytest.raises(InputError, match="holds no index"):
        Index(tmp_path)
    other_pack = write_pack(tmp_path / "results", name_gain=2)
    (tmp_path / "results" / "networks").rmdir()
    with pytest.raises(InputError, match=r"contains another pack\.h5"):
        update_index(photos, other_pack.parent, pack)


def test_update_index_refuses_pack_with_other_box_selection(index, photos, tmp_path):
    files = read_files(index.folder)
    with pytest.raises(InputError, match="selects other boxes"):
        update_index(photos, index.folder, write_pack(tmp_path / "other", box_capacity=18))
    assert read_files(index.folder) == files


def test_update_index_replaces_pack_with_same_box_selection(index, photos, tmp_path):
    other_pack = write_pack(tmp_path / "other", name_gain=0.5)
    old_results = index.search("dog on a sofa")
    assert update_index(photos, index.folder, other_pack).described_count == 0
    expected = Index.build(photos, tmp_path / "new", other_pack).search("dog on a sofa")
    assert index.search("dog on a sofa") == expected != old_results
    assert len(list(index.folder.glob("derived/*"))) == 1


def test_update_index_validates_networks_before_recording_them(index, photos, tmp_path, caplog):
    owlvit, siglip = tmp_path / "owlvit", tmp_path / "siglip"
    for directory in (owlvit, siglip):
        directory.mkdir()
        (directory / "config.json").write_text(json.dumps({"model_type": directory.name}))
        for name in ("model.safetensors", "vocab.json", "merges.txt"):
            (directory / name).touch()
    files = read_files(index.folder)
    for networks, expected_message in [
        ([siglip, owlvit], "type 'siglip', not 'owlvit'"),
        ([owlvit], "two directories"),
        ([owlvit, siglip], "holds no tokenizer.json"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            update_index(photos, index.folder, networks=networks)
    assert read_files(index.folder) == files
    (siglip / "tokenizer.json").touch()
    with pytest.raises(InputError, match=f"holds revision {'1' * 40}"):
        update_index(photos, index.folder, networks=[shutil.copytree(owlvit, tmp_path / ("1" * 40)), siglip])
    update_index(photos, index.folder, networks=[owlvit, siglip])
    assert read_manifest(index.folder).networks == [str(owlvit), str(siglip)]
    shutil.rmtree(siglip)
    update_index(photos, index.folder)
    assert f"{siglip}: this network directory is gone" in caplog.text


def test_update_index_drops_duplicates_of_killed_merge(index, photos):
    (segment,) = list_segment_files(index.folder)
    shutil.copy(segment, segment.with_stem("0" * 32))
    assert len(index) == 3
    update_index(photos, index.folder)
    assert count_rows(index.folder) == [3]


def test_update_index_merges_small_segments(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(segment_writer, "MERGE_THRESHOLDS", (3, 9))
    for shade in range(23):
        draw_photo(tmp_path / "photos" / f"{shade}.png", shade)
    assert len(Index.build(tmp_path / "photos", tmp_path / "index", pack)) == 23
    assert count_rows(tmp_path / "index") == [2, 3, 9, 9]


def test_merge_syncs_new_segment_before_deleting_sources(index, photos, monkeypatch):
    (source,) = list_segment_files(index.folder)
    synced_inodes = []
    monkeypatch.setattr(
        os, "fsync", lambda file: source.exists() and synced_inodes.append(os.fstat(file).st_ino)
    )
    draw_photo(photos / "new.png", shade=1)
    update_index(photos, index.folder)
    (merged,) = list_segment_files(index.folder)
    assert {merged.stat().st_ino, merged.parent.stat().st_ino} <= set(synced_inodes)


def test_search_retries_after_concurrent_merge(index, photos, monkeypatch):
    matcher_type, updates = ranking.GraphMatcher, [lambda: update_index(photos, index.folder)]

    def update_and_match(*arguments):
        if updates:
            updates.pop()()
        return matcher_type(*arguments)

    draw_photo(photos / "new.png", shade=1)
    monkeypatch.setattr(ranking, "MAX_BATCH_SIZE", 1)
    monkeypatch.setattr(ranking, "GraphMatcher", update_and_match)
    assert search_ids(index) == ALBUM | {"new.png"}


@pytest.fixture
def assemble(tmp_path):
    def assemble_from_jobs(photos, pack):
        content_hashes, region_files = {}, {}
        for path in photos.rglob("*.png"):
            content_hash = content_hashes[path.relative_to(photos).as_posix()] = compute_content_hash(path)
            region_files[content_hash] = tmp_path / f"{content_hash}.h5"
            if not region_files[content_hash].exists():
                store.save_record(region_files[content_hash], extract_regions(open_photo(path)))
        assemble_index(tmp_path / "assembled", photos, content_hashes, region_files, pack, ())
        return Index(tmp_path / "assembled")

    return assemble_from_jobs


def test_assemble_index_equals_update_index(assemble, index, photos, pack):
    assert assemble(photos, pack).search("dog on a sofa") == index.search("dog on a sofa")


def test_assemble_index_reads_rows_of_same_box_selection(
    assemble, index, photos, pack, tmp_path, monkeypatch
):
    backbone = SimpleNamespace(describe=lambda photo, _: extract_regions(photo))
    monkeypatch.setattr("sg_retrieval.search.assembly.get_shared_backbone", lambda *_: backbone)
    for path in photos.rglob("*.png"):
        extract_index_row([], path, pack, Model(pack).features, tmp_path / f"{compute_content_hash(path)}.h5")
    assert assemble(photos, pack).search("dog on a sofa") == index.search("dog on a sofa")
    with pytest.raises(InputError, match="was written for other boxes"):
        assemble(photos, write_pack(tmp_path / "other", box_capacity=2))


def test_assemble_index_skips_photo_with_damaged_header(assemble, photos, pack, tmp_path, caplog):
    damaged = photos / "damaged.png"
    damaged.write_bytes((photos / "two cats.png").read_bytes()[:20])
    settings = Model(pack).features
    extract_index_row([], damaged, pack, settings, tmp_path / f"{compute_content_hash(damaged)}.h5")
    assert search_ids(assemble(photos, pack)) == ALBUM
    assert f"{damaged}: " in caplog.text
    with pytest.raises(InputError, match="cannot be read"):
        extract_index_row([], photos / "unmounted.png", pack, settings, tmp_path / "unused.h5")


def test_assemble_index_refuses_other_photos(assemble, photos, pack, tmp_path):
    index = assemble(photos, pack)
    with pytest.raises(InputError, match="lacks 3 of its 3 photos"):
        assemble(draw_photo(tmp_path / "other" / "cat.png", cat=[(2, 2)]).parent, pack)
    assert search_ids(index) == ALBUM


def test_assemble_index_replaces_box_selection_only_when_complete(assemble, photos, pack, tmp_path):
    index, other_pack = assemble(photos, pack), write_pack(tmp_path / "other", box_capacity=2)
    expected = index.search("two cats")
    region_file = tmp_path / f"{compute_content_hash(photos / 'trip/sofa on dog.png')}.h5"
    region_file.write_bytes(b"damaged")
    with pytest.raises(InputError, match="cannot be read as Regions"):
        assemble(photos, other_pack)
    assert index.search("two cats") == expected
    region_file.unlink()
    assemble(photos, other_pack)
    assert (
        index.search("two cats")
        == Index.build(photos, tmp_path / "new", other_pack).search("two cats")
        != expected
    )
    assert count_rows(index.folder) == [3]
