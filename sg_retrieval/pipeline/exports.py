"""The results that are requested by a label or a photo id, and the lists of a run's photos and queries."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import compute_digest
from sg_retrieval.core.json_input import clean_label
from sg_retrieval.datasets.directory import PhotoNames
from sg_retrieval.datasets.splits import TEST
from sg_retrieval.evaluation import exports
from sg_retrieval.models.closed_vocabulary.potentials import ATTRIBUTE, OBJECT
from sg_retrieval.pipeline import stages
from sg_retrieval.pipeline.plan import Plan, Stage
from sg_retrieval.pipeline.results import Result

SUGGESTION_COUNT = 5


class ExportArguments(NamedTuple):
    """The arguments of an export stage's function, besides the name."""

    paths: dict[str, Any]
    """The job's inputs. Each value is a path or a list of paths."""
    values: dict[str, Any]

    def list_paths(self) -> list[str]:
        return [
            path for value in self.paths.values() for path in ([value] if isinstance(value, str) else value)
        ]


@dataclass(frozen=True, eq=False)
class Export:
    """The files `results/<directory>/<name><suffix>`. The stage's `item` wildcard is the name's digest."""

    directory: str
    stage: Stage
    description: str
    """What a name is, for messages."""
    map_names: Callable[[Plan], Mapping[str, Any]]
    """Maps each valid name to the item that `get_arguments` takes."""
    get_arguments: Callable[[Plan, Any], ExportArguments]
    is_photo: bool = False

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.stage.outputs["output"]).suffix

    def _find_name(self, plan: Plan, requested_name: str) -> str:
        """`requested_name` may have %XX escapes, for the characters that a path cannot hold."""
        target, names = f"results/{self.directory}/{requested_name}{self.suffix}", self.map_names(plan)
        if ".." in requested_name.split("/"):
            raise InputError(f'{target}: ".." would leave the directory. Write each slash as %2F.')
        decoded_name = unquote(requested_name, errors="surrogateescape")
        for spelling in (requested_name, decoded_name):
            name = PhotoNames(names).find_name(spelling, target) if self.is_photo else clean_label(spelling)
            if name is not None and name in names:
                return name
        nearest = difflib.get_close_matches(decoded_name, names, SUGGESTION_COUNT, cutoff=0)
        spellings = (
            quote(name, " /" if self.is_photo else " ", errors="surrogateescape") for name in nearest
        )
        raise InputError(
            f'{target}: "{decoded_name}" is not {self.description}. The most similar of the {len(names):,} '
            f"are: {', '.join(spellings) or 'none'}."
        )

    def get_result(self, requested_name: str) -> Result:
        def list_sources(plan: Plan) -> list[str]:
            keyed = plan[self.stage]
            return [keyed.get_path(item=compute_digest(self._find_name(plan, requested_name)))]

        return Result(self.stage.name, [f"{self.directory}/{requested_name}{self.suffix}"], list_sources)

    def find_arguments(self, plan: Plan, item: str) -> ExportArguments:
        name = _map_digests(self, plan)[item]
        paths, values = self.get_arguments(plan, self.map_names(plan)[name])
        return ExportArguments(paths, {"name": name, **values})


@cache
def _map_digests(export: Export, plan: Plan) -> dict[str, str]:
    return {compute_digest(name): name for name in export.map_names(plan)}


def _list_model_upstream(plan: Plan, stage: Stage) -> list[Stage]:
    if stages.appearance not in stages.get_family(plan).upstream:
        raise InputError(
            "Only the presets classic and paper train SVMs and mixtures, and only without scores."
        )
    return [stage]


def _map_labels(plan: Plan, prefix: str) -> dict[str, str]:
    files = stages.map_label_files(plan.dataset)
    return {label.removeprefix(prefix): file for file, label in files.items() if label.startswith(prefix)}


def _get_svm_arguments(plan: Plan, file_name: str) -> ExportArguments:
    windows = [plan[stages.windows].get_path(fold=fold) for fold in plan.dataset.folds]
    return ExportArguments({"svm": plan[stages.svms].get_path(label=file_name), "windows": windows}, {})


def _map_predicates(plan: Plan) -> dict[str, str]:
    return {predicate: file for file, predicate in stages.map_predicate_files(plan.dataset).items()}


def _get_mixture_arguments(plan: Plan, file_name: str) -> ExportArguments:
    path = plan[stages.mixtures].get_path(predicate=file_name)
    return ExportArguments({"mixtures": path}, {"fold_count": len(plan.dataset.folds)})


@cache
def _map_photos(plan: Plan) -> dict[str, int]:
    return {photo_id: number for number, photo_id in enumerate(plan.dataset.photo_ids)}


def _list_proposal_upstream(plan: Plan) -> list[Stage]:
    stages.require_boxes(plan)
    if stages.uses_detector(plan) or stages.uses_precomputed_features(plan):
        raise InputError(
            f"The {plan.settings.features.backbone} backbone uses no proposals. "
            "Its boxes are in results/features/<photo id>.npz."
        )
    return [stages.annotations, stages.proposals]


def _get_proposal_arguments(plan: Plan, number: int) -> ExportArguments:
    path = plan[stages.proposals].get_path(photo=plan.dataset.photos[number].content_hash)
    return ExportArguments({"proposals": path}, {"size": plan.dataset.metadata.sizes[number].tolist()})


def _list_feature_upstream(plan: Plan) -> list[Stage]:
    stages.require_boxes(plan)
    return [stages.annotations, stages.features]


def _get_feature_arguments(plan: Plan, number: int) -> ExportArguments:
    """With one network a fold, take that of the fold that tests the photo, or else the first."""
    fold = int((plan.dataset.splits.roles[:, number] == TEST).argmax())
    (path,) = stages.list_region_paths(plan, fold, [plan.dataset.photos[number]])
    return ExportArguments({"regions": path}, {"size": plan.dataset.metadata.sizes[number].tolist()})


def _create_svm_export(kind: str, prefix: str, description: str) -> Export:
    upstream = partial(_list_model_upstream, stage=stages.svms)
    stage = Stage(f"{kind}_svm", exports.export_svm, {"output": "{item}.json"}, upstream)
    return Export(f"svms/{kind}", stage, description, partial(_map_labels, prefix=prefix), _get_svm_arguments)


def _create_photo_export(
    directory: str,
    suffix: str,
    function: Callable[..., None],
    list_upstream: Callable[[Plan], list[Stage]],
    get_arguments: Callable[[Plan, int], ExportArguments],
) -> Export:
    stage = Stage(
        f"photo_{directory}",
        function,
        {"output": "{item}" + suffix},
        list_upstream,
        get_key_values=stages.get_photos_digest,
    )
    return Export(directory, stage, "a photo id of results/photos.jsonl", _map_photos, get_arguments, True)


EXPORTS = [
    _create_svm_export("object", OBJECT, "an object name that every fold trains"),
    _create_svm_export("attribute", ATTRIBUTE, "an attribute that every fold trains"),
    Export(
        "mixtures",
        Stage(
            "predicate_mixtures",
            exports.export_mixtures,
            {"output": "{item}.json"},
            partial(_list_model_upstream, stage=stages.mixtures),
        ),
        "a predicate that every fold trains",
        _map_predicates,
        _get_mixture_arguments,
    ),
    _create_photo_export(
        "proposals", ".json", exports.export_proposals, _list_proposal_upstream, _get_proposal_arguments
    ),
    _create_photo_export(
        "features", ".npz", exports.export_features, _list_feature_upstream, _get_feature_arguments
    ),
]


def find_export(stage_name: str) -> Export:
    return next(export for export in EXPORTS if export.stage.name == stage_name)


photo_list = Stage(
    "photo_list",
    exports.export_photos,
    {"output": "photos.jsonl"},
    upstream=[stages.annotations],
    get_key_values=lambda plan: compute_digest(plan.dataset.describe_photos()),
)
query_list = Stage(
    "query_list", exports.export_queries, {"output": "queries.jsonl"}, upstream=[stages.queries]
)


def _list_directory(plan: Plan, stage: Stage) -> list[str]:
    return [plan[stage].directory]


def _list_output(plan: Plan, stage: Stage) -> list[str]:
    return [plan[stage].get_path()]


RESULTS = [
    Result(stage.name, [stage.outputs["output"]], partial(_list_output, stage=stage), is_kept=False)
    for stage in (photo_list, query_list)
]
NAMED_RESULTS = [
    Result(export.stage.name, [], partial(_list_directory, stage=export.stage)) for export in EXPORTS
]
"""They have no files. Through them a job that runs as its own process finds the stage of an `Export`."""
