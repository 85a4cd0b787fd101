"""The stages that train the open-vocabulary model."""

from typing import Any, Literal

from sg_retrieval.datasets.annotations import Annotations, store_annotations
from sg_retrieval.evaluation.queries import embed_queries
from sg_retrieval.models.open_vocabulary.training import embed_dataset_text, fit_fold, fit_pack
from sg_retrieval.models.open_vocabulary.training.training_set import select_fold_photos
from sg_retrieval.pipeline.dataset import Photo
from sg_retrieval.pipeline.plan import Plan, Stage
from sg_retrieval.pipeline.stages.extraction import annotations, features, get_photos_digest, models
from sg_retrieval.pipeline.stages.query_sets import queries


def list_fold_photos(plan: Plan, fold: int, role: Literal["training", "validation"]) -> list[Photo]:
    indices = getattr(select_fold_photos(plan.dataset.splits, fold, plan.settings.seed), role)
    return [plan.dataset.photos[index] for index in indices]


def describe_pack(plan: Plan) -> dict[str, Any]:
    """Return the provenance that a pack stores. An index extracts features with these models and settings."""
    return {
        "features": plan.settings.features.model_dump(exclude={"device"}),
        "revisions": plan.model_revisions,
        "dataset": plan.dataset.metadata.name,
        "generated": plan.dataset.metadata.generated,
        "training_datasets": [dataset.metadata.name for dataset in plan.training_datasets],
        "seed": plan.settings.seed,
    }


def describe_training_datasets(plan: Plan) -> list[list[str]]:
    return [
        [dataset.metadata.annotations_digest, dataset.photos_digest] for dataset in plan.training_datasets
    ]


training_annotations = Stage(
    "training_annotations",
    store_annotations,
    {"output": "{dataset}.h5"},
    get_key_values=describe_training_datasets,
    code=[Annotations],
    data_settings=["training_datasets"],
)
dataset_embeddings = Stage(
    "dataset_embeddings",
    embed_dataset_text,
    {"embeddings": "embeddings.h5", "head": "head.h5"},
    upstream=[models, annotations, training_annotations],
    settings={"settings": "features", "seed": "seed"},
)
query_embeddings = Stage(
    "query_embeddings",
    embed_queries,
    {"output": "embeddings.h5"},
    upstream=[models, queries],
    settings={"settings": "features"},
)
open_potentials = Stage(
    "open_potentials",
    fit_fold,
    {"output": "{fold}.h5"},
    upstream=[annotations, training_annotations, features, dataset_embeddings],
    settings={"settings": "open_vocabulary", "seed": "seed"},
    get_key_values=get_photos_digest,
)
packs = Stage(
    "packs",
    fit_pack,
    {"output": "{fold}.h5"},
    upstream=[open_potentials],
    settings={"settings": "weights", "seed": "seed"},
    params={"provenance": describe_pack},
)
