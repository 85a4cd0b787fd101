"""The photos and folds of a dataset, cached until one of its files changes.

Every run and every cluster job loads the Snakefile, and parsing Visual Genome takes minutes.
"""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Int8, Int32

from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.hashing import compute_code_digest, compute_digest
from sg_retrieval.core.photo_files import get_file_signature, walk_files
from sg_retrieval.core.store import Layout
from sg_retrieval.datasets.experiment import Experiment, combine_datasets, select_test_photos, split_dataset
from sg_retrieval.datasets.load import load_dataset, load_training_dataset, resolve_source_path
from sg_retrieval.datasets.records import Dataset, Vocabulary, format_detector_overlap
from sg_retrieval.datasets.splits import TEST, Splits
from sg_retrieval.datasets.summary import format_summary

WORK = "work"
DATASET_CACHE = Path(WORK, "datasets")
SHARD_PHOTO_COUNT = 250
MIN_SUBPROCESS_BYTES = 100_000_000
"""A dataset this large is read by a subprocess, since Python would keep its memory until the run ends."""


@dataclass(frozen=True, eq=False)
class DatasetMetadata:
    LAYOUT: ClassVar = Layout(
        "DatasetMetadata",
        name="name",
        generated="generated",
        has_training_split="has_training_split",
        gallery_name="gallery_name",
        gallery_note="gallery_note",
        format="format",
        detector_note="detector_note",
        ids="ids",
        paths="paths",
        sizes="sizes",
        fingerprints="fingerprints",
        content_hashes="content_hashes",
        box_digests="box_digests",
        box_counts="box_counts",
        boxes="boxes",
        roles="roles",
        vocabulary="vocabulary",
        annotations_digest="annotations_digest",
        report="report",
    )

    name: str
    generated: bool
    has_training_split: bool
    """Like `name` and `generated`, of the dataset that is trained on."""
    gallery_name: str
    gallery_note: str
    format: str
    detector_note: str
    """Like `format`, of the dataset that is scored."""
    ids: str
    paths: str
    """JSON lists, since a path need not be valid UTF-8."""
    sizes: Int32[np.ndarray, "photos 2"]
    """Each photo's displayed width and height."""
    fingerprints: tuple[str, ...]
    content_hashes: tuple[str, ...]
    box_digests: tuple[str, ...]
    box_counts: np.ndarray
    boxes: Boxes
    roles: Int8[np.ndarray, "folds photos"]
    vocabulary: Vocabulary
    annotations_digest: str
    report: str


class Photo(NamedTuple):
    number: int
    """The photo's index in the dataset."""
    path: str
    content_hash: str
    box_digest: str


def _format_untrainable_labels(vocabulary: Vocabulary, trainable: Vocabulary) -> str:
    untrainable = {
        "Object names": set(vocabulary.objects) - set(trainable.objects),
        "Attributes": set(vocabulary.attributes) - set(trainable.attributes),
        "Predicates": set(vocabulary.predicates) - set(trainable.predicates),
    }
    return "".join(
        f"\n{kind} that some fold cannot train on ({len(labels)}): {', '.join(sorted(labels))}\n"
        for kind, labels in untrainable.items()
        if labels
    )


class DatasetRequest(NamedTuple):
    source: str
    demo_seed: int
    max_gallery: int | None
    """None for an entry of `training_datasets`, which has one fold and no test photos."""
    seed: int = 0
    fold_count: int | None = None
    """None if the run trains on nothing."""
    test_source: str | None = None
    excluded_fingerprints: tuple[str, ...] = ()
    """Those of the gallery, for an entry of `training_datasets`, or those of a pack's training photos."""
    excluded_hashes: tuple[str, ...] = ()
    exhaustive: bool = False


def _load_experiment(request: DatasetRequest) -> tuple[Experiment, list[Dataset]]:
    """Also return the datasets as they were loaded, with the one that is scored last."""
    if request.max_gallery is None:
        dataset, annotations = load_training_dataset(
            request.source,
            DATASET_CACHE,
            request.seed,
            exhaustive=request.exhaustive,
            excluded_hashes=set(request.excluded_hashes),
            gallery_fingerprints=request.excluded_fingerprints,
        )
        return Experiment(dataset, annotations), [dataset]
    dataset = load_dataset(request.source, DATASET_CACHE, request.demo_seed)
    if request.fold_count is None:
        return select_test_photos(dataset, request.max_gallery, request.excluded_fingerprints), [dataset]
    if request.test_source is None:
        return split_dataset(dataset, request.fold_count, request.max_gallery, request.seed), [dataset]
    test_dataset = load_dataset(request.test_source, DATASET_CACHE, request.demo_seed)
    return combine_datasets(dataset, test_dataset, request.max_gallery, request.seed), [dataset, test_dataset]


def format_dataset_name(name: str, generated: bool) -> str:
    return f"{name} (generated)" if generated else name


def _read_dataset(request: DatasetRequest, annotations_path: Path) -> DatasetMetadata:
    """Write the annotations to `annotations_path`, and return the metadata."""
    (dataset, annotations, gallery_note, report), sources = _load_experiment(request)
    scored, photos = sources[-1], dataset.photos
    return DatasetMetadata(
        name=dataset.name,
        generated=dataset.generated,
        has_training_split=any(photo.split == "train" for photo in sources[0].photos),
        gallery_name=format_dataset_name(scored.name, scored.generated),
        gallery_note=gallery_note,
        format=scored.format,
        detector_note=format_detector_overlap(scored.name, scored.overlaps_visual_genome) or "",
        ids=json.dumps(annotations.ids),
        paths=json.dumps([str(photo.path) for photo in photos]),
        sizes=np.array([(photo.width, photo.height) for photo in photos], np.int32),
        fingerprints=tuple(photo.fingerprint for photo in photos),
        content_hashes=tuple(photo.content_hash for photo in photos),
        box_digests=tuple(compute_digest(boxes.tolist()) for boxes in annotations.boxes),
        box_counts=np.array([len(boxes) for boxes in annotations.boxes]),
        boxes=np.concatenate(annotations.boxes),
        roles=annotations.splits.roles,
        vocabulary=annotations.vocabulary,
        annotations_digest=annotations.save(annotations_path),
        report="\n".join(map(format_summary, sources))
        + (gallery_note and f"\n{gallery_note}\n")
        + report
        + _format_untrainable_labels(dataset.vocabulary, annotations.vocabulary),
    )


def _list_file_signatures(path: Path) -> list[tuple[str, list[int]]]:
    # The dataset directory may contain the working directory, whose files change with every run.
    output_prefixes = tuple(f"{Path(name).absolute()}{os.sep}" for name in ("logs", "results"))
    files = map(str, walk_files(path, skip=Path(WORK)) if path.is_dir() else [path])
    return [(file, get_file_signature(file)) for file in files if not file.startswith(output_prefixes)]


def _cache_dataset(request: DatasetRequest) -> tuple[Path, Path]:
    """Return the files of the metadata and the annotations. Write them first if the dataset has changed."""
    directory = DATASET_CACHE / "metadata" / compute_digest(request)
    signatures = [
        _list_file_signatures(resolve_source_path(source, DATASET_CACHE, request.demo_seed))
        for source in filter(None, (request.source, request.test_source))
    ]
    # An archive is unpacked under the working directory, so its photos' paths depend on that.
    key = compute_digest([compute_code_digest(_read_dataset), str(Path.cwd()), signatures])
    paths = metadata_path, annotations_path = directory / f"{key}.h5", directory / f"{key}-annotations.h5"
    if not all(path.exists() for path in paths):
        byte_count = sum(signature[0] for files in signatures for _, signature in files if signature)
        if byte_count < MIN_SUBPROCESS_BYTES:
            metadata = _read_dataset(request, annotations_path)
        else:
            # The standard library's pool would run a user's script again, unless it has a main guard.
            from loky import ProcessPoolExecutor

            with ProcessPoolExecutor(1) as pool:
                future = pool.submit(_read_dataset, request, annotations_path)
            metadata = future.result()
        store.save_record(metadata_path, metadata)
        for outdated_path in set(directory.glob("[!.]*")) - set(paths):
            outdated_path.unlink(missing_ok=True)
    return paths


class PlannedDataset:
    """Holds no graph, since it lives in Snakemake's main process for the whole run."""

    def __init__(self, request: DatasetRequest) -> None:
        metadata_path, self.annotations_path = _cache_dataset(request)
        self.metadata = metadata = store.load_record(metadata_path, DatasetMetadata)
        self.splits = Splits(metadata.roles)
        self.folds = range(self.splits.folds)
        rows = zip(json.loads(metadata.paths), metadata.content_hashes, metadata.box_digests, strict=True)
        self.photos = [Photo(number, *row) for number, row in enumerate(rows)]
        self.photo_paths = {photo.content_hash: photo.path for photo in self.photos}
        self.photos_digest = compute_digest(metadata.content_hashes)

    def list_photos(self, fold: int | str, *roles: int) -> list[Photo]:
        return [self.photos[number] for number in self.splits.get_photo_indices(int(fold), *roles)]

    def list_fingerprints(self, numbers: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.metadata.fingerprints[number] for number in numbers)

    @cached_property
    def photo_ids(self) -> list[str]:
        """A distinct id for each photo. A training photo with a test photo's id gets the prefix `train/`."""
        ids, gallery = json.loads(self.metadata.ids), set(self.splits.gallery.tolist())
        gallery_ids = {ids[number] for number in gallery}
        return [
            f"train/{photo_id}" if photo_id in gallery_ids and number not in gallery else photo_id
            for number, photo_id in enumerate(ids)
        ]

    def describe_photos(self) -> list[tuple[str, str, list[int]]]:
        """Return each photo's id, path and size."""
        paths = (photo.path for photo in self.photos)
        return list(zip(self.photo_ids, paths, self.metadata.sizes.tolist(), strict=True))

    @cached_property
    def training_photo_count(self) -> int:
        """The mean over folds, validation photos included."""
        return round((self.splits.roles != TEST).sum(axis=1).mean())

    @cached_property
    def shards(self) -> list[tuple[int, list[Photo]]]:
        """The parts of the gallery that one job scores, each with its fold."""
        test_photos = [(fold, self.list_photos(fold, TEST)) for fold in self.folds]
        return [
            (fold, photos[start : start + SHARD_PHOTO_COUNT])
            for fold, photos in test_photos
            for start in range(0, len(photos), SHARD_PHOTO_COUNT)
        ]

    def list_gallery_indices(self, shard: int | str) -> list[int]:
        numbers = [photo.number for photo in self.shards[int(shard)][1]]
        return np.searchsorted(self.splits.gallery, numbers).tolist()

    @cached_property
    def boxes_by_digest(self) -> dict[str, Boxes]:
        boxes = np.split(self.metadata.boxes, self.metadata.box_counts.cumsum()[:-1])
        return dict(zip(self.metadata.box_digests, boxes, strict=True))


load_planned_dataset = cache(PlannedDataset)
