"""Time searches of a large index, such as one from benchmarks/search_generated.py, on Linux.

Each measurement is made twice: after the index is dropped from the page cache, and with what it read cached.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import measure_command, print_durations, print_measurement, time_calls
from benchmarks.search_queries import DEVELOPMENT_QUERIES, HELD_OUT_QUERIES
from sg_retrieval import Index


def drop_cached_pages(directory: Path) -> None:
    for path in directory.rglob("*.h5"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_warm_searches(directory: Path) -> None:
    """Run this in a new process, to which every text is new."""
    index = Index(directory)
    for text in ("a red kite on the left", "a boy surfing at sunset"):
        index.search(text)
    durations, start = [], time.process_time()
    for kind, texts in HELD_OUT_QUERIES.items():
        durations += list(time_calls(index.search, texts))
        print_durations(f"  {kind}", np.array(durations[-len(texts) :]))
    print_durations("  all kinds", np.array(durations))
    print_measurement("  mean CPU time", f"{1000 * (time.process_time() - start) / len(durations):.0f} ms")
    for position, (name, value) in enumerate(
        {"after": "2012", "subdirectory": index.directories[0].partition("/")[0]}.items()
    ):
        texts = [texts[position] for texts in DEVELOPMENT_QUERIES.values()]
        print_durations(f"  with {name}", time_calls(partial(index.search, **{name: value}), texts))
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print_measurement("  peak memory", f"{peak_bytes / 1e9:.1f} GB")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.search_scale", description=__doc__)
    parser.add_argument("index", type=Path)
    directory = parser.parse_args().index
    info = Index(directory).get_info()
    print_measurement(f"{info['photos']:,} photos", f"{info['bytes'] / info['photos'] / 1000:.1f} KB each")
    command = [sys.executable, "-m", "sg_retrieval", "search", "man on a white boat", f"--index={directory}"]
    measure_command(command)  # It compiles the kernels, and computes any missing sketches.
    drop_cached_pages(directory)
    for label in ("from the disk", "cached", "cached"):
        print_measurement(f"Command, {label}", measure_command(command))
    drop_cached_pages(directory)
    for label in ("from the disk", "cached"):
        print(f"New text, {label}", flush=True)
        process = multiprocessing.get_context("spawn").Process(target=time_warm_searches, args=(directory,))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
