"""The workflow's stages that train the open-vocabulary model. They import PyTorch only when they run."""

import json
from typing import Any

import numpy as np

from sg_retrieval.config.schema import Features, OpenVocabulary, Weighting
from sg_retrieval.core import store
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.datasets.annotation_reader import AnnotationReader
from sg_retrieval.datasets.splits import TRAIN, VALIDATION
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.graph_encoder import load_graph_encoder
from sg_retrieval.models.open_vocabulary.pack import COLORS, OpenPotentials, Pack
from sg_retrieval.models.open_vocabulary.photo_batch import PhotoBatch
from sg_retrieval.models.open_vocabulary.training.labels import (
    count_labels,
    extend_vocabulary,
    list_training_phrases,
    sum_label_counts,
)
from sg_retrieval.models.open_vocabulary.training.training_set import TrainingSet, select_fold_photos
from sg_retrieval.models.training_queries import sample_short_graphs
from sg_retrieval.parsing.taxonomy import list_subtypes

HEAD_KIND = "text to box"


def _load_validation_graphs(dataset: AnnotationReader, fold: int, seed: int) -> list[SceneGraph]:
    photos = select_fold_photos(dataset.splits, fold, seed).validation
    return [graph for graph, _ in dataset.iterate_scenes(photos)]


def embed_dataset_text(
    models: list[str],
    annotations: str,
    training_annotations: list[str],
    settings: Features,
    seed: int,
    embeddings: str,
    head: str,
) -> None:
    """Store the vectors of the frequent labels, and of the queries that the score weights are learnt from."""
    dataset, additional = AnnotationReader(annotations), list(map(AnnotationReader, training_annotations))
    splits = dataset.splits
    scenes = [
        dataset.iterate_scenes(splits.get_photo_indices(splits.folds, TRAIN, VALIDATION)),
        *(source.iterate_scenes(range(source.photo_count)) for source in additional),
    ]
    counts = [count_labels(graph for graph, _ in part) for part in scenes]
    vocabulary = extend_vocabulary(dataset.vocabulary, sum_label_counts(counts[1:]))
    phrases = [*list_training_phrases(vocabulary, sum_label_counts(counts)), *list_subtypes(), *COLORS]
    graphs = _load_validation_graphs(dataset, splits.folds, seed)
    graphs += [part for graph in graphs for part in sample_short_graphs(graph, seed)]
    if any(source.is_exhaustive for source in (dataset, *additional)):
        # The instance calibrator, which only exhaustive labels can train, also matches names to whole photos.
        graphs += [SceneGraph((), caption=name) for name in vocabulary.objects]
    encoder = load_graph_encoder(models, settings)
    store.write_hdf5(head, HEAD_KIND, weights=encoder.phrase_encoder.load_text_to_box())
    store.save_record(embeddings, encoder.encode_graphs(graphs, phrases))


def fit_fold(
    annotations: str,
    training_annotations: list[str],
    embeddings: str,
    head: str,
    regions: list[str],
    training_regions: list[list[str]],
    fold: int,
    settings: OpenVocabulary,
    seed: int,
    output: str,
) -> None:
    """Fit the potentials on one fold's training photos, and on all photos of `training_annotations`."""
    from sg_retrieval.models.open_vocabulary.training.potentials import fit_potentials

    dataset = AnnotationReader(annotations)
    photos = select_fold_photos(dataset.splits, fold, seed).training
    training_sets = [TrainingSet.from_files(dataset, photos, regions)]
    for source, paths in zip(map(AnnotationReader, training_annotations), training_regions, strict=True):
        training_sets.append(TrainingSet.from_files(source, np.arange(source.photo_count), paths))
    text_to_box, vectors = (
        store.read_hdf5(head, HEAD_KIND)["weights"],
        store.load_record(embeddings, TextEmbeddings),
    )
    store.save_record(
        output, fit_potentials(training_sets, dataset.vocabulary, vectors, text_to_box, settings, seed)
    )


def fit_pack(
    annotations: str,
    embeddings: str,
    potentials: str,
    regions: list[str],
    fold: int,
    settings: Weighting,
    seed: int,
    provenance: dict[str, Any],
    output: str,
) -> None:
    """Fit the score weights on one fold's validation photos, which completes its model."""
    from sg_retrieval.models.open_vocabulary.training.score_weights import fit_score_weights

    graphs = _load_validation_graphs(AnnotationReader(annotations), fold, seed)
    fitted = store.load_record(potentials, OpenPotentials)
    photos = PhotoBatch.from_regions(fitted, (store.load_record(path, Regions) for path in regions))
    weights = fit_score_weights(
        fitted, photos, graphs, store.load_record(embeddings, TextEmbeddings), settings, seed
    )
    store.save_record(output, Pack(fitted, weights, json.dumps(provenance, indent=2)))
