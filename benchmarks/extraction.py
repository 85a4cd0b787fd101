"""Measure the recall of `sg-retrieval extract`, on a finished run of the `modern` preset.

Each photo is predicted with the pack of the fold that tests it. An annotated triplet is recalled if a
predicted one has its two names and its predicate, and both boxes overlap at an IoU of 0.5 or more.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import chdir
from pathlib import Path

import numpy as np
import yaml
from tqdm import tqdm

from sg_retrieval.commands.run import WORKFLOW
from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes, compute_iou_matrix
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.datasets.annotations import Annotations
from sg_retrieval.datasets.splits import TEST
from sg_retrieval.features.hub import get_model_path
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.open_vocabulary.graph_prediction import MIN_PROBABILITY
from sg_retrieval.pipeline import stages
from sg_retrieval.pipeline.plan import Plan, Run
from sg_retrieval.search.model import Model
from sg_retrieval.search.photo_graphs import DescribedPhoto, predict_photo_graph, select_regions
from sg_retrieval.search.results import PhotoGraph

MIN_IOU = 0.5
RANKING_MIN_PROBABILITY = 0.1
"""The `--min-probability` whose most likely triplets give R@20 and R@50."""
SIZE = 1000, 1000
"""IoU does not depend on the scale of either axis, so every photo can have this size."""

type Case = tuple[Model, Regions, SceneGraph, Boxes]


def match_objects(predicted: PhotoGraph, graph: SceneGraph, boxes: Boxes) -> np.ndarray:
    """Return whether each predicted object (rows) matches each annotated one. `boxes` are fractions."""
    fractions = np.reshape(predicted.boxes, (-1, 4)) / np.tile([predicted.width, predicted.height], 2)
    names, expected = (
        np.array([node.name for node in part.objects], str) for part in (predicted.graph, graph)
    )
    return (compute_iou_matrix(fractions, boxes) >= MIN_IOU) & (names[:, None] == expected)


def rank_triplets(predicted: PhotoGraph, graph: SceneGraph, boxes: Boxes) -> np.ndarray:
    """Return the rank, from 1, of the first prediction that matches each annotated triplet, or infinity."""
    matches = match_objects(predicted, graph, boxes)
    return np.array(
        [
            min(
                (
                    rank
                    for rank, edge in enumerate(predicted.graph.relationships, start=1)
                    if edge.predicate == expected.predicate
                    and matches[edge.subject, expected.subject]
                    and matches[edge.object, expected.object]
                ),
                default=np.inf,
            )
            for expected in graph.relationships
        ]
    )


def measure_recall(cases: Iterable[Case]) -> dict[str, list[float]]:
    """Return each measure's value for each photo that has an annotated relationship."""
    values = defaultdict(list)
    for model, regions, graph, boxes in cases:
        if not graph.relationships:
            continue
        photo = DescribedPhoto(Path(), SIZE, select_regions(model, regions))
        ranked, default = (
            predict_photo_graph(model, photo, threshold)
            for threshold in (RANKING_MIN_PROBABILITY, MIN_PROBABILITY)
        )
        ranks = rank_triplets(ranked, graph, boxes)
        for name, value in {
            "Triplet R@20 (%)": 100 * np.mean(ranks <= 20),
            "Triplet R@50 (%)": 100 * np.mean(ranks <= 50),
            "Triplet recall, default output (%)": 100
            * np.isfinite(rank_triplets(default, graph, boxes)).mean(),
            "Object recall, default output (%)": 100
            * match_objects(default, graph, boxes).any(axis=0).mean(),
            "Triplets a photo, default output": len(default.graph.relationships),
            "Objects a photo, default output": len(default.boxes),
        }.items():
            values[name].append(float(value))
    return values


def print_measures(values: dict[str, list[float]]) -> None:
    for name, column in values.items():
        margin = 1.96 * np.std(column, ddof=1) / np.sqrt(len(column))
        print(f"{name:36}{np.mean(column):6.1f} ± {margin:.1f} (mean of {len(column)} photos, 95% interval)")


def list_cases(plan: Plan, stride: int) -> Iterator[Case]:
    annotations = Annotations.load(plan[stages.annotations].get_path())
    networks = [get_model_path(plan[stages.models].get_path(model=model)) for model in range(2)]
    for fold in plan.dataset.folds:
        model = Model(Path(plan[stages.packs].get_path(fold=fold)), networks=networks)
        photos = plan.dataset.list_photos(fold, TEST)[::stride]
        for photo, path in zip(photos, stages.list_region_paths(plan, fold, photos), strict=True):
            regions = store.load_record(path, Regions)
            yield model, regions, annotations.graphs[photo.number], annotations.boxes[photo.number]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.extraction", description=__doc__)
    parser.add_argument("--directory", type=Path, default=Path(), help="where the workflow ran")
    parser.add_argument("--dataset", required=True, help="as it was given to the workflow")
    parser.add_argument("--configfile", type=Path, help="the workflow's other settings, as YAML")
    parser.add_argument("--stride", type=int, default=1, help="measure every so many photos")
    arguments = parser.parse_args()
    overrides = yaml.safe_load(arguments.configfile.read_text()) if arguments.configfile else {}
    with chdir(arguments.directory):
        plan = Run(WORKFLOW / "config", {"preset": "modern", **overrides, "dataset": arguments.dataset}).plan
        if not all(Path(plan[stages.packs].get_path(fold=fold)).is_file() for fold in plan.dataset.folds):
            raise SystemExit(
                f"{arguments.directory}: make results/table1.csv there with these settings first."
            )
        print_measures(measure_recall(tqdm(list_cases(plan, arguments.stride), unit="photo", disable=None)))


if __name__ == "__main__":
    main()
