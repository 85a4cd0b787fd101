from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from sg_retrieval.config.schema import Queries
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.datasets.annotations import build_annotations
from sg_retrieval.datasets.query_set import JudgedQuery
from sg_retrieval.datasets.records import AnnotatedPhoto, Dataset, Vocabulary
from sg_retrieval.datasets.splits import TEST, VALIDATION, split_photos
from sg_retrieval.evaluation.queries import (
    ablate_queries,
    build_pair_queries,
    build_partial_queries,
    build_whole_graph_queries,
    load_queries,
    restore_typed_text,
    save_queries,
)

FULL_QUERIES = Queries(attributes=True, relationships=True, shuffle_predicates=False)
EXTENDED_GRAPH = SceneGraph(
    (
        SceneObject("dog", ("small",), ("black",), min_count=2, max_count=3, position=("left",)),
        SceneObject("cat", alternative_to=0),
        SceneObject("sofa", ("red",), absent=True),
        SceneObject("rug"),
    ),
    (Relationship(0, "on", 2), Relationship(1, "near", 3)),
    caption="Pets",
    negated_captions=("blurry",),
)
EXTENDED_QUERY = JudgedQuery("a-1", EXTENDED_GRAPH, (0,), (1, 2), (3,), "Pets, not blurry", ("hmm",))


def build_scene(predicate, *attributes, target="horse"):
    return SceneGraph((SceneObject("man", attributes), SceneObject(target)), (Relationship(0, predicate, 1),))


def create_photos(count):
    return [
        AnnotatedPhoto(f"{n}.jpg", Path(), str(n % 900), 1, 1, "test", build_scene("on"), np.zeros((2, 4)))
        for n in range(count)
    ]


def test_partial_query_needs_five_photos_and_excludes_one(create_gallery):
    graphs = [build_scene("on", "tall", "old")] * 4 + [build_scene("on", "tall"), build_scene("by", "tall")]
    (query,) = build_partial_queries(create_gallery(graphs), 0)
    assert query.graph == build_scene("on", "tall")
    assert len(query.unjudged) == 1
    assert sorted(query.relevant + query.unjudged) == [0, 1, 2, 3, 4]


def test_pair_query_ranks_only_photos_with_both_objects(create_gallery):
    dataset = create_gallery([build_scene("on"), build_scene("by"), build_scene("on", target="bike")])
    assert {(query.id, query.relevant, query.unjudged) for query in build_pair_queries(dataset, 0)} == {
        ("man | on | horse", (0,), (2,)),
        ("man | by | horse", (1,), (2,)),
    }


def test_shuffle_predicates_keeps_edges_and_predicate_counts(create_gallery):
    predicates = [f"p{number}" for number in range(20)]
    queries = build_whole_graph_queries(create_gallery(list(map(build_scene, predicates))))
    settings = FULL_QUERIES.model_copy(update={"shuffle_predicates": True})
    edges = [query.graph.relationships[0] for query in ablate_queries(queries, settings, 0)]
    assert [edge.predicate for edge in edges] != predicates
    assert set(edges) == {Relationship(0, predicate, 1) for predicate in predicates}


def test_stored_queries_keep_every_field(tmp_path):
    save_queries(tmp_path / "queries.h5", ablate_queries([EXTENDED_QUERY], FULL_QUERIES, 0))
    assert load_queries(tmp_path / "queries.h5") == [EXTENDED_QUERY]


def test_ablation_never_widens_a_negation():
    settings = Queries(attributes=False, relationships=False, shuffle_predicates=False)
    (query,) = ablate_queries([EXTENDED_QUERY], settings, 0)
    dog = SceneObject("dog", min_count=2, max_count=3, position=("left",))
    expected_objects = (dog, *EXTENDED_GRAPH.objects[1:])
    assert query.graph == SceneGraph(expected_objects, (Relationship(0, "on", 2),), "Pets", ("blurry",))


def test_restore_typed_text_keeps_negated_words():
    sentence, graph_only = restore_typed_text([EXTENDED_QUERY, replace(EXTENDED_QUERY, text="")])
    assert sentence.graph == SceneGraph((), caption="Pets, not blurry")
    assert graph_only.graph == EXTENDED_GRAPH


def test_split_photos_tests_each_photo_once_and_is_stable():
    few, many = split_photos(create_photos(300), 5, 0).roles, split_photos(create_photos(1000), 5, 0).roles
    assert ((many == TEST).sum(axis=0) == 1).all()
    assert np.array_equal(many[:, :300], few)
    assert 0.16 < (many == VALIDATION).sum() / (many != TEST).sum() < 0.24
    assert np.array_equal(many[:, 900:], many[:, :100]), "copies of a photo have the same role"


@pytest.mark.parametrize("seed", range(20))
def test_split_photos_gives_every_fold_a_validation_photo(seed):
    assert (split_photos(create_photos(16), 3, seed).roles == VALIDATION).any(axis=1).all()


def test_split_photos_rejects_too_few_photos():
    with pytest.raises(InputError, match="Add more photos"):
        split_photos(create_photos(2), 5, 0)


def test_build_annotations_drops_labels_that_one_fold_lacks():
    photos = create_photos(60)
    photos[0] = replace(photos[0], graph=build_scene("by", target="zebra"))
    dataset = Dataset("", True, tuple(photos), Vocabulary(("horse", "man", "zebra"), (), ("by", "on")), ())
    vocabulary = build_annotations(dataset, split_photos(photos, 5, 0)).vocabulary
    assert vocabulary == Vocabulary(("horse", "man"), (), ("on",))
