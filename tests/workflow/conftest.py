import json
import shutil

import pytest
from filelock import FileLock
from xdist import is_xdist_worker

from sg_retrieval.datasets.demo import write_demo
from tests.workflows import Workflow


@pytest.fixture(scope="session")
def completed_workflow(request, tmp_path_factory):
    """One run for all xdist workers, whose temporary directories have a common parent."""
    directory = tmp_path_factory.getbasetemp()
    if is_xdist_worker(request):
        directory = directory.parent
    workflow, job_counts_path = Workflow(directory / "completed"), directory / "job_counts.json"
    with FileLock(directory / "completed.lock"):
        if not job_counts_path.exists():
            write_demo(workflow.directory / "data", photos=60)
            job_counts_path.write_text(json.dumps(workflow.run()))
    workflow.first_job_counts = json.loads(job_counts_path.read_text())
    return workflow


@pytest.fixture
def workflow(completed_workflow, tmp_path):
    """A copy of the completed run, which a test may modify."""
    return Workflow(shutil.copytree(completed_workflow.directory, tmp_path / "run"))


@pytest.fixture
def empty_workflow(tmp_path):
    return Workflow(tmp_path)
