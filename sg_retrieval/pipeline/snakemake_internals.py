"""All that uses undocumented parts of Snakemake, as of version 9.27.

Each function checks for the attributes that it uses. If they are gone, the workflow runs without it.
"""

import inspect
import logging
from collections import UserList
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from itertools import islice
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

SCHEDULER_CLASS = "snakemake.scheduling.job_scheduler:JobScheduler"
BACKUP_CLASS = "snakemake.persistence:FileBackupMixin"


def _get_attribute(owner: object, dotted_name: str, default: Any = None) -> Any:
    try:
        return attrgetter(dotted_name)(owner)
    except AttributeError:
        return default


def _find_class(name: str, *members: str) -> Any:
    """Return the class `name` if it exists and has all `members`, and otherwise None."""
    try:
        result = resolve_name(name)
    except ImportError, AttributeError:
        return None
    return result if all(hasattr(result, member) for member in members) else None


class _LazyList(UserList):
    def __init__(self, list_items: Callable[[], list[Any]]) -> None:
        self._list_items = list_items

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return self._list_items()


@cache
def patch_scheduler() -> bool:
    """Make the scheduler's cost per job independent of the job count. Return whether the patch applies.

    Whenever a job ends, the scheduler iterates over all ready and all unfinished jobs. With 10,000 photos
    that takes longer than the jobs do, and no option or scheduler plugin avoids it.
    """
    scheduler_class = _find_class(SCHEDULER_CLASS, "remaining_jobs", "open_jobs")
    members = [
        inspect.getattr_static(scheduler_class, name, None) for name in ("remaining_jobs", "open_jobs")
    ]
    if not all(isinstance(member, property) for member in members):
        return False
    list_remaining_jobs, list_open_jobs = map(attrgetter("fget"), members)

    def sample_open_jobs(scheduler: Any) -> list[Any]:
        """Apply `--scheduler-subsample` before the iteration, where Snakemake applies it afterwards."""
        ready_jobs = _get_attribute(scheduler, "workflow.dag.ready_jobs")
        is_local = _get_attribute(scheduler, "workflow.local_exec") and not getattr(scheduler, "dryrun", True)
        if is_local and ready_jobs is not None and (sample_size := getattr(scheduler, "subsample", None)):
            return list(islice(ready_jobs, sample_size))
        return list_open_jobs(scheduler)

    # The greedy scheduler never reads the remaining jobs.
    scheduler_class.remaining_jobs = property(lambda self: _LazyList(lambda: list_remaining_jobs(self)))
    scheduler_class.open_jobs = property(sample_open_jobs)
    return True


@cache
def skip_backup(path: Path) -> bool:
    """Stop Snakemake from copying and restoring the `update()` output `path`. Return whether that applies.

    An index is updated transactionally, can take many gigabytes, and is searched while it is written.
    """
    if not (backup_class := _find_class(BACKUP_CLASS, "backup_output", "restore_output")):
        return False
    back_up, restore = backup_class.backup_output, backup_class.restore_output
    backup_class.backup_output = lambda self, output: output == path or back_up(self, output)
    backup_class.restore_output = lambda self, output: output == path or restore(self, output)
    return True


def silence_metadata_warnings() -> None:
    """The default profile drops metadata, and `--report` would warn of that once for each output file."""
    logger = logging.getLogger("snakemake.logging")
    logger.addFilter(lambda record: not str(record.msg).startswith("Missing metadata for file"))


def configure_thread_execution(workflow: Any) -> None:
    """Apply two settings that no profile can give. They exist only once Snakemake builds the DAG."""
    if not hasattr(_get_attribute(workflow, "execution_settings"), "use_threads"):
        return
    # Snakemake withholds --force-use-threads from cluster groups, whose every job would then load the model.
    workflow.execution_settings.use_threads = True
    # The submission limit adds a lasting timer for each finished job, which makes long runs quadratic.
    is_limited = _get_attribute(workflow, "scheduling_settings.max_jobs_per_timespan")
    if is_limited and (not submits_jobs(workflow) or is_cluster_job(workflow)):
        workflow.scheduling_settings.max_jobs_per_timespan = None


def is_main_process(workflow: Any) -> bool:
    return _get_attribute(workflow, "is_main_process", True)


def is_cluster_job(workflow: Any) -> bool:
    return _get_attribute(workflow, "remote_exec", False)


def submits_jobs(workflow: Any) -> bool:
    return _get_attribute(workflow, "non_local_exec", False)


def is_module(workflow: Any) -> bool:
    """Return whether another workflow is loading this one with `module`."""
    return _get_attribute(workflow, "modifier.parent_modifier") is not None


def list_forced_paths(workflow: Any) -> list[str] | None:
    """Return the files of `--forcerun`, and the output patterns of its rules.

    Return None for all files: under `--forceall`, and for the whole DAG that `--dag` and `--report` show.
    """
    is_executing = _get_attribute(workflow, "execution_settings") is not None
    if not is_executing or _get_attribute(workflow, "dag_settings.forceall", False):
        return None
    names = set(map(str, _get_attribute(workflow, "dag_settings.forcerun", ())))
    rules = [rule for rule in _get_attribute(workflow, "rules", ()) if rule.name in names]
    return [*names, *(str(pattern) for rule in rules for pattern in rule.output)]


def list_targets(workflow: Any) -> list[str]:
    """Return the requested files, and the inputs of each requested rule that has no output."""
    jobs = _get_attribute(workflow, "dag.targetjobs", ())
    inputs = (path for job in jobs if not job.output for path in job.input)
    return [*map(str, inputs), *sorted(map(str, _get_attribute(workflow, "dag.targetfiles", ())))]


def set_summary(workflow: Any, format_summary: Callable[[], str]) -> None:
    """Give the logger plugin the text that ends a run. `onsuccess` is not called if no job has to run."""
    for handler in _get_attribute(workflow, "logger_manager.plugin_handlers", ()):
        if hasattr(handler, "format_summary"):
            handler.format_summary = format_summary


def get_config_sources(workflow: Any) -> tuple[list[Path], Mapping[str, str]]:
    """Return the loaded config files, and each `--config` value as it was typed."""
    files = [
        *_get_attribute(workflow, "configfiles", []),
        *_get_attribute(workflow, "config_settings.configfiles", []),
    ]
    arguments = _get_attribute(workflow, "config_settings.config_args") or []
    return list(map(Path, files)), dict(argument.partition("=")[::2] for argument in arguments)
