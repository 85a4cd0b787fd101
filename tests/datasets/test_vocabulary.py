import pytest

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.datasets.vocabulary import (
    OBJECTS,
    PREDICATES,
    map_graph,
    restrict_graph,
    select_frequent_labels,
)
from tests.datasets.writers import GRAPH, build_record, load_source, write_lines


def build_objects(*names):
    return {"objects": [{"name": name, "box": [1, 1, 9, 9]} for name in names], "relationships": []}


@pytest.mark.parametrize(
    ("name", "match"),
    [
        ("front wheels", "wheels"),
        ("red traffic light", "traffic light"),
        ("street light", "light"),
        ("cup of coffee", "cup"),
        ("cup 2", "cup"),
        ("coffee table", None),
        ("pot of coffee", None),
        ("hot dog", None),
        ("big hot dogs", None),
        ("brown teddy bear", None),
        ("toy police dog", None),
        ("small license plate", "license plate"),
        ("hot plate", "plate"),
        ("polar bear", "bear"),
        ("dog toy", "toy"),
    ],
)
def test_match_label_falls_back_to_head_noun(name, match):
    known_names = {"wheels", "light", "traffic light", "cup", "coffee", "dog", "dogs", "bear", "toy"}
    known_names |= {"plate", "license plate"}
    assert OBJECTS.match_label(name, known_names) == match


def test_map_graph_keeps_negation():
    vocabulary = Vocabulary(("car", "road"), ("moving",), ("on",))
    relationships = tuple(Relationship(0, predicate, 1) for predicate in ("is on", "on", "not on"))
    graph = SceneGraph((SceneObject("sports car", ("not moving",)), SceneObject("road")), relationships)
    assert map_graph(graph, vocabulary) == SceneGraph(
        (SceneObject("car", ("not moving",)), SceneObject("road")), relationships[1:]
    )


def test_vocabulary_uses_only_training_split(directory):
    training = build_objects("dog", "dog", "front wheels", "back wheels", "kite")
    write_lines(
        directory,
        [
            build_record("1.jpg", split="train", **training),
            build_record("2.jpg", split="test", **build_objects("cat", "cat", "big dog")),
        ],
    )
    dataset = load_source(directory)
    assert dataset.vocabulary.objects == ("dog", "wheels")
    assert [scene_object.name for scene_object in dataset.photos[0].graph.objects] == ["cat", "cat", "dog"]
    assert {diagnostic.location for diagnostic in dataset.diagnostics} >= {
        "cat (2 in all)",
        "big dog -> dog (1 in all)",
    }


def test_select_frequent_labels_uses_published_thresholds():
    def build_graph(name, predicate):
        return SceneGraph((SceneObject(name), SceneObject("sky")), (Relationship(0, predicate, 1),))

    graphs = (
        [build_graph("dog", "in")] * 50
        + [build_graph("cat", "in")] * 49
        + [build_graph("sky", "on")] * 30
        + [build_graph("sky", "at")] * 29
    )
    graphs += [SceneGraph(())] * (5000 - len(graphs))
    assert select_frequent_labels(OBJECTS, graphs) == ("dog", "sky")
    assert select_frequent_labels(PREDICATES, graphs) == ("in", "on")


def test_select_frequent_labels_merges_copula_forms():
    relationships = tuple(Relationship(0, predicate, 1) for predicate in ("is on", "on"))
    assert select_frequent_labels(PREDICATES, [SceneGraph(GRAPH.objects, relationships)] * 9) == ("on",)


def test_label_file_accepts_bom_crlf_and_duplicates(directory):
    write_lines(directory, [build_record("1.jpg"), build_record("2.jpg")])
    (directory / "vocabulary").mkdir()
    (directory / "vocabulary" / "objects.txt").write_bytes(
        b"\xef\xbb\xbfMan \r\n\r\n Traffic_Light\r\nman\r\nzebra"
    )
    assert load_source(directory).vocabulary == Vocabulary(
        ("man", "traffic light", "zebra"), ("standing", "tall", "white"), ("left of", "on")
    )


def test_empty_label_file_is_rejected(directory):
    write_lines(directory, [build_record()])
    (directory / "vocabulary").mkdir()
    (directory / "vocabulary" / "objects.txt").write_text("\n")
    with pytest.raises(InputError, match=r"objects.txt: lists no labels"):
        load_source(directory)


def test_restrict_graph_reindexes_remaining_objects():
    graph, kept = restrict_graph(GRAPH, Vocabulary(("man", "traffic light"), ("tall",), ("left of", "on")))
    assert kept == [0, 2]
    assert graph == SceneGraph(
        (SceneObject("man", ("tall",)), SceneObject("traffic light")), (Relationship(0, "left of", 1),)
    )
    assert restrict_graph(GRAPH, Vocabulary(("man", "boat"), (), ()))[0].relationships == ()
    assert restrict_graph(GRAPH, Vocabulary((), (), ())) == (SceneGraph(()), [])


def test_map_and_restrict_graph_keep_query_fields():
    alternatives = (
        SceneObject("cat"),
        SceneObject("big dog", min_count=2, alternative_to=0),
        SceneObject("man", alternative_to=0),
    )
    vocabulary = Vocabulary(("dog", "man"), (), ())
    graph, _ = restrict_graph(map_graph(SceneGraph(alternatives, caption="text"), vocabulary), vocabulary)
    assert graph == SceneGraph(
        (SceneObject("dog", min_count=2), SceneObject("man", alternative_to=0)), caption="text"
    )
