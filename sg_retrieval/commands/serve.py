"""`sg-retrieval serve`: the web page."""

from typing import Annotated

import typer

from sg_retrieval.commands.index import Device, Exhaustive, IndexDirectory, Solver, open_index


def serve(
    index_directory: IndexDirectory = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    timeout: Annotated[
        float, typer.Option(min=1, metavar="SECONDS", help="Cancel a request that takes longer.")
    ] = 30,
    solver: Solver = "beam",
    exhaustive: Exhaustive = False,
    device: Device = "auto",
) -> None:
    """Search in a web browser.

    The printed address contains an access token. It is random unless SG_RETRIEVAL_TOKEN is set.
    """
    from sg_retrieval.web import serve as server

    server.serve(open_index(index_directory, solver, exhaustive, device), host, port, timeout=timeout)
