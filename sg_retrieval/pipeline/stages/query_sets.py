"""The stage that stores each kind of queries."""

from functools import partial
from pathlib import Path

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import (
    compute_code_digest,
    compute_file_digest,
)
from sg_retrieval.datasets.query_set import JudgedQuery
from sg_retrieval.evaluation.queries import QUERY_BUILDERS, store_queries
from sg_retrieval.pipeline.plan import Plan, Stage
from sg_retrieval.pipeline.stages.extraction import annotations


def get_query_set_digest(plan: Plan) -> str | None:
    if not plan.query_kind.startswith("own"):
        return None
    if plan.settings.query_set is None:
        raise InputError("results/query_set.csv needs queries. Name their file with --config query_set=FILE.")
    if not (path := Path(plan.settings.query_set)).is_file():
        raise InputError(f"{path.absolute()}: query_set names no such file.")
    return compute_file_digest(path)


def get_query_builder(plan: Plan) -> partial[list[JudgedQuery]]:
    function, setting_names = QUERY_BUILDERS[plan.query_kind]
    return partial(function, **{name: plan.get_setting(name) for name in setting_names})


queries = Stage(
    "queries",
    store_queries,
    {"output": "queries.h5"},
    upstream=[annotations],
    settings={"settings": "queries", "seed": "seed"},
    get_key_values=lambda plan: [
        plan.query_kind,
        compute_code_digest(get_query_builder(plan).func),
        get_query_set_digest(plan),
    ],
)
