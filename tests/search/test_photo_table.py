"""The columns of a manifest, against plain dicts and lists."""

from datetime import datetime
from pathlib import PurePosixPath

import numpy as np
import pytest

from sg_retrieval.search import photo_table
from sg_retrieval.search.photo_table import PhotoTable, find_hashes, read_shard

NAMES = ["a", "a b", "a.b", "a0", "é", "e\u0301", "\udce9\n", "猫"]


def build_table(ids, hash_values, raw_files=None):
    return PhotoTable.build(ids, hash_values, np.zeros(len(ids), "datetime64[s]"), raw_files=raw_files)


@pytest.mark.parametrize("count", [0, 1, 2, 3000])
@pytest.mark.parametrize("limit", [1, 50, 2**64])
def test_find_hashes_matches_set(count, limit):
    rng = np.random.default_rng(count)
    hash_values = rng.integers(0, limit, count, np.uint64)
    targets = rng.permutation(np.r_[hash_values[::2], rng.integers(0, min(2 * limit, 2**64), 99, np.uint64)])
    indices = find_hashes(targets, hash_values)
    assert (indices >= 0).tolist() == list(map(set(hash_values.tolist()).__contains__, targets.tolist()))
    assert hash_values[indices[indices >= 0]].tolist() == targets[indices >= 0].tolist()


def test_stored_table_finds_every_id_raw_file_and_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(photo_table, "MIN_SHARD_SIZE", 5)
    monkeypatch.setattr(photo_table, "BOUNDARY_INTERVAL", 8)
    rng = np.random.default_rng(0)
    paths = ("/".join(rng.choice(NAMES, rng.integers(1, 4))) + ".jpg" for _ in range(300))
    ids = list(dict.fromkeys(paths))
    raw_files = {photo_id[:-3] + suffix: photo_id for photo_id in ids[::3] for suffix in ("CR2", "dng")}
    names = build_table(ids, np.arange(len(ids), dtype=np.uint64), raw_files).write_shards(tmp_path)
    table = PhotoTable.join_shards([read_shard(tmp_path / name) for name in names])
    expected_ids = sorted(ids, key=PurePosixPath)
    assert len(names) > 5 and table.ids.list_texts() == expected_ids
    assert [table.hash_values[table.find_id(photo_id)] for photo_id in ids] == list(range(len(ids)))
    assert {raw_id: expected_ids[table.find_raw_id(raw_id)] for raw_id in raw_files} == raw_files
    assert {table.find_id(photo_id) for photo_id in ["", "a", "\U0010ffff", *raw_files]} == {None}
    assert {table.find_raw_id(photo_id[:-3] + "nef") for photo_id in ids} == {None}
    directories, lengths = table.directory_runs
    assert np.repeat(directories, lengths).tolist() == [path.rpartition("/")[0] for path in expected_ids]
    assert set(table.capture_times.tolist()) == {datetime(1970, 1, 1)}


def test_inserting_first_photo_changes_one_shard(tmp_path):
    ids = [f"album {number // 700}/{number}.jpg" for number in range(100_000)]
    hash_values = np.random.default_rng(0).integers(0, 2**64, len(ids), np.uint64)
    before = build_table(ids[1:], hash_values[1:]).write_shards(tmp_path)
    after = build_table(ids, hash_values).write_shards(tmp_path)
    assert len(before) > 2 and before[0] != after[0] and before[1:] == after[1:]
