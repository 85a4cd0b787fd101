"""The stages that train the closed-vocabulary model."""

import re
from collections.abc import Iterable
from functools import cache

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import compute_digest
from sg_retrieval.models.closed_vocabulary.appearance import calibrate_appearance, fit_label
from sg_retrieval.models.closed_vocabulary.geometry import collect_fold_pairs, fit_relationship
from sg_retrieval.models.closed_vocabulary.geometry_calibration import calibrate_geometry
from sg_retrieval.models.closed_vocabulary.potentials import list_box_labels
from sg_retrieval.models.closed_vocabulary.refinement_training import fit_refiner
from sg_retrieval.models.closed_vocabulary.windows import collect_windows
from sg_retrieval.pipeline.dataset import PlannedDataset
from sg_retrieval.pipeline.plan import Plan, Stage
from sg_retrieval.pipeline.stages.extraction import (
    annotated_features,
    annotations,
    features,
    get_photos_digest,
)


def _map_file_names(labels: Iterable[str]) -> dict[str, str]:
    """A label can contain any character, so its file name is its ASCII letters and its digest."""
    return {f"{re.sub('[^a-z0-9]+', '-', label)[:40]}-{compute_digest(label)[:8]}": label for label in labels}


@cache
def map_label_files(dataset: PlannedDataset) -> dict[str, str]:
    """Map each value of the `label` wildcard to its object name or attribute."""
    if not dataset.metadata.vocabulary.objects:
        raise InputError(
            f"Dataset {dataset.metadata.name} has no object name with training examples in every fold. "
            "Add photos, or use the same names for the same objects."
        )
    return _map_file_names(list_box_labels(dataset.metadata.vocabulary))


@cache
def map_predicate_files(dataset: PlannedDataset) -> dict[str, str]:
    """Map each value of the `predicate` wildcard to its predicate."""
    return _map_file_names(dataset.metadata.vocabulary.predicates)


def uses_candidate_pairs(plan: Plan) -> bool:
    return plan.settings.calibration.pairs == "candidates"


refiners = Stage(
    "refiners",
    fit_refiner,
    {"output": "{fold}.h5"},
    upstream=[annotations, features],
    settings={"settings": "refinement", "seed": "seed"},
    get_key_values=get_photos_digest,
)
windows = Stage(
    "windows",
    collect_windows,
    {"output": "{fold}.h5"},
    upstream=[refiners, annotated_features],
    settings={"settings": "windows", "seed": "seed"},
)
svms = Stage(
    "svms",
    fit_label,
    {"output": "{label}.h5"},
    upstream=[windows],
    settings={"settings": "appearance", "seed": "seed"},
)
appearance = Stage(
    "appearance",
    calibrate_appearance,
    {"output": "{fold}.h5"},
    upstream=[windows, svms],
    settings={"settings": "calibration", "seed": "seed"},
)
pairs = Stage("pairs", collect_fold_pairs, {"output": "{fold}.h5"}, upstream=[annotations])
mixtures = Stage(
    "mixtures",
    fit_relationship,
    {"output": "{predicate}.h5"},
    upstream=[pairs],
    settings={"settings": "relations", "seed": "seed"},
)
geometry = Stage(
    "geometry",
    calibrate_geometry,
    {"output": "{fold}.h5"},
    upstream=lambda plan: [appearance, mixtures] if uses_candidate_pairs(plan) else [mixtures],
    settings={"settings": "calibration", "seed": "seed"},
)
