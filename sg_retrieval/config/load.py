"""Loading the config: the defaults, then a preset, then the user's overrides."""

import difflib
import logging
import re
from collections.abc import Iterable, Mapping
from functools import cache, reduce
from pathlib import Path
from typing import Any, Literal, Self, get_origin

import yaml
from pydantic import Field, NonNegativeInt, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from sg_retrieval.config.schema import (
    Appearance,
    Calibration,
    Evaluation,
    Features,
    FineTuning,
    OpenVocabulary,
    Proposals,
    Queries,
    Refinement,
    Relations,
    Section,
    TrainingDataset,
    Weighting,
    Windows,
)
from sg_retrieval.core.errors import InputError
from sg_retrieval.inference.options import Inference

PATH_SETTINGS = (
    "dataset",
    "test_dataset",
    "training_datasets",
    "query_set",
    "sweep",
    "photos",
    "pack",
    "scores",
    "pairwise_potential",
    "features.model",
    "features.whole_photo_model",
)
TEXT_SETTINGS = (*PATH_SETTINGS, "query_id", "run_name")
"""Settings whose values are text even where they look like numbers, as `photos=2024_06` does."""

log = logging.getLogger(__name__)


class Settings(Section):
    dataset: str
    test_dataset: str | None
    training_datasets: tuple[TrainingDataset, ...]
    preset: str
    run_name: str | None = Field(pattern=r"^\w[\w .,=+-]{0,99}$")
    seed: NonNegativeInt
    potentials: Literal["study", "open", "whole_photo"]
    query_set: str | None
    sweep: str | None
    query_id: str | None
    photos: str | None
    pack: str | None
    scores: str | None
    pairwise_potential: str | None
    proposals: Proposals
    features: Features
    fine_tuning: FineTuning
    refinement: Refinement
    windows: Windows
    appearance: Appearance
    relations: Relations
    calibration: Calibration
    open_vocabulary: OpenVocabulary
    weights: Weighting
    queries: Queries
    inference: Inference
    evaluation: Evaluation

    @property
    def trains_models(self) -> bool:
        return not (self.pack or self.scores)

    @field_validator("training_datasets", mode="before")
    @classmethod
    def _expand_training_datasets(cls, value: Any) -> list[Any]:
        """Accept a path in place of an entry, and an entry in place of the list."""
        entries = value if isinstance(value, list | tuple) else [value] if value else []
        return [{"path": entry} if isinstance(entry, str) else entry for entry in entries]

    @model_validator(mode="after")
    def _check_compatibility(self) -> Self:
        if self.pack and self.scores:
            raise ValueError("pack and scores are two methods to evaluate. Give each its own run")
        if self.training_datasets and self.potentials == "study" and self.trains_models:
            raise ValueError(
                "training_datasets needs an open vocabulary. Set preset=modern, or remove training_datasets"
            )
        if self.pairwise_potential and (self.potentials != "study" or not self.trains_models):
            raise ValueError("pairwise_potential needs preset classic or paper, without pack and scores")
        uses_detector = self.features.backbone == "owlvit"
        if uses_detector == (self.potentials == "study"):
            raise ValueError(
                "the owlvit backbone needs potentials open or whole_photo, and other backbones need study"
            )
        if uses_detector and not self.features.whole_photo_model:
            raise ValueError("the owlvit backbone needs features.whole_photo_model")
        return self


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected `name: value` lines.")
    return restore_text_settings(merge_settings({}, content), [path])


def _map_setting_types(section: Any) -> dict[str, Any]:
    """Map the dotted name of each setting in `section` to its type."""
    types = {name: field.annotation for name, field in getattr(section, "model_fields", {}).items()}
    return types | {
        f"{name}.{inner}": kind
        for name, part in types.items()
        for inner, kind in _map_setting_types(part).items()
    }


_SETTING_TYPES = _map_setting_types(Settings)
_CHOICE_SETTINGS = {"preset", "device"} | {
    name.rpartition(".")[2] for name, kind in _SETTING_TYPES.items() if get_origin(kind) is Literal
}


def _normalize_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def merge_settings(base: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    """An override of one nested key keeps its siblings. Names and choices may have any case and spacing."""
    result = dict(base)
    for name, value in override.items():
        section = result.get(key := _normalize_name(name))
        if isinstance(value, Mapping):
            result[key] = merge_settings(section if isinstance(section, Mapping) else {}, value)
        # A section whose lines are all commented out is null.
        elif value is not None or not isinstance(section, Mapping):
            result[key] = (
                _normalize_name(value) if key in _CHOICE_SETTINGS and isinstance(value, str) else value
            )
    return result


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of the nested `settings` by dotted name."""
    result: dict[str, Any] = {}
    for name, value in settings.items():
        is_section = isinstance(value, Mapping)
        result |= flatten_settings(value, f"{prefix}{name}.") if is_section else {prefix + name: value}
    return result


def _is_text(value: object) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_text, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str | None)


def restore_text_settings(
    settings: Mapping[str, Any], files: Iterable[Path], typed_values: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Undo the conversion of `TEXT_SETTINGS` to numbers, dates and booleans.

    `settings` came from the YAML `files` and then from `typed_values`, the strings on the command line.
    """
    result = merge_settings({}, settings)
    values = flatten_settings(result)
    if converted_names := [name for name in TEXT_SETTINGS if not _is_text(values.get(name))]:
        sources = [
            *(yaml.load(path.read_bytes(), yaml.BaseLoader) or {} for path in files),
            typed_values or {},
        ]
        texts = flatten_settings(reduce(merge_settings, sources, {}))
        for name in filter(texts.__contains__, converted_names):
            section, _, key = name.rpartition(".")
            (result[section] if section else result)[key] = texts[name]
    return result


def select_known_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of a parent workflow's `config` that are settings of this one."""
    config = merge_settings({}, config)
    for name in config.keys() - Settings.model_fields.keys():
        if matches := difflib.get_close_matches(name, Settings.model_fields, 1, cutoff=0.85):
            log.warning("sg-retrieval ignores the config key %s. Did you mean %s?", name, matches[0])
    return {name: value for name, value in config.items() if name in Settings.model_fields}


def _format_validation_error(detail: ErrorDetails) -> str:
    name = ".".join(map(str, detail["loc"]))
    if not name:
        return f"{detail['msg'].removeprefix('Value error, ')}."
    if detail["type"] == "missing":
        return f"{name} is not set."
    if detail["type"] != "extra_forbidden":
        return f"{name} is {detail['input']!r}: {detail['msg'].lower()}."
    in_other_sections = [known for known in _SETTING_TYPES if known.endswith(f".{detail['loc'][-1]}")]
    nearest = in_other_sections or difflib.get_close_matches(name, _SETTING_TYPES, 1, cutoff=0)
    return f"{name} is not a setting. Did you mean {nearest[0]}?"


# A sweep loads the settings of up to 2,000 variants.
_read_config_file = cache(read_yaml)


def resolve_settings(config_directory: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults under the preset and then `overrides`, not yet validated."""
    defaults = _read_config_file(config_directory / "config.yaml")
    presets = {_normalize_name(path.stem): path for path in (config_directory / "presets").glob("*.yaml")}
    preset = str(merge_settings(defaults, overrides).get("preset"))
    if preset not in presets:
        raise InputError(f"preset is {preset!r}: choose one of {', '.join(sorted(presets))}.")
    return merge_settings(merge_settings(defaults, _read_config_file(presets[preset])), overrides)


def load_settings(config_directory: Path, overrides: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(resolve_settings(config_directory, overrides))
    except ValidationError as error:
        details = "\n".join(f"  {_format_validation_error(detail)}" for detail in error.errors())
        raise InputError(f"{config_directory / 'config.yaml'} or its overrides:\n{details}") from error
