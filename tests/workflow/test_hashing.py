"""Which edits of a package change the code digest of one of its functions."""

import sys
import uuid
from types import SimpleNamespace

import pytest

from sg_retrieval.core.hashing import compute_code_digest

SOURCES = {
    "__init__": "",
    "stage": '''
"""A module."""
import importlib
import numpy as np
from PACKAGE import storage
from PACKAGE.helpers import scale, Unused
from .records import Outer

SOLVERS = {"a": "PACKAGE.solver"}

def run(value: Unused) -> int:
    """Run the stage."""
    from PACKAGE.lazy import offset
    if value < 0:
        raise ValueError(f"value is {value}")
    log.warning("first wording")
    result: int = scale(np.abs(value)) + offset()  # A comment.
    return storage.load(Outer), importlib.import_module(SOLVERS["a"]), result

def run_other():
    return 100
''',
    "helpers": "FACTOR = 2\nTABLE = {}\nTABLE['x'] = 3\nclass Unused:\n    size = 4\n"
    "def scale(value):\n    return FACTOR * value\n",
    "storage": "def load(kind):\n    return 5\ndef save():\n    return 6\n",
    "records": "class Inner:\n    def get_size(self):\n        return 7\nclass Outer:\n    inner: Inner\n",
    "lazy": "def offset():\n    return 8\n@overload(offset)\ndef _compile():\n    return 9\n",
    "solver": "def solve():\n    return 10\n",
}


@pytest.fixture
def compute_stage_digest(tmp_path, monkeypatch):
    def compute(*edits):
        """Each edit is a module, and the text to replace in it."""
        sources = dict(SOURCES)
        for module, old, new in edits:
            assert old in sources[module]
            sources[module] = sources[module].replace(old, new, 1)
        # The source is parsed once per process, and the package's name is part of the registry's text.
        (package := tmp_path / uuid.uuid4().hex / "example").mkdir(parents=True)
        for module, source in sources.items():
            (package / f"{module}.py").write_text(source.replace("PACKAGE", package.name))
        monkeypatch.setitem(sys.modules, package.name, SimpleNamespace(__path__=[str(package)]))
        for function in vars(sys.modules[compute_code_digest.__module__]).values():
            getattr(function, "cache_clear", lambda: None)()
        return compute_code_digest(type("run", (), {"__module__": "example.stage"}))

    return compute


@pytest.mark.parametrize(
    "edits",
    [
        [("stage", "A module.", "Reworded.")],
        [("stage", "Run the stage.", "Reworded.")],
        [("stage", "A comment.", "Reworded.")],
        [("stage", 'f"value is {value}"', "format_message(value)")],
        [("stage", "first wording", "second wording")],
        [("stage", "value: Unused) -> int", "value: float)"), ("stage", "result: int", "result")],
        [("stage", "100", "101")],
        [("helpers", "size = 4", "size = 40")],
        [("storage", "6", "60")],
        [
            (
                "storage",
                "def save",
                "def offset():\n    return 8\n@overload(offset)\ndef _compile():\n    return 9\ndef save",
            ),
            ("stage", "PACKAGE.lazy", "PACKAGE.storage"),
        ],
    ],
)
def test_compute_code_digest_ignores_edits_that_change_no_result(compute_stage_digest, edits):
    assert compute_stage_digest(*edits) == compute_stage_digest()


@pytest.mark.parametrize(
    "edit",
    [
        ("stage", "value < 0", "value <= 0"),
        ("stage", "import numpy as np", "import cupy as np"),
        ("stage", "ValueError", "KeyError"),
        ("helpers", "FACTOR = 2", "FACTOR = 2.0"),
        ("helpers", "= 3", "= 30"),
        ("storage", "5", "50"),
        ("records", "7", "70"),
        ("lazy", "8", "80"),
        ("lazy", "9", "90"),
        ("solver", "10", "11"),
    ],
)
def test_compute_code_digest_changes_with_reached_code(compute_stage_digest, edit):
    assert compute_stage_digest(edit) != compute_stage_digest()
