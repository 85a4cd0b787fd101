"""Publishing files from `work/` to `results/`, and the record of where each came from."""

import json
import logging
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from sg_retrieval.config.load import PATH_SETTINGS, flatten_settings, load_settings
from sg_retrieval.config.sweep import find_differences
from sg_retrieval.core import store
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import compute_digest, compute_file_digest
from sg_retrieval.pipeline.dataset import WORK
from sg_retrieval.pipeline.plan import KEY_FILE, KeyedStage, Plan

RESULTS_DIRECTORY = Path("results")
RUNS_DIRECTORY = RESULTS_DIRECTORY / "runs"
VERSION_1_DIRECTORY = "version-1"
RECORD_FILE = "run.json"
RECORD_VERSION = 2
TRIGGER_DIRECTORY = Path(WORK, "triggers")
LOCK_PATH = Path(WORK, "results.lock")
MAX_RUN_NAME_LENGTH = 80
SETTINGS_OUTSIDE_RUN_NAME = frozenset({"query_set", "query_id", "sweep", "photos", "features.device"})
"""Each of these selects or adds a result, and changes no other."""
COMPARED_STAGES = frozenset({"annotations", "appearance", "geometry", "packs", "imported_pack"})
"""Their keys cover a dataset's content and the code that trains on it, whatever the queries are."""

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Result:
    """Files under `results/` that are published together. The rule `publish_<name>` follows from it."""

    name: str
    files: Sequence[str]
    """Paths relative to `results/`."""
    get_sources: Callable[[Plan], Sequence[str]]
    """Returns the path in `work/` of each of `files`."""
    companions: Sequence[str] | Callable[[Plan], Sequence[str]] = ()
    """Other files under `results/` that a request for this result also brings up to date."""
    is_kept: bool = True
    """Whether the files are also copied to `results/runs/<run name>/`."""

    def map_sources(self, plan: Plan) -> dict[str, str]:
        return dict(zip(self.files, self.get_sources(plan), strict=True))


def find_keyed_stage(plan: Plan, results: Iterable[Result], name: str, key: str) -> KeyedStage:
    """Return the stage of a job. A cluster job's target is in `work/`, so no result has keyed it yet."""
    directory, keyed_stages = f"{WORK}/{name}/{key}", plan.run.keyed_stages
    for result in results:
        if directory not in keyed_stages:
            with suppress(InputError):
                result.get_sources(plan)
    if directory not in keyed_stages:
        raise InputError(
            f"{directory} does not belong to these settings, data and code. "
            "If they changed while the workflow ran, run it again."
        )
    return keyed_stages[directory]


def _get_flat_settings(plan: Plan) -> dict[str, Any]:
    return flatten_settings(plan.settings.model_dump(mode="json", exclude={"features": {"device"}}))


def _list_named_paths(settings: Mapping[str, Any]) -> dict[str, Path]:
    return {name: Path(settings[name]) for name in PATH_SETTINGS if isinstance(settings.get(name), str)}


def _select_names(dotted_names: Iterable[str], sections: Iterable[str]) -> set[str]:
    prefixes = tuple(f"{section}." for section in sections)
    return {name for name in dotted_names if f"{name}.".startswith(prefixes)}


def describe_provenance(plan: Plan, source: str) -> dict[str, Any]:
    """Return the settings and the stage directories that the file `source` was made from."""
    (producer,) = plan.run.find_producers([source])
    settings, read_names = _get_flat_settings(plan), set()
    for stage, stage_plan in {(keyed.stage, keyed.plan) for keyed in producer.lineage}:
        read_names |= _select_names(settings, stage.settings.values()) - stage_plan.overridden_names
        read_names |= _select_names(settings, stage.data_settings)
    if plan.settings.scores:
        read_names -= {"preset", "potentials"}
    return {
        "source": source,
        "time": datetime.now(UTC).isoformat(timespec="microseconds"),
        "settings": {name: value for name, value in settings.items() if name in read_names},
        "stages": list(dict.fromkeys(keyed.directory for keyed in producer.lineage)),
    }


def _is_current(entry: Mapping[str, Any], plan: Plan) -> bool:
    """Return False if `entry` was made with other settings than `plan`'s, or from other data or code."""
    # Only the stages that this run has keyed are compared, so that an index run loads no dataset.
    entry_names = {Path(directory).parent.name for directory in entry["stages"]}
    planned = (
        keyed for keyed in plan.list_keyed_stages() if keyed.stage.name in entry_names & COMPARED_STAGES
    )
    has_changed = any(keyed.directory not in entry["stages"] for keyed in planned)
    return not has_changed and entry["settings"].items() <= _get_flat_settings(plan).items()


def _find_digest(path: Path) -> str | None:
    return compute_file_digest(path) if path.is_file() else None


class ResultDirectory:
    """`results/` or a kept run's directory. Its `run.json` lists the files that the workflow wrote."""

    def __init__(self, path: Path = RESULTS_DIRECTORY) -> None:
        self.path, self.record_path = path, path / RECORD_FILE
        self.entries: dict[str, dict[str, Any]] = {}
        """The provenance of each file, by its path relative to the directory."""
        self.settings: dict[str, Any] = {}
        """All settings of the latest run that published a file here."""
        self._has_version_1_files = False
        if self.record_path.exists():
            self._read_record()

    def _read_record(self) -> None:
        with suppress(ValueError, TypeError, KeyError):
            record = json.loads(self.record_path.read_bytes())
            if record["format_version"] <= RECORD_VERSION:
                is_version_1 = record["format_version"] == 1 and "tables" in record
                self._has_version_1_files = is_version_1 or record["has_version_1_files"]
                self.entries, self.settings = {} if is_version_1 else record["results"], record["settings"]
                return
        raise InputError(
            f"{self.record_path.absolute()} is not a record that this version of sg-retrieval can read. "
            "Upgrade sg-retrieval, move the file, or pass another --directory."
        )

    def _write_record(self, plan: Plan) -> None:
        if not plan.run.compares_kept_runs_only:
            self.settings = plan.settings.model_dump(mode="json")
        if self._has_version_1_files:
            self._keep_version_1_file(RECORD_FILE)
        record = {
            "format_version": RECORD_VERSION,
            "settings": self.settings,
            "has_version_1_files": self._has_version_1_files,
            "results": self.entries,
        }
        store.write_text(self.record_path, json.dumps(record, indent=2) + "\n")

    def _keep_version_1_file(self, name: str) -> None:
        """A version 1 record does not say which files the workflow wrote, so none is discarded."""
        if not (copy := self.path / VERSION_1_DIRECTORY / name).exists():
            with store.write_atomically(copy) as temporary_path:
                shutil.copy2(self.path / name, temporary_path)

    def contains_copy(self, name: str, source: str) -> bool:
        """Return whether the file `name` is an unedited copy of `source`."""
        entry = self.entries.get(name, {})
        return entry.get("source") == source and entry["sha256"] == _find_digest(self.path / name)

    def check_replaceable(self, plan: Plan, name: str) -> None:
        if not (path := self.path / name).exists(follow_symlinks=False):
            return
        for setting, named_path in _list_named_paths(_get_flat_settings(plan)).items():
            if named_path.resolve() == path.resolve():
                raise InputError(
                    f"This run would replace {path}, which the setting {setting} names. "
                    f"Copy it out of {RESULTS_DIRECTORY}/, and set {setting} to the copy."
                )
        entry = self.entries.get(name, {})
        own_digests = {entry.get("sha256"), entry.get("previous_sha256")} - {None}
        if _find_digest(path) not in own_digests and (entry or not self._has_version_1_files):
            raise InputError(
                f"{path.absolute()} was not written by this workflow, or was edited, so it is not replaced. "
                "Move it, or pass another --directory."
            )

    def add_entries(self, plan: Plan, entries: Mapping[str, dict[str, Any]]) -> list[str]:
        """Record `entries`, and return the names of the other files that are no longer current."""
        current_names = [name for name, entry in self.entries.items() if entry["current"]]
        if not plan.run.compares_kept_runs_only:
            self.entries = {
                name: entry | {"current": _is_current(entry, plan)} for name, entry in self.entries.items()
            }
        self.entries |= {name: entry | {"current": True} for name, entry in entries.items()}
        self._write_record(plan)
        return [name for name in current_names if not self.entries[name]["current"]]

    def copy_files(self, plan: Plan, sources: Mapping[str, str]) -> list[str]:
        """Copy `sources` here, replacing no file until all copies are complete, and call `add_entries`."""
        entries = {
            name: describe_provenance(plan, source) | {"sha256": compute_file_digest(Path(source))}
            for name, source in sources.items()
        }
        changed_names = [
            name for name in sources if _find_digest(self.path / name) != entries[name]["sha256"]
        ]
        with ExitStack() as renames:
            for name in changed_names:
                self.check_replaceable(plan, name)
                if (self.path / name).exists() and name not in self.entries:
                    self._keep_version_1_file(name)
                shutil.copyfile(
                    sources[name], renames.enter_context(store.write_atomically(self.path / name))
                )
            # If the process is killed between two renames, both contents must still count as the workflow's.
            for name in changed_names:
                pending = {"current": False, "previous_sha256": _find_digest(self.path / name)}
                self.entries[name] = entries[name] | pending
            self._write_record(plan)
        return self.add_entries(plan, entries)


def _shorten_value(value: Any) -> str:
    """Return the last component of a path, or of each path in a value of `training_datasets`."""
    match value:
        case {"path": path}:
            return _shorten_value(path)
        case list() | tuple():
            return "_".join(map(_shorten_value, value))
    return Path(str(value)).name


def get_run_name(plan: Plan) -> str:
    """Return `run_name`, or else a name made of the preset and the settings that differ from it."""
    if plan.settings.run_name:
        return plan.settings.run_name
    pack_settings = plan.pack.settings if plan.pack else {}
    preset = load_settings(plan.run.config_directory, {"preset": plan.settings.preset} | pack_settings)
    differences = find_differences(preset, plan.settings)
    differences = {
        name: value for name, value in differences.items() if name not in SETTINGS_OUTSIDE_RUN_NAME
    }
    prefix = [plan.settings.preset] if plan.settings.trains_models else []
    parts = [*prefix, *(f"{name}={value}" for name, value in differences.items())]
    if re.fullmatch(rf"[\w.,=-]{{1,{MAX_RUN_NAME_LENGTH}}}", name := ",".join(parts), re.ASCII):
        return name
    parts[len(prefix) :] = (
        f"{name.rpartition('.')[2]}={_shorten_value(value)}" for name, value in differences.items()
    )
    shortened_name = re.sub(r"[^\w.,=-]+", "_", ",".join(parts), flags=re.ASCII)[:MAX_RUN_NAME_LENGTH]
    return f"{shortened_name}-{compute_digest(name)[:6]}"


def list_kept_runs() -> list[ResultDirectory]:
    return [ResultDirectory(path.parent) for path in sorted(RUNS_DIRECTORY.glob(f"*/{RECORD_FILE}"))]


def _open_destinations(plan: Plan, is_kept: bool) -> list[ResultDirectory]:
    return [*([ResultDirectory(RUNS_DIRECTORY / get_run_name(plan))] if is_kept else []), ResultDirectory()]


def write_trigger(plan: Plan, sources: Mapping[str, str]) -> str:
    """Return a file that is newer than any result, so that a job which takes it as input reruns.

    Snakemake compares only modification times, and a cached source can be older than the result that it must
    replace. Only runs with the same `sources` read the file, so a dry run affects no other run.
    """
    path = TRIGGER_DIRECTORY / f"{compute_digest(sources)}.json"
    requests = {name: describe_provenance(plan, source) for name, source in sources.items()}
    store.write_text(path, json.dumps(requests))
    return str(path)


def list_publication_inputs(plan: Plan, result: Result) -> list[str]:
    sources, is_outdated = result.map_sources(plan), False
    for destination in _open_destinations(plan, result.is_kept):
        for name, source in sources.items():
            if not destination.contains_copy(name, source):
                destination.check_replaceable(plan, name)
            is_outdated |= not (
                destination.contains_copy(name, source) and destination.entries[name]["current"]
            )
    companions = result.companions(plan) if callable(result.companions) else result.companions
    paths = [*sources.values(), *(str(RESULTS_DIRECTORY / name) for name in companions)]
    return [*paths, write_trigger(plan, sources)] if is_outdated else paths


def _warn_of_outdated_files(names: Sequence[str]) -> None:
    if names:
        log.warning(
            "These files in %s/ are from other settings or data, which %s lists: %s.",
            RESULTS_DIRECTORY,
            RECORD_FILE,
            ", ".join(names),
        )


def publish_result(plan: Plan, result: Result) -> None:
    sources = result.map_sources(plan)
    with FileLock(LOCK_PATH):
        outdated_names = [path.copy_files(plan, sources) for path in _open_destinations(plan, result.is_kept)]
    _warn_of_outdated_files(outdated_names[-1])


def record_result(plan: Plan, name: str, source: str) -> None:
    """Record the provenance of a result that its own job has written, as the index's does."""
    with FileLock(LOCK_PATH):
        _warn_of_outdated_files(
            ResultDirectory().add_entries(plan, {name: describe_provenance(plan, source)})
        )


@dataclass(frozen=True, slots=True)
class CacheEntry:
    directory: Path
    size: int
    is_used: bool
    settings: object


def _list_used_paths(working_directory: Path) -> set[Path]:
    """Return what is behind each file in `results/`, and behind each later request that has not finished."""
    published = ResultDirectory(working_directory / RESULTS_DIRECTORY).entries
    entries = list(published.values())
    for path in (working_directory / TRIGGER_DIRECTORY).glob("*.json"):
        requests = json.loads(path.read_bytes()).items()
        entries += (
            entry for name, entry in requests if entry["time"] > published.get(name, {}).get("time", "")
        )
    if not entries:
        raise InputError(
            f"This version of the workflow has not run in {working_directory.absolute()}. "
            "Run it first, or pass its --directory."
        )
    paths = (
        path
        for entry in entries
        for path in (*entry["stages"], *_list_named_paths(entry["settings"]).values())
    )
    return {(working_directory / path).resolve() for path in paths}


def list_cache_entries(working_directory: Path) -> list[CacheEntry]:
    """List the stage directories. Only those with a `key.json` count, so nothing else is ever removed."""
    used_paths = _list_used_paths(working_directory)
    return [
        CacheEntry(
            key_file.parent,
            sum(path.stat().st_size for path in key_file.parent.rglob("*") if path.is_file()),
            any(path.is_relative_to(key_file.parent.resolve()) for path in used_paths),
            json.loads(key_file.read_bytes()).get("settings"),
        )
        for key_file in sorted(working_directory.glob(f"{WORK}/*/*/{KEY_FILE}"))
    ]
