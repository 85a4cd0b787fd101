"""The stages from annotations to features."""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from sg_retrieval.core.hashing import (
    compute_source_digest,
)
from sg_retrieval.datasets.annotations import Annotations, store_annotations
from sg_retrieval.features import hub, precomputed
from sg_retrieval.features.backbones.alexnet import fetch_alexnet
from sg_retrieval.features.backbones.fine_tuning import fine_tune_fold
from sg_retrieval.features.extraction import extract_box_features, extract_features, get_backbone_module
from sg_retrieval.features.proposals.gop import propose_boxes
from sg_retrieval.pipeline.dataset import DATASET_CACHE, Photo, PlannedDataset
from sg_retrieval.pipeline.plan import Plan, Stage

SHARED_NETWORK = "all"
"""The value of the `network` wildcard for features that all folds share. Otherwise it is a fold."""

# Annotations.

annotations = Stage(
    "annotations",
    store_annotations,
    {"output": "annotations.h5"},
    get_key_values=lambda plan: plan.dataset.metadata.annotations_digest,
    code=[Annotations],
    data_settings=["dataset", "test_dataset", "seed", "evaluation.folds", "evaluation.max_gallery"],
)


def get_photos_digest(plan: Plan) -> str:
    """The annotations' key omits the photos' content, so a stage that reads photos or features adds it."""
    return plan.dataset.photos_digest


# Boxes and features. Unless a network is fine-tuned, their keys do not depend on the dataset.


def uses_detector(plan: Plan) -> bool:
    return plan.settings.features.backbone == "owlvit"


def uses_alexnet(plan: Plan) -> bool:
    return plan.settings.features.backbone == "alexnet"


def uses_precomputed_features(plan: Plan) -> bool:
    return plan.settings.features.backbone == "precomputed"


@cache
def _find_feature_files(dataset: PlannedDataset, directory: str) -> precomputed.FeatureFiles:
    cache_file = DATASET_CACHE / f"features-{compute_source_digest(precomputed.__name__)}.json"
    return precomputed.find_feature_files(Path(directory).absolute(), dataset.describe_photos(), cache_file)


def _create_import_stage(stage: Stage, function: Callable[..., None], *upstream: Stage) -> Stage:
    """Return the replacement of a feature stage for the `precomputed` backbone."""
    return Stage(
        stage.name,
        function,
        stage.outputs,
        upstream=upstream,
        params={"files": lambda plan: _find_feature_files(plan.dataset, plan.settings.features.model)},
        get_key_values=get_photos_digest,
        data_settings=["features.backbone", "features.model"],
    )


def uses_fine_tuning(plan: Plan) -> bool:
    return uses_alexnet(plan) and plan.settings.fine_tuning.steps > 0


def get_alexnet_revision(plan: Plan) -> str:
    source = plan.settings.features.model
    return source if source in {"torchvision", "random"} else hub.get_revision(source)


def list_feature_upstream(plan: Plan) -> list[Stage]:
    if uses_detector(plan):
        return [models]
    return [fine_tuning if uses_fine_tuning(plan) else alexnet if uses_alexnet(plan) else models, proposals]


models = Stage(
    "models",
    hub.fetch_model,
    {"output": "{model}.json"},
    get_key_values=lambda plan: [plan.settings.features.model_names, plan.model_revisions],
)
alexnet = Stage(
    "alexnet",
    fetch_alexnet,
    {"output": "alexnet.h5"},
    settings={"source": "features.model"},
    get_key_values=get_alexnet_revision,
)
proposals = Stage("proposals", propose_boxes, {"output": "{photo}.h5"}, settings={"settings": "proposals"})
fine_tuning = Stage(
    "fine_tuning",
    fine_tune_fold,
    {"output": "{fold}.h5"},
    upstream=[alexnet, proposals, annotations],
    settings={"features": "features", "settings": "fine_tuning", "seed": "seed"},
    get_key_values=get_photos_digest,
)
features = Stage(
    "features",
    extract_features,
    {"output": "{network}/{photo}.h5"},
    upstream=list_feature_upstream,
    settings={"settings": "features"},
    get_key_values=lambda plan: compute_source_digest(get_backbone_module(plan.settings.features)),
    get_replacement=lambda plan: imported_features if uses_precomputed_features(plan) else None,
)
annotated_features = Stage(
    "annotated_features",
    extract_box_features,
    {"output": "{network}/{photo}-{boxes}.h5"},
    upstream=[features],
    settings={"settings": "features"},
    get_replacement=lambda plan: imported_annotated_features if uses_precomputed_features(plan) else None,
)
imported_features: Stage = _create_import_stage(features, precomputed.import_features)
imported_annotated_features: Stage = _create_import_stage(
    annotated_features, precomputed.import_box_features, features
)
PHOTO_STAGES = (proposals, features, annotated_features)
"""These write one file for each photo, in the batch jobs of `pipeline.batches`."""


def get_network(plan: Plan, fold: int | str) -> str:
    return str(fold) if uses_fine_tuning(plan) else SHARED_NETWORK


def list_region_paths(plan: Plan, fold: int | str, photos: Iterable[Photo]) -> list[str]:
    keyed, network = plan[features], get_network(plan, fold)
    return [keyed.get_path(network=network, photo=photo.content_hash) for photo in photos]


def list_annotated_region_paths(plan: Plan, fold: int | str, photos: Iterable[Photo]) -> list[str]:
    keyed, network = plan[annotated_features], get_network(plan, fold)
    return [
        keyed.get_path(network=network, photo=photo.content_hash, boxes=photo.box_digest) for photo in photos
    ]
