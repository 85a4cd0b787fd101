"""The cluster profiles and `with-env`, against stand-ins for the programs that they call."""

import os
import shlex
import shutil
import subprocess

import pytest
import yaml

from sg_retrieval.datasets.demo import write_demo
from tests.workflows import ROOT, write_executable

GENERIC_PROFILE = yaml.safe_load((ROOT / "profiles/generic/config.yaml").read_text())


@pytest.fixture
def stub_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return tmp_path / "bin"


@pytest.mark.parametrize(
    ("squeue_script", "expected_status"),
    [
        ("echo '12 PENDING'", "running"),
        ("echo '120 RUNNING'; echo '12 COMPLETED'", "success"),
        ("echo '12 OUT_OF_MEMORY'", "failed"),
        ("echo '112 RUNNING'", "success"),
        ("echo 'Socket timed out' >&2; exit 1", "running"),
    ],
)
def test_generic_status_command_reports_job_state(stub_directory, squeue_script, expected_status):
    write_executable(stub_directory / "squeue", squeue_script)
    command = f"{GENERIC_PROFILE['cluster-generic-status-cmd']} '12;cluster'"
    assert subprocess.check_output(command, shell=True, text=True) == f"{expected_status}\n"


def list_submissions(workflow, stub_directory, **overrides):
    """Return the arguments of each `sbatch` call. The stub rejects them, so only ready jobs are submitted."""
    write_executable(stub_directory / "sbatch", f'echo "$@" >> {stub_directory}/calls; exit 1')
    options = [
        "--profile=profiles/generic",
        "--retries=0",
        "--keep-going",
        "--seconds-between-status-checks=1",
    ]
    process = workflow.run_process("results/table1.csv", *options, cores=4, **overrides)
    assert (stub_directory / "calls").exists(), process.stdout[-3000:]
    calls = map(shlex.split, (stub_directory / "calls").read_text().splitlines())
    return [call for call in calls if "collect_pairs" not in call[-1]]


def test_feature_batch_requests_one_gpu_and_four_cores(workflow, stub_directory):
    calls = list_submissions(workflow, stub_directory, features={"device": "cuda", "photo_size": 128})
    assert calls
    for call in calls:
        assert call[:3] == ["--parsable", "-c", "4"] and "extract_features" in call[-1]
        assert call[-4:-1] == ["--gpus=1", "-o", "logs/cluster/%j.out"]


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_score_shard_requests_gpu_only_under_cuda(workflow, stub_directory, device):
    # With a fixed precision, the device is in no key, so only scoring is outdated.
    settings = {"features": {"device": device}, "inference": {"beam_width": 7}}
    calls = list_submissions(workflow, stub_directory, **settings)
    assert [("score_shard" in call[-1], "--gpus=1" in call) for call in calls] == [
        (True, device == "cuda")
    ] * 3


def test_paper_preset_requests_gpu_under_auto(empty_workflow):
    write_demo(empty_workflow.directory / "data", photos=10, train_photos=20)
    empty_workflow.config = {"preset": "paper", "features": {"model": "random"}}
    output = empty_workflow.run_process("--dry-run", "--quiet=host").stdout
    resources = {
        job.split(":")[0]: job.partition("resources:")[2].splitlines()[0]
        for job in output.split("rule ")[1:]
        if "resources:" in job
    }
    assert "gpu=1" in resources["fine_tune_network"]
    assert "gpu" not in resources["propose_boxes"]


def test_with_env_uses_uv_if_python_has_no_pip(tmp_path, stub_directory):
    for name in ("with-env", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    write_executable(stub_directory / "python3", "echo 'No module named pip' >&2; exit 1")
    write_executable(stub_directory / "uv", f'mkdir -p {tmp_path}/.venv; echo "uv $4"')
    output = subprocess.check_output([tmp_path / "with-env", "echo", "command"], text=True)
    assert output.splitlines() == ["uv venv", "uv pip", "command"]
