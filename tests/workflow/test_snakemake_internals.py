import subprocess
import sys

import pytest

from sg_retrieval.pipeline import snakemake_internals

SNAKEFILE = """
from snakemake.dag import DAG
from sg_retrieval.pipeline.snakemake_internals import patch_scheduler

assert patch_scheduler()
calls, needrun_jobs = [], DAG.needrun_jobs
DAG.needrun_jobs = lambda *arguments, **options: calls.append(1) or needrun_jobs(*arguments, **options)

rule all:
    input: expand("outputs/{number}", number=range(config["jobs"]))
    output: "call_count"
    run: Path(output[0]).write_text(str(len(calls)))

rule touch_output:
    output: "outputs/{number}"
    run: Path(output[0]).touch()
"""


def count_job_listings(directory, job_count, scheduler):
    directory.mkdir()
    (directory / "Snakefile").write_text(SNAKEFILE)
    options = ["--cores=2", "--force-use-threads", f"--scheduler={scheduler}", "--scheduler-subsample=4"]
    command = [sys.executable, "-m", "snakemake", *options, "--config", f"jobs={job_count}"]
    subprocess.run(command, cwd=directory, check=True)
    assert len(list(directory.glob("outputs/*"))) == job_count
    return int((directory / "call_count").read_text())


@pytest.mark.parametrize(("scheduler", "grows"), [("greedy", False), ("ilp", True)])
def test_patch_scheduler_lists_unfinished_jobs_only_on_demand(tmp_path, scheduler, grows):
    small_count, large_count = (
        count_job_listings(tmp_path / str(count), count, scheduler) for count in (5, 30)
    )
    assert (large_count > small_count) == grows


@pytest.mark.parametrize("class_name", ["snakemake.removed:JobScheduler", "pathlib:Path"])
def test_patches_are_skipped_if_their_target_is_gone(monkeypatch, class_name):
    monkeypatch.setattr(snakemake_internals, "SCHEDULER_CLASS", class_name)
    monkeypatch.setattr(snakemake_internals, "BACKUP_CLASS", class_name)
    assert not snakemake_internals.patch_scheduler.__wrapped__()
    assert not snakemake_internals.skip_backup.__wrapped__("results/index")
    assert snakemake_internals.list_forced_paths(object()) is None
    assert snakemake_internals.get_config_sources(object()) == ([], {})
