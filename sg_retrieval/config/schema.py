"""The schema of each config section."""

from typing import Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)


class Section(BaseModel):
    """Defaults are only in config/config.yaml."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class TrainingDataset(Section):
    path: str
    exhaustive: bool = False
    """Whether every instance of each of the dataset's object names is annotated."""


class Proposals(Section):
    superpixels: PositiveInt
    seeds: PositiveInt
    max_overlap: float = Field(gt=0, le=1)
    max_boxes: PositiveInt


class Features(Section):
    backbone: Literal["roi", "alexnet", "owlvit", "precomputed"]
    model: str
    whole_photo_model: str | None = None
    photo_size: int = Field(ge=64)
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"]
    device: str = Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")

    @property
    def model_names(self) -> list[str]:
        return [self.model, str(self.whole_photo_model)] if self.backbone == "owlvit" else [self.model]


class FineTuning(Section):
    steps: NonNegativeInt
    foreground: PositiveInt
    background: PositiveInt
    learning_rate: PositiveFloat


class Refinement(Section):
    boxes: NonNegativeInt
    max_overlap: float = Field(gt=0, le=1)


class Windows(Section):
    background_per_photo: PositiveInt
    whitening: float = Field(ge=0, le=0.99)


class Appearance(Section):
    cost: PositiveFloat
    balanced: bool
    mining_rounds: NonNegativeInt
    attribute_negatives: Literal["objects", "all"]


class Relations(Section):
    max_components: int = Field(ge=1, le=32)
    specific_threshold: int = Field(ge=2)
    covariance_floor: PositiveFloat
    outlier_weight: float = Field(ge=0, lt=1)


class Calibration(Section):
    negative_ratio: PositiveFloat
    negatives: Literal["hard", "random"]
    pairs: Literal["candidates", "annotated"]
    shrinkage: PositiveFloat
    objectness_weight: NonNegativeFloat


class OpenVocabulary(Section):
    boxes: PositiveInt
    classifiers: bool
    mirror: bool


class Weights(Section):
    """The weight of each score term, relative to a weight of 1 for an object's name."""

    attribute: NonNegativeFloat
    relationship: NonNegativeFloat
    missing_object: NonNegativeFloat
    missing_attribute: NonNegativeFloat
    missing_relationship: NonNegativeFloat
    whole_photo: NonNegativeFloat
    co_occurrence: NonNegativeFloat
    clutter: NonNegativeFloat


class Weighting(Section):
    short: Weights
    long: Weights
    learn: bool
    cost: PositiveFloat
    allow_missing: bool
    max_overlap: float = Field(ge=0, le=1)


class Queries(Section):
    attributes: bool
    relationships: bool
    shuffle_predicates: bool


class Evaluation(Section):
    repeats: PositiveInt
    queries_per_repeat: PositiveInt
    small_gallery: PositiveInt
    solver_queries: PositiveInt
    folds: int = Field(ge=2)
    max_gallery: int = Field(ge=2)
