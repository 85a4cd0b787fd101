"""`sg-retrieval search` and `parse`, with their output as text, JSON, paths and drawings."""

import gc
import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sg_retrieval.commands.index import (
    Device,
    Exhaustive,
    IndexDirectory,
    JsonOutput,
    Solver,
    open_index,
    print_message,
)
from sg_retrieval.core.errors import InputError, escape_control_characters

if TYPE_CHECKING:
    from sg_retrieval.core.graph import SceneGraph, SceneObject
    from sg_retrieval.parsing.parse import Parsed
    from sg_retrieval.search.index import Index
    from sg_retrieval.search.photo_graphs import Example
    from sg_retrieval.search.results import Grounding, ObjectMatch, Results

MAX_QUERY_FILE_BYTES = 10_000_000
DRAWING_RECORD_FILE = ".sg-retrieval-drawings.json"

type OtherGroundings = Mapping[str, Sequence[Grounding]]
"""The groundings after the best one, by photo id."""

QueryText = Annotated[str | None, typer.Argument(metavar="[TEXT]", help="What the photo shows, in English.")]
GraphFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A scene graph as JSON, or - for standard input.")
]
ExamplePhoto = Annotated[
    Path | None,
    typer.Option(
        metavar="PHOTO",
        help="An example, which need not be indexed. Its graph is the query, without TEXT or --graph.",
    ),
]
ExampleBox = Annotated[
    str | None,
    typer.Option(metavar="X,Y,W,H", help="Use only the object in this box of the example, in pixels."),
]
MinProbability = Annotated[
    float, typer.Option(min=0, max=1, metavar="P", help="Only photos at least this likely to fit.")
]
After = Annotated[
    str | None,
    typer.Option(metavar="DATE", help="Only photos taken on or after this: 2024, 2024-06 or 2024-06-30."),
]
Before = Annotated[str | None, typer.Option(metavar="DATE", help="Only photos taken before this.")]
Subdirectory = Annotated[
    Path | None, typer.Option(metavar="PATH", help="Only photos below this subdirectory of the photos.")
]

logger = logging.getLogger(__name__)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Importing and loading create many objects and little garbage, so collecting only costs time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _resolve_input(path: Path) -> Path:
    return Path("/dev/stdin") if path == Path("-") else path.expanduser()


def _read_query_file(path: Path) -> dict[int, Parsed]:
    """Return the queries by line number. All are parsed first, so that an invalid one wastes no search."""
    from sg_retrieval.core.json_input import parse_json, read_text
    from sg_retrieval.search.query import parse_query

    queries = {}
    for number, line in enumerate(read_text(path, MAX_QUERY_FILE_BYTES).splitlines(), start=1):
        if text := line.strip():
            try:
                queries[number] = parse_query(parse_json(text, "the graph").value if text[0] == "{" else text)
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
    if not queries:
        raise InputError(f"{path}: holds no query. Write one sentence or one JSON graph on each line.")
    return queries


def read_queries(
    text: str | None, graph_file: Path | None, query_file: Path | None, like: Path | None
) -> Mapping[int, Parsed | None]:
    """Return the queries by line number. The query is None if the example `like` is all there is."""
    from sg_retrieval.core.photo_files import has_photo_suffix
    from sg_retrieval.search.query import parse_query

    query_count = 3 - [text, graph_file, query_file].count(None)
    if like and not query_count:
        return {1: None}
    if query_count != 1:
        raise typer.BadParameter("give either TEXT or --graph FILE or --queries FILE, or --like PHOTO.")
    if query_file:
        return _read_query_file(_resolve_input(query_file))
    if text and has_photo_suffix(Path(text)) and (" " not in text or os.path.isfile(text)):  # noqa: PTH113
        raise InputError(
            f"{text}: is a photo's name, not a sentence. To search by example, use --like PHOTO."
        )
    return {1: parse_query(_resolve_input(graph_file) if graph_file else str(text))}


def read_example(index: Index, like: Path | None, box: str | None) -> Example | None:
    if box is None:
        return index.read_example(like) if like else None
    if like is None:
        raise typer.BadParameter("--box needs --like PHOTO.")
    try:
        # Brackets and spaces are accepted, so that a box can be pasted from a result.
        x, y, width, height = map(float, box.strip("[]() ").replace(",", " ").split())
    except ValueError:
        raise typer.BadParameter(f"--box is {box!r}. Give four numbers, such as 20,10,300,200.") from None
    return index.read_example(like, (x, y, width, height))


def print_query(results: Results) -> None:
    from sg_retrieval.parsing.formatting import format_graph

    for message in (f"Query: {format_graph(results.query)}", *results.notes):
        print_message(message)


def _serialize_results(results: Results, others: OtherGroundings) -> dict[str, Any]:
    body = results.to_dict()
    for match in body["results"]:
        if match["id"] in others:
            match["other_groundings"] = [grounding.to_dict() for grounding in others[match["id"]]]
    return body


def _format_object(label: str, node: SceneObject, match: ObjectMatch) -> str:
    if node.absent:
        return f"no {label} {match.probability:.0%}"
    if not match.box:
        return f"{label} not found"
    words = (*node.attributes, *(f"not {word}" for word in node.negated_attributes))
    parts = [f"{word} {value:.0%}" for word, value in zip(words, match.attribute_probabilities, strict=True)]
    details = f" ({', '.join(parts)})" if parts else ""
    return f"{label} {match.probability:.0%}{details} {[round(value) for value in match.box]}"


def _format_grounding(query: SceneGraph, grounding: Grounding) -> str:
    from sg_retrieval.parsing.formatting import get_object_labels

    parts = list(map(_format_object, get_object_labels(query), query.objects, grounding.objects, strict=True))
    for edge, probability in zip(query.relationships, grounding.relationship_probabilities, strict=True):
        if grounding.objects[edge.subject].box and grounding.objects[edge.object].box:
            parts.append(f"{edge.predicate} {probability:.0%}")
    return "; ".join(parts)


def _format_lines(results: Results, others: OtherGroundings) -> Iterator[str]:
    """List the matches, and then under a heading the photos that are only nearest."""
    likely_count = sum(match.is_likely for match in results)
    for rank, match in enumerate(results, start=1):
        if rank == likely_count + 1:
            yield "Nearest other photos:" if likely_count else "No photo fits. The nearest are:"
        capture_date = f"  ({match.taken.date()})" if match.taken else ""
        yield f"{rank:>3}. {match.probability:6.0%}  {match.path}{capture_date}"
        if results.query.objects:
            yield f"{'':13}{_format_grounding(results.query, match.grounding)}"
        for other in others.get(match.photo, ()):
            yield f"{'or':>11}  {_format_grounding(results.query, other)}"
        for path in match.copies:
            yield f"{'':13}also {path}"


def _print_paths(results: Results, null_separated: bool) -> None:
    for path in (str(match.path) for match in results):
        # Other programs need the exact bytes, but a line break would split one path into two.
        if not null_separated and (sys.stdout.isatty() or "\n" in path):
            path = escape_control_characters(path)
        typer.echo(os.fsencode(path) + (b"\0" if null_separated else b"\n"), nl=False)


def _remove_drawings(directory: Path) -> None:
    """Delete the unmodified drawings of the previous search. Refuse to mix with other numbered pictures."""
    from sg_retrieval.core.photo_files import compute_content_hash

    recorded_hashes = []
    with suppress(FileNotFoundError, ValueError):
        recorded_hashes = json.loads((directory / DRAWING_RECORD_FILE).read_bytes())["drawings"]
    paths = [path for path in directory.glob("*_*.jpg") if path.name.partition("_")[0].isdigit()]
    if unknown := [
        path.name for path in paths if [path.name, compute_content_hash(path)] not in recorded_hashes
    ]:
        raise InputError(
            f"{directory}: holds {min(unknown)}, which the new drawings could overwrite or be confused with. "
            "Pass another directory to --draw, or move that file."
        )
    for path in paths:
        path.unlink()


def _save_drawings(results: Results, others: OtherGroundings, directory: Path) -> int:
    """Replace the previous search's drawings in `directory`, and return the number saved."""
    from sg_retrieval.core import store
    from sg_retrieval.core.drawing import format_drawing_name
    from sg_retrieval.core.photo_files import compute_content_hash
    from sg_retrieval.search.results import draw_match

    directory.mkdir(parents=True, exist_ok=True)
    _remove_drawings(directory)
    saved = []
    try:
        for rank, match in enumerate(results, start=1):
            for number, grounding in enumerate((match.grounding, *others.get(match.photo, ())), start=1):
                try:
                    drawing = draw_match(results.query, replace(match, grounding=grounding))
                except InputError as error:
                    logger.warning("%s", error)
                    break
                path = directory / format_drawing_name(rank, match.path, f"_{number}" if number > 1 else "")
                drawing.save(path, quality=90)
                saved.append([path.name, compute_content_hash(path)])
    finally:
        store.write_text(
            directory / DRAWING_RECORD_FILE, json.dumps({"format_version": 1, "drawings": saved})
        )
    return len(saved)


def search_photos(
    text: QueryText = None,
    index_directory: IndexDirectory = None,
    graph: GraphFile = None,
    like: ExamplePhoto = None,
    box: ExampleBox = None,
    queries: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A sentence or JSON graph on each line, or - for standard input."),
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="How many photos to list.")] = 10,
    min_probability: MinProbability = 0.0,
    after: After = None,
    before: Before = None,
    subdirectory: Subdirectory = None,
    sort: Annotated[
        Literal["score", "date"], typer.Option(help="List the best K photos best first, or newest first.")
    ] = "score",
    as_json: JsonOutput = False,
    paths: Annotated[bool, typer.Option("--paths", help="Print only the paths, one per line.")] = False,
    null: Annotated[bool, typer.Option("--null", "-0", help="Print the paths for `xargs -0`.")] = False,
    draw: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            file_okay=False,
            help="Save the photos with their boxes, replacing earlier drawings.",
        ),
    ] = None,
    groundings: Annotated[
        int, typer.Option(min=1, metavar="N", help="Show up to this many groundings in each photo.")
    ] = 1,
    solver: Solver = "beam",
    exhaustive: Exhaustive = False,
    device: Device = "auto",
) -> None:
    """Find the photos that fit a sentence, a graph or an example photo.

    Each result has a box for every object: x, y, width and height in pixels.
    """
    if as_json and (paths or null):
        raise typer.BadParameter("give either --json or --paths.")
    with _pause_garbage_collection():
        parsed_queries = read_queries(text, graph, queries, like)
        index = open_index(index_directory, solver, exhaustive, device, map_sketches=True)
        example = read_example(index, like, box)
    for line_number, parsed in parsed_queries.items():
        with _pause_garbage_collection():
            results = index.search(
                parsed,
                top,
                like=example,
                after=after,
                before=before,
                subdirectory=subdirectory,
                sort=sort,
                min_probability=min_probability,
            )
        others = {
            match.photo: index.groundings(results.query, match, groundings)[1:]
            for match in results
            if groundings > 1
        }
        print_query(results)
        if not results:
            print_message(f"No match among the {len(index):,} photos indexed so far.")
        if paths or null:
            _print_paths(results, null)
        elif as_json:
            typer.echo(json.dumps(_serialize_results(results, others)))
        else:
            for line in _format_lines(results, others):
                typer.echo(escape_control_characters(line))
        if draw:
            directory = draw.expanduser() / (f"line_{line_number}" if queries else "")
            print_message(f"Drawings saved in {directory}: {_save_drawings(results, others, directory)}.")


def parse_text(
    text: Annotated[str, typer.Argument(metavar="TEXT", help="What a photo shows, in English.")],
) -> None:
    """Print the scene graph of a sentence.

    The output is JSON, which `search --graph` accepts.
    """
    from sg_retrieval.search.query import format_parser_notes, parse_query

    parsed = parse_query(text)
    typer.echo(json.dumps(parsed.graph.to_dict()))
    for note in format_parser_notes(parsed):
        print_message(note)
