"""Find photos by scene graph, and see which box matched what."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sg_retrieval.core.errors import InputError as InputError
    from sg_retrieval.core.graph import Relationship as Relationship
    from sg_retrieval.core.graph import SceneGraph as SceneGraph
    from sg_retrieval.core.graph import SceneObject as SceneObject
    from sg_retrieval.inference.options import Inference as Inference
    from sg_retrieval.parsing.parse import parse as parse
    from sg_retrieval.pipeline.finished_run import open_run as open_run
    from sg_retrieval.search.index import Index as Index
    from sg_retrieval.search.photo_graphs import Example as Example
    from sg_retrieval.search.results import Grounding as Grounding
    from sg_retrieval.search.results import Match as Match
    from sg_retrieval.search.results import PhotoGraph as PhotoGraph
    from sg_retrieval.search.results import Results as Results
    from sg_retrieval.search.results import draw_match as draw_match

# Each loads on first use, because importing NumPy and Numba takes longer than most commands.
_MODULE_BY_NAME = {
    "Example": "search.photo_graphs",
    "Grounding": "search.results",
    "Index": "search.index",
    "Inference": "inference.options",
    "InputError": "core.errors",
    "Match": "search.results",
    "PhotoGraph": "search.results",
    "Relationship": "core.graph",
    "Results": "search.results",
    "SceneGraph": "core.graph",
    "SceneObject": "core.graph",
    "draw_match": "search.results",
    "open_run": "pipeline.finished_run",
    "parse": "parsing.parse",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
