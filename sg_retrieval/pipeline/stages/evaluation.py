"""The model families, and the stages from scores to ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import (
    compute_code_digest,
    compute_digest,
    compute_file_digest,
)
from sg_retrieval.datasets.splits import TRAIN, VALIDATION
from sg_retrieval.evaluation.given_scores import import_scores
from sg_retrieval.evaluation.packs import export_pack, import_pack
from sg_retrieval.evaluation.queries import QueryKind
from sg_retrieval.evaluation.scoring import (
    gather_scores,
    rank_full_gallery,
    rank_repeat,
    rank_small_gallery,
    score_shard,
)
from sg_retrieval.models.loading import (
    ClosedVocabularyModel,
    GivenScoresModel,
    Model,
    OpenVocabularyModel,
    WholePhotoModel,
)
from sg_retrieval.models.own_potential import OwnPotentialModel
from sg_retrieval.pipeline.plan import KeyedStage, Plan, Stage
from sg_retrieval.pipeline.results import Result
from sg_retrieval.pipeline.stages.closed_vocabulary import appearance, geometry
from sg_retrieval.pipeline.stages.extraction import annotations, features, get_photos_digest
from sg_retrieval.pipeline.stages.open_vocabulary import packs, query_embeddings
from sg_retrieval.pipeline.stages.own_potential import own_potentials, potential_source
from sg_retrieval.pipeline.stages.query_sets import queries

# What the user brings.


def get_pack_digest(plan: Plan) -> str:
    """Also refuse a pack that does not record its photos, if it was trained on all of this dataset."""
    pack, dataset = plan.pack, plan.dataset.metadata
    assert pack, "Only a plan with a pack has this stage."
    if not pack.fingerprints and dataset.name in pack.dataset_names and not dataset.has_training_split:
        raise InputError(
            f"{pack.path} was trained on {dataset.name}, so it cannot be evaluated on it. "
            "Name another dataset, or remove pack to cross-fit new models."
        )
    return pack.digest


def get_scores_path(plan: Plan) -> Path:
    if not (path := Path(str(plan.settings.scores))).is_file():
        raise InputError(f"{path.absolute()}: scores names no such file.")
    return path


imported_pack = Stage(
    "imported_pack",
    import_pack,
    {"output": "pack.h5"},
    get_key_values=get_pack_digest,
    data_settings=["pack"],
)
imported_scores = Stage(
    "imported_scores",
    import_scores,
    {"output": "shard.h5"},
    upstream=[queries],
    get_key_values=lambda plan: compute_file_digest(get_scores_path(plan)),
    data_settings=["scores"],
)

# Model families.


@dataclass(frozen=True)
class Family:
    """What one value of the `potentials` setting trains and scores with."""

    model_type: type[Model]
    upstream: Sequence[Stage]
    """The stages that write the fields of `model_type`, in the same order."""
    baseline: str | None = None
    """The `potentials` of the method that tables list beside this one."""
    untrained_label: str | None = None
    """The method's name in tables, if it trains on no photo."""


FAMILIES = {
    "study": Family(ClosedVocabularyModel, [annotations, appearance, geometry]),
    "open": Family(OpenVocabularyModel, [query_embeddings, packs], baseline="whole_photo"),
    "whole_photo": Family(WholePhotoModel, [query_embeddings], untrained_label="SigLIP alone"),
}


GIVEN_PACK = replace(FAMILIES["open"], upstream=[query_embeddings, imported_pack])
GIVEN_SCORES = Family(GivenScoresModel, [])
OWN_POTENTIAL = Family(OwnPotentialModel, [*FAMILIES["study"].upstream, potential_source, own_potentials])


def get_family(plan: Plan) -> Family:
    if plan.settings.scores:
        return GIVEN_SCORES
    if plan.settings.pairwise_potential:
        return OWN_POTENTIAL
    family = FAMILIES[plan.settings.potentials]
    return GIVEN_PACK if plan.pack and packs in family.upstream else family


def require_boxes(plan: Plan) -> None:
    """Refuse a result that needs features before any is extracted."""
    if plan.settings.scores:
        raise InputError(
            f"This result needs boxes, and scores={plan.settings.scores} has none. "
            "Ask for table1.csv, comparison.csv or query_set.csv, or remove scores."
        )


def list_model_paths(plan: Plan, fold: int) -> list[str]:
    return [plan[stage].get_path(fold=fold) for stage in get_family(plan).upstream]


def get_model(plan: Plan, fold: int) -> Model:
    return get_family(plan).model_type(*list_model_paths(plan, fold))


def list_methods(plan: Plan, query_kind: QueryKind = "whole") -> list[Plan]:
    """Return the plans that have measured rows in a table: this method, and its baseline if it has one."""
    methods = [plan.derive({}, query_kind)]
    if baseline := get_family(plan).baseline:
        baseline_kind = "own_as_typed" if query_kind == "own" else query_kind
        methods.append(plan.derive({"potentials": baseline}, baseline_kind))
    return methods


# Scoring and ranking.


def list_shard_upstream(plan: Plan) -> list[Stage]:
    require_boxes(plan)
    return [queries, features, *get_family(plan).upstream]


shards = Stage(
    "shards",
    score_shard,
    {"output": "{shard}.h5"},
    upstream=list_shard_upstream,
    settings={"inference": "inference"},
    get_key_values=lambda plan: [get_photos_digest(plan), compute_code_digest(get_family(plan).model_type)],
)
scores = Stage(
    "scores",
    gather_scores,
    {"output": "scores.h5"},
    upstream=lambda plan: [imported_scores if plan.settings.scores else shards],
)
ranks = Stage("ranks", rank_full_gallery, {"output": "ranks.h5"}, upstream=[scores])
small_gallery = Stage(
    "small_gallery",
    rank_small_gallery,
    {"output": "ranks.h5"},
    upstream=[scores],
    settings={"size": "evaluation.small_gallery", "seed": "seed"},
)
repeats = Stage(
    "repeats",
    rank_repeat,
    {"output": "{repeat}.h5"},
    upstream=[ranks],
    settings={"size": "evaluation.queries_per_repeat", "seed": "seed"},
)


def list_shard_paths(keyed: KeyedStage) -> list[str]:
    return [keyed.get_path(shard=shard) for shard in range(len(keyed.plan.dataset.shards))]


def list_repeat_paths(plan: Plan) -> list[str]:
    return [plan[repeats].get_path(repeat=repeat) for repeat in range(plan.settings.evaluation.repeats)]


# Export.


def list_training_fingerprints(plan: Plan) -> list[str]:
    return [
        fingerprint
        for dataset in (plan.dataset, *plan.training_datasets)
        for fingerprint in dataset.list_fingerprints(
            dataset.splits.get_photo_indices(len(dataset.folds), TRAIN, VALIDATION)
        )
    ]


exported_pack = Stage(
    "exported_pack",
    export_pack,
    {"output": "pack.h5"},
    upstream=[packs],
    get_key_values=lambda plan: compute_digest(list_training_fingerprints(plan)),
)


def list_pack_sources(plan: Plan) -> list[str]:
    if not plan.settings.trains_models:
        raise InputError("results/pack.h5 is trained by this run. Remove the settings pack and scores.")
    if packs not in get_family(plan).upstream:
        raise InputError("Only the open-vocabulary model makes a pack. Add --config preset=modern.")
    return [plan[exported_pack].get_path()]


RESULTS = [Result("pack", ["pack.h5"], list_pack_sources)]
