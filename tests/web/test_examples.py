"""Search by example in the API and in Chromium, on a real `Index` with the fake model."""

import io

import pytest
from fastapi.testclient import TestClient
from PIL import Image
from playwright.sync_api import expect

from sg_retrieval.web.app import MAX_REQUEST_BYTES, create_app
from tests.search.fake_model import draw_photo
from tests.web.helpers import TOKEN, run_server

expect.set_options(timeout=15_000)

DROP_FILE = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


@pytest.fixture
def client(index):
    app = create_app(index, token=TOKEN)
    return TestClient(app, "http://localhost", headers={"Authorization": f"Bearer {TOKEN}"})


@pytest.fixture
def example_file(tmp_path):
    return draw_photo(tmp_path / "new.png", dog=[(2, 1)], sofa=[(2, 2)])


def expect_search(page, description, first_photo):
    expect(page.locator("#diagram svg")).to_have_accessible_name(description)
    expect(page.locator("#grid .name").first).to_have_text(first_photo)


def test_upload_has_own_size_limit(client, example_file, monkeypatch):
    content = example_file.read_bytes() + bytes(MAX_REQUEST_BYTES)
    example = client.post("/api/examples", content=content).json()
    assert client.post("/api/search", json=example).json()["results"][0]["id"] == "dog on sofa.png"
    assert Image.open(io.BytesIO(client.get(f"/api/examples/{example['like']}").content)).size == (80, 40)
    monkeypatch.setattr("sg_retrieval.web.app.MAX_UPLOAD_BYTES", len(content) - 1)
    for body in (content, iter([content])):
        assert client.post("/api/examples", content=body).status_code == 413


def test_search_notes_expired_upload(client, example_file, monkeypatch):
    monkeypatch.setattr("sg_retrieval.web.api.MAX_UPLOAD_COUNT", 1)
    expired, current = (
        client.post("/api/examples", content=example_file.read_bytes() + bytes(count)).json()
        for count in (0, 1)
    )
    assert client.post("/api/search", json=current).json()["notes"] == []
    assert "only its graph" in client.post("/api/search", json=expired).json()["notes"][0]


def test_search_like_reads_only_indexed_photos(client, example_file):
    body = {"query": "dog", "like": bytes(example_file).hex()}
    assert "only its graph" in client.post("/api/search", json=body).json()["notes"][0]
    assert client.post(f"/api/photos/{body['like']}/example", json={}).status_code == 404


def test_more_like_photo_gives_editable_graph_and_one_history_entry(page):
    page.goto("?q=dog on a sofa")
    page.locator("#grid a").first.click()
    page.get_by_role("button", name="This photo").click()
    expect(page.locator("#example-photo")).to_have_js_property("naturalWidth", 80)
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect_search(page, "[dog] on [sofa]", "dog on sofa.png")
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("dog on a sofa")
    expect(page.locator("#example")).to_be_hidden()
    expect(page.get_by_role("dialog")).to_be_hidden()
    page.go_forward()
    expect(page.locator("#example")).to_be_visible()
    page.get_by_role("button", name="Edit").click()
    page.locator("#relationships .reverse").click()
    expect_search(page, "[sofa] on [dog]", "trip/sofa on dog.png")
    page.reload()
    expect(page.locator("#example")).to_be_visible()
    page.get_by_label("Search by the graph alone").click()
    expect(page.locator("#example")).to_be_hidden()


def test_more_like_box_searches_for_its_object(page):
    page.goto("?q=dog on a sofa")
    page.locator("#grid a").first.click()
    page.get_by_role("button", name="This sofa").click()
    expect(page.locator("#diagram svg")).to_have_accessible_name("[sofa]")
    expect(page.locator("#example")).to_be_hidden()


def test_dropped_file_searches_or_names_the_problem(page, example_file):
    page.goto("?q=cat")
    expect(page.locator("#grid li").first).to_be_visible()
    page.evaluate(DROP_FILE, ["notes.txt", list(b"text")])
    expect(page.get_by_role("alert")).to_contain_text("notes.txt: ")
    page.evaluate(DROP_FILE, ["new.png", list(example_file.read_bytes())])
    expect_search(page, "[dog] on [sofa]", "dog on sofa.png")
    expect(page.locator("#example-photo")).to_have_js_property("naturalWidth", 80)
    expect(page.locator("#error")).to_be_hidden()


def test_chosen_file_over_limit_is_refused(open_page, index, example_file, monkeypatch):
    monkeypatch.setattr("sg_retrieval.web.schemas.MAX_UPLOAD_BYTES", 10)
    with run_server(index) as url:
        page = open_page(url)
        page.goto("")
        expect(page.locator("#welcome")).to_be_visible()
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Search by a photo").click()
        chooser.value.set_files(example_file)
        expect(page.get_by_role("alert")).to_contain_text("new.png is larger than")
