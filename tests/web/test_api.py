"""The JSON API, on a real `Index` with the fake model."""

import io
import os
import re
import sys
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from PIL import Image

from sg_retrieval import Index
from sg_retrieval.search.segments import list_segment_files
from sg_retrieval.web.api import MAX_QUERY_PARTS
from sg_retrieval.web.app import MAX_REQUEST_BYTES, create_app
from tests.search.fake_model import PREDICATES, draw_photo
from tests.web.helpers import PHOTO_COUNT, TOKEN, get_cell_box, get_photo_url, set_orientation

PHOTO_ID = "dog on sofa.png"
PHOTO_URL = get_photo_url(PHOTO_ID)
JSON_HEADERS = {"Content-Type": "application/json"}
BASE_URL = "http://localhost:8000"


def create_client(index):
    return TestClient(create_app(index, token=TOKEN), BASE_URL, headers={"Authorization": f"Bearer {TOKEN}"})


@pytest.fixture(scope="module")
def client(index):
    return create_client(index)


@pytest.fixture
def anonymous_client(client):
    return TestClient(client.app, BASE_URL, follow_redirects=False)


@pytest.fixture
def mutable_client(mutable_index):
    return create_client(mutable_index)


def post_search(client, query, **fields):
    return client.post("/api/search", json={"query": query, **fields})


def test_search_returns_graph_and_boxes(client, index):
    response = post_search(client, "a sofa on a dog", top=1).json()
    assert (response["description"], response["labels"]) == ("[sofa] on [dog]", ["sofa", "dog"])
    [result] = response["results"]
    assert result["id"] == "trip/sofa on dog.png"
    assert result["key"] == b"trip/sofa on dog.png".hex()
    assert result["boxes"] == [get_cell_box(2, 0), get_cell_box(2, 1)]
    assert result.items() >= index.search("a sofa on a dog")[0].to_dict().items()


def test_search_by_graph_equals_search_by_text(client):
    response = post_search(client, "dog on a sofa").json()
    assert post_search(client, response["query"]).json()["results"] == response["results"]


@pytest.mark.parametrize(
    ("filters", "expected_ids"),
    [
        ({"subdirectory": "trip", "sort": "date"}, ["trip/sofa on dog.png", "trip/dog.png"]),
        ({"after": "2021", "before": "2022-06-01"}, ["trip/dog.png"]),
        ({"min_probability": 0.5, "sort": "date"}, ["trip/sofa on dog.png", "trip/dog.png", PHOTO_ID]),
    ],
)
def test_search_applies_filters(client, filters, expected_ids):
    assert [
        result["id"] for result in post_search(client, "dog", **filters).json()["results"]
    ] == expected_ids


def test_summary_describes_index(client):
    summary = client.get("/api/index").json()
    assert summary["photos"] == PHOTO_COUNT + 1
    assert summary["predicates"] == list(PREDICATES)
    assert summary["subdirectories"] == ["empty", "trip"]


def test_search_notes_escape_unknown_key(client):
    body = rb'{"query": {"objects": ["dog"], "size\ud800": 3}}'
    notes = client.post("/api/search", content=body, headers=JSON_HEADERS).json()["notes"]
    assert r"unknown key (size\ud800)" in notes[0]


def test_groundings_list_each_instance(client):
    url = f"{get_photo_url('two cats.png')}/groundings"
    groundings = client.post(url, json={"query": {"objects": ["cat"]}, "count": 2}).json()
    assert sorted(entry["boxes"][0] for entry in groundings) == [get_cell_box(0, 0), get_cell_box(3, 3)]


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ({"query": {"objects": []}}, "has no objects"),
        ({"query": "dog", "top": 500}, "top is 500, but must be a whole number from 1 to 240."),
        ({"query": 5}, "query is 5, but must be a scene graph"),
        ({"query": "dog", "tops": 5}, "The request has the unknown field 'tops'."),
        ({"query": "dog", "min_probability": 50}, "min_probability is 50, but must be a number from 0 to 1."),
        ({"query": "dog", "sort": "size"}, 'sort is \'size\', but must be "score" or "date".'),
        ({"query": "dog", "after": "June"}, "after is 'June'. Pass a date"),
        ({}, "query is missing"),
        ([], "must be a JSON object"),
        (
            {"query": {"objects": [{"name": "dog", "attributes": ["red"]}] * MAX_QUERY_PARTS}},
            "512 objects, attributes and relationships, and the server's limit is 256",
        ),
    ],
)
def test_search_explains_invalid_request(client, body, expected_message):
    response = client.post("/api/search", json=body)
    assert response.status_code == 400
    assert response.json()["detail"].count(expected_message) == 1


@pytest.mark.parametrize(
    "body", [b"{", b"\xff", b"[" * 50_000, rb'{"query": {"objects": ["\ud800"]}}'], ids=range(4)
)
def test_search_rejects_malformed_body(client, body):
    assert client.post("/api/search", content=body, headers=JSON_HEADERS).status_code == 400


def test_search_rejects_oversized_body(client):
    assert post_search(client, "x" * MAX_REQUEST_BYTES).status_code == 413


def test_search_survives_truncated_segment(mutable_client, mutable_index, photo_directory):
    assert post_search(mutable_client, "dog on a sofa").status_code == 200
    [segment] = list_segment_files(mutable_index.folder)
    os.truncate(segment, 100)
    for response in (post_search(mutable_client, "dog on a sofa"), mutable_client.get(PHOTO_URL)):
        assert response.status_code == 400
        assert segment.name in response.json()["detail"]
    Index.build(photo_directory, mutable_index.folder)
    assert post_search(mutable_client, "dog on a sofa").json()["results"][0]["id"] == PHOTO_ID


def test_thumbnail_is_scaled_rotated_and_stripped(mutable_client, photo_directory):
    set_orientation(photo_directory / PHOTO_ID, orientation=6)
    thumbnail = Image.open(io.BytesIO(mutable_client.get(PHOTO_URL, params={"side": 40}).content))
    assert (thumbnail.size, dict(thumbnail.getexif())) == ((20, 40), {})


def test_thumbnail_of_one_pixel_row_has_one_row(mutable_client, photo_directory):
    Image.new("RGB", (3000, 1)).save(photo_directory / PHOTO_ID)
    assert Image.open(io.BytesIO(mutable_client.get(PHOTO_URL, params={"side": 640}).content)).size == (
        640,
        1,
    )


def test_thumbnail_etag_changes_with_file(mutable_client, photo_directory):
    headers = {"If-None-Match": mutable_client.get(PHOTO_URL).headers["ETag"]}
    assert mutable_client.get(PHOTO_URL, headers=headers).status_code == 304
    draw_photo(photo_directory / PHOTO_ID)
    assert mutable_client.get(PHOTO_URL, headers=headers).status_code == 200


@pytest.mark.parametrize("suffix", ["", "/original"])
def test_photo_outside_index_is_not_found(mutable_client, photo_directory, suffix):
    private_path = draw_photo(photo_directory / "private.png")
    urls = [*map(get_photo_url, ("private.png", "trip/../private.png", str(private_path))), "/api/photos/zz"]
    assert [mutable_client.get(url + suffix).status_code for url in urls] == [404] * 4


@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: path.write_text("not a photo")])
def test_unreadable_photo_is_not_found(mutable_client, photo_directory, corrupt_file):
    corrupt_file(photo_directory / PHOTO_ID)
    assert [mutable_client.get(PHOTO_URL + suffix).status_code for suffix in ("", "/original")] == [404] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such file names")
def test_photo_with_non_utf8_name_is_served(mutable_client, mutable_index, photo_directory):
    for name in (b"caf\xe9/a\xe9.png", b"caf\xe9/b\xe9.png"):
        path = draw_photo(photo_directory / os.fsdecode(name), cat=[(1, 1)], dog=[(1, 2)])
    Index.build(photo_directory, mutable_index.folder)
    [result] = post_search(mutable_client, "cat on a dog", top=1).json()["results"]
    assert (result["id"], result["copies"]) == ("caf?/a?.png", [f"{photo_directory}/caf?/b?.png"])
    assert mutable_client.get(f"/api/photos/{result['key']}").headers["Content-Type"] == "image/jpeg"
    assert mutable_client.get(f"/api/photos/{result['key']}/original").content == path.read_bytes()
    assert mutable_client.get("/api/index").json()["subdirectories"] == ["trip"]


@pytest.mark.parametrize(
    "credentials",
    [{}, {"params": {"token": ""}}, {"params": {"token": "é"}}, {"headers": {"Authorization": "Bearer x"}}],
)
def test_every_endpoint_requires_token(anonymous_client, credentials):
    paths = anonymous_client.app.openapi()["paths"]
    requests = [
        (method, path.format(key=PHOTO_ID.encode().hex())) for path in paths for method in paths[path]
    ]
    responses = [anonymous_client.request(*request, **credentials) for request in [*requests, ("get", "/")]]
    assert {response.status_code for response in responses} == {401}
    assert not anonymous_client.cookies


@pytest.mark.parametrize(
    "credentials", [{"params": {"token": TOKEN}}, {"headers": {"Authorization": f"token {TOKEN}"}}]
)
def test_token_is_accepted_as_in_jupyter(anonymous_client, credentials):
    assert anonymous_client.get(PHOTO_URL, **credentials).status_code == 200


def test_page_moves_token_from_url_to_cookie(anonymous_client):
    response = anonymous_client.get("/", params={"q": "dog", "token": TOKEN})
    assert response.headers["Location"] == "./?q=dog"
    assert "HttpOnly" in response.headers["Set-Cookie"]
    assert anonymous_client.get(PHOTO_URL).status_code == 200


def test_create_app_generates_and_logs_token(index, monkeypatch, caplog):
    monkeypatch.setenv("SG_RETRIEVAL_TOKEN", "")
    first_app, second_app = create_app(index), create_app(index)
    assert first_app.state.token != second_app.state.token
    assert f"?token={first_app.state.token}" in caplog.text
    assert TestClient(first_app, BASE_URL).get(PHOTO_URL).status_code == 401


def test_create_app_reads_token_from_environment(index, monkeypatch):
    monkeypatch.setenv("SG_RETRIEVAL_TOKEN", "chosen")
    client = TestClient(create_app(index), BASE_URL)
    assert [client.get(PHOTO_URL, params={"token": token}).status_code for token in ("chosen", "")] == [
        200,
        401,
    ]


def test_create_app_accepts_other_host_and_empty_token(index):
    client = TestClient(create_app(index, ["photos.test"], token=""), "http://photos.test")
    assert client.get(PHOTO_URL).status_code == 200


@pytest.mark.parametrize(
    ("host", "expected_status"),
    [("127.0.0.1:8000", 200), ("[::1]:8000", 200), ("photos.test", 400), ("localhost.photos.test", 400)],
)
def test_host_header_must_be_loopback(client, host, expected_status):
    assert {client.get(url, headers={"Host": host}).status_code for url in ("/", PHOTO_URL)} == {
        expected_status
    }


def test_photo_forbids_cross_origin_embedding(client):
    assert client.get(PHOTO_URL).headers["Cross-Origin-Resource-Policy"] == "same-origin"


def test_docs_list_every_endpoint(client):
    docs = Path(__file__).parents[2].joinpath("docs/web.md").read_text()
    documented_paths = set(re.findall(r"`(?:GET|POST) (/api/[^`?]+)", docs))
    assert documented_paths == {*client.get("/api/openapi.json").json()["paths"], "/api/openapi.json"}
