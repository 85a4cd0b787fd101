"""`sg-retrieval index` and `info`, and the options of every command that opens an index."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sg_retrieval.core.errors import escape_control_characters
from sg_retrieval.inference.solvers import SolverName

if TYPE_CHECKING:
    from sg_retrieval.search.index import Index

IndexDirectory = Annotated[
    Path | None,
    typer.Option("--index", metavar="DIR", help="The index.", show_default="in your user data directory"),
]
Device = Annotated[
    str,
    typer.Option(
        "--device", metavar="DEVICE", help="Where photos are processed: auto, cpu, cuda, cuda:N or mps."
    ),
]
Solver = Annotated[SolverName, typer.Option(help="The algorithm that finds each photo's grounding.")]
Exhaustive = Annotated[
    bool, typer.Option("--exhaustive", help="Score every photo of a large index, not a shortlist.")
]
JsonOutput = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_message(message: str) -> None:
    """Print to standard error. File names and queries can contain terminal escape codes."""
    typer.echo(escape_control_characters(message), err=True)


def open_index(
    index_directory: Path | None, solver: str, exhaustive: bool, device: str, map_sketches: bool = False
) -> Index:
    from sg_retrieval.search.index import INFERENCE, SHORTLIST, Index

    inference = INFERENCE.model_copy(update={"solver": solver})
    shortlist = None if exhaustive else SHORTLIST
    return Index(
        index_directory, inference=inference, shortlist=shortlist, device=device, map_sketches=map_sketches
    )


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.1f} MB" if byte_count >= 1e5 else f"{byte_count / 1e3:.0f} KB"


def index_photos(
    photos: Annotated[
        Path, typer.Argument(metavar="PHOTOS", help="A directory of photos, including its subdirectories.")
    ],
    index_directory: IndexDirectory = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GLOB",
            help="Omit the files and directories that match. Repeat it for several globs. "
            "Later runs keep them until this option is given again; '' clears them.",
        ),
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Erase the descriptions of photos that are gone or excluded.")
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read the whole index, and describe damaged photos again.")
    ] = False,
    model: Annotated[
        Path | None,
        typer.Option(
            metavar="PACK",
            exists=True,
            dir_okay=False,
            help="A pack that the workflow exported.",
            show_default="the index's own, or for a new index the built-in one",
        ),
    ] = None,
    networks: Annotated[
        tuple[Path, Path] | None,
        typer.Option(
            metavar="OWLVIT SIGLIP", help="Directories of the two pretrained models, for offline use."
        ),
    ] = None,
    device: Device = "auto",
    threads: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Photos to process in parallel.", show_default="one per core"),
    ] = None,
) -> None:
    """Index a directory of photos, or update its index.

    Only new and changed photos are described, newest first. You can interrupt it, or search while it runs.
    """
    from sg_retrieval.search.builder import update_index
    from sg_retrieval.search.index import Index, resolve_index_directory
    from sg_retrieval.search.sketches import MAX_UNSKETCHED_PHOTOS

    index_directory = resolve_index_directory(index_directory)
    summary = update_index(
        photos.expanduser(),
        index_directory,
        model,
        device=device,
        networks=networks or (),
        threads=threads,
        exclude=exclude or None,
        prune=prune,
        verify=verify,
    )
    # A search reads every sketch, and an index that was already large has been prepared by an earlier run.
    if summary.described_count and summary.indexed_count - summary.described_count <= MAX_UNSKETCHED_PHOTOS:
        print_message("Preparing for searches...")
        Index(index_directory, device=device).load_models()
    if summary.orphan_count:
        count, size = f"{summary.orphan_count:,}", _format_size(summary.orphan_bytes)
        print_message(
            f"Erased descriptions of photos that are gone: {count} ({size})."
            if prune
            else f"Kept descriptions of photos that are gone: {count}. --prune would free {size}."
        )
    print_message(
        f"Photos in {index_directory}: {summary.indexed_count:,} "
        f"({summary.described_count:,} newly described, "
        f"{summary.removed_count:,} removed, {summary.skipped_count:,} skipped)."
    )


def print_info(index_directory: IndexDirectory = None, as_json: JsonOutput = False) -> None:
    """Show what an index holds."""
    from sg_retrieval.search.index import Index

    info = Index(index_directory).get_info()
    if as_json:
        typer.echo(json.dumps(info))
        return
    date_range = (
        f", from {info['first_taken'][:10]} to {info['last_taken'][:10]}" if info["dated_photos"] else ""
    )
    lines = {
        "Index": f"{info['index']} ({_format_size(info['bytes'])})",
        "Photo directory": info["photo_directory"],
        "Searchable photos": f"{info['photos']:,} ({info['distinct_photos']:,} distinct)",
        "With a capture date": f"{info['dated_photos']:,}{date_range}",
        "Pending or unreadable": f"{info['undescribed_photos']:,}",
        "Prunable descriptions": f"{info['prunable_descriptions']:,}",
        "Excluded": ", ".join(info["exclude"]) or "nothing",
        "Pack": f"{info['pack']} (SHA-256 {info['pack_digest'][:16]})",
    }
    for label, value in lines.items():
        typer.echo(f"{label + ':':23}{escape_control_characters(value)}")
