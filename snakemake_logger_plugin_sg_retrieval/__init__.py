"""The workflow's terminal output, as the Snakemake logger plugin `sg-retrieval`.

Snakemake finds plugins by their package name, and imports them on every start, for any workflow. So this
package imports nothing from `sg_retrieval`.
"""

import logging
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

from snakemake_logger_plugin_sg_retrieval.progress import Progress, format_clock

TERMINAL_INTERVAL = 0.5
LOG_INTERVAL = 30.0
"""Seconds between status lines when the output is not a terminal."""
MIN_REPORTED_SECONDS = 2.0
"""A stage whose jobs take less in sum finishes without a line of its own."""
ERASE_LINE = "\r\x1b[K"
HIDDEN_EVENTS = frozenset({LogEvent.JOB_STARTED, LogEvent.JOB_FINISHED, LogEvent.PROGRESS})
HIDDEN_MESSAGES = (
    "Assuming unrestricted shared filesystem",
    "Cleaning up SLURM log files",
    "Conda environments: ignored",
    "Complete log(s)",
    "Elapsed time",
    "Rules claiming more threads",
    "Select jobs to execute",
    "Submitted group job",
    "Submitted job",
    "Using shell",
    "check individual jobs above",
    "has been submitted with SLURM jobid",
    "jobs have missing provenance/metadata",
    "is extended by additional config",
)
"""Parts of routine messages, which .snakemake/log/ keeps. Any unknown message is printed."""
WORKFLOW_ERROR = re.compile(
    r'(?:RuleException:\n)?WorkflowError(?: in file .*)?:\n((?s:.*?))(?:\n  File ".*)*\s*'
)
"""A deliberate error, whose message is all that a user needs, with the frames that Snakemake adds."""


class LogHandler(LogHandlerBase):
    """Prints a status line in place of Snakemake's lines for each job, unless `--quiet` omits `rules`."""

    writes_to_stream = has_filter = True
    writes_to_file = has_formatter = needs_rulegraph = False

    def __post_init__(self) -> None:
        from snakemake.logging import ColorizingTextHandler, DefaultFilter, DefaultFormatter, is_quiet_about

        settings: Any = self.common_settings
        self.format_summary: Callable[[], str] = lambda: ""
        """Set by the workflow. Returns the text that ends a successful run."""
        self._stream = sys.stdout if settings.stdout else sys.stderr
        self._default_handler = ColorizingTextHandler(
            settings.nocolor, self._stream, DefaultFormatter(settings.quiet, settings.show_failed_logs)
        )
        self._default_filter = DefaultFilter(
            settings.quiet, settings.debug_dag, settings.verbose, settings.dryrun, settings.printshellcmds
        )
        self._is_concise = is_quiet_about(settings.quiet, "rules") and not settings.verbose
        self._is_silent = is_quiet_about(settings.quiet, "all")
        self._is_dry_run = settings.dryrun
        self._is_terminal = self._default_handler.can_color_tty()
        self._progress: Progress | None = None
        self._is_up_to_date = self._has_status_line = False
        self._log_paths = ""
        self._start_time = time.time()
        self._is_closed = threading.Event()

    def emit(self, record: logging.LogRecord) -> None:
        event = getattr(record, "event", None)
        self._track_progress(event, record)
        if not self._is_concise:
            is_shown = self._default_filter.filter(record)
        elif event in (LogEvent.JOB_ERROR, LogEvent.GROUP_ERROR):
            # `--quiet rules` would hide these, and on a cluster they alone name the failed job's logs.
            record, is_shown = _shorten_job_error(record), not getattr(record, "indent", False)
        elif event == LogEvent.ERROR and (match := WORKFLOW_ERROR.fullmatch(record.msg)):
            record.msg, is_shown = f"Error: {match[1]}", True
        else:
            is_shown = self._default_filter.filter(record) and not self._is_routine(event, record)
        if is_shown:
            with suppress(BrokenPipeError):
                self._erase_status_line()
                self._default_handler.emit(record)

    def _is_routine(self, event: LogEvent | None, record: Any) -> bool:
        if event == LogEvent.RUN_INFO:
            # A dry run prints the job counts a second time.
            return self._progress is not None and self._progress is not record.__dict__.get("progress")
        is_info = record.levelno == logging.INFO
        return event in HIDDEN_EVENTS or (is_info and any(part in record.msg for part in HIDDEN_MESSAGES))

    def _track_progress(self, event: LogEvent | None, record: Any) -> None:
        match event, self._progress:
            case LogEvent.RUN_INFO, None:
                job_counts = {name: count for name, count in record.stats.items() if name != "total"}
                self._progress = record.progress = Progress(job_counts)
                if self._is_concise and not self._is_dry_run and self._default_filter.filter(record):
                    threading.Thread(target=self._print_status_periodically, daemon=True).start()
            case None, _ if record.msg.startswith("Nothing to be done"):
                self._is_up_to_date = True
            case None, _ if record.msg.startswith("Complete log(s)"):
                self._log_paths = record.msg
            case LogEvent.JOB_INFO, Progress() as progress:
                progress.start_job(record.jobid, record.rule_name, record.created)
            case LogEvent.JOB_ERROR, Progress() as progress:
                progress.discard_job(record.jobid)
            case LogEvent.JOB_FINISHED, Progress() as progress:
                stage = progress.finish_job(record.job_id, record.created)
                is_reported = stage and stage.is_finished and stage.finished_seconds >= MIN_REPORTED_SECONDS
                if stage and is_reported and self._is_concise and self._default_filter.filter(record):
                    self._print_line(f"{self._format_elapsed_time()} finished {stage.name}")

    def _format_elapsed_time(self) -> str:
        return f"[{format_clock(time.time() - self._start_time)}]"

    def _write(self, text: str) -> None:
        with suppress(BrokenPipeError):
            self._stream.write(text)
            self._stream.flush()

    def _erase_status_line(self) -> None:
        if self._has_status_line:
            self._write(ERASE_LINE)
            self._has_status_line = False

    def _print_line(self, text: str) -> None:
        self._erase_status_line()
        self._write(f"{text}\n")

    def _print_status(self) -> None:
        assert self._progress
        status = f"{self._format_elapsed_time()} {self._progress.format_status(time.time())}"
        if not self._is_terminal:
            self._print_line(status)
            return
        # A wrapped line could not be erased. The cursor returns, so that a job's own output starts a line.
        self._write(f"{ERASE_LINE}{status[: shutil.get_terminal_size().columns - 1]}\r")
        self._has_status_line = True

    def _print_status_periodically(self) -> None:
        assert self.lock
        while not self._is_closed.wait(TERMINAL_INTERVAL if self._is_terminal else LOG_INTERVAL):
            with self.lock:
                if not self._is_closed.is_set():
                    self._print_status()

    def _print_ending(self) -> None:
        stages = self._progress.stages.values() if self._progress and not self._is_dry_run else None
        if stages and not all(stage.is_finished for stage in stages):
            finished_count = sum(stage.is_finished for stage in stages)
            self._print_line(
                f"{self._format_elapsed_time()} stopped after {finished_count} of {len(stages)} stages. "
                f"{self._log_paths}".rstrip()
            )
            return
        if stages:
            self._print_line(f"{self._format_elapsed_time()} finished all stages")
        if (stages or (self._is_up_to_date and not self._is_dry_run)) and (summary := self.format_summary()):
            self._print_line(f"\n{summary}")

    def close(self) -> None:
        """Snakemake calls this after the last record. `logging` calls it again at exit."""
        assert self.lock
        with self.lock:
            if not self._is_closed.is_set():
                self._is_closed.set()
                self._erase_status_line()
                if not self._is_silent:
                    self._print_ending()
        super().close()


def _shorten_job_error(record: Any) -> logging.LogRecord:
    """Return a record without the job's inputs and outputs, which can be thousands of paths."""
    if record.event == LogEvent.GROUP_ERROR:
        lines, log_paths = [f"Error in group {record.groupid}."], record.aux_logs
    else:
        lines, log_paths = [f"Error in rule {record.rule_name}.", record.rule_msg], record.log
    lines += (f"Log: {path}" for path in log_paths)
    return logging.LogRecord(record.name, record.levelno, "", 0, " ".join(filter(None, lines)), None, None)
