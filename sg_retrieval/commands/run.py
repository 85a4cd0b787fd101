"""`sg-retrieval run` and `sg-retrieval cache`: the workflow, from wherever the package is installed."""

import shutil
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import typer

_PACKAGE = Path(__file__).parent.parent
WORKFLOW = _PACKAGE / "dag" if (_PACKAGE / "dag").is_dir() else _PACKAGE.parent
"""The Snakefile's directory: inside the package in a wheel, and its parent in a checkout."""

FILE_OPTIONS = ("--profile", "--workflow-profile", "--configfile")
JOINED_OPTIONS = ("--profile=", "--workflow-profile=")


def _resolve_path(option: str, value: str) -> str:
    """Resolve a path such as profiles/generic to the built-in file, unless it exists as given."""
    is_built_in = option in FILE_OPTIONS and not Path(value).exists() and (WORKFLOW / value).exists()
    return str(WORKFLOW / value) if is_built_in else value


def build_snakemake_arguments(arguments: list[str]) -> list[str]:
    defaults = [
        f"--snakefile={WORKFLOW / 'Snakefile'}",
        f"--workflow-profile={WORKFLOW / 'profiles' / 'default'}",
    ]
    tokens = [
        token
        for argument in arguments
        for token in (argument.split("=", 1) if argument.startswith(JOINED_OPTIONS) else [argument])
    ]
    return [*defaults, *(_resolve_path(option, value) for option, value in pairwise(["", *tokens]))]


def run_workflow(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="SNAKEMAKE_ARGUMENTS", help="Passed on to Snakemake.")
    ] = None,
) -> None:
    """Run the workflow: train, evaluate, or index on a cluster.

    It writes work/, results/ and logs/ in the current directory, or in that of --directory.
    """
    from snakemake.cli import main

    main(build_snakemake_arguments(arguments or []))


def list_cache(
    directory: Annotated[Path, typer.Option(help="The workflow's working directory.")] = Path(),
    remove_unused: Annotated[
        bool, typer.Option("--remove-unused", help="Delete what neither results/ nor an unfinished run uses.")
    ] = False,
) -> None:
    """List the workflow's cached stages with their sizes."""
    from sg_retrieval.pipeline.results import list_cache_entries

    for entry in list_cache_entries(directory):
        state = "used" if entry.is_used else "unused"
        if remove_unused and not entry.is_used:
            shutil.rmtree(entry.directory)
            state = "removed"
        typer.echo(
            f"{entry.size / 1e6:10.1f} MB  {state:8}{entry.directory}  {entry.settings or ''}".rstrip()
        )
