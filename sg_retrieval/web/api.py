"""The JSON API, and the worker pools that bound the time and memory of its requests."""

import asyncio
import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse

from sg_retrieval.core.cancellation import run_cancellable
from sg_retrieval.core.drawing import PALETTE, encode_jpeg
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.photo_files import compute_content_hash, has_photo_suffix
from sg_retrieval.core.photos import load_thumbnail, read_photo_size
from sg_retrieval.search.index import Index
from sg_retrieval.search.photo_graphs import Example
from sg_retrieval.search.query import parse_query
from sg_retrieval.web import schemas

MAX_QUERY_PARTS = 256
"""Objects, attributes and relationships. A search allocates scores for each part in each candidate photo."""
LARGE_PHOTO_PIXELS = 30_000_000
"""`load_thumbnail` makes larger photos wait for memory, so they get threads of their own to wait on."""
MAX_SUBDIRECTORIES = 1000
MAX_UPLOAD_COUNT = 64
UPLOAD_PREFIX = "upload-"
UPLOAD_THUMBNAIL_SIDE = 240
SEARCH_THREAD_COUNT = 3
THUMBNAIL_THREAD_COUNT = 4
POLL_SECONDS = 0.1

_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {
        "model": schemas.ErrorResponse,
        "description": "400: the request or the index is invalid. 401: the token is missing or wrong. "
        "404: the photo is not indexed, or cannot be read.",
    },
    503: {
        "model": schemas.ErrorResponse,
        "description": "The request timed out or ran out of memory, or the server is stopping.",
    },
}


class WorkerPool:
    """Runs the blocking part of requests on `thread_count` threads, off the event loop."""

    def __init__(self, thread_count: int, timeout: float, stop_event: threading.Event) -> None:
        self._executor = ThreadPoolExecutor(thread_count)
        self._timeout, self._stop_event = timeout, stop_event

    async def run_job[T](self, request: Request, function: Callable[[], T]) -> T:
        """Return `function()`. Cancel it on a timeout, a client disconnect or a server shutdown."""
        cancel_event, deadline = threading.Event(), time.monotonic() + self._timeout
        future = asyncio.wrap_future(self._executor.submit(run_cancellable, function, cancel_event))
        try:
            while not (await asyncio.wait([future], timeout=POLL_SECONDS))[0]:
                if self._stop_event.is_set() or await request.is_disconnected():
                    raise HTTPException(503, "The server is stopping.")
                if time.monotonic() > deadline:
                    raise HTTPException(
                        503,
                        f"The request timed out after {self._timeout:g} seconds. "
                        "Search for fewer objects, or start the server with a larger --timeout.",
                    )
            return future.result()
        except MemoryError:
            raise HTTPException(503, "The server has too little memory for this request.") from None
        finally:
            future.cancel()
            cancel_event.set()


class Upload(NamedTuple):
    """What stays in memory of an uploaded photo. Its file is deleted at once."""

    like: str
    example: Example
    thumbnail: bytes


def _read_upload(index: Index, path: Path, name: str) -> Upload:
    try:
        thumbnail = encode_jpeg(load_thumbnail(path, UPLOAD_THUMBNAIL_SIDE))
    except InputError as error:
        raise InputError(str(error).replace(str(path), name)) from None
    return Upload(UPLOAD_PREFIX + compute_content_hash(path), index.read_example(path), thumbnail)


def create_api(index: Index, timeout: float, stop_event: threading.Event) -> APIRouter:
    api = APIRouter(prefix="/api", responses=_ERROR_RESPONSES)
    search_pool = WorkerPool(SEARCH_THREAD_COUNT, timeout, stop_event)
    thumbnail_pool = WorkerPool(THUMBNAIL_THREAD_COUNT, timeout, stop_event)
    large_photo_pool = WorkerPool(THUMBNAIL_THREAD_COUNT, timeout, stop_event)
    upload_pool = WorkerPool(1, timeout, stop_event)
    uploads: dict[str, Upload] = {}

    def get_photo_path(key: str) -> Path:
        try:
            return index.path_of(schemas.decode_photo_key(key))
        except InputError:
            raise  # A subclass of ValueError that reports a damaged index, not an unknown key.
        except KeyError, ValueError:
            raise HTTPException(404, "That photo is not in the index.") from None

    def find_example(like: str | None) -> Example | None:
        """Return None for an upload that has expired, or a photo that is no longer indexed."""
        if upload := uploads.get(like or ""):
            return upload.example
        try:
            return index.read_example(get_photo_path(like)) if like else None
        except HTTPException:
            return None

    @api.get("/index")
    def get_summary() -> schemas.IndexSummary:
        """Return the index's size and predicates, and the colors in which objects are drawn."""
        return schemas.IndexSummary(
            photos=len(index),
            predicates=list(index.predicates),
            palette=list(PALETTE),
            max_results=schemas.MAX_RESULTS,
            max_upload_bytes=schemas.MAX_UPLOAD_BYTES,
            subdirectories=_list_subdirectories(index.directories),
        )

    @api.post("/search")
    async def search_photos(request: Request, body: schemas.SearchRequest) -> schemas.SearchResponse:
        """Return the photos that best fit a sentence or a graph, with their boxes."""

        def run_search() -> schemas.SearchResponse:
            _check_query_size(body.query)
            example = find_example(body.like)
            results = index.search(**body.model_dump(exclude={"like"}), like=example)
            if body.like and not example:
                note = "The server no longer has the example photo, so only its graph was used."
                results = replace(results, notes=(*results.notes, note))
            return schemas.SearchResponse.from_results(results, len(index))

        return await search_pool.run_job(request, run_search)

    @api.post("/photos/{key}/example")
    async def read_example(
        request: Request,
        key: str,
        path: Annotated[Path, Depends(get_photo_path)],
        body: schemas.ExampleRequest,
    ) -> schemas.ExampleResponse:
        """Return an indexed photo, or one box of it, as a query."""
        example = await search_pool.run_job(request, lambda: index.read_example(path, body.box))
        return schemas.ExampleResponse(query=example.graph.to_dict(), like=None if body.box else key)

    @api.post("/examples", openapi_extra={"requestBody": {"content": {"application/octet-stream": {}}}})
    async def upload_example(
        request: Request,
        name: Annotated[str, Query(description="The file's name, whose suffix identifies RAW.")] = "The file",
    ) -> schemas.ExampleResponse:
        """Return the photo in the request's body as a query. It is neither stored nor indexed."""
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "upload" + (Path(name).suffix if has_photo_suffix(Path(name)) else ""))
            with path.open("wb") as file:
                async for chunk in request.stream():
                    file.write(chunk)
            upload = await upload_pool.run_job(request, lambda: _read_upload(index, path, name))
        uploads.pop(upload.like, None)
        uploads[upload.like] = upload
        if len(uploads) > MAX_UPLOAD_COUNT:
            del uploads[next(iter(uploads))]
        return schemas.ExampleResponse(query=upload.example.graph.to_dict(), like=upload.like)

    @api.get("/examples/{key}", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
    async def get_upload_thumbnail(key: str) -> Response:
        """Return a small JPEG of a recently uploaded example, given its `like`."""
        if key not in uploads:
            raise HTTPException(404, "The server no longer has that example. Upload it again.")
        return Response(
            uploads[key].thumbnail, media_type="image/jpeg", headers={"Cache-Control": "private, no-cache"}
        )

    @api.post("/photos/{key}/groundings", dependencies=[Depends(get_photo_path)])
    async def find_groundings(
        request: Request, key: str, body: schemas.GroundingsRequest
    ) -> list[schemas.GroundingJson]:
        """Return the best distinct groundings of a graph in one photo, best first."""

        def run_search() -> list[schemas.GroundingJson]:
            _check_query_size(body.query)
            groundings = index.groundings(body.query, schemas.decode_photo_key(key), body.count)
            return [schemas.GroundingJson(**grounding.to_dict()) for grounding in groundings]

        return await search_pool.run_job(request, run_search)

    @api.get("/photos/{key}", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
    async def get_thumbnail(
        request: Request,
        path: Annotated[Path, Depends(get_photo_path)],
        side: Annotated[
            int,
            Query(
                ge=schemas.MIN_PHOTO_SIDE,
                le=schemas.MAX_PHOTO_SIDE,
                description="The maximum width and height in pixels.",
            ),
        ] = 2048,
        if_none_match: Annotated[str | None, Header(include_in_schema=False)] = None,
    ) -> Response:
        """Return an indexed photo as a JPEG, with its EXIF orientation applied and no metadata."""
        with _report_unreadable_photo():
            file_status = await thumbnail_pool.run_job(request, path.stat)
            etag = f'"{file_status.st_mtime_ns}-{file_status.st_size}"'
            headers = {"ETag": etag, "Cache-Control": "private, no-cache"}
            if if_none_match == etag:
                return Response(status_code=304, headers=headers)
            size = await thumbnail_pool.run_job(request, lambda: read_photo_size(path))
            pool = large_photo_pool if math.prod(size) > LARGE_PHOTO_PIXELS else thumbnail_pool
            content = await pool.run_job(request, lambda: encode_jpeg(load_thumbnail(path, side)))
        return Response(content, media_type="image/jpeg", headers=headers)

    @api.get("/photos/{key}/original", response_class=FileResponse)
    def download_original(path: Annotated[Path, Depends(get_photo_path)]) -> Response:
        """Return an indexed photo's file unchanged, as an attachment with the file's name."""
        with _report_unreadable_photo():
            # The file may have been replaced since it was indexed, and only photos are served.
            read_photo_size(path)
        return FileResponse(
            path,
            media_type="application/octet-stream",
            filename=path.name.encode(errors="replace").decode(),
            headers={"Cache-Control": "private, no-cache"},
        )

    return api


def _list_subdirectories(parents: Iterable[str]) -> list[str]:
    """Return `parents` and their ancestors, sorted: at most the `MAX_SUBDIRECTORIES` shallowest."""
    directories = {
        path for parent in parents for path in accumulate(parent.split("/"), "{}/{}".format) if path
    }
    # A name that is not UTF-8 contains surrogates, which JSON cannot encode.
    encodable = (path for path in sorted(directories) if path == path.encode(errors="replace").decode())
    return sorted(sorted(encodable, key=lambda path: path.count("/"))[:MAX_SUBDIRECTORIES])


def _check_query_size(query: str | dict[str, Any]) -> None:
    graph = parse_query(query).graph
    part_count = len(graph.relationships) + sum(
        1 + len(scene_object.attributes) + len(scene_object.negated_attributes)
        for scene_object in graph.objects
    )
    if part_count > MAX_QUERY_PARTS:
        raise InputError(
            f"The query has {part_count:,} objects, attributes and relationships, and the server's limit is "
            f"{MAX_QUERY_PARTS}. Remove some, or use sg-retrieval search."
        )


@contextmanager
def _report_unreadable_photo() -> Iterator[None]:
    try:
        yield
    except OSError, InputError:
        raise HTTPException(
            404, "That photo can no longer be read. Run sg-retrieval index to update the index."
        ) from None
