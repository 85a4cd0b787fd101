"""The reference pages against the code that they describe."""

import re

from sg_retrieval.config.load import flatten_settings, load_settings
from tests.workflows import ROOT


def test_settings_page_lists_exactly_the_settings():
    settings = flatten_settings(load_settings(ROOT / "config", {}).model_dump())
    first_cells = re.findall(r"^\| (`[^|]+)\|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    documented_names = set(re.findall(r"`([^`]+)`", "".join(first_cells)))
    # The page has one row for the terms of weights.short and weights.long.
    assert documented_names == {".".join(name.split(".")[:2]) for name in settings}
