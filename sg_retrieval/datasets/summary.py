"""The text report and the sample drawings of `sg-retrieval check`."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from sg_retrieval.core.drawing import draw_boxes, format_drawing_name
from sg_retrieval.core.errors import InputError, escape_control_characters
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.datasets.records import Dataset, Diagnostic, format_detector_overlap
from sg_retrieval.datasets.vocabulary import restrict_graph
from sg_retrieval.parsing.formatting import get_object_labels

DEFAULT_EXAMPLE_COUNT = 3
COLUMNS = ("photos", "objects", "attributes", "relationships")


def format_summary(dataset: Dataset, example_count: int | None = DEFAULT_EXAMPLE_COUNT) -> str:
    """Return the report, with `example_count` examples of each kind of diagnostic, or all for None."""
    lines = [f"Dataset: {dataset.name} ({'generated' if dataset.generated else dataset.format})", ""]
    lines += _format_counts(dataset)
    if caveat := format_detector_overlap(dataset.name, dataset.overlaps_visual_genome):
        lines += ["", caveat]
    for action in ("repaired", "skipped"):
        diagnostics = [diagnostic for diagnostic in dataset.diagnostics if diagnostic.action == action]
        lines += ["", action.capitalize(), *_format_diagnostics(diagnostics, example_count)]
    return "".join(f"{escape_control_characters(line)}\n" for line in lines)


def _format_counts(dataset: Dataset) -> Iterator[str]:
    vocabulary = dataset.vocabulary
    graphs_by_split: dict[str, list[SceneGraph]] = defaultdict(list)
    for photo in dataset.photos:
        graphs_by_split[photo.split].append(photo.graph)
    yield _format_row("Used", COLUMNS)
    for split, graphs in sorted(graphs_by_split.items(), reverse=True):
        heading = split if len(graphs_by_split) > 1 else "one split, cross-fitted"
        yield _format_row(f"  {heading}", _format_totals(graphs))
        restricted_graphs = (restrict_graph(graph, vocabulary)[0] for graph in graphs)
        yield _format_row("    within the vocabulary", _format_totals(restricted_graphs))
    sizes = (len(vocabulary.objects), len(vocabulary.attributes), len(vocabulary.predicates))
    yield _format_row("  labels in the vocabulary", ["", *(f"{size:,}" for size in sizes)])


def _format_totals(graphs: Iterable[SceneGraph]) -> list[str]:
    photo_count = object_count = attribute_count = relationship_count = 0
    for graph in graphs:
        photo_count += bool(graph.objects)
        object_count += len(graph.objects)
        attribute_count += sum(len(scene_object.attributes) for scene_object in graph.objects)
        relationship_count += len(graph.relationships)
    return [f"{total:,}" for total in (photo_count, object_count, attribute_count, relationship_count)]


def _format_row(heading: str, cells: Sequence[str]) -> str:
    return f"{heading:28}" + "".join(f"{cell:>15}" for cell in cells)


def _format_diagnostics(diagnostics: Sequence[Diagnostic], example_count: int | None) -> Iterator[str]:
    locations_by_kind = defaultdict(list)
    for diagnostic in diagnostics:
        locations_by_kind[diagnostic.kind].append(diagnostic.location)
    if not locations_by_kind:
        yield "  nothing"
    for kind, locations in sorted(locations_by_kind.items(), key=lambda entry: -len(entry[1])):
        yield f"  {kind}: {len(locations):,}"
        examples = locations[:example_count]
        yield from (f"    {location}" for location in examples)
        if omitted_count := len(locations) - len(examples):
            yield f"    and {omitted_count:,} more, which `sg-retrieval check --all` lists"


def draw_samples(dataset: Dataset, output_directory: Path, count: int) -> list[Path]:
    """Draw the boxes of `count` photos, starting with those whose boxes were scaled or rotated."""
    shuffled = random.Random(0).sample(dataset.photos, len(dataset.photos))
    samples = sorted(shuffled, key=lambda photo: not photo.boxes_transformed)[:count]
    paths = []
    for rank, photo in enumerate(samples, start=1):
        path = output_directory / format_drawing_name(rank, photo.path)
        labeled_boxes = zip(get_object_labels(photo.graph), photo.boxes.tolist(), strict=True)
        try:
            output_directory.mkdir(parents=True, exist_ok=True)
            draw_boxes(photo.path, photo.width, labeled_boxes).save(path)
        except OSError as error:
            raise InputError(
                f"{path}: cannot be written ({error.strerror}). Pass another directory."
            ) from error
        paths.append(path)
    return paths
