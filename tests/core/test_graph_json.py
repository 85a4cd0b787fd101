import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import SceneGraph, SceneObject
from sg_retrieval.core.graph_json import (
    MAX_GRAPH_BYTES,
    MAX_OBJECTS,
    graph_from_dict,
    read_graph,
    read_graph_record,
)
from sg_retrieval.core.json_input import Field
from sg_retrieval.parsing.formatting import format_graph
from tests.datasets.writers import GRAPH

EXTENDED_QUERY = {
    "objects": [
        {"name": "cat", "attributes": []},
        {
            "name": "dog",
            "attributes": ["small"],
            "negated_attributes": ["black"],
            "min_count": 2,
            "max_count": 3,
            "position": ["top", "left"],
            "alternative_to": 0,
        },
        {"name": "leash", "attributes": [], "absent": True},
    ],
    "relationships": [{"subject": 1, "predicate": "wearing", "object": 2}],
    "caption": "Pets in Rome",
    "negated_captions": ["blurry"],
}


def build_query(**relationship):
    return {
        "objects": ["man", "boat"],
        "relationships": [{"subject": 0, "predicate": "on", "object": 1} | relationship],
    }


def test_read_graph_normalizes_keys_labels_and_indices(tmp_path):
    data = {
        "Objects": [
            {"name": " MAN\N{ZERO WIDTH SPACE}", "attributes": ["Tall", "", "standing", "tall"]},
            {"Name": "boat.", "attributes": "\N{FULLWIDTH LATIN SMALL LETTER W}hite", "box": [1, 2, 3, 4]},
            {"name": "traffic_light", "attributes": None},
        ],
        "relationships": [
            {"subject": "0", "predicate": "On", "object": 1.0},
            {"subject": 0, "predicate": "left  of", "object": " 2 "},
            {"subject": 0, "predicate": "on", "object": 1},
        ],
    }
    (tmp_path / "query.json").write_text(json.dumps(data, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert read_graph(tmp_path / "query.json") == GRAPH == graph_from_dict(GRAPH.to_dict())


def test_graph_from_dict_warns_of_self_relationship_and_unknown_key(caplog):
    assert graph_from_dict(build_query(object=0) | {"comment": "mine"}) == SceneGraph(
        (SceneObject("man"), SceneObject("boat"))
    )
    assert "man on man" in caplog.text
    assert "unknown key (comment)" in caplog.text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "a JSON object"),
        ({"objects": None}, "has no objects"),
        ({"objects": [{"name": " "}]}, "object 0, name: is ' '"),
        ({"objects": [{"name": ["a"]}]}, "object 0, name: .* Expected"),
        ({"objects": [{"name": "a", "attribute": "red"}]}, 'object 0: .* Did you mean "attributes"'),
        ({"objects": ["a"], "relations": []}, 'Did you mean "relationships"'),
        ({"objects": ["a"], "edges": [{}]}, 'unknown key "edges"'),
        ({"objects": ["a"] * (MAX_OBJECTS + 1)}, "the limit for a query is 256"),
        ({"objects": [{"name": "a", "attributes": ["red"] * 65}]}, "the limit for a query is 64"),
        ({"objects": ["a" * 501]}, "the limit is 500"),
        (build_query(object=2), "relationship 0, object: refers to object 2.* 0 to 1"),
        (build_query(object=0.5), "an integer"),
        (build_query(subject=True), "subject: is True"),
        (build_query(subject="man"), "subject: is 'man'. Expected the object's index"),
        (build_query(predicate=None), "predicate: is missing"),
        ({"objects": [{"name": "a", "absent": "maybe"}]}, "absent: is 'maybe'.*true or false"),
        ({"objects": [{"name": "a", "absent": True, "min_count": 2}]}, "is absent and has a count"),
        ({"objects": [{"name": "a", "min_count": 3, "max_count": 2}]}, "min_count 3 and max_count 2"),
        ({"objects": [{"name": "a", "min_count": -1}]}, "min_count: is -1.*an integer from 0"),
        ({"objects": [{"name": "a", "position": "north"}]}, "position: is 'north'.*left, right"),
        ({"objects": [{"name": "a", "position": ["left", "right"]}]}, 'both "left" and "right"'),
        ({"objects": [{"name": "a", "alternative_to": 0}]}, "index of an earlier object"),
        ({"objects": ["a", *({"name": "b", "alternative_to": n} for n in (0, 1))]}, "is 1.* 0, the index"),
        ({"caption": "a" * 1001}, "caption: has 1,001 characters"),
    ],
)
def test_graph_from_dict_reports_location_of_invalid_value(data, message):
    with pytest.raises(InputError, match=f"^my query.*{message}"):
        graph_from_dict(data, "my query")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"objects":\n["a",]}', "not valid JSON .*line 2"),
        (b"[" * 500_000, "nested too deeply|not valid JSON"),
        (b" " * (MAX_GRAPH_BYTES + 1), "larger than the limit"),
        ('{"objects": ["café"]}'.encode("cp1252"), "Save it as UTF-8"),
        (b'{"objects": ["a"], "objects": ["b"]}', 'the key "objects" twice'),
    ],
    ids=["syntax", "depth", "size", "encoding", "repeated key"],
)
def test_read_graph_reports_path_of_invalid_file(tmp_path, data, message):
    (tmp_path / "query.json").write_bytes(data)
    with pytest.raises(InputError, match=f"query.json: .*({message})"):
        read_graph(tmp_path / "query.json")


KEYS = st.sampled_from(
    [*EXTENDED_QUERY, *EXTENDED_QUERY["objects"][1], "absent", "subject", "predicate", "object"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, database=None)
@given(KEYS, VALUES, st.integers(0, 2))
def test_graph_from_dict_round_trips_or_raises_input_error(key, value, index):
    data = GRAPH.to_dict()
    [data, data["objects"][0], data["relationships"][0]][index][key] = value
    try:
        graph = graph_from_dict(data)
    except InputError as error:
        assert str(error).startswith("the query")
    else:
        assert graph_from_dict(graph.to_dict()) == graph


def test_graph_json_does_not_import_numpy():
    code = "import sys, sg_retrieval.core.graph_json; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_query_fields_round_trip():
    graph = graph_from_dict(EXTENDED_QUERY)
    assert graph.to_dict() == EXTENDED_QUERY
    assert format_graph(graph) == (
        '[cat] or [dog: small, not black, 2 to 3, at the top left]; [dog] wearing [no leash]; not "blurry"'
    )


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (
            {"objects": [{"name": "car", "attributes": ["Not red", "old"]}]},
            SceneObject("car", ("old",), ("red",)),
        ),
        ({"objects": ["no cars"]}, SceneObject("cars", absent=True)),
        ({"objects": [{"name": "car", "max_count": 0}]}, SceneObject("car", absent=True)),
        ({"objects": ["no parking sign"]}, SceneObject("no parking sign")),
    ],
)
def test_graph_from_dict_resolves_negated_labels(data, expected):
    assert graph_from_dict(data).objects == (expected,)


@pytest.mark.parametrize(
    ("predicate", "expected"), [("not on", "on"), ("isn't on", "on"), ("without", "with"), ("has no", "has")]
)
def test_graph_from_dict_resolves_negated_predicate(predicate, expected):
    assert format_graph(graph_from_dict(build_query(predicate=predicate))) == f"[man] {expected} [no boat]"


def test_negated_predicate_keeps_target_that_another_relationship_requires():
    data = build_query(predicate="not on")
    data["relationships"].append({"subject": 0, "predicate": "near", "object": 1})
    assert format_graph(graph_from_dict(data)) == "[man] on [no boat 2]; [man] near [boat 1]"


def test_graph_from_dict_accepts_caption_without_objects():
    assert graph_from_dict({"caption": " Sunset\n"}) == SceneGraph((), caption="Sunset")


def test_read_graph_record_ignores_query_fields_in_annotations():
    reports = []
    record = Field(
        {"objects": [{"name": "car", "attributes": ["not red"], "absent": True}], "caption": "a"}, ""
    )
    graph = read_graph_record(record, lambda *report: reports.append(report))
    assert graph == SceneGraph((SceneObject("car", ("not red",)),))
    assert reports == [("unknown key", "caption, absent")]
