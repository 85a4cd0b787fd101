"""The stages of the setting `pairwise_potential`."""

from pathlib import Path

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import compute_file_digest
from sg_retrieval.models.own_potential import copy_source, fit_own_potential
from sg_retrieval.pipeline.plan import Plan, Stage
from sg_retrieval.pipeline.stages.extraction import annotations


def get_potential_digest(plan: Plan) -> str:
    if not (path := Path(str(plan.settings.pairwise_potential))).is_file():
        raise InputError(f"{path.absolute()}: pairwise_potential names no such file.")
    return compute_file_digest(path)


potential_source = Stage(
    "potential_source",
    copy_source,
    {"output": "potential.py"},
    params={"digest": get_potential_digest},
    data_settings=["pairwise_potential"],
)
own_potentials = Stage(
    "own_potentials",
    fit_own_potential,
    {"output": "{fold}.h5"},
    upstream=[potential_source, annotations],
    settings={"seed": "seed"},
)
