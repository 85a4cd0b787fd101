import numpy as np
import pytest

from sg_retrieval.models.open_vocabulary.predicates import PredicateMatch, match_predicate
from sg_retrieval.parsing.lexicon import ACTIVE_FORMS
from sg_retrieval.parsing.parse import parse

KNOWN = ("above", "has", "left of", "near", "on", "riding", "right of", "under")


@pytest.mark.parametrize(
    ("predicate", "expected"),
    [
        ("rides", PredicateMatch("riding")),
        ("hovering above", PredicateMatch("above")),
        ("sleeping underneath", PredicateMatch("under")),
        ("on the left side of", PredicateMatch("left of")),
        ("of", PredicateMatch("has", is_reversed=True)),
        ("on the right", PredicateMatch("right of")),
        ("right to the left of", PredicateMatch("left of")),
        ("right above", PredicateMatch("above")),
        ("right next to", PredicateMatch("near")),
        ("left on", PredicateMatch("on")),
        ("ridden by", PredicateMatch("riding", is_reversed=True)),
        ("being ridden by", PredicateMatch("riding", is_reversed=True)),
        ("in front of", PredicateMatch("near")),
        ("chasing", PredicateMatch("near")),
        ("far from", None),
        ("jumping off", None),
    ],
)
def test_match_predicate_uses_form_then_vector_and_never_the_opposite(predicate, expected):
    vectors = np.eye(len(KNOWN))
    assert match_predicate(predicate, vectors[KNOWN.index("near")], KNOWN, vectors) == expected


def test_match_predicate_reads_passives_like_the_parser():
    known = ("by", *sorted(set(ACTIVE_FORMS.values())))
    vectors = np.eye(len(known))
    for past in ACTIVE_FORMS:
        (relationship,) = parse(f"a dog is {past} by a man").graph.relationships
        in_sentence = PredicateMatch(relationship.predicate, is_reversed=relationship.subject == 1)
        assert match_predicate(f"{past} by", vectors[0], known, vectors) == in_sentence
