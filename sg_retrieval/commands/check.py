"""`sg-retrieval check`: validate a dataset and summarize its contents."""

from pathlib import Path
from typing import Annotated

import typer


def check(
    dataset: Annotated[str, typer.Argument(help='A dataset\'s directory, its zip file, or "demo".')],
    list_all: Annotated[bool, typer.Option("--all", help="List every case, not a few of each kind.")] = False,
    draw: Annotated[
        Path | None, typer.Option(file_okay=False, help="Draw sample photos with boxes into this directory.")
    ] = None,
    count: Annotated[int, typer.Option(min=1, help="The number of photos to draw.")] = 6,
    work: Annotated[
        Path | None,
        typer.Option(
            file_okay=False,
            help="Directory for caches and extracted archives.",
            show_default="the user cache directory",
        ),
    ] = None,
) -> None:
    """Report what will be used, what was repaired, and what was skipped and why."""
    from platformdirs import user_cache_path

    from sg_retrieval.core.errors import escape_control_characters
    from sg_retrieval.datasets.load import load_dataset
    from sg_retrieval.datasets.summary import DEFAULT_EXAMPLE_COUNT, draw_samples, format_summary

    loaded_dataset = load_dataset(dataset, work or user_cache_path("sg-retrieval") / "datasets")
    typer.echo(format_summary(loaded_dataset, None if list_all else DEFAULT_EXAMPLE_COUNT), nl=False)
    if draw:
        for path in draw_samples(loaded_dataset, draw, count):
            typer.echo(escape_control_characters(f"Drew {path}"), err=True)
