"""Measure the workflow's last job, which gathers one file for each photo into an index.

The files repeat the rows of a real index under new hashes, and every photo is one small JPEG file.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.search_update import ADDED_COUNT, print_cost
from sg_retrieval.core import store
from sg_retrieval.search.assembly import ROW_KIND, assemble_index
from sg_retrieval.search.manifest import read_manifest
from sg_retrieval.search.model import DEFAULT_PACK, Model
from sg_retrieval.search.photo_table import format_hash
from sg_retrieval.search.segments import Segment, list_segment_files

DISTINCT_ROW_COUNT = 200
LAUNCHER = "import sys; from benchmarks.search_assembly import gather_rows; gather_rows(*sys.argv[1:])"


def write_inputs(source: Path, directory: Path, photo_count: int) -> None:
    model = Model(DEFAULT_PACK)
    segment = Segment(max(list_segment_files(source), key=lambda path: path.stat().st_size), model)
    records = segment.read_records(np.resize(segment.all_rows, DISTINCT_ROW_COUNT))
    for number, record in enumerate(records[:, None]):
        path = directory / "rows" / f"{number}.h5"
        store.write_hdf5(path, ROW_KIND, record=record, selection_digest=model.selection_digest.decode())
    Image.new("RGB", (160, 120)).save(directory / "photo.jpg")
    (directory / "photos").mkdir()
    for number in range(photo_count):
        (directory / "photos" / f"{number}.jpg").symlink_to(directory / "photo.jpg")


def gather_rows(source: str, directory: str, photo_count: str) -> None:
    hash_values = np.random.default_rng(0).integers(0, 2**64, int(photo_count), np.uint64)
    hashes = list(map(format_hash, hash_values))
    assemble_index(
        Path(directory, "index"),
        Path(directory, "photos"),
        {f"{number}.jpg": key for number, key in enumerate(hashes)},
        {key: f"{directory}/rows/{number % DISTINCT_ROW_COUNT}.h5" for number, key in enumerate(hashes)},
        DEFAULT_PACK,
        list(map(Path, read_manifest(Path(source)).networks)),
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.search_assembly", description=__doc__)
    parser.add_argument("source", type=Path, help="an index with the built-in pack")
    parser.add_argument("--photos", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--directory", type=Path, help="where to create temporary files, 28 KB a photo")
    arguments = parser.parse_args()
    for photo_count in arguments.photos:
        with tempfile.TemporaryDirectory(dir=arguments.directory) as name:
            write_inputs(arguments.source, directory := Path(name).resolve(), photo_count + ADDED_COUNT)
            command = [sys.executable, "-c", LAUNCHER, arguments.source, directory]
            print_cost(f"{photo_count:,} new photos", [*command, photo_count])
            print_cost(f"{photo_count:,} photos, {ADDED_COUNT} added", [*command, photo_count + ADDED_COUNT])


if __name__ == "__main__":
    main()
