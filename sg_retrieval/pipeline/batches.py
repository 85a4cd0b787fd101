"""Jobs that process a batch of photos, whose files are still cached one by one.

Snakemake deletes a job's outputs before it starts and when it fails, so a photo's file is no output. While
the DAG is planned, the missing files are divided into batches. Each batch has a request, which lists its
items, and its job's only output is a receipt. A job that reads the files depends on the receipts.
"""

import json
import math
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from sg_retrieval.core import store
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import compute_digest
from sg_retrieval.pipeline import jobs
from sg_retrieval.pipeline.dataset import WORK
from sg_retrieval.pipeline.plan import KeyedStage, Stage

MIN_JOBS_PER_CORE = 8
"""Local batches stay small enough for this, so that the last jobs leave the other cores idle only briefly."""
LOCAL_BATCH_SIZE = 25
CLUSTER_BATCH_SIZE = 250
MAX_BATCH_COUNT = 1000
"""Batches grow beyond the two sizes above to stay within this count for each stage."""
CLUSTER_THREADS = 4
RECEIPT_SUFFIX = ".done"

_is_interrupted = threading.Event()


def _get_subdirectory(stage: Stage) -> str:
    return "/{network}" if "{network}" in stage.outputs["output"] else ""


def get_receipt_pattern(stage: Stage) -> str:
    directory = f"{WORK}/{stage.name}/{{{stage.name},[0-9a-f]+}}{_get_subdirectory(stage)}"
    return f"{directory}/batches/{{batch}}{RECEIPT_SUFFIX}"


def get_receipt_path(keyed: KeyedStage, wildcards: Mapping[str, str]) -> str:
    return f"{keyed.directory}{_get_subdirectory(keyed.stage)}/batches/{{batch}}{RECEIPT_SUFFIX}".format(
        **wildcards
    )


def get_log_pattern(stage: Stage) -> str:
    return f"logs/batches/{stage.name}/{{{stage.name}}}{_get_subdirectory(stage)}/{{batch}}.log"


def compute_batch_size(photo_count: float, local_core_count: int | None) -> int:
    """Return the photos per job if a stage has `photo_count` to process. On a cluster, the cores are None."""
    size = CLUSTER_BATCH_SIZE
    if local_core_count:
        size = min(LOCAL_BATCH_SIZE, math.ceil(photo_count / (MIN_JOBS_PER_CORE * local_core_count)))
    return max(1, size, math.ceil(photo_count / MAX_BATCH_COUNT))


def split_evenly[T](items: Sequence[T], max_size: int) -> list[Sequence[T]]:
    count = math.ceil(len(items) / max_size)
    return [items[len(items) * index // count : len(items) * (index + 1) // count] for index in range(count)]


def write_request(directory: str, items: Sequence[Any], is_forced: bool = False) -> str:
    """Return the receipt's path for a batch of JSON `items`. A forced job replaces cached files."""
    request = {"format_version": store.FORMAT_VERSION, "is_forced": is_forced, "items": items}
    receipt = Path(directory, "batches", compute_digest(request) + RECEIPT_SUFFIX)
    if not (path := receipt.with_suffix(".json")).exists():
        store.write_text(path, json.dumps(request))
    if not is_forced:
        # The files are missing, so an existing receipt dates from before they were deleted.
        receipt.unlink(missing_ok=True)
    return str(receipt)


def read_request(receipt: str) -> tuple[list[Any], bool]:
    """Return the `items` and `is_forced` that `write_request` was given."""
    request = json.loads(Path(receipt).with_suffix(".json").read_bytes())
    return request["items"], request["is_forced"]


def read_receipts(directory: str) -> Iterator[Any]:
    """Yield what `process_item` returned for the items of each finished batch, except None."""
    for path in Path(directory, "batches").glob(f"*{RECEIPT_SUFFIX}"):
        # `snakemake --touch` leaves an empty file.
        with suppress(json.JSONDecodeError):
            yield from json.loads(path.read_bytes())["results"]


@dataclass
class BatchPlanner:
    """Assigns each missing per-photo file to one batch, however many jobs of the DAG read it."""

    stage_names: Collection[str]
    """The stages that write one file for each photo."""
    is_forced: Callable[[str], bool]
    """Whether to recompute the existing files of a directory `work/<stage>/<key>`."""
    _receipts: dict[str, str | None] = field(default_factory=dict)
    """By the path of each file seen so far. None if the file exists."""

    def is_photo_file(self, path: str) -> bool:
        parts = path.split("/", 2)
        return len(parts) == 3 and parts[0] == WORK and parts[1] in self.stage_names

    def request_files(self, paths: Sequence[str], get_batch_size: Callable[[float], int]) -> list[str]:
        """Return the receipts of the batches that write the missing per-photo files `paths`.

        `get_batch_size` receives the missing fraction of those `paths` that no earlier call has seen.
        """
        new_paths: dict[str, list[str]] = defaultdict(list)
        for path in dict.fromkeys(paths):
            if path not in self._receipts:
                new_paths[path.rpartition("/")[0]].append(path)
                self._receipts[path] = None
        for directory, candidates in new_paths.items():
            is_forced = self.is_forced("/".join(directory.split("/")[:3]))
            missing = [path for path in candidates if is_forced or not os.path.exists(path)]  # noqa: PTH110
            for batch in split_evenly(missing, get_batch_size(len(missing) / len(candidates))):
                self._receipts |= dict.fromkeys(batch, write_request(directory, batch, is_forced))
        return list(dict.fromkeys(receipt for path in paths if (receipt := self._receipts[path])))


@cache
def stop_batches_on_interrupt() -> None:
    """After Ctrl-C, Snakemake waits for its threads. Let their batches end after the current photo."""

    def handle_interrupt(*arguments: Any) -> None:
        _is_interrupted.set()
        signal.default_int_handler(*arguments)

    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, handle_interrupt)


def run_batch(
    stage_name: str, process_item: Callable[[Any, bool], Any], receipt: str, log_path: Path, threads: int
) -> None:
    """Call `process_item(item, is_forced)` for each requested item, and write the receipt."""
    items, is_forced = read_request(receipt)
    cpu_seconds = []

    def run_item(item: Any) -> Any:
        if _is_interrupted.is_set():
            raise InputError(f"Stage {stage_name} was interrupted. Its finished photos are kept.")
        with jobs.measure_cost(stage_name) as item_cost:
            result = process_item(item, is_forced)
        cpu_seconds.append(item_cost["cpu_seconds"])
        return result

    with jobs.measure_cost(stage_name) as cost, ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(run_item, items, buffersize=2 * threads))
    with jobs.report_failure(stage_name, None, log_path):
        cost |= {"cpu_seconds": sum(cpu_seconds), "photos": len(items)}
        log_path.write_text(json.dumps(cost), encoding="utf-8")
        store.write_text(
            receipt,
            json.dumps({"format_version": store.FORMAT_VERSION, "results": list(filter(None, results))}),
        )
