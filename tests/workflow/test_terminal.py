"""What a run prints: the logger plugin, and the table at the end."""

import io
import logging
import sys
import time

import pandas as pd
import pytest
from snakemake.settings.enums import Quietness
from snakemake.settings.types import OutputSettings
from snakemake_interface_logger_plugins.common import LogEvent

import snakemake_logger_plugin_sg_retrieval as plugin
from sg_retrieval.evaluation.tables import format_markdown
from sg_retrieval.pipeline.summary import format_markdown_table
from snakemake_logger_plugin_sg_retrieval.progress import Progress


def test_time_left_follows_measured_stages_and_counts_the_others():
    progress = Progress({"describe": 62, "train": 1, "rank": 1})
    for job_id in (0, 1):
        progress.start_job(job_id, "describe", now=0)
    assert progress.format_status(now=5) == "3 of 3 stages left: describe 0/62"
    for job_id in (0, 1):
        progress.finish_job(job_id, now=10)
        progress.start_job(job_id + 2, "describe", now=10)
    # 60 jobs of 10 s, two at a time.
    assert progress.format_status(now=10) == "about 5 min left + 2 stages: describe 2/62"


def create_handler(monkeypatch, is_terminal=False):
    """Start a run of one job. Return functions that log a record and end the run, and the output stream."""
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    handler = plugin.LogHandler(OutputSettings(quiet={Quietness.RULES}, nocolor=True), None)
    handler.format_summary = lambda: "the summary"

    def log_record(message="", level=logging.INFO, **fields):
        handler.handle(logging.makeLogRecord({"msg": message, "levelno": level, **fields}))

    log_record("Job stats", event=LogEvent.RUN_INFO, stats={"describe": 1, "total": 1})
    log_record(event=LogEvent.JOB_INFO, jobid=7, rule_name="describe", created=time.time() - 60)
    return log_record, lambda: handler.close() or stream.getvalue(), stream


@pytest.mark.parametrize("is_terminal", [False, True])
def test_status_is_overwritten_only_on_terminal(monkeypatch, is_terminal):
    monkeypatch.setattr(plugin, "TERMINAL_INTERVAL" if is_terminal else "LOG_INTERVAL", 0.01)
    log_record, close_handler, stream = create_handler(monkeypatch, is_terminal)
    deadline = time.monotonic() + 20
    while "describe 0/1" not in stream.getvalue() and time.monotonic() < deadline:
        time.sleep(0.01)
    log_record("Select jobs to execute...")
    log_record("Warning: a.jpg was skipped", logging.WARNING)
    log_record("Finished jobid: 7", event=LogEvent.JOB_FINISHED, job_id=7)
    output = close_handler()
    assert "describe 0/1" in output and ("\r" in output) == is_terminal
    visible_text = "\n".join(line.rpartition(plugin.ERASE_LINE)[2] for line in output.split("\n"))
    assert ("describe 0/1" in visible_text) != is_terminal
    assert "\nWarning: a.jpg was skipped\n" in visible_text and "] finished describe\n" in visible_text
    assert "jobid" not in output and "Select" not in output
    assert output.endswith("finished all stages\n\nthe summary\n")


def test_failed_run_names_logs_and_prints_no_summary(monkeypatch):
    log_record, close_handler, _ = create_handler(monkeypatch)
    fields = {"jobid": 7, "rule_name": "describe", "rule_msg": "Out of memory.", "log": ["logs/7.log"]}
    message = (
        'RuleException:\nWorkflowError in file "a.smk", line 2:\nNo photo.\nAdd one.\n  File "a.smk", line 2'
    )
    log_record(message, logging.ERROR, event=LogEvent.ERROR)
    log_record(level=logging.ERROR, event=LogEvent.JOB_ERROR, **fields)
    log_record("Complete log(s): run.log")
    _, *message_lines, error_line, last_line = close_handler().splitlines()
    assert message_lines == ["Error: No photo.", "Add one."]
    assert error_line == "Error in rule describe. Out of memory. Log: logs/7.log"
    assert last_line.endswith("stopped after 0 of 1 stages. Complete log(s): run.log")


def test_table_is_plain_text_and_omits_optional_columns_to_fit():
    cells = pd.DataFrame(
        {"Dataset": "a|b\\\x1b[2J", "Method": ["my_net", "other"], "R@1": "9.0", "Mean rank": ["1.5", "2.5"]}
    )
    markdown = format_markdown(cells, ["Run name: a_b"])
    caption, *_, first_row, _, note = format_markdown_table(markdown, 80).splitlines()
    assert (caption, note) == (r"dataset: a|b\\x1b[2J", "Run name: a_b")
    assert first_row.split() == ["my_net", "9.0", "1.5"]
    assert format_markdown_table(markdown, 20).splitlines()[-3].split() == ["my_net", "9.0"]


def test_run_ends_with_table_and_path_whether_or_not_jobs_ran(workflow):
    for is_up_to_date in (False, True):
        output = workflow.run_process(evaluation={"repeats": 3}).stdout
        assert ("Nothing to be done" in output) == is_up_to_date
        assert f" {workflow.read_table()['recall_at_1'][1]:.1f} " in output
        assert output.endswith(f"\n{workflow.directory}/results/table1.csv\n")
        assert len(output.splitlines()) < 30
