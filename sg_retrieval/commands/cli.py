"""The `sg-retrieval` command. Each subcommand imports its dependencies only when it runs."""

import logging
import os
import sys
from typing import Annotated

import typer

from sg_retrieval.commands.check import check
from sg_retrieval.commands.export import export_matches, extract_graphs
from sg_retrieval.commands.index import index_photos, print_info
from sg_retrieval.commands.run import list_cache, run_workflow
from sg_retrieval.commands.search import parse_text, search_photos
from sg_retrieval.commands.serve import serve
from sg_retrieval.core.errors import EscapingFormatter, InputError


def _format_example(*commands: str) -> str:
    # "\b" keeps the lines of a paragraph from being rewrapped.
    return "\n".join(["\b", "Example:", *(f"  sg-retrieval {command}" for command in commands)])


INDEX_EXAMPLE = "index ~/Pictures"
SEARCH_EXAMPLE = 'search "man on a white boat"'

app = typer.Typer(
    help="Find photos by scene graph, and see which box matched what.",
    epilog=_format_example(INDEX_EXAMPLE, SEARCH_EXAMPLE),
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("index", epilog=_format_example(f"{INDEX_EXAMPLE} --exclude Screenshots"))(index_photos)
app.command(
    "search",
    epilog=_format_example(f"{SEARCH_EXAMPLE} --after 2024 --draw drawings", "search --like harbor.jpg"),
)(search_photos)
app.command("export", epilog=_format_example('export "man on a boat" --format coco --output boats'))(
    export_matches
)
app.command("extract", epilog=_format_example("extract photos > annotations.jsonl"))(extract_graphs)
app.command("info", epilog=_format_example("info --index my-index"))(print_info)
app.command("parse", epilog=_format_example('parse "two dogs on a red sofa" > query.json'))(parse_text)
app.command("serve", epilog=_format_example("serve --port 8080"))(serve)
app.command("check", epilog=_format_example("check my-dataset --draw samples"))(check)
app.command(
    "run",
    epilog=_format_example("run --cores 8 results/table1.csv --config dataset=my-dataset"),
    context_settings={"ignore_unknown_options": True},
)(run_workflow)
app.command("cache", epilog=_format_example("cache --remove-unused"))(list_cache)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"sg-retrieval {version('sg-retrieval')}")
        raise typer.Exit


@app.callback()
def _configure_process(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    # Snakemake has its own logging, and gives each job one thread.
    if context.invoked_subcommand != "run":
        handler = logging.StreamHandler()
        handler.setFormatter(EscapingFormatter("Warning: %(message)s"))
        logging.basicConfig(handlers=[handler])
        # Spin-waiting threads make a search many times slower on a busy computer.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def main() -> None:
    try:
        app(prog_name="sg-retrieval")
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
