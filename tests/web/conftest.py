import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright

from sg_retrieval import Index
from tests.search.fake_model import draw_album, install_fake_model, write_pack
from tests.web.helpers import TOKEN, draw_web_album, run_server

# Without these, Chromium contacts its vendor's servers, and waits for them when it is offline.
CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-gpu",
]


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        install_fake_model(monkeypatch.setattr)
        yield write_pack(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def index(tmp_path_factory, pack):
    """A read-only index. Its candidate limit lies within the second page of results."""
    directory = tmp_path_factory.mktemp("web")
    Index.build(draw_web_album(directory / "photos"), directory / "index", pack)
    return Index(directory / "index", shortlist=30)


@pytest.fixture
def photo_directory(tmp_path):
    return draw_album(tmp_path / "photos")


@pytest.fixture
def mutable_index(tmp_path, photo_directory, pack):
    """An index of three photos, which a test may change or damage."""
    return Index.build(photo_directory, tmp_path / "index", pack)


@pytest.fixture(scope="module")
def server_url(index):
    with run_server(index) as url:
        yield url


# Playwright holds the thread's event loop until it stops, so it must not outlive the module.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def open_page(browser):
    """Open a tab for a base URL. A script error, an alert or a request to another origin fails the test."""
    errors = []

    def open_tab(base_url, token=TOKEN):
        context = stack.enter_context(
            browser.new_context(base_url=base_url, viewport={"width": 1280, "height": 800})
        )
        context.set_default_timeout(15_000)
        context.request.get(f"?token={token}")
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(base_url) or errors.append(request.url))
        return page

    with ExitStack() as stack:
        yield open_tab
    assert errors == []


@pytest.fixture
def page(open_page, server_url):
    return open_page(server_url)
