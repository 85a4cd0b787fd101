"""Loading and validation of a dataset from a directory, a zip file or the name "demo"."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from sg_retrieval.core.errors import InputError
from sg_retrieval.datasets.annotations import Annotations, build_annotations
from sg_retrieval.datasets.archive import extract_archive
from sg_retrieval.datasets.box_normalization import normalize_boxes
from sg_retrieval.datasets.demo import get_demo_directory
from sg_retrieval.datasets.directory import DatasetDirectory
from sg_retrieval.datasets.duplicates import merge_duplicate_boxes
from sg_retrieval.datasets.fingerprints import find_copies
from sg_retrieval.datasets.formats import (
    coco,
    label_studio,
    lines,
    open_images,
    scene_graphs,
    visual_genome,
    vrd,
)
from sg_retrieval.datasets.formats.base import Format
from sg_retrieval.datasets.photo_matching import match_photos
from sg_retrieval.datasets.records import AnnotatedPhoto, Dataset, Diagnostics, Split
from sg_retrieval.datasets.splits import split_training_photos
from sg_retrieval.datasets.vocabulary import collect_vocabulary, map_photos, select_vocabulary

DEMO = "demo"
# In order of precedence: VRD's photos are distributed with the Real-World Scene Graphs annotations.
FORMATS = (
    lines.FORMAT,
    vrd.FORMAT,
    scene_graphs.FORMAT,
    visual_genome.GQA_FORMAT,
    visual_genome.FORMAT,
    coco.PSG_FORMAT,
    open_images.FORMAT,
    label_studio.FORMAT,
    coco.FORMAT,
)


def resolve_source_path(source: str, work_directory: Path, seed: int) -> Path:
    """Return the directory or the archive that `source` names."""
    if source == DEMO:
        return get_demo_directory(work_directory.absolute(), seed)
    return Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (Path.expanduser raises on "~name")


def load_dataset(source: str, work_directory: Path, seed: int = 0, *, map_labels: bool = True) -> Dataset:
    """Load `source`. `work_directory` holds caches, extracted archives and the demo, which `seed` generates.

    Without `map_labels`, every label stays as written, and the vocabulary lists all of them.
    """
    work_directory = Path(work_directory).absolute()
    try:
        directory, name = _open_source(source, work_directory, seed)
        return replace(_read_dataset(directory, name, work_directory, map_labels), generated=source == DEMO)
    except OSError as error:
        raise InputError(
            f"{error.filename or work_directory}: {error.strerror or error}. The dataset must be readable, "
            f"and the work directory {work_directory} must be writable and have free space."
        ) from error


def load_training_dataset(
    source: str,
    work_directory: Path,
    seed: int = 0,
    *,
    exhaustive: bool = False,
    excluded_hashes: Collection[str] = frozenset(),
    gallery_fingerprints: Sequence[str] = (),
) -> tuple[Dataset, Annotations]:
    """Load a dataset that is only trained on, with its labels as written and a single fold.

    `exhaustive` declares that every instance of each of its object names is annotated. Photos whose content
    hash is in `excluded_hashes` (those of the evaluated dataset) are skipped, as are resized or recompressed
    copies of the photos with `gallery_fingerprints`.
    """
    dataset = load_dataset(source, work_directory, seed, map_labels=False)
    diagnostics = Diagnostics(dataset.diagnostics)
    is_copy = find_copies([photo.fingerprint for photo in dataset.photos], gallery_fingerprints)
    photos = []
    for photo, is_in_gallery in zip(dataset.photos, is_copy, strict=True):
        if is_in_gallery or photo.content_hash in excluded_hashes:
            diagnostics.record_skipped_photo("photo that is also in the evaluated dataset", str(photo.path))
        else:
            photos.append(photo)
    if not photos:
        raise InputError(
            f"{source}: every photo is also in the evaluated dataset. Remove it from training_datasets."
        )
    exhaustive_names = dataset.vocabulary.objects if exhaustive else ()
    dataset = replace(
        dataset, photos=tuple(photos), diagnostics=tuple(diagnostics), exhaustive_names=exhaustive_names
    )
    return dataset, build_annotations(dataset, split_training_photos(photos, seed))


def _open_source(source: str, work_directory: Path, seed: int) -> tuple[DatasetDirectory, str]:
    path = resolve_source_path(source, work_directory, seed)
    if path.is_dir():
        return DatasetDirectory(path, skip=work_directory), DEMO if source == DEMO else path.resolve().name
    if not path.exists():
        raise InputError(f'{path}: does not exist. Pass a dataset\'s directory, its zip file, or "{DEMO}".')
    if path.suffix.lower() != ".zip":
        raise InputError(
            f"{path}: is not a directory or a zip file. Pass the directory that holds the dataset."
        )
    return DatasetDirectory(extract_archive(path, work_directory)), path.stem


def _read_dataset(directory: DatasetDirectory, name: str, work_directory: Path, map_labels: bool) -> Dataset:
    diagnostics = Diagnostics()
    dataset_format = _detect_format(directory, diagnostics)
    reader = dataset_format.read_scenes(directory, diagnostics)
    scenes = list(tqdm(reader, "Reading annotations", leave=False, delay=2, disable=None))
    listed_splits = {scene.split for scene in scenes}
    overlaps_visual_genome = any(scene.overlaps_visual_genome for scene in scenes)
    photos = normalize_boxes(
        match_photos(scenes, directory, work_directory, diagnostics), dataset_format, diagnostics
    )
    del scenes  # Frees the original graphs before `map_photos` makes a third copy.
    photos = _remove_test_leakage(photos, diagnostics)
    _check_splits(directory.root, photos, listed_splits, diagnostics)
    if len(listed_splits) == 1:
        photos = [replace(photo, split="test") for photo in photos]
    photos.sort(key=lambda photo: (photo.split, photo.id))
    if map_labels:
        training_photos = [photo for photo in photos if photo.split == "train"] or photos
        vocabulary = select_vocabulary(directory, [photo.graph for photo in training_photos])
        photos = map_photos(photos, vocabulary, diagnostics)
    else:
        vocabulary = collect_vocabulary([photo.graph for photo in photos])
    if dataset_format.has_duplicate_boxes:
        # After the mapping, which can give "young man" and "man" one name.
        photos = [merge_duplicate_boxes(photo, diagnostics) for photo in photos]
    return Dataset(
        name,
        False,
        tuple(photos),
        vocabulary,
        tuple(diagnostics),
        dataset_format.name,
        overlaps_visual_genome=overlaps_visual_genome,
    )


def _detect_format(directory: DatasetDirectory, diagnostics: Diagnostics) -> Format:
    matches = [
        (candidate, path) for candidate in FORMATS for path in directory.find_files(*candidate.file_patterns)
    ]
    if not matches:
        expected = "; ".join(
            f"{' or '.join(candidate.file_patterns)} ({candidate.name})" for candidate in FORMATS
        )
        raise InputError(f"{directory.root}: holds no annotations. Expected one of: {expected}.")
    selected = matches[0][0]
    for candidate, path in matches:
        if candidate is not selected:
            diagnostics.record_skip(
                "annotations in a second format", f"{path}: the {selected.name} annotations were read"
            )
    return selected


def _remove_test_leakage(photos: list[AnnotatedPhoto], diagnostics: Diagnostics) -> list[AnnotatedPhoto]:
    test_ids = {photo.content_hash: photo.id for photo in photos if photo.split == "test"}
    kept_photos = []
    for photo in photos:
        if photo.split == "train" and (test_id := test_ids.get(photo.content_hash)):
            diagnostics.record_skipped_photo(
                "training photo that is also a test photo", f"{photo.path}: identical to {test_id}"
            )
        else:
            kept_photos.append(photo)
    return kept_photos


def _check_splits(
    root: Path, photos: list[AnnotatedPhoto], listed_splits: set[Split], diagnostics: Diagnostics
) -> None:
    """Raise `InputError` if one of `listed_splits` has no usable photo."""
    if not listed_splits:
        raise InputError(f"{root}: the annotations list no photos. Check that the files are complete.")
    if empty_splits := listed_splits - {photo.split for photo in photos}:
        causes = [diagnostic for diagnostic in diagnostics if diagnostic.drops_photo]
        kind, count = Counter(diagnostic.kind for diagnostic in causes).most_common(1)[0]
        example = next(diagnostic.location for diagnostic in causes if diagnostic.kind == kind)
        scope = f" of the {min(empty_splits)} split" if len(listed_splits) > 1 else ""
        raise InputError(
            f"{root}: no photo{scope} can be used. The most frequent cause, {count:,} times: "
            f"{kind} ({example}). Correct that, or remove those annotations."
        )
