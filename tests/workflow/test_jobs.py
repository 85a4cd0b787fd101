import json
import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from snakemake.iocontainers import Params
from threadpoolctl import threadpool_info, threadpool_limits

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.photo_files import compute_content_hash
from sg_retrieval.pipeline import jobs


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """Run a function as a script job that has two threads, and return its log."""

    def run(function, **params):
        monkeypatch.setattr(os, "environ", dict(os.environ))
        params = Params(fromdict={"call": jobs.StageCall("example", function, {}), **params})
        with threadpool_limits(2):
            jobs.run_script(SimpleNamespace(input={}, params=params, output={}, log=[tmp_path / "job.log"]))
        return json.loads((tmp_path / "job.log").read_bytes())

    return run


def test_run_script_counts_cpu_time_of_started_threads(run_script):
    def consume_cpu():
        while time.thread_time() < 0.1:
            pass

    def run_worker():
        (worker := threading.Thread(target=consume_cpu)).start()
        worker.join()

    assert run_script(run_worker)["cpu_seconds"] >= 0.1


def test_run_script_limits_libraries_to_one_thread(run_script):
    thread_counts = set()
    run_script(lambda: thread_counts.update(library["num_threads"] for library in threadpool_info()))
    assert thread_counts == {1}


def test_run_photo_refuses_photo_that_changed_after_planning(tmp_path):
    (photo := tmp_path / "a.jpg").write_bytes(b"first")
    call = jobs.StageCall("example", lambda photo: None, {})
    arguments = call, {"photo": photo}, compute_content_hash(photo), tmp_path / "cost", tmp_path / "log"
    jobs.run_photo(*arguments)
    assert json.loads((tmp_path / "cost").read_bytes())["job"] == "example"
    photo.write_bytes(b"second")
    with pytest.raises(InputError, match=r"a\.jpg: It changed while the workflow ran"):
        jobs.run_photo(*arguments)


IMPORT_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
from sg_retrieval.pipeline.jobs import serialize_imports

serialize_imports()
with ThreadPoolExecutor(2) as pool:
    list(pool.map(__import__, ["package.first", "package.second"]))
"""


def test_serialize_imports_prevents_overlapping_imports(tmp_path):
    (package := tmp_path / "package").mkdir()
    (package / "__init__.py").touch()
    for name in ("first", "second"):
        (package / f"{name}.py").write_text(
            "import os, time\nos.write(1, b'(')\ntime.sleep(0.1)\nos.write(1, b')')"
        )
    command = [sys.executable, "-c", IMPORT_SCRIPT]
    assert subprocess.check_output(command, cwd=tmp_path) == b"()()"


LOGGING_SCRIPT = """
import logging
from sg_retrieval.pipeline.jobs import configure_logging

configure_logging()
configure_logging()
logging.getLogger("sg_retrieval.core").warning("%s: skipped", "a\\x1b[2J.jpg")
"""


def test_configure_logging_prints_warning_once_and_escaped():
    output = subprocess.check_output([sys.executable, "-c", LOGGING_SCRIPT], stderr=subprocess.STDOUT)
    assert output == rb"Warning: a\x1b[2J.jpg: skipped" + b"\n"


def test_measure_cost_reports_peak_of_own_process_and_not_of_parent():
    parent_buffer = b"x" * 400_000_000
    source = """
from sg_retrieval.pipeline.jobs import measure_cost
with measure_cost("stage") as cost:
    len(b"x" * 150_000_000)
print(cost["process_peak_mb"])
"""
    assert 150 < float(subprocess.check_output([sys.executable, "-c", source])) < len(parent_buffer) / 1e6
