"""Mapping any predicate to one that the model knows, and the predicates that geometry defines."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sg_retrieval.core.boxes import Boxes
from sg_retrieval.models.linear import sigmoid
from sg_retrieval.parsing.inflection import lemmatize_verb
from sg_retrieval.parsing.lexicon import ACTIVE_FORMS, PREPOSITIONS

# Text vectors put a word next to its opposite, so these are never matched by meaning.
SEPARATION_WORDS = ("far", "away", "off", "out of", "apart", "without", "not", "no")
SYNONYMS = {
    "underneath": "under",
    "atop": "on",
    "upon": "on",
    "onto": "on",
    "into": "in",
    "within": "inside",
    "inside of": "inside",
    "alongside": "beside",
    "close to": "near",
    "nearby": "near",
    "in back of": "behind",
    "ahead of": "in front of",
    "having": "has",
    "have": "has",
}
REVERSED = {"of": "has", "part of": "has"} | {f"{past} by": verb for past, verb in ACTIVE_FORMS.items()}
# Before these, "right" and "left" name no side: "right behind", "left on".
_OTHER_DIRECTIONS = {preposition.split()[0] for preposition in PREPOSITIONS} - {"of", "to", "from", "side"}
_OPPOSITES = (("behind", "in front of"), ("above", "below"), ("over", "under"), ("left of", "right of"))
CONVERSES = dict(_OPPOSITES) | {second: first for first, second in _OPPOSITES}
CONVERSES |= {word: word for word in ("next to", "near", "beside")}
DEPTH_PREDICATES = ("behind", "in front of")
"""Labellers write either for objects that are close together, so only their difference tells depth."""
DIRECTIONS = {"left of": (0, 1), "right of": (0, -1), "above": (1, 1), "below": (1, -1)}
"""For each predicate that geometry defines: the axis, and the sign of the offset from subject to object."""
DIRECTION_THRESHOLD, DIRECTION_SOFTNESS = 0.45, 0.15
"""In units of half the larger box's extent."""


class PredicateMatch(NamedTuple):
    predicate: str
    is_reversed: bool = False


def _lemmatize_predicate(predicate: str) -> str:
    verb, *rest = predicate.split()
    return " ".join([lemmatize_verb(verb) or verb, *(word for word in rest if word != "the")])


def _denotes_separation(predicate: str) -> bool:
    return any(f" {word} " in f" {predicate} " for word in SEPARATION_WORDS)


@cache
def _index_lemmas(known: tuple[str, ...]) -> dict[str, str]:
    return {_lemmatize_predicate(word): word for word in known}


def match_predicate_form(predicate: str, known: tuple[str, ...]) -> PredicateMatch | None:
    """Return the predicate of `known` that `predicate` inflects or ends in: "rides", "hovering above"."""
    if predicate in known:
        return PredicateMatch(predicate)
    if _denotes_separation(predicate):
        return None
    by_lemma, words = _index_lemmas(known), predicate.split()
    for word, following in pairwise([*words, ""]):
        if word in ("left", "right") and following not in _OTHER_DIRECTIONS:
            words = [word, "of"]
    for start in range(len(words)):
        ending = " ".join(words[start:])
        # The "of" that ends "in front of" names no owner.
        is_passive = ending in REVERSED and (start == 0 or ending != "of")
        if is_passive and (match := by_lemma.get(_lemmatize_predicate(REVERSED[ending]))):
            return PredicateMatch(match, is_reversed=True)
        if match := by_lemma.get(_lemmatize_predicate(SYNONYMS.get(ending, ending))):
            return PredicateMatch(match)
    return None


def match_predicate(
    predicate: str, vector: np.ndarray, known: Sequence[str], vectors: np.ndarray
) -> PredicateMatch | None:
    """Match by form where that is enough, and otherwise by the nearest text vector.

    Return None where no known predicate says the same, so that the relationship counts for nothing.
    """
    if match := match_predicate_form(predicate, (*DIRECTIONS, *known)):
        return match
    if not known or _denotes_separation(predicate):
        return None
    return PredicateMatch(known[int(np.argmax(vectors @ vector))])


def compute_direction_probability(predicate: str, subjects: Boxes, objects: Boxes) -> np.ndarray:
    """Return the probability of one of `DIRECTIONS`, broadcast over the leading axes of the boxes.

    It is near 1 once each center lies outside the other box's extent, and near 0 if the centers are level.
    """
    axis, sign = DIRECTIONS[predicate]
    subject_size, object_size = subjects[..., 2 + axis], objects[..., 2 + axis]
    offset = objects[..., axis] - subjects[..., axis] + (object_size - subject_size) / 2
    relative = 2 * sign * offset / np.maximum(subject_size, object_size)
    return sigmoid((relative - DIRECTION_THRESHOLD) / DIRECTION_SOFTNESS)
