"""A finished run of the workflow, opened for interactive use. Nothing here writes to its directory."""

import difflib
import json
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from sg_retrieval.config.schema import Features
from sg_retrieval.core import store
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.core.photo_files import compute_content_hash
from sg_retrieval.datasets.annotation_reader import AnnotationReader
from sg_retrieval.evaluation.grounding import QueryGrounding, select_scored_terms
from sg_retrieval.evaluation.queries import load_queries
from sg_retrieval.evaluation.tables import read_csv
from sg_retrieval.inference.options import Inference
from sg_retrieval.models.closed_vocabulary.potentials import AppearanceModel, GeometryModel
from sg_retrieval.models.loading import Model
from sg_retrieval.models.open_vocabulary.graph_encoder import GraphEncoder, load_graph_encoder
from sg_retrieval.models.open_vocabulary.pack import Pack
from sg_retrieval.models.own_potential import OwnPotentialModel, load_parameters
from sg_retrieval.pipeline.results import RECORD_FILE, RESULTS_DIRECTORY, RUNS_DIRECTORY, ResultDirectory
from sg_retrieval.pipeline.run_manifest import MANIFEST_FILE, MANIFEST_VERSION
from sg_retrieval.pipeline.stages import FAMILIES
from sg_retrieval.search.query import AnyQuery, parse_query

MODEL_LOADERS = {
    "appearance": ("appearance", lambda path: store.load_record(path, AppearanceModel)),
    "geometry": ("geometry", lambda path: store.load_record(path, GeometryModel)),
    "own_potentials": ("pairwise_potential", load_parameters),
    "packs": ("pack", lambda path: store.load_record(path, Pack)),
    "imported_pack": ("pack", lambda path: store.load_record(path, Pack)),
}
"""For each stage that writes a trained model: its key in `FinishedRun.load_models`, and its reader."""


class FinishedRun:
    """The results, models and groundings of one run. `open_run` creates it."""

    def __init__(self, directory: Path, results: ResultDirectory) -> None:
        self.directory, self._results = directory, results
        self.settings: dict[str, Any] = results.entries["table1.csv"]["settings"]
        """The settings that Table 1 depends on, by dotted name."""
        self.table: pd.DataFrame = read_csv(self._require_result("table1.csv"))
        self.name: str = self.table["run_name"][0]
        stored = store.read_hdf5(self._require_result("scores.h5"), "scores")
        self.photo_ids: list[str] = list(stored["photo_ids"])
        self.scores = pd.DataFrame(
            stored["scores"],
            pd.Index(stored["query_ids"], name="query"),
            pd.Index(self.photo_ids, name="photo"),
        )
        self._manifest = json.loads(self._require_result(MANIFEST_FILE).read_bytes())
        if self._manifest["format_version"] > MANIFEST_VERSION:
            raise InputError(f"{results.path / MANIFEST_FILE} has a newer format. Upgrade sg-retrieval.")

    def __repr__(self) -> str:
        return f"<FinishedRun {self.name!r}: {len(self.photo_ids):,} photos>"

    def _require_result(self, name: str) -> Path:
        source = self._results.entries.get(name, {}).get("source", "")
        if not self._results.contains_copy(name, source):
            raise InputError(
                f"{self._results.path / name} is missing or was edited. Run the workflow for "
                f"results/table1.csv with the settings in {self._results.record_path}."
            )
        return self._results.path / name

    def _require_cached(self, path: str) -> str:
        if not (self.directory / path).is_file():
            raise InputError(
                f"Run {self.name!r} needs {self.directory / path}, which work/ no longer holds. To restore "
                "it, run the workflow for results/table1.csv with the settings in "
                f"{self._results.record_path}. Add --forceall if it has nothing to do."
            )
        return str(self.directory / path)

    def _get_photo_index(self, photo_id: str) -> int:
        if not self._manifest["folds"]:
            raise InputError(f"Run {self.name!r} evaluated a given score matrix, so it has no models.")
        if photo_id in self.photo_ids:
            return self.photo_ids.index(photo_id)
        if photo_id in AnnotationReader(self._require_cached(self._manifest["annotations"])).read_ids():
            raise InputError(f"Photo {photo_id!r} is not a test photo of this run. Choose one of photo_ids.")
        (nearest,) = difflib.get_close_matches(str(photo_id), self.photo_ids, 1, cutoff=0)
        raise InputError(f"Run {self.name!r} has no photo with id {photo_id!r}. Did you mean {nearest!r}?")

    def _get_photo(self, photo_id: str) -> dict[str, Any]:
        index = self._get_photo_index(photo_id)
        return self._manifest["photos"][index]

    def _list_model_paths(self, photo_id: str) -> dict[str, str]:
        paths = self._manifest["folds"][self.get_fold(photo_id)]
        return {stage: self._require_cached(path) for stage, path in paths.items()}

    @cached_property
    def _query_graphs(self) -> list[SceneGraph]:
        return [query.graph for query in load_queries(self._require_cached(self._manifest["queries"]))]

    @cached_property
    def _graph_encoder(self) -> GraphEncoder:
        networks = list(map(self._require_cached, self._manifest["networks"]))
        return load_graph_encoder(networks, Features(**self._manifest["features"], device="cpu"))

    def get_fold(self, photo_id: str) -> int:
        """Return the fold whose models scored the photo. They were not trained on it."""
        return self._get_photo(photo_id)["fold"]

    def get_query(self, photo_id: str) -> SceneGraph:
        """Return the photo's annotated graph, as the run queried with it."""
        index = self._get_photo_index(photo_id)
        return self._query_graphs[index]

    def load_models(self, photo_id: str) -> dict[str, Any]:
        """Return the trained models of the photo's fold, by name."""
        paths = self._list_model_paths(photo_id)
        return {name: load(paths[stage]) for stage, (name, load) in MODEL_LOADERS.items() if stage in paths}

    def _create_model(self, paths: dict[str, str]) -> Model:
        family = FAMILIES[self._manifest["potentials"]]
        model_type: Any = OwnPotentialModel if "own_potentials" in paths else family.model_type
        if len(fields(model_type)) != len(paths):
            raise InputError(f"Run {self.name!r} was made by another version of sg-retrieval. Run it again.")
        return model_type(*paths.values())

    def ground_query(
        self, query: AnyQuery, photo_id: str, inference: Inference | None = None
    ) -> QueryGrounding:
        """Ground `query` in a test photo, with the models of its fold and by default the run's solver."""
        photo, paths = self._get_photo(photo_id), self._list_model_paths(photo_id)
        region_path, photo_path = self._require_cached(photo["regions"]), self.directory / photo["path"]
        is_run_query = query in self._query_graphs
        graph = query if isinstance(query, SceneGraph) and is_run_query else parse_query(query).graph

        def get_photo_path() -> Path:
            if not photo_path.is_file() or compute_content_hash(photo_path) != photo["content_hash"]:
                raise InputError(f"{photo_path} was moved or changed after the run, so it cannot be drawn.")
            return photo_path

        with TemporaryDirectory() as temporary_directory:
            # The run stored the text embeddings of its own queries only.
            if "query_embeddings" in paths and not is_run_query:
                paths["query_embeddings"] = f"{temporary_directory}/embeddings.h5"
                graphs = [graph, select_scored_terms(graph, None).graph]
                store.save_record(paths["query_embeddings"], self._graph_encoder.encode_graphs(graphs))
            options = inference or Inference(**self._manifest["inference"])
            return QueryGrounding(graph, self._create_model(paths), region_path, options, get_photo_path)


def open_run(directory: store.PathLike = ".", name: str | None = None) -> FinishedRun:
    """Open the latest run in the workflow's working `directory`, or the kept run called `name`."""
    root = Path(directory).expanduser().resolve()
    names = sorted(path.parent.name for path in (root / RUNS_DIRECTORY).glob(f"*/{RECORD_FILE}"))
    if name is not None and names and name not in names:
        raise InputError(f"{root / RUNS_DIRECTORY} has no run named {name!r}. It has: {', '.join(names)}.")
    results = ResultDirectory(root / (RESULTS_DIRECTORY if name is None else RUNS_DIRECTORY / name))
    if "table1.csv" not in results.entries:
        raise InputError(
            f"{results.path} holds no finished run. Pass the directory that contains results/ and work/, "
            "after running the workflow for results/table1.csv."
        )
    return FinishedRun(root, results)
