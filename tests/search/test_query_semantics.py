"""What a query means, through `Index.search`."""

import pytest

from sg_retrieval import Index, InputError
from tests.search.fake_model import draw_photo

SCENES = {
    "dog left": {"dog": [(0, 1)], "sofa": [(2, 1)]},
    "dog right": {"dog": [(3, 1)], "sofa": [(1, 1)]},
    "dog above": {"dog": [(1, 0)], "sofa": [(1, 3)]},
    "one cat": {"cat": [(3, 3)]},
    "two cats": {"cat": [(0, 0), (0, 3)]},
    "three cats and sofa": {"cat": [(0, 0), (0, 1), (0, 2)], "sofa": [(3, 0)]},
    "empty": {},
}
DOGS, CATS = {"dog left", "dog right", "dog above"}, {"one cat", "two cats", "three cats and sofa"}


@pytest.fixture
def scene_index(tmp_path, pack):
    for name, cells in SCENES.items():
        draw_photo(tmp_path / "scenes" / f"{name}.png", **cells)
    return Index.build(tmp_path / "scenes", tmp_path / "scene index", pack)


def list_matches(index, query):
    return {match.path.stem for match in index.search(query, min_probability=0.5)}


def test_matches_are_the_photos_that_the_query_is_true_of(scene_index):
    expected = {
        "dog left of a sofa": {"dog left"},
        "dog to the right of a sofa": {"dog right"},
        "sofa below a dog": {"dog above"},
        "dog below a sofa": set(),
        "two cats": {"two cats", "three cats and sofa"},
        "exactly two cats": {"two cats"},
        "only one cat": {"one cat"},
        "at least three cats": {"three cats and sofa"},
        "cat on the right": {"one cat"},
        "a sofa with no dogs": {"three cats and sofa"},
        "cat - sofa": {"one cat", "two cats"},
        "no cats": DOGS | {"empty"},
        "cat or dog": DOGS | CATS,
        "an animal": DOGS | CATS,
        "a cat and a dog": set(),
        "a penguin on a sofa": set(),
    }
    assert {query: list_matches(scene_index, query) for query in expected} == expected


def test_alternatives_need_no_caption(scene_index):
    assert (
        list_matches(scene_index, {"objects": ["cat", {"name": "dog", "alternative_to": 0}]}) == DOGS | CATS
    )


def test_large_count_is_kept_in_query_and_noted(scene_index):
    results = scene_index.search("100 cats")
    assert results.query.objects[0].min_count == 100
    assert results.notes == ('A search counts "cat" only up to 12.',)


@pytest.mark.parametrize(
    ("query", "expected"), [({"caption": "dog"}, DOGS), ({"negated_captions": ["dog", "cat"]}, {"empty"})]
)
def test_query_without_objects_ranks_by_whole_photo(scene_index, query, expected):
    assert {
        match.path.stem for match in scene_index.search({"objects": [], **query}, len(expected))
    } == expected


def test_counted_object_lists_every_instance(scene_index):
    (cats,) = scene_index.search("at least three cats")[0].grounding.objects
    assert {instance.box for instance in cats.instances} == {(0, y, 20, 10) for y in (0, 10, 20)}


def test_unused_alternative_has_no_box(scene_index):
    (match,) = scene_index.search("dog or cat", among=["one cat.png"])
    assert [part.box for part in match.grounding.objects] == [None, (60, 30, 20, 10)]
    assert match.score == pytest.approx(match.grounding.score + match.whole_photo_score)


@pytest.mark.parametrize("query", ["cat without a sofa", "exactly one cat", "exactly two cats", "cat or dog"])
def test_shortlist_keeps_matches_of_negation_and_counts(tmp_path, pack, query):
    for shade in range(12):
        draw_photo(tmp_path / "many" / f"{shade}.png", shade, **SCENES["three cats and sofa"])
    for name in ("one cat", "two cats"):
        draw_photo(tmp_path / "many" / f"{name}.png", **SCENES[name])
    Index.build(tmp_path / "many", tmp_path / "index", pack)
    short, whole = (Index(tmp_path / "index", shortlist=size).search(query, top=1)[0] for size in (3, None))
    assert short.score == pytest.approx(whole.score, abs=0.05)
    assert short.is_likely


@pytest.mark.parametrize("value", [-0.1, 2, "0.5", float("nan")])
def test_search_rejects_invalid_min_probability(index, value):
    with pytest.raises(InputError, match="from 0 to 1"):
        index.search("cat", min_probability=value)
