"""Stage declarations, and the keyed directories that one set of settings gives them.

A `Stage` is declared once. A `Plan` is one set of settings, and `plan[stage]` is a `KeyedStage`, whose files
are in `work/<stage>/<key>/`. A `Run` is one call of Snakemake: a base plan and the variants derived from it.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from sg_retrieval.config.load import (
    Settings,
    flatten_settings,
    load_settings,
    merge_settings,
    resolve_settings,
)
from sg_retrieval.config.schema import Features
from sg_retrieval.config.sweep import find_differences, read_sweep
from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.hashing import compute_code_digest, compute_digest
from sg_retrieval.evaluation.queries import QueryKind
from sg_retrieval.features import hub
from sg_retrieval.features.precomputed import FeatureFiles
from sg_retrieval.features.runtime import resolve_precision
from sg_retrieval.pipeline.dataset import WORK, DatasetRequest, PlannedDataset, load_planned_dataset
from sg_retrieval.pipeline.packs import load_given_pack

KEY_FILE = "key.json"
PRECISIONS_VARIABLE = "SG_RETRIEVAL_PRECISIONS"
"""The environment variable that passes resolved precisions to jobs, whose hardware may differ."""


@dataclass(frozen=True, eq=False)
class Stage:
    """One step of the workflow. Its cache key covers every field but `outputs` and `data_settings`."""

    name: str
    function: Callable[..., None]
    outputs: Mapping[str, str]
    """Maps each output parameter of `function` to a file name, which may contain wildcards."""
    upstream: Sequence[Stage] | Callable[[Plan], Sequence[Stage | KeyedStage]] = ()
    settings: Mapping[str, str] = field(default_factory=dict)
    """Maps parameters of `function` to dotted names of settings or config sections."""
    params: Mapping[str, Callable[[Plan], Any]] = field(default_factory=dict)
    """Maps further parameters of `function` to functions that compute them."""
    get_key_values: Callable[[Plan], Any] = lambda plan: None
    """Returns a JSON value for whatever else changes the outputs, such as a file's digest."""
    code: Sequence[Callable[..., Any]] = ()
    """Functions and classes that `function` calls without naming them, such as methods of its arguments."""
    data_settings: Sequence[str] = ()
    """The settings behind `params` and `get_key_values`, which a result records."""
    get_replacement: Callable[[Plan], Stage | None] = lambda plan: None
    """Returns a stage with the same name and outputs, if the plan runs that one instead."""

    @property
    def output_patterns(self) -> dict[str, str]:
        """The wildcard that holds the key has the name of the stage."""
        directory = f"{WORK}/{self.name}/{{{self.name},[0-9a-f]+}}"
        return {parameter: f"{directory}/{name}" for parameter, name in self.outputs.items()}

    @property
    def log_name(self) -> str:
        return str(Path(next(iter(self.outputs.values()))).with_suffix(".log"))

    @property
    def log_pattern(self) -> str:
        return f"logs/{self.name}/{{{self.name}}}/{self.log_name}"


def _serialize_value(value: Any) -> Any:
    match value:
        case FeatureFiles():
            return value.digest
        case Features():
            return value.model_dump(mode="json", exclude={"device"})
        case BaseModel():
            return value.model_dump(mode="json")
    return value


class KeyedStage:
    """A stage under the settings of one plan."""

    def __init__(self, stage: Stage, plan: Plan) -> None:
        self.stage, self.plan = stage, plan
        upstream = stage.upstream(plan) if callable(stage.upstream) else stage.upstream
        self.upstream: list[KeyedStage] = [
            plan[parent] if isinstance(parent, Stage) else parent for parent in upstream
        ]
        self.arguments = {parameter: plan.get_setting(name) for parameter, name in stage.settings.items()}
        self.arguments |= {parameter: get_value(plan) for parameter, get_value in stage.params.items()}
        self.description = {
            "stage": stage.name,
            "code": compute_code_digest(stage.function, *stage.code),
            "upstream": [parent.directory for parent in self.upstream],
            "settings": {name: _serialize_value(plan.get_setting(name)) for name in stage.settings.values()},
            "params": {parameter: _serialize_value(self.arguments[parameter]) for parameter in stage.params},
            "values": stage.get_key_values(plan),
        }
        self.key = compute_digest(self.description)
        self.directory: str = f"{WORK}/{stage.name}/{self.key}"

    @cached_property
    def lineage(self) -> list[KeyedStage]:
        """Every stage that this one is made from, upstream first, and then itself."""
        ancestors = (ancestor for parent in self.upstream for ancestor in parent.lineage)
        return [*dict.fromkeys(ancestors), self]

    def get_ancestor(self, name: str) -> KeyedStage:
        for ancestor in self.lineage[:-1]:
            if ancestor.stage.name == name and ancestor.plan is self.plan:
                return ancestor
        raise LookupError(
            f"The rule of stage {self.stage.name} reads {name}. Add it to the stage's upstream."
        )

    def get_path(self, output: str = "output", /, **wildcards: object) -> str:
        return f"{self.directory}/{self.stage.outputs[output].format_map(wildcards)}"

    def get_log_path(self, **wildcards: object) -> str:
        return f"logs/{self.stage.name}/{self.key}/{self.stage.log_name.format_map(wildcards)}"

    def write_key_file(self) -> None:
        if not (path := Path(self.directory, KEY_FILE)).exists():
            description = {"format_version": store.FORMAT_VERSION, **self.description}
            store.write_text(path, json.dumps(description, indent=2))


class Plan:
    """One set of settings, applied to one kind of query."""

    def __init__(
        self,
        run: Run,
        overrides: Mapping[str, Any],
        query_kind: QueryKind = "whole",
        revisions: Sequence[str] = (),
    ) -> None:
        """`revisions` pins the pretrained models. By default they stay at the revision first fetched."""
        self.run, self.overrides, self.query_kind, self._revisions = run, overrides, query_kind, revisions
        pack = resolve_settings(run.config_directory, overrides)["pack"]
        self.pack = load_given_pack(pack) if pack and isinstance(pack, str) else None
        if self.pack:
            overrides = merge_settings(overrides, self.pack.settings)
            self._revisions = revisions or self.pack.revisions
        self.settings: Settings = load_settings(run.config_directory, overrides)
        self.overridden_names: set[str] = set()
        """The dotted names of the settings that this plan does not take from the base plan."""
        self._keyed_stages: dict[Stage, KeyedStage] = {}
        self._variants: dict[str, Plan] = {}

    def __getitem__(self, stage: Stage) -> KeyedStage:
        if stage not in self._keyed_stages:
            keyed = self._keyed_stages[stage] = KeyedStage(stage.get_replacement(self) or stage, self)
            self.run.keyed_stages.setdefault(keyed.directory, keyed)
        return self._keyed_stages[stage]

    def derive(
        self, overrides: Mapping[str, Any], query_kind: QueryKind | None = None, revisions: Sequence[str] = ()
    ) -> Plan:
        """Return the plan that differs from this one by the nested settings `overrides`."""
        query_kind = query_kind or self.query_kind
        if not overrides and query_kind == self.query_kind:
            return self
        if (key := compute_digest([overrides, query_kind, revisions])) not in self._variants:
            variant = Plan(self.run, merge_settings(self.overrides, overrides), query_kind, revisions)
            variant.overridden_names = self.overridden_names | flatten_settings(overrides).keys()
            self._variants[key] = variant
        return self._variants[key]

    def list_keyed_stages(self) -> list[KeyedStage]:
        return list(self._keyed_stages.values())

    def get_setting(self, dotted_name: str) -> Any:
        return self.features if dotted_name == "features" else attrgetter(dotted_name)(self.settings)

    @cached_property
    def features(self) -> Features:
        """The `features` section, with its precision resolved."""
        features, precisions = self.settings.features, json.loads(os.environ.get(PRECISIONS_VARIABLE, "{}"))
        if (key := compute_digest(features.model_dump())) not in precisions:
            precisions[key] = resolve_precision(features)
            os.environ[PRECISIONS_VARIABLE] = json.dumps(precisions)
        return features.model_copy(update={"precision": precisions[key]})

    @cached_property
    def model_revisions(self) -> list[str]:
        return list(self._revisions or map(hub.get_revision, self.settings.features.model_names))

    @cached_property
    def dataset(self) -> PlannedDataset:
        # The base plan's seed generates the demo, so that a sweep over `seed` compares on the same photos.
        settings, demo_seed = self.settings, self.run.plan.settings.seed
        request = DatasetRequest(settings.dataset, demo_seed, settings.evaluation.max_gallery)
        if settings.trains_models:
            request = request._replace(
                seed=settings.seed, fold_count=settings.evaluation.folds, test_source=settings.test_dataset
            )
        else:
            request = request._replace(
                source=settings.test_dataset or settings.dataset,
                excluded_fingerprints=self.pack.fingerprints if self.pack else (),
            )
        return load_planned_dataset(request)

    @cached_property
    def training_datasets(self) -> list[PlannedDataset]:
        """The datasets of `training_datasets`, each without the photos of `dataset` and of earlier ones."""
        datasets, seed = [self.dataset], self.run.plan.settings.seed
        for entry in self.settings.training_datasets if self.settings.trains_models else ():
            request = DatasetRequest(
                entry.path,
                demo_seed=seed,
                max_gallery=None,
                seed=seed,
                excluded_fingerprints=self.dataset.list_fingerprints(self.dataset.splits.gallery),
                excluded_hashes=tuple(name for dataset in datasets for name in dataset.photo_paths),
                exhaustive=entry.exhaustive,
            )
            datasets.append(load_planned_dataset(request))
        return datasets[1:]

    def _iterate_datasets(self) -> Iterator[PlannedDataset]:
        """A per-photo stage has one key for all datasets, so its jobs also serve the sweep's other plans."""
        yield from (self.dataset, *self.training_datasets)
        for variant in self.run.plan.sweep:
            yield from (variant.plan.dataset, *variant.plan.training_datasets)

    def get_photo_path(self, content_hash: str) -> str:
        mappings = (dataset.photo_paths for dataset in self._iterate_datasets())
        return next(paths[content_hash] for paths in mappings if content_hash in paths)

    def get_annotated_boxes(self, box_digest: str) -> Boxes:
        mappings = (dataset.boxes_by_digest for dataset in self._iterate_datasets())
        return next(boxes[box_digest] for boxes in mappings if box_digest in boxes)

    @cached_property
    def sweep(self) -> list[SweepVariant]:
        """This plan, and then each distinct variant of its sweep."""
        default_path = self.run.config_directory / "sweeps" / f"{self.settings.potentials}.yaml"
        variants: dict[str, SweepVariant] = {}
        for name, overrides in [(None, {}), *read_sweep(Path(self.settings.sweep or default_path))]:
            plan = self.derive(overrides)
            differences = find_differences(self.settings, plan.settings)
            changes = differences
            if differences.keys() & {"preset", "pack"}:
                # List what the variant sets, and not the many settings that these two imply.
                values = flatten_settings(plan.settings.model_dump())
                listed_names = plan.overridden_names - ({"seed"} - differences.keys())
                changes = {key: value for key, value in values.items() if key in listed_names}
            first = variants.setdefault(key := compute_digest(differences), SweepVariant(name, changes, plan))
            variants[key] = first._replace(name=first.name or name)
        return list(variants.values())


class SweepVariant(NamedTuple):
    name: str | None
    changes: dict[str, Any]
    """The settings in which it differs from the base, by dotted name."""
    plan: Plan


class Run:
    def __init__(self, config_directory: Path, overrides: Mapping[str, Any]) -> None:
        self.config_directory = config_directory
        self.keyed_stages: dict[str, KeyedStage] = {}
        """Every stage keyed so far in any plan, by directory."""
        self.compares_kept_runs_only = False
        """Whether the only target is the comparison, so that this run's settings apply to nothing."""
        self.plan = Plan(self, overrides)

    def find_producers(self, paths: Iterable[str]) -> list[KeyedStage]:
        """Return the distinct stages that write the files `paths`."""
        directories = dict.fromkeys("/".join(Path(path).parts[:3]) for path in paths)
        return [self.keyed_stages[directory] for directory in directories]
