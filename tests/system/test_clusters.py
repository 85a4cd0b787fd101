"""The workflow on a one-node SLURM cluster, in a conda environment, and on other numbers of cores."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

from sg_retrieval import Index
from sg_retrieval.datasets.demo import write_demo
from tests.workflows import ROOT, Workflow

pytestmark = pytest.mark.system

DEMO = {"dataset": "demo"}
SHORT_WAIT_OPTIONS = ["--seconds-between-status-checks=2", "--latency-wait=2"]
SLURM_OPTIONS = [
    "--profile=profiles/slurm",
    "--slurm-status-command=squeue",
    "--slurm-init-seconds-before-status-checks=2",
    *SHORT_WAIT_OPTIONS,
]


@pytest.fixture(scope="module")
def local_run(tmp_path_factory):
    workflow = Workflow(tmp_path_factory.mktemp("local_run"), DEMO)
    workflow.run(cores=8)
    return workflow


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("slurm")
    monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
    monkeypatch.setenv("PATH", str(directory / "bin"), prepend=os.pathsep)
    subprocess.run([ROOT / "scripts/local-slurm", "start", directory], check=True)
    yield
    subprocess.run([ROOT / "scripts/local-slurm", "stop", directory], check=True)


def list_job_ids(states):
    return subprocess.check_output(["squeue", "-h", "-o", "%i", "-t", states], text=True).split()


def assert_same_results(workflow, other):
    np.testing.assert_array_equal(workflow.read_scores(), other.read_scores())
    assert workflow.read_table().equals(other.read_table())


@pytest.mark.parametrize("cores", [1, 8])
def test_core_count_does_not_change_table(local_run, tmp_path, cores):
    (workflow := Workflow(tmp_path, DEMO)).run(cores=cores)
    assert_same_results(workflow, local_run)


def test_slurm_gives_same_table_and_loads_model_once_per_batch(slurm, tmp_path):
    local_workflow, workflow = Workflow(tmp_path / "local"), Workflow(tmp_path / "cluster")
    write_demo(local_workflow.directory / "data", photos=10, train_photos=30)
    shutil.copytree(local_workflow.directory, workflow.directory)
    local_workflow.run()
    job_counts = workflow.run("results/table1.csv", *SLURM_OPTIONS, cores=4)
    assert_same_results(workflow, local_workflow)
    # One batch each for the training, validation and test photos.
    assert job_counts["extract_features"] == 3
    assert len({job["process"] for job in workflow.read_job_costs("features")}) == 3
    # Seven batches, the groups of labels and of relationships, and six rules for the one fold.
    assert len(list_job_ids("all")) == 7 + 2 + 6


def test_slurm_indexes_batches_and_then_only_added_photo(slurm, tmp_path):
    """The 501 files have three distinct contents, so the networks have little to do."""
    write_demo(tmp_path / "demo", photos=4, train_photos=4)
    *sources, added_source = sorted(tmp_path.glob("demo/photos/*.jpg"))[:4]
    (photos := tmp_path / "photos").mkdir()
    for number in range(501):
        shutil.copy(sources[number // 167], photos / f"{number:03}.jpg")
    workflow = Workflow(tmp_path, {"photos": "photos"})
    assert workflow.run("results/index", *SLURM_OPTIONS, cores=4)["extract_index_features"] == 3
    assert len(list_job_ids("all")) == 3 + 1

    shutil.copy(added_source, photos / "added.jpg")
    workflow.run("results/index", *SLURM_OPTIONS, cores=4)
    batch_sizes = [job["photos"] for job in workflow.read_job_costs("batches/index_features")]
    assert sorted(batch_sizes) == [1, 167, 167, 167]
    assert len(list(tmp_path.glob("work/index_features/*/*/*.h5"))) == 4
    matches = Index(tmp_path / "results/index").search("a circle", top=1000)
    assert {"000.jpg", "167.jpg", "334.jpg", "added.jpg"} <= {match.photo for match in matches}


def test_generic_profile_resubmits_killed_job(slurm, tmp_path):
    write_demo(tmp_path / "data", photos=10, train_photos=30)
    workflow = Workflow(tmp_path)
    with workflow.start_process(
        "results/table1.csv", "--profile=profiles/generic", *SHORT_WAIT_OPTIONS, cores=4
    ) as run:
        while run.poll() is None and not list_job_ids("running"):
            time.sleep(0.2)
        subprocess.run(["scancel", *list_job_ids("running")], check=True)
        output, _ = run.communicate()
    assert run.returncode == 0, output
    assert list_job_ids("cancelled")
    assert workflow.read_table()["recall_at_5"][0] > 70


@pytest.mark.skipif(not shutil.which("conda"), reason="needs conda")
def test_scripts_use_conda_interpreter(tmp_path):
    write_demo(tmp_path / "data", photos=10, train_photos=30)
    (workflow := Workflow(tmp_path)).run("results/table1.csv", "--sdm=conda")
    (scoring,), (windows,) = workflow.read_job_costs("shards"), workflow.read_job_costs("windows")
    assert scoring["python"].startswith(str(tmp_path / ".snakemake/conda"))
    assert windows["python"] == sys.executable
