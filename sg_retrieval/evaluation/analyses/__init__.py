"""One module per analysis, with its table, plot and caption.

To add an analysis, add a module here that defines `ANALYSES`, a list of `Analysis` records. The workflow
finds it, and passes to each of its functions the inputs that the function's parameters name.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.datasets.annotation_reader import load_gallery
from sg_retrieval.datasets.annotations import Annotations
from sg_retrieval.evaluation import plots
from sg_retrieval.evaluation.queries import load_queries
from sg_retrieval.evaluation.tables import write_csv
from sg_retrieval.inference.problem import Candidates
from sg_retrieval.models.loading import Model
from sg_retrieval.models.own_potential import OwnPotentialModel
from sg_retrieval.models.scorer import Scorer

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

type Measurement = dict[str, Any]
"""The arrays that an analysis computed from one shard."""

type Scene = tuple[SceneGraph, Boxes]


class Finding(NamedTuple):
    table: pd.DataFrame
    figure: Figure | None
    """None if there is nothing to plot. The caption then gives the reason."""
    caption: str


class Analysis(NamedTuple):
    name: str
    """The stem of its files in results/analysis/."""
    title: str
    function: Callable[..., Finding]
    position: int | None
    """The sort key of its section in the report, or None if it is only made on request."""
    measure_shard: Callable[..., Measurement] | None = None
    """Runs on each `Shard`. `function` receives the results in its parameter `measurements`."""
    top_level_suffixes: tuple[str, ...] = ()
    """The suffixes of those of its files that are also available directly under results/."""
    shows_table: bool = False
    """Whether the report shows the table under the figure."""
    required_setting: str | None = None
    """A setting without which the report omits it."""

    @property
    def measurement_group(self) -> str:
        """The report's analyses share one job per shard, since loading its scorer takes most of their time.

        An experiment with its own file under results/ has its own jobs, so that it is cheap on its own.
        """
        return self.name if self.position is None or self.top_level_suffixes else "report"


class MeasurementFiles(NamedTuple):
    analysis_name: str
    paths: list[str]


class Method(NamedTuple):
    """The labels of one method's table rows, and the paths of its files for one kind of query."""

    labels: dict[str, Any]
    queries: str
    scores: str
    ranks: str


@dataclass(frozen=True, eq=False)
class Shard:
    """A part of the gallery, with the model of its fold and the whole-graph queries."""

    dataset: Annotations
    query_graphs: list[SceneGraph]
    """One for each photo of the whole gallery."""
    model: Model
    region_paths: list[str]
    gallery_indices: list[int]
    device: str

    @cached_property
    def scorer(self) -> Scorer:
        return self.model.load_scorer(self.region_paths, self.device)

    @cached_property
    def name_candidates(self) -> Candidates:
        """Every box, with one row of log probabilities for each name of the dataset's vocabulary."""
        return self.scorer.score_names(self.dataset.vocabulary.objects)

    @cached_property
    def scenes(self) -> list[Scene]:
        photos = self.dataset.splits.gallery[self.gallery_indices]
        return [(self.dataset.graphs[photo], self.dataset.boxes[photo]) for photo in photos]

    @property
    def fold(self) -> int:
        return int(self.dataset.splits.gallery_folds[self.gallery_indices[0]])

    @property
    def has_fast_exact_solver(self) -> bool:
        """With the user's own potential, exact search needs each photo's tables of all box pairs."""
        return not isinstance(self.model, OwnPotentialModel)

    @property
    def own_graphs(self) -> list[SceneGraph]:
        """The query of each of the shard's photos."""
        return [self.query_graphs[index] for index in self.gallery_indices]

    def sample_queries(self, count: int, seed: int) -> np.ndarray:
        """Return indices into `query_graphs`, which are the same for every shard."""
        return np.random.default_rng(seed).permutation(len(self.query_graphs))[:count]


@cache
def list_analyses() -> list[Analysis]:
    """Return the analyses of every module in this package, in the order of the report."""
    modules = (importlib.import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__))
    analyses = [analysis for module in modules for analysis in module.ANALYSES]
    return sorted(analyses, key=lambda analysis: (analysis.position is None, analysis.position or 0))


def concatenate_photos(measurements: Sequence[Measurement], name: str) -> np.ndarray:
    """Join the arrays `name`, whose last axis runs over a shard's photos, in gallery order."""
    order = np.argsort(np.concatenate([part["gallery_indices"] for part in measurements]))
    return np.concatenate([part[name] for part in measurements], axis=-1)[..., order]


def list_input_names(function: Callable[..., Any]) -> list[str]:
    # Not inspect.signature, which evaluates annotations that name lazily imported libraries.
    code = inspect.unwrap(function).__code__
    return [name for name in code.co_varnames[: code.co_argcount] if name != "shard"]


def write_measurements(
    functions: Mapping[str, Callable[..., Measurement]],
    annotations: str,
    queries: str,
    model: Model,
    regions: list[str],
    gallery_indices: list[int],
    device: str,
    output: str,
    **inputs: Any,
) -> None:
    """Store the result of each of `functions` on one shard. Each receives the `inputs` that it names."""
    graphs = [query.graph for query in load_queries(queries)]
    shard = Shard(load_gallery(annotations), graphs, model, regions, gallery_indices, device)
    measurements = {
        name: function(shard, **{key: inputs[key] for key in list_input_names(function)})
        | {"gallery_indices": gallery_indices}
        for name, function in functions.items()
    }
    store.write_hdf5(output, "measurements", **measurements)


def _read_measurement(path: str, analysis_name: str) -> Measurement:
    with store.open_hdf5(path, "measurements") as file:
        return store.read_node(file[analysis_name])


def write_analysis(
    function: Callable[..., Finding], csv: str, png: str, pdf: str, txt: str, **inputs: Any
) -> None:
    """Write the table, figure and caption of `function(**inputs)`."""
    if "measurements" in inputs:
        analysis_name, paths = inputs["measurements"]
        inputs["measurements"] = [_read_measurement(path, analysis_name) for path in paths]
    with plots.use_plot_style():
        table, figure, caption = function(**inputs)
        plots.save_figure(figure or plots.create_placeholder(caption), png, pdf)
    store.write_text(txt, caption)
    write_csv(csv, table)
