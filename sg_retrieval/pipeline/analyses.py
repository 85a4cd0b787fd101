"""The stages of the analyses, the sweep and the report. They follow from `evaluation.analyses`."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass, is_dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from sg_retrieval.core.hashing import compute_digest
from sg_retrieval.evaluation.analyses import (
    Analysis,
    MeasurementFiles,
    Method,
    list_analyses,
    list_input_names,
    write_analysis,
    write_measurements,
)
from sg_retrieval.evaluation.analyses.cases import GalleryPhoto
from sg_retrieval.evaluation.analyses.query_set import SUMMARY, write_query_set
from sg_retrieval.evaluation.queries import QueryKind
from sg_retrieval.evaluation.report import Section, write_report
from sg_retrieval.models.loading import Model
from sg_retrieval.pipeline import stages, table1
from sg_retrieval.pipeline.plan import KeyedStage, Plan, Stage
from sg_retrieval.pipeline.results import Result

SUFFIXES = ("csv", "png", "pdf", "txt")
SETTINGS_OUTSIDE_REPORT = {"query_id", "photos", "run_name", "sweep"}


class Input(NamedTuple):
    """A value that a function receives by naming it as a parameter. Paths in it become the job's inputs."""

    get_value: Callable[[Plan], Any]
    settings: tuple[str, ...] = ()
    """The settings that `get_value` reads, which a result records."""
    get_dependencies: Callable[[Plan], Any] | None = None
    """Replaces `get_value` during planning, in the key and as the source of the input files."""


def _select_output(stage: Stage, query_kind: QueryKind = "whole") -> Input:
    return Input(lambda plan: plan.derive({}, query_kind)[stage].get_path())


def _select_setting(name: str) -> Input:
    return Input(lambda plan: plan.get_setting(name), (name,))


def _select_methods(query_kind: QueryKind) -> Input:
    def list_methods(plan: Plan) -> list[Method]:
        outputs = stages.queries, stages.scores, stages.ranks
        return [
            Method(table1.get_row_labels(method), *(method[stage].get_path() for stage in outputs))
            for method in stages.list_methods(plan, query_kind)
        ]

    return Input(list_methods, ("preset", "potentials"))


def _list_gallery(plan: Plan) -> list[GalleryPhoto]:
    stages.require_boxes(plan)
    splits, models = plan.dataset.splits, [stages.get_model(plan, fold) for fold in plan.dataset.folds]
    photos = [plan.dataset.photos[number] for number in splits.gallery]
    return [
        GalleryPhoto(photo.path, models[fold], stages.list_region_paths(plan, fold, [photo])[0])
        for photo, fold in zip(photos, splits.gallery_folds, strict=True)
    ]


def _list_annotated_regions(plan: Plan) -> list[str]:
    stages.require_boxes(plan)
    if stages.uses_detector(plan):
        return []
    splits = plan.dataset.splits
    return [
        stages.list_annotated_region_paths(plan, fold, [plan.dataset.photos[number]])[0]
        for number, fold in zip(splits.gallery, splits.gallery_folds, strict=True)
    ]


def _list_direction_models(plan: Plan) -> list[Model]:
    return [stages.get_model(plan.derive({}, "direction"), fold) for fold in plan.dataset.folds]


def _get_negative_ratio(plan: Plan) -> float | None:
    uses_platt_scaling = stages.appearance in stages.get_family(plan).upstream
    return plan.settings.calibration.negative_ratio if uses_platt_scaling else None


INPUTS = {
    "annotations": _select_output(stages.annotations),
    "queries": _select_output(stages.queries),
    "scores": _select_output(stages.scores),
    "ranks": _select_output(stages.ranks),
    "repeats": Input(stages.list_repeat_paths, ("evaluation.repeats",)),
    "labels": Input(table1.get_row_labels, ("preset", "potentials")),
    "include_published": Input(table1.has_published_results),
    "gallery": Input(_list_gallery),
    "annotated_regions": Input(_list_annotated_regions),
    "partial_methods": _select_methods("partial"),
    "pair_methods": _select_methods("pairs"),
    "query_set_methods": _select_methods("own"),
    "query_set_model": Input(lambda plan: stages.get_model(plan.derive({}, "own"), 0), ("query_set",)),
    "direction_queries": _select_output(stages.queries, "direction"),
    "direction_models": Input(_list_direction_models),
    "job_logs": Input(table1.list_job_logs, ("evaluation.repeats",), table1.list_protocols),
    "inference": _select_setting("inference"),
    "seed": _select_setting("seed"),
    "query_id": _select_setting("query_id"),
    "solver_query_count": _select_setting("evaluation.solver_queries"),
    "negative_ratio": Input(_get_negative_ratio),
}
"""What an analysis can ask for. It can also take `measurements`, if it has a `measure_shard`."""


def _iterate_strings(value: Any) -> Iterator[str]:
    match value:
        case str():
            yield value
        case list() | tuple():
            for item in value:
                yield from _iterate_strings(item)
        case _ if is_dataclass(value) and not isinstance(value, type):
            yield from _iterate_strings(astuple(value))


def _list_planned_values(inputs: Mapping[str, Input], plan: Plan) -> list[Any]:
    return [(item.get_dependencies or item.get_value)(plan) for item in inputs.values()]


def _list_input_paths(inputs: Mapping[str, Input], plan: Plan) -> list[str]:
    strings = dict.fromkeys(_iterate_strings(_list_planned_values(inputs, plan)))
    return [text for text in strings if "/".join(text.split("/")[:3]) in plan.run.keyed_stages]


@dataclass(frozen=True, eq=False, kw_only=True)
class InputStage(Stage):
    """A stage whose upstream stages, key, input files and arguments all follow from `inputs`."""

    inputs: Mapping[str, Input]
    code_arguments: Mapping[str, Any]
    """Passes the functions in `code` to the stage's function."""

    def list_input_paths(self, plan: Plan) -> list[str]:
        return _list_input_paths(self.inputs, plan)

    def get_arguments(self, plan: Plan) -> dict[str, Any]:
        return {**self.code_arguments, **{name: item.get_value(plan) for name, item in self.inputs.items()}}


def create_stage(
    name: str,
    writer: Callable[..., None],
    outputs: Mapping[str, str],
    inputs: Mapping[str, Input],
    function: Callable[..., Any] | None = None,
    upstream: tuple[Stage, ...] = (),
) -> InputStage:
    """`writer` receives `inputs`, and the optional `function` that it applies to them."""

    def list_upstream(plan: Plan) -> list[Stage | KeyedStage]:
        return [*upstream, *plan.run.find_producers(_list_input_paths(inputs, plan))]

    return InputStage(
        name,
        writer,
        outputs,
        upstream=list_upstream,
        get_key_values=lambda plan: compute_digest(repr(_list_planned_values(inputs, plan))),
        code=[function] if function else [],
        data_settings=[setting for item in inputs.values() for setting in item.settings],
        inputs=inputs,
        code_arguments={"function": function} if function else {},
    )


def _select_inputs(function: Callable[..., Any], available: Mapping[str, Input]) -> dict[str, Input]:
    names = list_input_names(function)
    if unknown_names := [name for name in names if name not in available]:
        raise TypeError(
            f"{function.__module__}.{function.__name__} has the parameters {unknown_names}, which are not "
            f"inputs of an analysis. The inputs are {sorted(available)}."
        )
    return {name: available[name] for name in names}


def _create_measurement_stage(group: str) -> InputStage:
    functions = {
        analysis.name: analysis.measure_shard
        for analysis in list_analyses()
        if analysis.measure_shard and analysis.measurement_group == group
    }
    inputs: dict[str, Input] = {}
    for function in functions.values():
        inputs |= _select_inputs(function, INPUTS)
    # The key of `shards` covers the model, the features and the queries of a shard.
    stage = create_stage(
        f"{group}_shards", write_measurements, {"output": "{shard}.h5"}, inputs, upstream=(stages.shards,)
    )
    return replace(stage, code=list(functions.values()), code_arguments={"functions": functions})


def _create_analysis_stage(analysis: Analysis) -> InputStage:
    available = dict(INPUTS)
    if analysis.measure_shard:
        stage = MEASUREMENT_STAGES[analysis.measurement_group]
        available["measurements"] = Input(
            lambda plan: MeasurementFiles(analysis.name, stages.list_shard_paths(plan[stage]))
        )
    inputs = _select_inputs(analysis.function, available)
    outputs = {suffix: f"{analysis.name}.{suffix}" for suffix in SUFFIXES}
    return create_stage(f"{analysis.name}_analysis", write_analysis, outputs, inputs, analysis.function)


MEASUREMENT_STAGES = {
    group: _create_measurement_stage(group)
    for group in dict.fromkeys(
        analysis.measurement_group for analysis in list_analyses() if analysis.measure_shard
    )
}
ANALYSIS_STAGES = {analysis.name: _create_analysis_stage(analysis) for analysis in list_analyses()}


def _list_sections(plan: Plan) -> list[Section]:
    return [
        Section(
            analysis.name,
            analysis.title,
            analysis.shows_table,
            *map(plan[ANALYSIS_STAGES[analysis.name]].get_path, ("csv", "png", "txt")),
        )
        for analysis in list_analyses()
        if analysis.position is not None
        and (analysis.required_setting is None or plan.get_setting(analysis.required_setting))
    ]


def _format_settings(plan: Plan) -> str:
    return json.dumps(plan.settings.model_dump(mode="json", exclude=SETTINGS_OUTSIDE_REPORT), indent=2)


query_set = create_stage(
    "query_set",
    write_query_set,
    {"output": "query_set.csv"},
    {
        "queries": _select_output(stages.queries, "own"),
        "scores": _select_output(stages.scores, "own"),
        "model": INPUTS["query_set_model"],
    },
)
report = create_stage(
    "report",
    write_report,
    {"output": "report.html"},
    {
        "table1": Input(lambda plan: plan[table1.table].get_path("csv")),
        "dataset_report": _select_output(table1.dataset_report),
        "sections": Input(_list_sections, ("query_set",)),
        "settings": Input(_format_settings),
    },
)


def _list_outputs(stage: Stage, outputs: tuple[str, ...], plan: Plan) -> list[str]:
    return list(map(plan[stage].get_path, outputs))


def create_result(
    name: str, stage: Stage, outputs: tuple[str, ...], directory: str = "", **options: Any
) -> Result:
    files = [directory + stage.outputs[output] for output in outputs]
    return Result(name, files, partial(_list_outputs, stage, outputs), **options)


def _iterate_results() -> Iterator[Result]:
    report_companions = ["table1.csv"]
    for analysis in list_analyses():
        stage = ANALYSIS_STAGES[analysis.name]
        results = [create_result(stage.name, stage, SUFFIXES, "analysis/")]
        if analysis.top_level_suffixes:
            results.append(create_result(analysis.name, stage, analysis.top_level_suffixes))
        if analysis.position is not None and analysis.required_setting is None:
            report_companions += [result.files[0] for result in results]
        yield from results
    yield create_result("query_set", query_set, ("output",), companions=[f"{SUMMARY}.csv"])
    yield create_result("report", report, ("output",), companions=report_companions)


RESULTS = list(_iterate_results())
