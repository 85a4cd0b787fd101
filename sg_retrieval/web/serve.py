"""Running the web application with Uvicorn."""

import socket
import sys
from contextlib import suppress
from ipaddress import ip_address
from typing import override
from urllib.parse import urlencode

import uvicorn
from fastapi import FastAPI

from sg_retrieval.core.errors import InputError
from sg_retrieval.search.index import Index
from sg_retrieval.web.app import TIMEOUT_SECONDS, create_app, get_default_token

SHUTDOWN_TIMEOUT_SECONDS = 3
_WILDCARD_ADDRESSES = ("0.0.0.0", "::")


class Server(uvicorn.Server):
    """Cancels the requests in progress at shutdown, where Uvicorn would wait for them."""

    def __init__(self, app: FastAPI) -> None:
        super().__init__(
            uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS)
        )
        self._stop_event = app.state.stop_event

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stop_event.set()
        await super().shutdown(sockets)


def serve(
    index: Index,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    token: str | None = None,
    timeout: float = TIMEOUT_SECONDS,
) -> None:
    """Print the page's address, and serve `index` until interrupted.

    `port=0` selects a free port. `token` and `timeout` are those of `create_app`.
    """
    host_names = _get_host_names(host)
    token = get_default_token() if token is None else token
    with open_listener(host, port) as listener, suppress(KeyboardInterrupt):
        app = create_app(index, host_names, token=token, timeout=timeout)
        address, port = listener.getsockname()[:2]
        url = f"http://{host_names[0]}:{port}/" + (f"?{urlencode({'token': token})}" if token else "")
        print(f"Serving {len(index):,} photos at {url} (Ctrl+C stops)", file=sys.stderr)
        if not token:
            print("There is no token: anyone who can reach this address can see the photos.", file=sys.stderr)
        elif not ip_address(address).is_loopback:
            print("HTTP is not encrypted: use this address only on a trusted network.", file=sys.stderr)
        Server(app).run([listener])


def open_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot listen on host {host}, port {port}: {error}. Choose another --host or --port."
        ) from error
    # asyncio sets this only on sockets that it creates. Without it, each response waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def _get_host_names(host: str) -> tuple[str, ...]:
    """Return the Host header values by which browsers address a server that listens on `host`."""
    if host in _WILDCARD_ADDRESSES:
        return socket.gethostname(), f"{socket.gethostname()}.local"
    return (f"[{host}]" if ":" in host else host,)
