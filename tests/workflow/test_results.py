"""What a run may write, replace and delete under `results/` and `work/`."""

import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest

from tests.workflows import ROOT, copy_checkout, replace_text

OTHER_SETTINGS = {"evaluation": {"queries_per_repeat": 7}}
PARENT_SNAKEFILE = """
from sg_retrieval.commands.run import WORKFLOW

rule all:
    input: "results/table1.csv"
    output: "results/parent.csv"
    shell: "cp {input} {output}"

module retrieval:
    snakefile: str(WORKFLOW / "Snakefile")
    config: config

use rule * from retrieval exclude all as retrieval_*
"""


def remove_unused_cache(workflow):
    command = [
        sys.executable,
        "-m",
        "sg_retrieval",
        "cache",
        "--remove-unused",
        "--directory",
        workflow.directory,
    ]
    return [line for line in subprocess.check_output(command, text=True).splitlines() if " removed " in line]


@pytest.mark.parametrize("name", ["table1.md", "run.json"])
def test_run_refuses_to_replace_edited_file(workflow, name):
    (workflow.directory / "results" / name).write_text("my notes")
    original_results = workflow.read_results()
    assert f"results/{name}" in workflow.get_error(**OTHER_SETTINGS)
    assert workflow.read_results() == original_results


def test_first_run_keeps_users_own_files(workflow):
    shutil.rmtree(workflow.directory / "results")
    (path := workflow.directory / "results/report.html").parent.mkdir()
    path.write_text("my report")
    workflow.run()
    assert "results/report.html was not written by this workflow" in workflow.get_error("results/report.html")
    assert path.read_text() == "my report"


def test_run_refuses_to_replace_file_that_setting_names(workflow):
    error = workflow.get_error(query_set="results/table1.md", **OTHER_SETTINGS)
    assert "results/table1.md, which the setting query_set names" in error


def test_malformed_query_set_changes_no_result(workflow):
    original_results = workflow.read_results()
    (workflow.directory / "queries.jsonl").write_text("{not json")
    assert "queries.jsonl" in workflow.get_error("results/query_set.csv", query_set="queries.jsonl")
    assert workflow.read_results() == original_results


def test_dry_run_changes_no_result_and_no_other_runs_plan(workflow):
    original_results = workflow.read_results()
    assert "publish_table1" in workflow.plan_jobs(**OTHER_SETTINGS)
    assert workflow.read_results() == original_results
    assert workflow.plan_jobs() == {}


def test_failed_rerun_keeps_results_and_names_photo_and_log(workflow, tmp_path, monkeypatch):
    original_results = workflow.read_results()
    workflow.root = copy_checkout(tmp_path / "checkout", monkeypatch)
    with (workflow.root / "sg_retrieval/features/proposals/gop.py").open("a") as file:
        file.write("\ndef propose_boxes(photo, settings, output):\n    return 1 / 0\n")
    error = workflow.get_error(cores=1)
    assert f"Stage proposals failed on photo {workflow.directory}/data/photos/scene_" in error
    log_path = error.partition("The traceback is in ")[2].split()[0]
    assert "in propose_boxes\n    return 1 / 0" in (workflow.directory / log_path).read_text()
    assert workflow.read_results() == original_results


def test_record_marks_results_of_other_settings(workflow):
    process = workflow.run_process("results/folds.csv", inference={"beam_width": 2})
    assert process.returncode == 0, process.stdout
    assert "from other settings or data, which run.json lists: table1.csv," in process.stdout
    table, folds, report = map(workflow.read_record().get, ["table1.csv", "folds.csv", "dataset.txt"])
    assert (table["current"], table["settings"]["inference.beam_width"]) == (False, 5)
    assert (folds["current"], folds["settings"]["inference.beam_width"]) == (True, 2)
    assert report["current"] and "inference.beam_width" not in report["settings"]


def test_each_run_is_kept_under_its_name(workflow):
    original_table = workflow.read_table()
    (original_run,) = (workflow.directory / "results/runs").iterdir()
    workflow.run(run_name="2024_06", **OTHER_SETTINGS)
    assert pd.read_csv(original_run / "table1.csv").equals(original_table)
    assert workflow.read_table("runs/2024_06/table1").equals(workflow.read_table())
    assert workflow.read_table()["queries"][2] == 7


def test_version_1_results_are_kept_when_replaced(workflow):
    shutil.rmtree(results := workflow.directory / "results")
    results.mkdir()
    files = {"run.json": json.dumps({"format_version": 1, "settings": {}, "tables": []}), "table1.csv": "old"}
    for name, text in files.items():
        (results / name).write_text(text)
    workflow.run()
    assert {path.name: path.read_text() for path in results.glob("version-1/*")} == files
    assert workflow.read_table()["gallery"][1] == 60


def test_module_accepts_parent_keys_and_follows_changed_settings(workflow, tmp_path):
    (tmp_path / "Snakefile").write_text(PARENT_SNAKEFILE)
    workflow.root = tmp_path
    profile = f"--workflow-profile={ROOT / 'profiles/default'}"
    for query_count in (7, 20):
        workflow.run(
            "results/parent.csv", profile, samples="a.tsv", evaluation={"queries_per_repeat": query_count}
        )
        assert workflow.read_table("parent")["queries"][2] == query_count


def test_cache_removes_only_stages_of_earlier_runs(workflow):
    workflow.run(**OTHER_SETTINGS)
    repeats, table = remove_unused_cache(workflow)
    assert "work/repeats/" in repeats and "'evaluation.queries_per_repeat': 20" in repeats
    assert "work/table1/" in table
    assert "score_shard" not in workflow.plan_jobs(evaluation={"queries_per_repeat": 8})


def test_cache_keeps_stages_of_unfinished_run(workflow):
    workflow.run("results/table1.csv", "--until", "rank_repeat", **OTHER_SETTINGS)
    assert len(list(workflow.directory.glob("work/repeats/*/0.h5"))) == 2
    assert remove_unused_cache(workflow) == []


def test_rule_that_reads_undeclared_stage_is_refused(workflow, tmp_path, monkeypatch):
    workflow.root = copy_checkout(tmp_path / "checkout", monkeypatch)
    replace_text(
        workflow.root / "sg_retrieval/pipeline/stages/closed_vocabulary.py",
        "upstream=[windows, svms]",
        "upstream=[windows]",
    )
    process = workflow.run_process("--dry-run")
    assert process.returncode and "The rule of stage appearance reads svms" in process.stdout


def test_snakemake_report_contains_table1(workflow):
    path = workflow.directory / "snakemake.html"
    process = workflow.run_process("results/table1.csv", f"--report={path}")
    assert process.returncode == 0, process.stdout[-3000:]
    assert len(process.stdout.splitlines()) < 30
    assert '"file": "table1.csv"' in path.read_text()
