"""Timing commands and calls, and printing the measurements."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

# A process starts with its parent's peak memory, so a small launcher process starts the command.
LAUNCHER = """
import resource, subprocess, sys, time
start, code = time.perf_counter(), subprocess.call(sys.argv[1:], stdout=sys.stderr)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
sys.exit(code)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float
    """The peak memory of the largest single process."""

    def __str__(self) -> str:
        return f"{self.seconds:,.2f} s, CPU {self.cpu_seconds:,.1f} s, {self.peak_mb:,.0f} MB"


def measure_command(command: Sequence[object]) -> Cost:
    process = subprocess.run(
        [sys.executable, "-c", LAUNCHER, *map(str, command)], capture_output=True, text=True
    )
    if process.returncode:
        raise SystemExit(process.stderr[-3000:])
    return Cost(*map(float, process.stdout.split()))


def time_calls[T](function: Callable[[T], object], arguments: Iterable[T]) -> np.ndarray:
    durations = []
    for argument in arguments:
        start = time.perf_counter()
        function(argument)
        durations.append(time.perf_counter() - start)
    return np.array(durations)


def print_measurement(label: str, value: object) -> None:
    """The load average shows whether other work shared the cores."""
    print(f"{label:<56}{value!s:<52}load {os.getloadavg()[0]:.1f}", flush=True)


def print_durations(label: str, durations: np.ndarray) -> None:
    print_measurement(
        label, f"median {1000 * np.median(durations):,.0f} ms, slowest {1000 * durations.max():,.0f} ms"
    )


def print_comparison(label: str, own_seconds: float, peer_seconds: float) -> None:
    print_measurement(
        label, f"{own_seconds:.3g} s; peer {peer_seconds:.3g} s; {peer_seconds / own_seconds:.1f} times"
    )
