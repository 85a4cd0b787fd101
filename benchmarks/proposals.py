"""GOP's time on one core and its coverage of annotated objects, beside selective search."""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from uv import find_uv_bin

from benchmarks.measure import print_measurement
from sg_retrieval.commands.run import WORKFLOW
from sg_retrieval.config.load import load_settings
from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes, compute_iou_matrix
from sg_retrieval.datasets.load import load_dataset
from sg_retrieval.datasets.records import AnnotatedPhoto
from sg_retrieval.features.proposals.gop import WORKING_PIXELS, propose_boxes

SETTINGS = load_settings(WORKFLOW / "config", {}).proposals


def time_gop(photos: list[AnnotatedPhoto], output: str) -> Iterator[tuple[float, Boxes]]:
    propose_boxes(photos[0].path, SETTINGS, output)
    for photo in photos:
        start = time.process_time()
        propose_boxes(photo.path, SETTINGS, output)
        yield time.process_time() - start, store.read_hdf5(output, "proposals")["boxes"]


def time_selective_search(photos: list[AnnotatedPhoto]) -> Iterator[tuple[float, Boxes]]:
    script = [
        find_uv_bin(),
        "--system-certs",
        "run",
        "--quiet",
        Path(__file__).with_name("selective_search.py"),
    ]
    arguments = [str(WORKING_PIXELS), str(SETTINGS.max_boxes), *(photo.path for photo in photos)]
    for elapsed, boxes in map(json.loads, subprocess.check_output([*script, *arguments]).splitlines()):
        yield elapsed, np.array(boxes)


def print_coverage(name: str, photos: list[AnnotatedPhoto], results: Iterable[tuple[float, Boxes]]) -> None:
    elapsed, proposals = zip(*results, strict=True)
    overlaps = np.concatenate(
        [
            compute_iou_matrix(photo.boxes, boxes * np.tile([photo.width, photo.height], 2)).max(axis=1)
            for photo, boxes in zip(photos, proposals, strict=True)
        ]
    )
    figures = f"{np.mean(elapsed):.3f} s a photo, {np.mean(overlaps >= 0.5):.1%} covered at IoU 0.5"
    print_measurement(f"{name}, {len(photos)} photos", figures)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.proposals", description=__doc__)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--photos", type=int, default=50)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        all_photos = load_dataset(arguments.dataset, Path(work_directory)).photos
        photos = [
            all_photos[index]
            for index in np.random.default_rng(0).permutation(len(all_photos))[: arguments.photos]
        ]
        print_coverage("GOP", photos, time_gop(photos, f"{work_directory}/boxes.h5"))
        print_coverage("Selective search", photos, time_selective_search(photos))


if __name__ == "__main__":
    main()
