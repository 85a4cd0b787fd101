"""Measure `sg-retrieval index` on generated indexes, for a run without changes and one that adds 5 photos.

It works on a hard-linked copy of each index, with an empty file for each photo. The added photos are random
images, which the real networks describe. Bytes are those of all read and write calls, as Linux counts them,
so they include Python's imports, but no file that is mapped into memory.
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import measure_command, print_measurement
from sg_retrieval.core.photo_files import compute_file_keys
from sg_retrieval.search.manifest import LOCK_FILE, PACK_FILE, lock_index, read_manifest, write_manifest
from sg_retrieval.search.photo_table import PhotoTable, parse_hashes

ADDED_COUNT = 5


def count_transferred_bytes() -> np.ndarray:
    """Return the bytes that this process and its finished descendants have read and written."""
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return np.array([int(counters["rchar"]), int(counters["wchar"])])


def print_cost(label: str, command: Sequence[object]) -> None:
    start = count_transferred_bytes()
    cost = measure_command(command)
    read_mb, written_mb = (count_transferred_bytes() - start) / 1e6
    print_measurement(label, f"{cost}, read {read_mb:,.0f} MB, wrote {written_mb:,.2f} MB; ")


def copy_index(source: Path, index_directory: Path, photo_directory: Path) -> list[str]:
    """Copy `source` as if it had been built from empty files in `photo_directory`, and return their ids."""
    shutil.copytree(source, index_directory, copy_function=os.link, ignore=shutil.ignore_patterns(LOCK_FILE))
    manifest = read_manifest(index_directory)
    ids = manifest.photos.ids.list_texts()
    for name in set(manifest.photos.directory_runs[0]):
        (photo_directory / name).mkdir(parents=True, exist_ok=True)
    for photo_id in ids:
        os.mknod(f"{photo_directory}/{photo_id}")
    file_keys = parse_hashes(compute_file_keys(photo_directory, ids))
    photos = PhotoTable.build(ids, manifest.photos.hash_values, manifest.photos.capture_times, file_keys)
    with lock_index(index_directory):
        manifest = replace(manifest, photo_directory=str(photo_directory), photos=photos)
        write_manifest(index_directory, manifest, index_directory / PACK_FILE)
    return ids


def measure_updates(source: Path, directory: Path) -> None:
    index_directory, photo_directory = directory / "index", directory / "photos"
    ids, rng = copy_index(source, index_directory, photo_directory), np.random.default_rng(0)
    command = [sys.executable, "-m", "sg_retrieval", "index", photo_directory, "--index", index_directory]
    print_cost(f"{len(ids):,} photos, no change", command)
    # Spread over the collection, so that each is in another shard of the manifest.
    for photo_id in ids[:: len(ids) // ADDED_COUNT][:ADDED_COUNT]:
        image = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize((1600, 1200))
        image.save(photo_directory / f"{photo_id}.added.jpg")
    print_cost(f"{len(ids):,} photos, {ADDED_COUNT} added", command)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.search_update", description=__doc__)
    parser.add_argument("indexes", type=Path, nargs="+", help="from benchmarks.search_generated")
    for source in parser.parse_args().indexes:
        with tempfile.TemporaryDirectory(dir=source.resolve().parent) as name:
            measure_updates(source, Path(name))


if __name__ == "__main__":
    main()
