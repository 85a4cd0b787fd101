"""The trained closed-vocabulary potentials, and the format of their labels."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float, Float32

from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.graph import SceneObject
from sg_retrieval.core.store import Layout
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.closed_vocabulary.refinement import BoxRefiner, RefinedPhoto
from sg_retrieval.models.linear import compute_products, log_sigmoid

# Label prefixes, because a word such as "glass" can be both an object name and an attribute.
OBJECT, ATTRIBUTE = "object:", "attribute:"


def list_box_labels(vocabulary: Vocabulary) -> tuple[str, ...]:
    """Return the prefixed object names of `vocabulary`, then its prefixed attributes."""
    return (
        *(OBJECT + name for name in vocabulary.objects),
        *(ATTRIBUTE + word for word in vocabulary.attributes),
    )


def get_object_terms(scene_object: SceneObject) -> tuple[str, ...]:
    """Return the labels whose log probabilities sum to the unary score of `scene_object`."""
    return (OBJECT + scene_object.name, *(ATTRIBUTE + word for word in scene_object.attributes))


class ScoredPhoto(NamedTuple):
    boxes: Boxes
    term_scores: Float32[np.ndarray, "labels+1 boxes"]
    """log P(label | box) for each label, then the weighted log objectness."""


@dataclass(frozen=True, eq=False)
class AppearanceModel:
    """The unary potentials: one calibrated SVM per label, on refined boxes."""

    LAYOUT: ClassVar = Layout(
        "AppearanceModel",
        labels="labels",
        weights="weights",
        thinly_supported="thinly_supported",
        refiner="refiner",
        objectness_weight="objectness_weight",
        validation_peaks="validation_peaks",
        mean_ious="mean_ious",
    )

    labels: tuple[str, ...]
    weights: Float32[np.ndarray, "labels width+1"]
    """Linear models from a box's features to the logit of P(label | box), bias last."""
    thinly_supported: tuple[str, ...]
    """Those with fewer than `platt.MIN_POSITIVES` validation positives."""
    refiner: BoxRefiner
    objectness_weight: float
    validation_peaks: Float[np.ndarray, "labels+1 photos"]
    """Each term's highest score in each validation photo."""
    mean_ious: Float[np.ndarray, " labels"]
    """The mean IoU of each name's best box with the validation objects of that name."""

    @cached_property
    def label_indices(self) -> dict[str, int]:
        return {label: row for row, label in enumerate(self.labels)}

    def list_terms(self, scene_object: SceneObject) -> list[int]:
        """Return the rows of `ScoredPhoto.term_scores` that sum to the log of Φ for `scene_object`."""
        return [*(self.label_indices[label] for label in get_object_terms(scene_object)), len(self.labels)]

    def score_boxes(self, photo: Regions, device: str = "cpu") -> ScoredPhoto:
        return self.score_refined_boxes(self.refiner.refine_photo(photo), device)

    def score_refined_boxes(self, photo: RefinedPhoto, device: str = "cpu") -> ScoredPhoto:
        regions, log_objectness = photo
        logits = compute_products(self.weights[:, :-1], regions.features, device) + self.weights[:, -1:]
        term_scores = np.vstack([log_sigmoid(logits), self.objectness_weight * log_objectness])
        return ScoredPhoto(regions.boxes, term_scores)


@dataclass(frozen=True, slots=True, eq=False)
class GeometryModel:
    """The pairwise potentials: calibrated Gaussian mixtures over box geometry."""

    LAYOUT: ClassVar = Layout(
        "GeometryModel",
        names="names",
        parameters="parameters",
        thinly_supported="thinly_supported",
        mean_scores="mean_scores",
    )

    names: tuple[str, ...]
    """The predicate of a generic mixture, or the `format_triplet_name` of a triplet-specific one."""
    parameters: Float32[np.ndarray, "mixtures parameters"]
    """Rows from `pack_mixture`."""
    thinly_supported: tuple[str, ...]
    """Those with fewer than `platt.MIN_POSITIVES` validation positives."""
    mean_scores: Float[np.ndarray, " mixtures"]
    """Each mixture's log Ψ at the mean log density of all validation positives."""


def format_triplet_name(subject: str, predicate: str, object_: str) -> str:
    # Normalized labels contain no underscores, so the name is unambiguous.
    return f"{subject}_{predicate}_{object_}"
