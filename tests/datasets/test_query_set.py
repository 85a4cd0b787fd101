import json

import pytest

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.core.graph_json import graph_from_dict
from sg_retrieval.datasets.query_set import JudgedQuery, read_query_set, restrict_query
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.parsing.formatting import format_graph

GALLERY = ["a.jpg", "trip/b.png", "c.jpg"]
GRAPH = SceneGraph((SceneObject("man", ("tall",)), SceneObject("boat")), (Relationship(0, "on", 1),))
VOCABULARY = Vocabulary(("bed", "cat", "dog", "sofa"), ("black", "red"), ("on",))


def format_line(**changes):
    return json.dumps({"id": "7", "graph": GRAPH.to_dict(), "relevant": ["a.jpg"]} | changes)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "queries.jsonl"


def test_read_query_set_accepts_windows_files_and_loose_names(path):
    lines = [
        format_line(id=7, relevant=["A.JPG", "trip\\b.jpg", "a.jpg"]),
        "",
        format_line(id=" two ", relevant="a.jpg"),
    ]
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert read_query_set(path, GALLERY) == [JudgedQuery("7", GRAPH, (0, 1)), JudgedQuery("two", GRAPH, (0,))]


def test_read_query_set_parses_text_and_reads_judgments(path):
    text = "A tall man on a boat"
    path.write_text(
        format_line(
            id="on-1-b",
            graph=None,
            text=f"{text}\0".replace(" ", "\xa0 "),
            contradicting=["c.jpg"],
            unjudged=["trip/b.png"],
        )
    )
    (query,) = read_query_set(path, GALLERY)
    assert (query.graph.objects, query.graph.relationships) == (GRAPH.objects, GRAPH.relationships)
    assert (query.relevant, query.contradicting, query.unjudged) == ((0,), (2,), (1,))
    assert (query.kind, query.text) == ("on", text)


def test_read_query_set_prefers_graph_to_text(path):
    path.write_text(format_line(text="a dog"))
    assert read_query_set(path, GALLERY) == [JudgedQuery("7", GRAPH, (0,), text="a dog")]


@pytest.mark.parametrize(
    ("second_line", "expected_message"),
    [
        (format_line(relevant=["d.jpg"]), '"d.jpg" is not in the gallery'),
        (format_line(unjudged=["d.jpg"]), 'unjudged photo 0: "d.jpg" is not in the gallery'),
        (format_line(relevant=None), "names no photo"),
        (format_line(relevant=GALLERY), "an earlier, different query"),
        (format_line(contradicting=["a.jpg"]), '"a.jpg" under both "relevant" and "contradicting"'),
        (format_line(unjuged=["c.jpg"]), 'Did you mean "unjudged"'),
        (format_line(id=None), "id: is missing"),
        (format_line(graph={"objects": []}), "has no objects"),
        (format_line(graph=None), "has no query"),
        (format_line(graph=None, text="dog " * 300), "text: .*1,199 characters"),
        ("{", "one record (a|per) line"),
    ],
)
def test_read_query_set_reports_line_of_invalid_record(path, second_line, expected_message):
    path.write_text(f"{format_line()}\n{second_line}\n")
    with pytest.raises(InputError, match=f"queries.jsonl, line 2.*{expected_message}"):
        read_query_set(path, GALLERY)


def test_read_query_set_rejects_empty_file(path):
    path.write_text("\n")
    with pytest.raises(InputError, match="contains no queries"):
        read_query_set(path, GALLERY)


@pytest.mark.parametrize(
    ("objects", "edges", "expected_graph", "expected_skipped"),
    [
        ([{"name": "dog", "attributes": ["red"]}, "sofa"], [(0, "on", 1)], "[dog: red] on [sofa]", []),
        (
            [{"name": "dog", "attributes": ["wet"]}, "zeppelin", "cat"],
            [(0, "on", 1), (0, "chasing", 2)],
            "[dog]; [cat]",
            ["wet (dog)", "zeppelin", "on (dog, zeppelin)", "chasing (dog, cat)"],
        ),
        (["dog", {"name": "sofa", "absent": True}], [(0, "on", 1)], "[dog]", ["no sofa", "on (dog, sofa)"]),
        ([{"name": "dog", "attributes": ["not red"]}], [], "[dog]", ["not red (dog)"]),
        (["dog", {"name": "cat", "min_count": 0, "max_count": 2}], [], "[dog]", ["at most 2 cat"]),
        (
            [{"name": "dog", "min_count": 3, "position": ["left"]}],
            [],
            "[dog]",
            ["at least 3 (dog)", "left (dog)"],
        ),
        (
            ["dog", {"name": "cat", "alternative_to": 0}, "sofa", "bed"],
            [(0, "on", 2), (1, "on", 2), (1, "on", 3)],
            "[sofa]",
            ["dog", "or cat", "bed", "on (dog, sofa)", "on (cat, sofa)", "on (cat, bed)"],
        ),
    ],
)
def test_restrict_query_scores_only_required_known_terms(objects, edges, expected_graph, expected_skipped):
    relationships = [dict(zip(("subject", "predicate", "object"), edge, strict=True)) for edge in edges]
    graph = graph_from_dict({"objects": objects, "relationships": relationships})
    restricted = restrict_query(graph, VOCABULARY)
    assert format_graph(restricted.graph) == expected_graph
    assert restricted.skipped_terms == expected_skipped
    assert [graph.objects[index].name for index in restricted.object_indices] == [
        node.name for node in restricted.graph.objects
    ]


def test_restrict_query_lists_captions_as_skipped():
    graph = SceneGraph((), caption="skiing", negated_captions=("blurry",))
    assert restrict_query(graph, VOCABULARY) == (SceneGraph(()), [], ["skiing", "not blurry"])
