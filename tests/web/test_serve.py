"""A running server: concurrency, timeouts, cancellation and shutdown."""

import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

from sg_retrieval import Index
from sg_retrieval.core.cancellation import CancelledError
from sg_retrieval.core.errors import InputError
from sg_retrieval.search.model import Model
from sg_retrieval.web import api
from sg_retrieval.web.serve import open_listener, serve
from tests.web.helpers import TOKEN, get_photo_url, run_server

WAIT_SECONDS = 60
SLOW_QUERY = {"query": "cat under a cat"}


def create_client(base_url, token=TOKEN):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx2.Client(base_url=base_url, headers=headers, timeout=WAIT_SECONDS, trust_env=False)


def install_endless_search(set_attribute, on_start, on_cancel):
    """Make SLOW_QUERY repeat a real search forever, so that only the product's own checks can stop it."""
    original_search = Index.search

    def search_forever(index, query, *args, **kwargs):
        if query == SLOW_QUERY["query"]:
            on_start()
            try:
                while True:
                    original_search(index, query)
                    time.sleep(0.02)
            except CancelledError:
                on_cancel()
                raise
        return original_search(index, query, *args, **kwargs)

    set_attribute(Index, "search", search_forever)


@pytest.fixture
def search_events(monkeypatch):
    started, cancelled = threading.Event(), threading.Event()
    install_endless_search(monkeypatch.setattr, started.set, cancelled.set)
    return started, cancelled


def test_slow_search_is_cancelled_on_disconnect(index, search_events):
    started, cancelled = search_events
    with run_server(index, timeout=10 * WAIT_SECONDS) as url:
        connection = http.client.HTTPConnection("127.0.0.1", httpx2.URL(url).port)
        headers = {"Content-Type": "application/json"}
        connection.request("POST", f"/api/search?token={TOKEN}", json.dumps(SLOW_QUERY), headers)
        assert started.wait(WAIT_SECONDS)
        connection.close()
        assert cancelled.wait(WAIT_SECONDS)


def test_slow_search_does_not_block_other_requests(index, search_events):
    started, cancelled = search_events
    with (
        ThreadPoolExecutor() as executor,
        httpx2.Client(trust_env=False, timeout=WAIT_SECONDS) as slow_client,
    ):
        with run_server(index) as url, create_client(url) as client:
            slow_request = executor.submit(
                slow_client.post, f"{url}api/search?token={TOKEN}", json=SLOW_QUERY
            )
            assert started.wait(WAIT_SECONDS)
            assert client.get(get_photo_url("two cats.png")).status_code == 200
            assert client.post("/api/search", json={"query": "dog"}).status_code == 200
            assert not cancelled.is_set()
        assert slow_request.result().json() == {"detail": "The server is stopping."}


def test_slow_search_is_cancelled_at_timeout(index, search_events):
    with run_server(index, timeout=0.2) as url, create_client(url) as client:
        response = client.post("/api/search", json=SLOW_QUERY)
        assert response.status_code == 503
        assert "timed out after 0.2 seconds" in response.json()["detail"]
        assert search_events[1].wait(WAIT_SECONDS)


def test_memory_error_fails_only_its_request(server_url, monkeypatch):
    with create_client(server_url) as client:
        with monkeypatch.context() as patch:
            patch.setattr(Model, "encode_graph", lambda *_: bytearray(2**62))
            response = client.post("/api/search", json={"query": "dog"})
        assert (response.status_code, "too little memory" in response.text) == (503, True)
        assert client.post("/api/search", json={"query": "dog"}).status_code == 200


def test_pending_large_photos_do_not_block_small_ones(server_url, monkeypatch):
    original_load, original_read_size = api.load_thumbnail, api.read_photo_size
    large_decodes, release = threading.Semaphore(0), threading.Event()

    def read_fake_size(path):
        return (20_000, 10_000) if path.parent.name == "empty" else original_read_size(path)

    def load_after_release(path, side):
        if path.parent.name == "empty":
            large_decodes.release()
            assert release.wait(WAIT_SECONDS)
        return original_load(path, side)

    monkeypatch.setattr(api, "read_photo_size", read_fake_size)
    monkeypatch.setattr(api, "load_thumbnail", load_after_release)
    with create_client(server_url) as client, ThreadPoolExecutor(6) as executor:
        requests = [executor.submit(client.get, get_photo_url(f"empty/{shade:02}.png")) for shade in range(6)]
        assert all(large_decodes.acquire(timeout=WAIT_SECONDS) for _ in range(api.THUMBNAIL_THREAD_COUNT))
        assert client.get(get_photo_url("two cats.png")).status_code == 200
        release.set()
        assert [request.result().status_code for request in requests] == [200] * 6


def test_serve_explains_port_in_use(index):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(InputError, match="Cannot listen"):
        serve(index, port=listener.getsockname()[1])


def test_open_listener_disables_nagle_algorithm():
    with (
        open_listener("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as connection,
    ):
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_serve_command_prints_token_and_exits_on_interrupt_during_search(index):
    code = (
        "from tests.search.fake_model import install_fake_model;"
        "from tests.web.test_serve import install_endless_search;"
        "from sg_retrieval.commands.cli import main;"
        "install_fake_model(setattr);"
        "install_endless_search(setattr, lambda: print('started', flush=True), lambda: None);"
        "main()"
    )
    command = [sys.executable, "-c", code, "serve", "--index", index.folder, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:
        try:
            pattern = r"(http://127\.0\.0\.1:\d+/)\?token=([0-9a-f]{48}) "
            [(url, token)] = re.findall(pattern, process.stderr.readline())
            with create_client(url, token) as client, ThreadPoolExecutor() as executor:
                assert client.get("/api/index", headers={"Authorization": ""}).status_code == 401
                slow_request = executor.submit(client.post, "/api/search", json=SLOW_QUERY)
                assert process.stdout.readline() == "started\n"
                process.send_signal(signal.SIGINT)
                assert slow_request.result().json() == {"detail": "The server is stopping."}
            assert (process.wait(WAIT_SECONDS), process.stderr.read()) == (0, "")
        finally:
            process.kill()
