"""Readers for user-supplied JSON. Each value carries its location in the file, for error messages."""

import json
import math
import os
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import ijson

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import normalize_label

MAX_LABEL_LENGTH = 500
_CHUNK_LENGTH = 1 << 16

type _Events = Iterator[tuple[str, Any]]

# A comma between digits belongs to a number.
_LABEL_SEPARATOR = re.compile(r"(?:;|,(?!\d)|(?<!\d),)(?: ?and )?")


class Field:
    """A JSON value with its location. `value` is None for both a missing key and `null`."""

    __slots__ = ("name", "parent", "value")

    def __init__(self, value: Any, name: str, parent: Field | None = None) -> None:
        self.value, self.name, self.parent = value, name, parent

    @property
    def location(self) -> str:
        return f"{self.parent.location}, {self.name}" if self.parent else self.name

    @property
    def is_missing(self) -> bool:
        return self.value is None or self.value == ""

    def raise_error(self, message: str) -> NoReturn:
        raise InputError(f"{self.location}: {message}")

    def raise_expected(self, expected: str) -> NoReturn:
        actual = "missing" if self.value is None else reprlib.repr(self.value)
        self.raise_error(f"is {actual}. Expected {expected}.")

    def read_mapping(self) -> dict[str, Any]:
        if not isinstance(self.value, dict):
            self.raise_expected("a JSON object")
        return self.value

    def get(self, *keys: str) -> Field:
        """Return the first non-null value among the lower-case `keys`, matched case-insensitively."""
        entries = self.read_mapping()
        for key in keys:
            if (value := entries.get(key)) is not None:
                return Field(value, key, self)
        for key, value in entries.items():
            if value is not None and _normalize_key(key) in keys:
                return Field(value, key, self)
        return Field(None, keys[0], self)

    def find_unknown_keys(self, *keys: str) -> list[str]:
        """Return the keys that are not in `keys`. Reject one that looks misspelled or holds records."""
        unknown = [key for key in self.read_mapping() if key not in keys and _normalize_key(key) not in keys]
        for key in unknown:
            value = self.value[key]
            if similar := get_close_matches(_normalize_key(key)[:100], keys, n=1, cutoff=0.75):
                self.raise_error(f'has the unknown key "{key:.100}". Did you mean "{similar[0]}"?')
            if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
                self.raise_error(f'has the unknown key "{key:.100}". The keys are: {", ".join(keys)}.')
        return unknown

    def read_items(self, item_name: str) -> list[Field]:
        """Return a list's items, each named "`item_name` INDEX". A string counts as a list of one."""
        if self.is_missing:
            return []
        values = [self.value] if isinstance(self.value, str) else self.value
        if not isinstance(values, list):
            self.raise_expected("a JSON list")
        parent = self.parent or self
        return [Field(value, f"{item_name} {index}", parent) for index, value in enumerate(values)]

    def read_entries(self, item_name: str) -> dict[str, Field]:
        """Return a JSON object's values by key, each named "`item_name` KEY"."""
        if self.is_missing or self.value == []:
            return {}
        entries = self.read_mapping().items()
        return {key.strip(): Field(value, f"{item_name} {key}", self.parent) for key, value in entries}

    def read_string(self) -> str:
        """Return a name or an id. An integral number is converted to its digits."""
        if isinstance(self.value, str) and (text := self.value.strip()):
            return text
        if type(self.value) in (int, float) and self.value % 1 == 0:
            return str(int(self.value))
        self.raise_expected("a non-empty string")

    def read_label(self) -> str:
        """Return a normalized label, which is empty if the field is blank."""
        if self.value is None:
            return ""
        text = self.value if isinstance(self.value, str) else self.read_string()
        if len(text) > MAX_LABEL_LENGTH:
            self.raise_error(
                f"has {len(text):,} characters, and the limit is {MAX_LABEL_LENGTH}. Shorten it."
            )
        return clean_label(text)

    def read_required_label(self) -> str:
        return self.read_label() or self.raise_expected("a non-empty label")

    def read_labels(self, item_name: str) -> tuple[str, ...]:
        """Return a list's non-blank labels. Commas and semicolons separate labels within one string."""
        return tuple(
            label for item in self.read_items(item_name) for label in split_labels(item.read_label())
        )

    def _convert_to_float(self) -> float:
        try:
            return math.nan if isinstance(self.value, bool) else float(self.value)
        except TypeError, ValueError, OverflowError:
            return math.nan

    def read_number(self) -> float:
        number = self._convert_to_float()
        return number if math.isfinite(number) else self.raise_expected("a number")

    def read_index(self, item_count: int, item_name: str) -> int:
        """Return an index into a list of `item_count` items."""
        number = self._convert_to_float()
        if not number.is_integer():
            self.raise_expected(f"the {item_name}'s index in its list, an integer")
        if not 0 <= number < item_count:
            valid = f"the valid indices are 0 to {item_count - 1}" if item_count else "the list is empty"
            self.raise_error(
                f"refers to {item_name} {number:.15g}, but {valid}. Correct the index or remove the entry."
            )
        return int(number)


@lru_cache(maxsize=1 << 18)  # Also interns the millions of labels of a large dataset.
def clean_label(text: str) -> str:
    """Normalize a label, and remove the punctuation and invisible characters of pasted text."""
    composed = unicodedata.normalize("NFKC", text)
    visible = "".join(char for char in composed if char.isprintable() or char.isspace())
    return normalize_label(visible).strip(" .,;")


@lru_cache(maxsize=1 << 16)
def split_labels(text: str) -> tuple[str, ...]:
    """Split "red, small" into its non-blank labels."""
    return tuple(filter(None, map(clean_label, _LABEL_SEPARATOR.split(text))))


@lru_cache(maxsize=1024)
def _normalize_key(key: str) -> str:
    return key.strip().lower()


@contextmanager
def translate_read_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Raise `InputError` for the I/O and decoding errors of a text file."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{path}: cannot be read ({error.strerror}). Check the path and its permissions."
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from error


def read_text(path: str | os.PathLike[str], max_bytes: int) -> str:
    with translate_read_errors(path), Path(path).open("rb") as file:
        if len(data := file.read(max_bytes + 1)) > max_bytes:
            raise InputError(f"{path}: is larger than the limit of {max_bytes:,} bytes. Check the path.")
        return data.decode("utf-8-sig")


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Reject duplicate keys, of which `json` would silently keep the last."""
    entries = dict(pairs)
    if len(entries) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f'an object has the key "{key:.100}" twice')
    return entries


_DECODER = json.JSONDecoder(object_pairs_hook=_build_unique_dict)


def parse_json(text: str, location: str) -> Field:
    try:
        return Field(_DECODER.decode(text), location)
    except (ValueError, RecursionError) as error:
        raise _build_json_error(location, error) from error


def _build_json_error(location: str, error: Exception) -> InputError:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else " ".join(str(error).split())
    return InputError(f"{location}: is not valid JSON ({cause}). Correct or replace it.")


def read_json_lines(path: Path, max_line_length: int) -> Iterator[Field]:
    """Yield the value on each non-blank line."""
    with translate_read_errors(path), path.open(encoding="utf-8-sig") as file:
        for line_number, line in enumerate(iter(lambda: file.readline(max_line_length + 1), ""), start=1):
            location = f"{path}, line {line_number}"
            if len(line) > max_line_length:
                raise InputError(
                    f"{location}: is longer than the limit of {max_line_length:,} characters. "
                    "Write one record per line."
                )
            if line.strip() in ("[", "{"):
                raise InputError(f"{location}: starts a multi-line record. Write one record per line.")
            if line.strip():
                yield parse_json(line.rstrip(), location)


def stream_json_list(path: Path, item_name: str) -> Iterator[Field]:
    """Yield the items of a file that holds one JSON list, without holding the file in memory."""
    with _open_events(path, "start_array", f"a JSON list with one item per {item_name}") as events:
        for index, value in enumerate(_build_items(events)):
            yield Field(value, f"{path}, {item_name} {index}")


def stream_json_object(path: Path, item_name: str) -> Iterator[tuple[str, Field]]:
    """Yield the entries of a file that holds one JSON object. A duplicate key is yielded twice."""
    with _open_events(path, "start_map", f"a JSON object with one entry per {item_name}") as events:
        for index, (_, key) in enumerate(iter(events.__next__, ("end_map", None))):
            yield (
                key.strip(),
                Field(_build_value(*next(events), events), f"{path}, {item_name} {index} ({key})"),
            )


def stream_json_sections(path: Path) -> Iterator[tuple[str, Field]]:
    """Yield each item of each list in a file's top-level JSON object, with the list's lower-case key."""
    with _open_events(path, "start_map", "a JSON object") as events:
        for _, key in iter(events.__next__, ("end_map", None)):
            event, scalar = next(events)
            if event != "start_array":
                _build_value(event, scalar, events)
                continue
            for index, value in enumerate(_build_items(events)):
                yield _normalize_key(key), Field(value, f"{path}, {key}[{index}]")


@contextmanager
def _open_events(path: Path, first_event: str, expected: str) -> Iterator[_Events]:
    # `ijson.items` accepts duplicate keys, and its memory use is quadratic in the nesting depth.
    try:
        with translate_read_errors(path), path.open(encoding="utf-8-sig") as file:
            chunks = map(str.encode, iter(lambda: file.read(_CHUNK_LENGTH), ""))
            events = ijson.basic_parse(ijson.from_iter(chunks))
            if next(events)[0] != first_event:
                raise InputError(f"{path}: must hold {expected}. Replace it.")
            yield events
            next(events, None)  # Raises on trailing data.
    except InputError:
        raise
    except (ijson.JSONError, ValueError, ArithmeticError, RecursionError) as error:
        raise _build_json_error(str(path), error) from error


def _build_items(events: _Events) -> Iterator[Any]:
    return (
        _build_value(event, scalar, events) for event, scalar in iter(events.__next__, ("end_array", None))
    )


def _build_value(event: str, scalar: Any, events: _Events) -> Any:
    # The loops skip the recursive call for strings and integers, which are most of a file.
    if event == "start_map":
        pairs = []
        for event, key in events:
            if event == "end_map":
                break
            event, value = next(events)
            pairs.append((key, value if type(value) in (str, int) else _build_value(event, value, events)))
        return _build_unique_dict(pairs)
    if event == "start_array":
        items = []
        for event, value in events:
            if event == "end_array":
                break
            items.append(value if type(value) in (str, int) else _build_value(event, value, events))
        return items
    # The parser's own `use_float` rejects integers beyond 64 bits.
    return float(scalar) if type(scalar) is Decimal else scalar
