"""Sweeps: lists and grids of overrides."""

import math
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from sg_retrieval.config.load import (
    Settings,
    flatten_settings,
    merge_settings,
    read_yaml,
    restore_text_settings,
)
from sg_retrieval.core.errors import InputError

MAX_VARIANTS = 2000
FIXED_SETTINGS = frozenset({"sweep", "query_set", "run_name"})


def _list_choices(name: str, value: Any) -> list[Any]:
    """A list is a choice of values, except that one value of `training_datasets` is itself a list."""
    if not isinstance(value, list):
        return [value]
    is_one_value = name == "training_datasets" and not any(isinstance(entry, list) for entry in value)
    return [value] if is_one_value else value


def _nest_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `flatten_settings`."""
    result: dict[str, Any] = {}
    for dotted_name, value in values.items():
        nested = reduce(lambda inner, name: {name: inner}, reversed(dotted_name.split(".")), value)
        result = merge_settings(result, nested)
    return result


def _expand_grid(
    name: str | None, grid: Mapping[str, list[Any]]
) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """Yield every combination. Those of a named grid also get the values that tell them apart."""
    varied_names = [key for key, choices in grid.items() if len(choices) > 1 and key != "seed"]
    for choice in product(*grid.values()):
        values = dict(zip(grid, choice, strict=True))
        suffixes = (f"{key}={format_value(values[key])}" for key in varied_names)
        yield name and ", ".join([name, *suffixes]), _nest_settings(values)


def read_sweep(path: Path) -> list[tuple[str | None, dict[str, Any]]]:
    """Return each variant's name, if it has one, and its overrides."""
    items = read_yaml(path).get("variants")
    if not isinstance(items, list) or not all(isinstance(item, Mapping) for item in items):
        raise InputError(
            f"{path}: expected `variants:` with a list such as `- inference: {{beam_width: [1, 5]}}`."
        )
    # Names and paths stay as typed, even if they look like numbers.
    typed_items = merge_settings({}, yaml.load(path.read_bytes(), yaml.BaseLoader))["variants"]
    names, grids = [], []
    for number, (item, typed_item) in enumerate(zip(items, typed_items, strict=True), 1):
        values = flatten_settings(restore_text_settings(item, [], typed_item))
        name = None if values.pop("name", None) is None else merge_settings({}, typed_item).get("name")
        if not isinstance(name, str | None):
            raise InputError(f"{path}: the name of item {number} is {name!r}. Write one piece of text.")
        if fixed_names := values.keys() & FIXED_SETTINGS:
            raise InputError(f"{path}: item {number} sets {min(fixed_names)}, which no variant can change.")
        names.append(name)
        grids.append({key: _list_choices(key, value) for key, value in values.items()})
    counts = [math.prod(map(len, grid.values())) for grid in grids]
    if 0 in counts:
        raise InputError(f"{path}: item {counts.index(0) + 1} has an empty list, so it makes no variant.")
    if sum(counts) > MAX_VARIANTS:
        raise InputError(f"{path}: makes {sum(counts):,} variants, and the limit is {MAX_VARIANTS:,}.")
    return [variant for name, grid in zip(names, grids, strict=True) for variant in _expand_grid(name, grid)]


def format_value(value: Any) -> str:
    """Return a setting's value for a table. An entry of `training_datasets` is shown as its path."""
    match value:
        case {"path": path}:
            return f"{path} (exhaustive)" if value.get("exhaustive") else str(path)
        case list() | tuple():
            return f"[{', '.join(map(format_value, value))}]"
    return str(value)


def find_differences(base: Settings, variant: Settings) -> dict[str, Any]:
    """Return the values of `variant` that differ from `base`, by dotted name."""
    base_values = flatten_settings(base.model_dump())
    return {
        name: value
        for name, value in flatten_settings(variant.model_dump()).items()
        if value != base_values[name]
    }
