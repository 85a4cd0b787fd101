"""Runs that are killed or run out of disk space, and resume as the docs say."""

import os
import random
import re
import shutil
import signal
import subprocess

import h5py
import numpy as np
import pytest

from sg_retrieval.core import store
from sg_retrieval.datasets.demo import write_demo
from tests.workflows import Workflow

pytestmark = pytest.mark.system

KILL_COUNT = 8


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    workflow = Workflow(tmp_path_factory.mktemp("reference_run"))
    write_demo(workflow.directory / "data", photos=60)
    workflow.run()
    return workflow


def copy_dataset(reference_run, directory):
    shutil.copytree(reference_run.directory / "data", directory / "data")
    return Workflow(directory)


def assert_files_are_complete(workflow):
    for path in workflow.directory.glob("*/**/[!.]*.h5"):
        with h5py.File(path) as file:
            assert file.attrs["format_version"] == store.FORMAT_VERSION
            store.read_node(file)


def assert_resumes(workflow, reference_run):
    workflow.run("--unlock")
    workflow.run()
    np.testing.assert_array_equal(workflow.read_scores(), reference_run.read_scores())
    assert workflow.read_table().equals(reference_run.read_table())


def interrupt_run(workflow, signal_number, fraction):
    """Send a signal once `fraction` of the remaining jobs have finished, and return the exit status."""
    with workflow.start_process("results/table1.csv", "--quiet=host") as run:
        for line in run.stdout:
            progress = re.match(r"(\d+) of (\d+) steps", line)
            if progress and int(progress[1]) >= fraction * int(progress[2]):
                os.killpg(run.pid, signal_number)
                break
        run.communicate()
    return run.returncode


def test_killed_runs_resume_to_same_results(reference_run, tmp_path):
    workflow, rng = copy_dataset(reference_run, tmp_path), random.Random(0)
    assert interrupt_run(workflow, signal.SIGINT, 0.05) > 0
    for _ in range(KILL_COUNT):
        assert interrupt_run(workflow, signal.SIGKILL, rng.uniform(0, 0.3)) == -signal.SIGKILL
        assert_files_are_complete(workflow)
        workflow.run("--unlock")
    assert_resumes(workflow, reference_run)


def test_run_resumes_after_full_disk(reference_run, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", tmp_path], check=True)
    try:
        workflow = copy_dataset(reference_run, tmp_path)
        process = workflow.run_process()
        assert process.returncode > 0
        assert "the disk is full" in process.stdout or "No space left" in process.stdout
        assert_files_are_complete(workflow)
        subprocess.run(["mount", "-o", "remount,size=1g", tmp_path], check=True)
        assert_resumes(workflow, reference_run)
    finally:
        subprocess.run(["umount", tmp_path], check=True)
