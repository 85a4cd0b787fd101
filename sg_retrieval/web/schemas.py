"""The request and response bodies of the JSON API."""

import os
import reprlib
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from sg_retrieval.parsing.formatting import format_count, format_graph, get_object_labels
from sg_retrieval.search.results import Results

MAX_RESULTS = 240
MAX_GROUNDINGS = 10
MAX_UPLOAD_BYTES = 100_000_000
MIN_PHOTO_SIDE, MAX_PHOTO_SIDE = 16, 4096

_EXPECTED_VALUES = {
    "query": "a scene graph (a JSON object) or, in a search, a sentence",
    "like": "the key of an indexed photo or of an uploaded example",
    "box": "x, y, width and height in pixels",
    "name": "a file name",
    "top": f"a whole number from 1 to {MAX_RESULTS}",
    "min_probability": "a number from 0 to 1",
    "subdirectory": "a path relative to the photo directory",
    "after": 'a date, such as "2024-06-30"',
    "before": 'a date, such as "2024-06-30"',
    "sort": '"score" or "date"',
    "count": f"a whole number from 1 to {MAX_GROUNDINGS}",
    "side": f"a whole number from {MIN_PHOTO_SIDE} to {MAX_PHOTO_SIDE}",
}

type GraphJson = Annotated[dict[str, Any], Field(description="A scene graph: `objects` and `relationships`.")]
type BoxJson = tuple[float, float, float, float]
# JSON cannot encode a file name that is not UTF-8.
type Utf8Text = Annotated[str, BeforeValidator(lambda text: text.encode(errors="replace").decode())]


def encode_photo_key(photo_id: str) -> str:
    """Return the bytes of `photo_id` in hexadecimal, so that any file name is valid in a URL."""
    return os.fsencode(photo_id).hex()


def decode_photo_key(key: str) -> str:
    return os.fsdecode(bytes.fromhex(key))


class SearchRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    query: str | GraphJson = Field(description="A sentence or a scene graph.")
    like: str | None = Field(
        None, description="The `like` of an example, to which photos are compared as a whole."
    )
    top: int = Field(10, ge=1, le=MAX_RESULTS)
    min_probability: float = Field(0.0, ge=0, le=1)
    subdirectory: str | None = Field(None, description="A path relative to the photo directory.")
    after: str | None = Field(
        None, description="Keep photos taken on or after this date, such as 2024-06-30."
    )
    before: str | None = Field(None, description="Keep photos taken before this date.")
    sort: Literal["score", "date"] = Field("score", description="`date` lists the same photos newest first.")


class GroundingsRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    query: GraphJson
    count: int = Field(3, ge=1, le=MAX_GROUNDINGS)


class ExampleRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    box: BoxJson | None = Field(None, description="Use only the object in this box of the photo.")


class ExampleResponse(BaseModel):
    """A body for `/api/search`, whose `query` may be edited first."""

    query: GraphJson
    like: str | None = Field(description="Identifies the whole photo. It is null for a box.")


class InstanceJson(BaseModel):
    box: BoxJson
    probability: float


class GroundingJson(BaseModel):
    """Each list follows the order of the query's objects or relationships."""

    grounding_score: float
    boxes: list[BoxJson | None] = Field(
        description="x, y, width and height in the photo's pixels, or null for an object that was not found."
    )
    confidences: list[float]
    object_scores: list[float]
    relationship_scores: list[float]
    object_probabilities: list[float]
    attribute_probabilities: list[list[float]] = Field(description="Attributes, then negated attributes.")
    relationship_probabilities: list[float]
    instances: list[list[InstanceJson]] = Field(description="Every likely box of each object.")


class MatchJson(GroundingJson):
    photo: Utf8Text = Field(description="The photo's path on the server.")
    id: Utf8Text = Field(description="The path relative to the photo directory.")
    key: str = Field(description="Identifies the photo in `/api/photos/{key}`.")
    width: int
    height: int
    probability: float = Field(description="That the whole query is true of the photo.")
    score: float
    whole_photo_score: float
    taken: str | None = Field(None, description="The capture time in ISO 8601, without a time zone.")
    copies: list[Utf8Text] = Field([], description="The paths of the other files of the same photo.")


class SearchResponse(BaseModel):
    query: GraphJson
    description: str = Field(description="The parsed graph, in one line.")
    labels: list[str] = Field(description="Each object's name, numbered where several objects have it.")
    counts: list[str] = Field(description='Each object\'s count constraint, such as "at least 3", or "".')
    notes: list[str]
    photos: int = Field(description="The number of photos in the index at the time of the search.")
    results: list[MatchJson]

    @classmethod
    def from_results(cls, results: Results, photo_count: int) -> Self:
        body = results.to_dict()
        for match in body["results"]:
            match["key"] = encode_photo_key(match["id"])
        return cls(
            **body,
            description=format_graph(results.query),
            labels=list(get_object_labels(results.query)),
            counts=list(map(format_count, results.query.objects)),
            photos=photo_count,
        )


class IndexSummary(BaseModel):
    photos: int
    predicates: list[str] = Field(description="The predicates that the index's model was trained on.")
    palette: list[tuple[str, str]] = Field(description="Each object's fill color and text color.")
    max_results: int
    max_upload_bytes: int
    subdirectories: list[str] = Field(description="Values for the `subdirectory` filter.")


class ErrorResponse(BaseModel):
    detail: Utf8Text


def format_validation_error(error: dict[str, Any]) -> str:
    """Return a plain sentence for one of Pydantic's errors about a request."""
    if len(error["loc"]) < 2 or error["type"] == "json_invalid":
        return 'The request body must be a JSON object, such as {"query": "dog on a sofa"}.'
    name = error["loc"][1]
    if error["type"] == "extra_forbidden":
        return f"The request has the unknown field {name!r}. Remove it."
    actual = "missing" if error["type"] == "missing" else reprlib.repr(error["input"])
    return f"{name} is {actual}, but must be {_EXPECTED_VALUES[name]}."
