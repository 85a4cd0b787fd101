"""Stages that write one model, one photo's boxes, or a run's photos and queries in a documented format."""

import json
from collections.abc import Iterable, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.datasets.annotation_reader import AnnotationReader, Scene, load_gallery
from sg_retrieval.evaluation.queries import list_gallery_ids, load_queries
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.closed_vocabulary.geometry import read_mixtures
from sg_retrieval.models.closed_vocabulary.windows import read_whitening


def _write_json(output: str, **values: Any) -> None:
    record = {"format_version": store.FORMAT_VERSION, **values}
    store.write_text(output, json.dumps(record, default=lambda array: array.tolist()) + "\n")


def _write_json_lines(output: str, records: Iterable[dict[str, Any]]) -> None:
    with store.write_atomically(output) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def _convert_to_pixels(boxes: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return (boxes * np.tile(size, 2).astype(float)).round(3)


def export_svm(name: str, svm: str, windows: list[str], output: str) -> None:
    """Write each fold's SVM as a linear function of the stored features, that is, with its whitening."""
    folds = []
    for weights, path in zip(store.read_hdf5(svm, "svm")["weights"], windows, strict=True):
        (raw_weights,) = read_whitening(path).unwhiten_weights(weights[None])
        folds.append({"weights": raw_weights[:-1], "bias": raw_weights[-1]})
    _write_json(output, label=name, folds=folds)


def export_mixtures(name: str, mixtures: str, fold_count: int, output: str) -> None:
    folds = [
        {key: mixture._asdict() for key, mixture in read_mixtures([mixtures], fold).items()}
        for fold in range(fold_count)
    ]
    _write_json(output, predicate=name, folds=folds)


def export_proposals(name: str, proposals: str, size: Sequence[int], output: str) -> None:
    boxes = _convert_to_pixels(store.read_hdf5(proposals, "proposals")["boxes"], size)
    _write_json(output, photo=name, width=size[0], height=size[1], boxes=boxes)


def export_features(name: str, regions: str, size: Sequence[int], output: str) -> None:
    """Write the format that `features.precomputed` reads."""
    stored = store.load_record(regions, Regions)
    arrays: dict[str, Any] = {"boxes": _convert_to_pixels(stored.boxes, size), "features": stored.features}
    if stored.whole_photo.size:
        arrays["whole_photo"] = stored.whole_photo
    with store.write_atomically(output) as temporary_path:
        np.savez(temporary_path, format_version=store.FORMAT_VERSION, photo=name, size=size, **arrays)


def export_photos(annotations: str, photos: Sequence[tuple[str, str, Sequence[int]]], output: str) -> None:
    """Write one line for each of `photos`, which are given as id, path and size."""
    dataset = AnnotationReader(annotations)
    folds = dict(zip(dataset.splits.gallery.tolist(), dataset.splits.gallery_folds.tolist(), strict=True))

    def describe_photo(number: int, scene: Scene) -> dict[str, Any]:
        (photo_id, path, size), graph = photos[number], scene[0].to_dict()
        for scene_object, box in zip(graph["objects"], scene[1], strict=True):
            scene_object["box"] = _convert_to_pixels(box, size).tolist()
        role = {"split": "test", "fold": folds[number]} if number in folds else {"split": "train"}
        return {"photo": photo_id, "path": path, "width": size[0], "height": size[1], **role, **graph}

    _write_json_lines(output, starmap(describe_photo, enumerate(dataset.iterate_scenes(range(len(photos))))))


def export_queries(annotations: str, queries: str, output: str) -> None:
    """Write the format that `read_query_set` reads."""
    photo_ids = list_gallery_ids(load_gallery(annotations))
    records = (
        {"id": query.id, "graph": query.graph.to_dict(), "relevant": [photo_ids[n] for n in query.relevant]}
        for query in load_queries(queries)
    )
    _write_json_lines(output, records)
