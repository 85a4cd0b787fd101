"""Measure the CPU time and peak memory of a preset's training stages on generated datasets.

A generated photo is a symbolic link to a real photo's features, so reads come from the page cache. It has
that photo's annotations, with some labels replaced so that there are many rare ones, as in Visual Genome.
"""

import argparse
import sys
from dataclasses import replace
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.measure import measure_command, print_measurement
from sg_retrieval.commands.run import WORKFLOW
from sg_retrieval.config.load import load_settings
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.datasets.annotation_reader import AnnotationReader
from sg_retrieval.datasets.annotations import Annotations, build_annotations, select_trainable_labels
from sg_retrieval.datasets.load import load_dataset
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.datasets.splits import TRAIN, VALIDATION, VALIDATION_FRACTION, Splits, split_photos
from sg_retrieval.features import hub
from sg_retrieval.models.closed_vocabulary.appearance import calibrate_appearance, fit_label
from sg_retrieval.models.closed_vocabulary.geometry import collect_fold_pairs, fit_relationship
from sg_retrieval.models.closed_vocabulary.geometry_calibration import calibrate_geometry
from sg_retrieval.models.closed_vocabulary.potentials import list_box_labels
from sg_retrieval.models.closed_vocabulary.refinement_training import fit_refiner
from sg_retrieval.models.closed_vocabulary.windows import collect_windows
from sg_retrieval.models.open_vocabulary.training import embed_dataset_text, fit_fold, fit_pack
from sg_retrieval.models.open_vocabulary.training.labels import count_labels
from sg_retrieval.models.open_vocabulary.training.training_set import select_fold_photos
from sg_retrieval.pipeline.jobs import limit_library_threads

STAGES = {
    "modern": ("embed_dataset_text", "fit_fold", "fit_pack"),
    "classic": (
        *("fit_refiner", "collect_windows", "fit_svm", "calibrate_appearance"),
        *("collect_pairs", "fit_relationship", "calibrate_geometry"),
    ),
}
FEATURE_SUFFIXES = (".h5", "-annotated.h5")
REPLACED_FRACTION = 0.05
"""Of the labels become another word of the vocabulary, and as many a compound outside it."""


def replace_label(label: str, words: tuple[str, ...], rng: np.random.Generator) -> str:
    if (draw := rng.random()) >= 2 * REPLACED_FRACTION:
        return label
    first, second = (words[index] for index in rng.integers(len(words), size=2))
    return first if draw < REPLACED_FRACTION else f"{first} {second}"


def generate_graph(graph: SceneGraph, vocabulary: Vocabulary, rng: np.random.Generator) -> SceneGraph:
    objects = (
        replace(
            node,
            name=replace_label(node.name, vocabulary.objects, rng),
            attributes=tuple(replace_label(word, vocabulary.attributes, rng) for word in node.attributes),
        )
        for node in graph.objects
    )
    relationships = (
        replace(edge, predicate=replace_label(edge.predicate, vocabulary.predicates, rng))
        for edge in graph.relationships
    )
    return SceneGraph(tuple(objects), tuple(relationships))


def generate_dataset(
    real: Annotations, paths: dict[int, list[Path]], photo_count: int, directory: Path
) -> None:
    """Write one fold without test photos. `paths` maps indices of `real` to their feature files.

    Those are the features of the proposals and, for `classic`, of the annotated boxes.
    """
    rng = np.random.default_rng(0)
    sources = rng.choice(list(paths), photo_count).tolist()
    graphs = tuple(generate_graph(real.graphs[source], real.vocabulary, rng) for source in sources)
    roles = np.where(rng.random((1, photo_count)) < VALIDATION_FRACTION, VALIDATION, TRAIN).astype(np.int8)
    boxes = tuple(real.boxes[source] for source in sources)
    ids = tuple(map(str, range(photo_count)))
    vocabulary = select_trainable_labels(real.vocabulary, list(compress(graphs, roles[0] == TRAIN)))
    Annotations(ids, graphs, boxes, Splits(roles), vocabulary).save(directory / "annotations.h5")
    for index, source in enumerate(sources):
        for suffix, path in zip(FEATURE_SUFFIXES, paths[source], strict=False):
            (directory / f"{index}{suffix}").symlink_to(path)
    triplets = {graph.get_triplet(edge) for graph in graphs for edge in graph.relationships}
    print(
        f"{photo_count:,} photos generated from {len(paths):,} real ones, with",
        f"{len(count_labels(graphs).names):,} distinct names and {len(triplets):,} distinct triplets",
    )


def run_classic_stage(stage: str, directory: str) -> None:
    """Call a stage as its rule does, with the default settings. One process fits all labels or predicates."""
    limit_library_threads()
    settings = load_settings(WORKFLOW / "config", {"preset": "classic"})
    annotations, refiner, windows, appearance, pairs, geometry = (
        f"{directory}/{name}.h5"
        for name in ("annotations", "refiner", "windows", "appearance", "pairs", "geometry")
    )
    dataset, seed = AnnotationReader(annotations), settings.seed
    (train, annotated), (validation, _) = (
        [
            [f"{directory}/{index}{suffix}" for index in dataset.splits.get_photo_indices(0, role)]
            for suffix in FEATURE_SUFFIXES
        ]
        for role in (TRAIN, VALIDATION)
    )
    svms, mixtures = (
        {f"{directory}/{name}/{index}.h5": label for index, label in enumerate(labels)}
        for name, labels in (
            ("svms", list_box_labels(dataset.vocabulary)),
            ("mixtures", dataset.vocabulary.predicates),
        )
    )
    calibration = settings.calibration
    match stage:
        case "fit_refiner":
            fit_refiner(annotations, train, 0, settings.refinement, seed, refiner)
        case "collect_windows":
            collect_windows(
                annotations, refiner, train, annotated, validation, 0, settings.windows, seed, windows
            )
        case "fit_svm":
            for path, label in svms.items():
                fit_label([windows], label, settings.appearance, seed, path)
        case "calibrate_appearance":
            calibrate_appearance(
                annotations, refiner, windows, list(svms), validation, 0, calibration, seed, appearance
            )
        case "collect_pairs":
            collect_fold_pairs(annotations, 0, pairs)
        case "fit_relationship":
            for path, predicate in mixtures.items():
                fit_relationship([pairs], predicate, settings.relations, seed, path)
        case "calibrate_geometry":
            calibrate_geometry(
                annotations, appearance, windows, validation, list(mixtures), 0, calibration, seed, geometry
            )


def run_modern_stage(stage: str, directory: str) -> None:
    """Call a stage as its rule does, with the default settings."""
    limit_library_threads()
    settings = load_settings(WORKFLOW / "config", {"preset": "modern", "features": {"precision": "int8"}})
    annotations, embeddings, head, potentials, pack = (
        f"{directory}/{name}.h5" for name in ("annotations", "embeddings", "head", "potentials", "pack")
    )
    seed = settings.seed
    training, validation = (
        [f"{directory}/{index}.h5" for index in photos]
        for photos in select_fold_photos(AnnotationReader(annotations).splits, 0, seed)
    )
    match stage:
        case "embed_dataset_text":
            models = [str(hub.download_model(name)) for name in settings.features.model_names]
            embed_dataset_text(models, annotations, [], settings.features, seed, embeddings, head)
        case "fit_fold":
            fit_fold(
                annotations, [], embeddings, head, training, [], 0, settings.open_vocabulary, seed, potentials
            )
        case "fit_pack":
            fit_pack(annotations, embeddings, potentials, validation, 0, settings.weights, seed, {}, pack)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.training_scale", description=__doc__)
    parser.add_argument("--preset", choices=STAGES, default="modern")
    parser.add_argument("--dataset", required=True, help="as it was given to a run of that preset")
    parser.add_argument("--features", type=Path, required=True, help="that run's work/features/KEY/all")
    parser.add_argument(
        "--annotated-features", type=Path, help="for classic, work/annotated_features/KEY/all"
    )
    parser.add_argument("--photos", type=int, nargs="+", default=[10_000, 100_000], help="the dataset sizes")
    arguments = parser.parse_args()
    if (arguments.preset == "classic") != bool(arguments.annotated_features):
        parser.error("--preset classic requires --annotated-features, and no other preset accepts it")
    with TemporaryDirectory() as work_directory:
        dataset = load_dataset(arguments.dataset, Path(work_directory))
    real = build_annotations(dataset, split_photos(dataset.photos, 5, 0))
    # A file's name starts with its photo's content hash.
    listings = [
        {path.stem.partition("-")[0]: path for path in directory.absolute().glob("*.h5")}
        for directory in filter(None, (arguments.features, arguments.annotated_features))
    ]
    paths = {
        index: [listing[photo.content_hash] for listing in listings]
        for index, photo in enumerate(dataset.photos)
        if all(photo.content_hash in listing for listing in listings)
    }
    if not paths:
        parser.error(f"--features {arguments.features} holds no features of --dataset {arguments.dataset}")
    function = f"run_{arguments.preset}_stage"
    for photo_count in arguments.photos:
        with TemporaryDirectory() as directory:
            generate_dataset(real, paths, photo_count, Path(directory))
            for stage in STAGES[arguments.preset]:
                code = (
                    f"from benchmarks.training_scale import {function}; {function}({stage!r}, {directory!r})"
                )
                print_measurement(f"  {stage}", measure_command([sys.executable, "-c", code]))


if __name__ == "__main__":
    main()
