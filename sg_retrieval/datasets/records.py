"""The records that `load_dataset` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.core.store import Layout

type Split = Literal["train", "test"]


@dataclass(frozen=True, slots=True, eq=False)
class AnnotatedPhoto:
    """Sizes and boxes are in displayed pixels, that is, after applying the EXIF orientation."""

    id: str
    """The path relative to the photo directory."""
    path: Path
    content_hash: str
    width: int
    height: int
    split: Split
    graph: SceneGraph
    boxes: Boxes
    """One float32 row for each object of `graph`."""
    has_relationship_labels: bool = True
    """False if the photo was never annotated for relationships, so that it gives no negative examples."""
    boxes_transformed: bool = False
    """Whether the loader scaled or rotated the boxes, or had to assume their orientation."""
    fingerprint: str = ""
    """A perceptual hash, which `fingerprints.find_copies` compares."""


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """The labels that have a model of their own. Each tuple is sorted."""

    LAYOUT: ClassVar = Layout(
        "Vocabulary", objects="objects", attributes="attributes", predicates="predicates"
    )

    objects: tuple[str, ...]
    attributes: tuple[str, ...]
    predicates: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """One repair or omission made while loading."""

    action: Literal["repaired", "skipped"]
    kind: str
    """The same for all occurrences of one case, for example "box clipped to the photo"."""
    location: str
    drops_photo: bool = False
    """Whether a photo that the annotations list was skipped."""


class Diagnostics(list[Diagnostic]):
    def record_repair(self, kind: str, location: str) -> None:
        self.append(Diagnostic("repaired", kind, location))

    def record_skip(self, kind: str, location: str) -> None:
        self.append(Diagnostic("skipped", kind, location))

    def record_skipped_photo(self, kind: str, location: str) -> None:
        self.append(Diagnostic("skipped", kind, location, drops_photo=True))


@dataclass(frozen=True, slots=True, eq=False)
class Dataset:
    """A validated dataset. Labels outside `vocabulary` are kept as written."""

    name: str
    generated: bool
    photos: tuple[AnnotatedPhoto, ...]
    """Sorted by split, then by id. In a dataset with one annotated split, every photo is "test"."""
    vocabulary: Vocabulary
    diagnostics: tuple[Diagnostic, ...]
    format: str = ""
    exhaustive_names: tuple[str, ...] = ()
    """The object names of which every instance in every photo is annotated."""
    overlaps_visual_genome: bool = False
    """Whether the photos are, at least in part, photos of Visual Genome."""


def format_detector_overlap(dataset_name: str, overlaps_visual_genome: bool) -> str | None:
    """Return the caveat for results of the OWL-ViT detector on a dataset, or None if none is known."""
    if not overlaps_visual_genome:
        return None
    return (
        f"The OWL-ViT detector was trained on Visual Genome, which shares photos with {dataset_name}. "
        "Results that use this detector may be higher here than on unseen photos."
    )
