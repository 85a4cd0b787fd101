"""Properties of `parse` on arbitrary text."""

from hypothesis import given, settings
from hypothesis import strategies as st

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph_json import graph_from_dict
from sg_retrieval.parsing.builder import MAX_OBJECTS
from sg_retrieval.parsing.inflection import singularize
from sg_retrieval.parsing.parse import parse

NAMES = ["man", "woman", "dogs", "hat", "table", "tennis racket", "zorble", "horses", "man's", "eyes"]
ATTRIBUTES = ["red", "tall", "wooden", "striped", "light", "sleeping"]
VERBS = [
    "wearing",
    "sits",
    "holds",
    "riding",
    "ridden by",
    "parked",
    "has",
    "trying to catch",
    "holding hands",
]
STRUCTURE = [
    *("a", "the", "another", "the other", "his", "her", "two", "3", "one", "several", "a pair of", "very"),
    *("on", "in", "with", "of", "to", "between", "next to", "to the left of", "in the background", "than"),
    *("and", ",", ".", "is", "that", "who", "whose", "while", "it", "she", "them", "each other"),
]
CONSTRAINTS = [
    *("no", "not", "without", "but", "or", "or", "nor", "-", "-cat", "isn't", "hatless", "non-red", "except"),
    *("exactly two", "at most 3", "0", "fewer than one", "100", "on the left", "on the right", "sunset"),
    *("photo of", "slice of", "group of", "nobody", "skiing", "blurry", "2019", '"', "says", "/"),
]
WORDS = NAMES + ATTRIBUTES + VERBS + STRUCTURE
word_lists = st.lists(st.sampled_from(WORDS), min_size=1, max_size=14)
constrained_word_lists = st.lists(st.sampled_from(WORDS + 2 * CONSTRAINTS), min_size=1, max_size=14)
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def check_graph_is_valid(text):
    try:
        graph = parse(text).graph
    except InputError:
        assert not any(char.isalnum() for char in text)
        return
    assert len(graph.objects) <= MAX_OBJECTS
    # The JSON reader validates every field and normalizes labels, so it must change nothing.
    assert graph_from_dict(graph.to_dict()) == graph


def check_nothing_is_invented_or_lost(words):
    text = " ".join(words)
    graph = parse(text).graph
    assert graph.caption == text
    typed = text.replace("'s", "").split()
    names = " ".join(scene_object.name for scene_object in graph.objects).split()
    assert set(names) <= {*typed, *map(singularize, typed), "person", "woman", "clothing"}


@seeded
@given(st.text(max_size=80) | constrained_word_lists.map(" ".join))
def test_parse_returns_valid_graph_for_any_text(text):
    check_graph_is_valid(text)


@seeded
@given(word_lists)
def test_parse_keeps_text_as_caption_and_invents_no_name(words):
    check_nothing_is_invented_or_lost(words)


@seeded
@given(
    word_lists, st.sampled_from(["without a", "with no", "but no", "but not a", "and no", "except a", "-"])
)
def test_parse_never_requires_negated_noun(words, negation):
    graph = parse(f"a cow {' '.join(words)} {negation} zebra".replace(". -", "-")).graph
    assert "zebra" not in graph.caption
    assert not any("zebra" in node.phrase and not node.absent for node in graph.objects)
