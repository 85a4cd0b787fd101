"""The ASGI application: the API and the static page, with authentication and security headers."""

import hashlib
import logging
import os
import secrets
import threading
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sg_retrieval.core.errors import InputError
from sg_retrieval.search.index import Index
from sg_retrieval.web.api import create_api
from sg_retrieval.web.schemas import MAX_UPLOAD_BYTES, ErrorResponse, format_validation_error

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
MAX_REQUEST_BYTES = 64 * 1024
TIMEOUT_SECONDS = 30.0
TOKEN_VARIABLE = "SG_RETRIEVAL_TOKEN"
STATIC_DIRECTORY = Path(__file__).with_name("static")

# Other sites may neither frame the page nor embed the photos, and the page loads nothing from them.
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

log = logging.getLogger(__name__)


def create_app(
    index: Index,
    other_hosts: Sequence[str] = (),
    *,
    token: str | None = None,
    timeout: float = TIMEOUT_SECONDS,
) -> FastAPI:
    """Load the models of `index`, and return the application that serves it.

    The Host header must be a loopback name or one of `other_hosts`, which prevents DNS rebinding.
    API requests must carry `token`, which is stored as `app.state.token`. It defaults to the environment
    variable SG_RETRIEVAL_TOKEN, or else to a random one, which is logged. `token=""` disables the check.
    A request that takes more than `timeout` seconds is cancelled.
    """
    if token is None:
        token = get_default_token()
        if not os.environ.get(TOKEN_VARIABLE):
            log.warning("Open the page with ?token=%s, or set %s to choose a token.", token, TOKEN_VARIABLE)
    # Loading the networks and compiling the solver can take longer than `timeout`.
    index.load_models()

    app = FastAPI(
        title="sg-retrieval",
        version=version("sg-retrieval"),
        openapi_url="/api/openapi.json",
        # Both viewers load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        exception_handlers={InputError: _handle_input_error, RequestValidationError: _handle_invalid_request},
    )
    app.state.token, app.state.stop_event = token, threading.Event()
    app.include_router(create_api(index, timeout, app.state.stop_event), dependencies=[Depends(_check_token)])
    app.add_api_route("/", _get_page, methods=["GET", "HEAD"], include_in_schema=False)
    app.mount("/", StaticFiles(directory=STATIC_DIRECTORY))
    app.add_middleware(_add_security_headers)
    app.add_middleware(_limit_body_size)
    app.add_middleware(
        TrustedHostMiddleware, allowed_hosts=[*LOOPBACK_HOSTS, *other_hosts], www_redirect=False
    )
    return app


def get_default_token() -> str:
    return os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(24)


def _hash_token(token: str) -> str:
    """Return a digest, which is a valid cookie value for any `token`."""
    return hashlib.sha256(token.encode(errors="backslashreplace")).hexdigest()


def _get_cookie_name(request: Request) -> str:
    # Browsers share cookies between the ports of a host, and each server has its own token.
    return f"sg-retrieval-{request.url.port or request.url.scheme}"


def _is_authenticated(request: Request) -> bool:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    digests = (
        _hash_token(credentials if scheme.lower() in ("bearer", "token") else ""),
        _hash_token(request.query_params.get("token", "")),
        request.cookies.get(_get_cookie_name(request), ""),
    )
    token = request.app.state.token
    expected = _hash_token(token).encode()
    return not token or any(secrets.compare_digest(digest.encode(), expected) for digest in digests)


async def _check_token(request: Request) -> None:
    if not _is_authenticated(request):
        raise HTTPException(
            401,
            "The token is missing or wrong. Open the address that sg-retrieval serve printed, "
            'or send its token in the header "Authorization: Bearer TOKEN".',
            {"WWW-Authenticate": "Bearer"},
        )


async def _get_page(request: Request) -> Response:
    """Return the page, which holds no data and asks for the token when the API refuses it."""
    if not _is_authenticated(request):
        return FileResponse(STATIC_DIRECTORY / "index.html", 401, {"WWW-Authenticate": "Bearer"})
    if "token" not in request.query_params:
        return FileResponse(STATIC_DIRECTORY / "index.html")
    # Move the token into a cookie, so that a link copied from the address bar does not contain it.
    # The target is relative because a proxy may serve the page under a path prefix.
    query_string = request.url.remove_query_params("token").query
    response = RedirectResponse(f"./?{query_string}" if query_string else "./", 303)
    response.set_cookie(
        _get_cookie_name(request),
        _hash_token(request.app.state.token),
        httponly=True,
        secure=request.url.scheme == "https",
    )
    return response


def _limit_body_size(app: ASGIApp) -> ASGIApp:
    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        # The upload's handler reads the body only after the token has been checked.
        is_upload = scope.get("path", "").removeprefix(scope.get("root_path", "")) == "/api/examples"
        limit = MAX_UPLOAD_BYTES if is_upload else MAX_REQUEST_BYTES
        await RequestBodyLimitMiddleware(app, limit)(scope, receive, send)

    return handle_request


def _add_security_headers(app: ASGIApp) -> ASGIApp:
    """Wrap `app` as pure ASGI middleware. `BaseHTTPMiddleware` would hide client disconnects from it."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_message(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                # Without revalidation, a browser could mix the scripts of two releases.
                headers.setdefault("Cache-Control", "no-cache")
            await send(message)

        await app(scope, receive, send_message)

    return handle_request


async def _handle_input_error(_: Request, error: InputError) -> Response:
    return JSONResponse(ErrorResponse(detail=str(error)).model_dump(), status_code=400)


async def _handle_invalid_request(request: Request, error: RequestValidationError) -> Response:
    # A field with a union type yields one error for each member.
    messages = dict.fromkeys(map(format_validation_error, error.errors()))
    return await _handle_input_error(request, InputError(" ".join(messages)))
