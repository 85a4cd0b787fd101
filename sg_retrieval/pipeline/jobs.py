"""Running one job of the workflow, and logging its cost or its traceback."""

import errno
import importlib
import json
import logging
import os
import resource
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from sg_retrieval.core import store
from sg_retrieval.core.errors import EscapingFormatter, InputError, escape_control_characters
from sg_retrieval.core.hashing import compute_digest
from sg_retrieval.core.photo_files import compute_content_hash

PATH_LIST_SUFFIX = ".paths"


@dataclass(frozen=True, slots=True)
class StageCall:
    """A stage's function, with the arguments that its declaration supplies."""

    stage_name: str
    function: Callable[..., None]
    arguments: Mapping[str, Any]


def limit_library_threads() -> None:
    """Limit BLAS and OpenMP, loaded or not yet, to one thread, since jobs run in parallel."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    threadpool_limits(1)


class _ForwardingHandler(logging.Handler):
    def __init__(self, target: logging.Logger) -> None:
        super().__init__()
        self._target = target

    def emit(self, record: logging.LogRecord) -> None:
        self._target.log(record.levelno, self.format(record))


@cache
def configure_logging(target: logging.Logger | None = None) -> None:
    """Send this package's warnings to `target`, or else to standard error.

    Control characters are escaped, since warnings quote file names.
    """
    handler = _ForwardingHandler(target) if target else logging.StreamHandler()
    handler.setFormatter(EscapingFormatter("Warning: %(message)s"))
    logging.getLogger("sg_retrieval").addHandler(handler)


@cache
def serialize_imports() -> None:
    """Let one thread import at a time.

    Stage functions import large libraries on first use. With Python's per-module locks, two threads that
    enter one import cycle at different modules receive partially initialized modules.
    """
    bootstrap: Any = importlib.import_module("importlib._bootstrap")
    find_and_load, lock = bootstrap._find_and_load, threading.RLock()

    def load_module(*arguments: Any, **options: Any) -> Any:
        with lock:
            return find_and_load(*arguments, **options)

    bootstrap._find_and_load = load_module


def _get_peak_megabytes() -> float:
    if sys.platform == "linux":
        # Here `ru_maxrss` starts at the parent's peak, so a small job would report that of Snakemake.
        return int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0]) / 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def _format_failure(error: Exception, stage_name: str, photo: object, log_path: Path) -> str:
    cause = str(error) if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {error}"
    subject = f" on photo {escape_control_characters(str(photo))}" if photo else ""
    return f"Stage {stage_name} failed{subject}: {cause}\nThe traceback is in {log_path.absolute()}"


@contextmanager
def report_failure(stage_name: str, photo: object, log_path: Path) -> Iterator[None]:
    """Turn any exception into an InputError, and write its traceback to `log_path`."""
    try:
        yield
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise InputError(
                f"Cannot write to {Path.cwd()}: the disk is full. Free some space, and run the same command."
            ) from None
        log_path.write_text(traceback.format_exc(), encoding="utf-8", errors="backslashreplace")
        raise InputError(_format_failure(error, stage_name, photo, log_path)) from None


@contextmanager
def measure_cost(
    stage_name: str, get_cpu_time: Callable[[], float] = time.thread_time
) -> Iterator[dict[str, Any]]:
    """Yield a dictionary that holds the block's time and memory once it has ended."""
    cost: dict[str, Any] = {"job": stage_name, "process": os.getpid(), "python": sys.executable}
    start_time, start_cpu_time = time.perf_counter(), get_cpu_time()
    yield cost
    cost["seconds"] = time.perf_counter() - start_time
    cost["cpu_seconds"] = get_cpu_time() - start_cpu_time
    cost["process_peak_mb"] = _get_peak_megabytes()


def write_path_list(directory: str, paths: Sequence[str]) -> str:
    """Return a file that lists `paths`. `run_job` passes them in place of an input that starts with it."""
    if not (path := Path(directory, "lists", compute_digest(paths) + PATH_LIST_SUFFIX)).exists():
        store.write_text(path, json.dumps({"format_version": store.FORMAT_VERSION, "paths": paths}))
    return str(path)


def _expand_path_list(files: Any) -> Any:
    is_path_list = isinstance(files, list) and files and files[0].endswith(PATH_LIST_SUFFIX)
    return json.loads(Path(files[0]).read_bytes())["paths"] if is_path_list else files


def run_job(
    call: StageCall,
    inputs: Mapping[str, Any],
    params: Mapping[str, Any],
    outputs: Mapping[str, Any],
    log_path: Path,
    get_cpu_time: Callable[[], float] = time.thread_time,
) -> None:
    """Call `call.function` with the rule's named inputs, params and outputs. Any failure is an InputError."""
    with report_failure(call.stage_name, None, log_path):
        input_paths = {name: _expand_path_list(files) for name, files in inputs.items()}
        arguments = {**call.arguments, **input_paths, **dict(params.items()), **dict(outputs.items())}
        arguments.pop("call", None)
        with measure_cost(call.stage_name, get_cpu_time) as cost:
            call.function(**arguments)
        log_path.write_text(json.dumps(cost), encoding="utf-8")


def run_photo(
    call: StageCall, arguments: Mapping[str, Any], content_hash: str, cost_path: Path, log_path: Path
) -> None:
    """Process `arguments["photo"]`, which had `content_hash` when planned. `log_path` is the batch's log."""
    with report_failure(call.stage_name, arguments["photo"], log_path):
        with measure_cost(call.stage_name) as cost:
            # The output is named by the content hash, so it must not be computed from other content.
            if compute_content_hash(Path(arguments["photo"])) != content_hash:
                raise InputError("It changed while the workflow ran. Run it again.")
            call.function(**call.arguments, **arguments)
        store.write_text(cost_path, json.dumps(cost))


def run_script(job: Any) -> None:
    """Run the job of a `script:` rule. `job` is the script's `snakemake` object."""
    # Snakemake offers the job's threads to BLAS, whose sums would then depend on the core count.
    limit_library_threads()
    try:
        run_job(job.params.call, job.input, job.params, job.output, Path(job.log[0]), time.process_time)
    except InputError as error:
        raise SystemExit(f"Error: {error}") from None
