"""Time the planning of `results/index` for generated collections of empty files, as a dry run.

Planning lists the files and reads none, so their content does not matter.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import measure_command, print_measurement
from sg_retrieval.core import store

PHOTOS_PER_DIRECTORY = 1000


def write_empty_photos(directory: Path, photo_count: int) -> None:
    for start in range(0, photo_count, PHOTOS_PER_DIRECTORY):
        (album := directory / f"album {start // PHOTOS_PER_DIRECTORY:04}").mkdir(parents=True)
        for number in range(start, min(photo_count, start + PHOTOS_PER_DIRECTORY)):
            os.mknod(f"{album}/IMG_{number:07}.jpg")


def simulate_batches(directory: Path) -> None:
    """Write what the planned jobs would: their receipts, and an (empty) file for each photo."""
    for request in directory.glob("work/index_features/*/batches/*.json"):
        file_keys = [key for _, key in json.loads(request.read_bytes())["items"]]
        for key in file_keys:
            os.makedirs(subdirectory := f"{request.parents[1]}/{key[:2]}", exist_ok=True)  # noqa: PTH103
            os.mknod(f"{subdirectory}/{key}.h5")
        receipt = {"format_version": store.FORMAT_VERSION, "results": [[key, key] for key in file_keys]}
        request.with_suffix(".done").write_text(json.dumps(receipt))


def measure_planning(directory: Path, label: str) -> None:
    pattern = "work/index_features/*/batches/*.json"
    earlier_requests = set(directory.glob(pattern))
    command = [sys.executable, "-m", "sg_retrieval", "run", "results/index", "--dry-run"]
    options = [f"--directory={directory}", "--config", "photos=photos"]
    cost = measure_command([*command, *options])
    batch_count = len(set(directory.glob(pattern)) - earlier_requests)
    print_measurement(label, f"{cost}, {batch_count:,} batches")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.planning", description=__doc__)
    parser.add_argument("--photos", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--directory", type=Path, help="where to create temporary files, two for each photo")
    arguments = parser.parse_args()
    for photo_count in arguments.photos:
        with tempfile.TemporaryDirectory(dir=arguments.directory) as name:
            write_empty_photos((directory := Path(name)) / "photos", photo_count)
            measure_planning(directory, f"{photo_count:,} new photos")
            simulate_batches(directory)
            write_empty_photos(directory / "photos/added", 1)
            measure_planning(directory, f"{photo_count:,} cached photos and one new photo")


if __name__ == "__main__":
    main()
