"""Score query sets through the search code, beside SigLIP on the same sentences.

Give an index whose pack never saw its photos, or a finished run of the `modern` preset. Each fold of a run
gets an index with that fold's pack.
"""

import argparse
import tempfile
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path

import numpy as np
import yaml

from sg_retrieval.commands.run import WORKFLOW
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.datasets.query_set import read_query_set
from sg_retrieval.datasets.splits import TEST
from sg_retrieval.evaluation.analyses.query_set import evaluate_queries, summarize_by_kind
from sg_retrieval.features.hub import get_model_path
from sg_retrieval.models.linear import sigmoid
from sg_retrieval.pipeline import stages
from sg_retrieval.pipeline.plan import Plan, Run
from sg_retrieval.search.assembly import assemble_index
from sg_retrieval.search.gallery import GalleryBatch
from sg_retrieval.search.index import INFERENCE
from sg_retrieval.search.matching import GraphMatcher
from sg_retrieval.search.model import Model
from sg_retrieval.search.snapshot import SnapshotReader


def build_fold_index(plan: Plan, fold: int, directory: Path) -> Path:
    photos = plan.dataset.list_photos(fold, TEST)
    content_hashes = [photo.content_hash for photo in photos]
    assemble_index(
        directory,
        Path(photos[0].path).parent,
        {Path(photo.path).name: photo.content_hash for photo in photos},
        dict(zip(content_hashes, stages.list_region_paths(plan, fold, photos), strict=True)),
        Path(plan[stages.packs].get_path(fold=fold)),
        [get_model_path(plan[stages.models].get_path(model=model)) for model in range(2)],
    )
    return directory


def load_index(directory: Path) -> tuple[Model, GalleryBatch]:
    snapshot = SnapshotReader(directory).read_snapshot(lambda snapshot: snapshot)
    return snapshot.model, snapshot.gallery.load_batch(np.arange(len(snapshot.gallery)))


def print_summaries(indexes: Sequence[tuple[Model, GalleryBatch]], query_set: Path) -> None:
    queries = read_query_set(query_set, [photo for _, batch in indexes for photo in batch.ids])
    whole_photos = np.concatenate([batch.photos.whole_photos for _, batch in indexes])
    scores, similarities = [], []
    for query in queries:
        embeddings = indexes[0][0].encode_graph(query.graph)
        matchers = (
            GraphMatcher(model.pack, batch, query.graph, embeddings, INFERENCE) for model, batch in indexes
        )
        scores.append(np.concatenate([matcher.scores for matcher in matchers]))
        typed = SceneGraph((), caption=query.text) if query.text else query.graph
        similarities.append(indexes[0][0].encode_graph(typed).compute_similarities(typed, whole_photos))
    for method, metrics in (
        ("search", evaluate_queries(queries, np.array(scores), sigmoid(np.array(scores)))),
        ("SigLIP alone", evaluate_queries(queries, np.array(similarities))),
    ):
        print(
            f"{query_set}, {method}:",
            summarize_by_kind(metrics).round(1).to_string(index=False),
            sep="\n",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.search_accuracy", description=__doc__)
    parser.add_argument("query_sets", type=Path, nargs="+", metavar="QUERY_SET")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--index", type=Path)
    source.add_argument("--configfile", type=Path, help="the settings of the run")
    parser.add_argument("--directory", type=Path, default=Path(), help="where the workflow ran")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directories = [arguments.index]
        if arguments.configfile:
            overrides = yaml.safe_load(arguments.configfile.read_bytes())
            with chdir(arguments.directory):
                plan = Run(WORKFLOW / "config", overrides).plan
                directories = [
                    build_fold_index(plan, fold, Path(temporary_directory, str(fold)))
                    for fold in plan.dataset.folds
                ]
        indexes = list(map(load_index, directories))
        for query_set in arguments.query_sets:
            print_summaries(indexes, query_set)


if __name__ == "__main__":
    main()
