"""`sg-retrieval export` and `extract`, which write predicted boxes as datasets."""

import json
import logging
from pathlib import Path
from typing import Annotated, Literal

import typer

from sg_retrieval.commands.index import Device, IndexDirectory, open_index, print_message
from sg_retrieval.commands.search import (
    After,
    Before,
    ExampleBox,
    ExamplePhoto,
    GraphFile,
    MinProbability,
    QueryText,
    Subdirectory,
    print_query,
    read_example,
    read_queries,
)
from sg_retrieval.core.errors import InputError

FORMATS_BY_SUFFIX = {".json": "coco", ".csv": "csv", ".jsonl": "dataset"}

logger = logging.getLogger(__name__)


def export_matches(
    text: QueryText = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A directory, which also gets copies of the photos, or a new .json, .csv or .jsonl file.",
            show_default="standard output",
        ),
    ] = None,
    format_name: Annotated[
        Literal["coco", "csv", "dataset", "crops"] | None,
        typer.Option(
            "--format",
            help="COCO JSON, one row a box, the format that `check` reads, or one image a box.",
            show_default="by the suffix of PATH, else dataset",
        ),
    ] = None,
    index_directory: IndexDirectory = None,
    graph: GraphFile = None,
    like: ExamplePhoto = None,
    box: ExampleBox = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="At most this many photos.", show_default="all")
    ] = None,
    min_probability: MinProbability = 0.5,
    after: After = None,
    before: Before = None,
    subdirectory: Subdirectory = None,
    device: Device = "auto",
) -> None:
    """Write the photos that fit a query as a dataset.

    Every instance whose attributes and relationships fit gets a box. A directory's previous export is
    replaced, and no other file is ever overwritten.
    """
    from sg_retrieval.search import export

    output = output.expanduser() if output and output != Path("-") else None
    file_format = FORMATS_BY_SUFFIX.get(output.suffix.lower()) if output and not output.is_dir() else None
    selected_format = format_name or file_format or "dataset"
    if selected_format == "crops" and (output is None or file_format):
        raise typer.BadParameter("--format crops needs a directory as --output.")
    if output and (file_format or output.is_file()):
        export.check_new_file(output)
    (parsed,) = read_queries(text, graph, None, like).values()
    index = open_index(index_directory, "beam", exhaustive=True, device=device)
    results = index.search(
        parsed,
        top or max(1, len(index)),
        like=read_example(index, like, box),
        after=after,
        before=before,
        subdirectory=subdirectory,
        min_probability=min_probability,
    )
    print_query(results)
    if selected_format == "crops" and all(node.absent for node in results.query.objects):
        raise InputError("The query requires no object, so there is no box to crop. Name an object.")
    entries = export.list_entries(results)
    if selected_format == "crops":
        entries = [entry for entry in entries if entry.instances.boxes]
    if omitted_count := len(results) - len(entries):
        print_message(f"Photos omitted because no boxes in them fit the whole query: {omitted_count:,}.")
    if not entries:
        raise InputError(
            f"No photo fits with a probability of {min_probability:g} or more, so nothing was written. "
            "Change the query or the filters, or lower --min-probability."
        )
    if output is None:
        typer.echo(export.encode_entries(entries, selected_format), nl=False)
    elif file_format:
        export.write_file(entries, selected_format, output)
    else:
        entries = export.write_directory(entries, selected_format, output, results.query.to_dict())
    box_count = sum(len(entry.instances.boxes) for entry in entries)
    print_message(f"Exported to {output or 'standard output'}: photos {len(entries):,}, boxes {box_count:,}.")


def extract_graphs(
    photos: Annotated[
        list[Path], typer.Argument(metavar="PHOTO...", help="Photos, or directories of photos.")
    ],
    min_probability: Annotated[
        float,
        typer.Option(min=0, max=1, metavar="P", help="Only objects and relationships at least this likely."),
    ] = 0.5,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help='Add a "probability" to each object and relationship.')
    ] = False,
    index_directory: Annotated[
        Path | None,
        typer.Option("--index", metavar="DIR", help="Use this index's pack, and reuse its descriptions."),
    ] = None,
    device: Device = "auto",
) -> None:
    """Print each photo's predicted scene graph, with boxes.

    The output has one JSON line a photo. Saved as annotations.jsonl beside the photos, it is a dataset.
    """
    from sg_retrieval.core.photo_files import scan_photos
    from sg_retrieval.search.index import Index
    from sg_retrieval.search.model import DEFAULT_PACK, Model
    from sg_retrieval.search.photo_graphs import describe_photo, predict_photo_graph

    source = Index(index_directory, device=device) if index_directory else Model(DEFAULT_PACK, device)
    paths = [
        path
        for argument in map(Path.expanduser, photos)
        for path in (scan_photos(argument).paths if argument.is_dir() else [argument])
    ]
    if not paths:
        raise InputError(f"{photos[0]}: holds no photo.")
    failure_count = 0
    for path in dict.fromkeys(paths):
        try:
            if isinstance(source, Index):
                graph = source.extract_graph(path, min_probability)
            else:
                graph = predict_photo_graph(source, describe_photo(source, path), min_probability)
        except InputError as error:
            logger.warning("%s", error)
            failure_count += 1
        else:
            typer.echo(json.dumps(graph.to_dict(probabilities)))
    if failure_count:
        raise InputError(f"Photos without a graph: {failure_count:,} of {len(paths):,}.")
