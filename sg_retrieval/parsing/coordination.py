"""Decides what a noun phrase after "and", "or" or a comma is coordinated with, and what it inherits."""

from dataclasses import replace
from typing import NamedTuple

from sg_retrieval.parsing import attachment, lexicon, taxonomy
from sg_retrieval.parsing.attachment import Constituent
from sg_retrieval.parsing.inflection import singularize
from sg_retrieval.parsing.phrases import NounPhrase, Phrase, Predicate, get_tag
from sg_retrieval.parsing.taxonomy import is_animate, is_scene_word
from sg_retrieval.parsing.tokenization import Tag, Token

_INVARIANT_PLURALS = lexicon.split_entries("sheep deer fish goldfish moose bison buffalo cattle aircraft")


class Context(NamedTuple):
    """The clause before a noun phrase, and the phrases around it."""

    clause: list[Constituent]
    connective: Phrase
    following: Phrase
    target: Phrase
    """The phrase after `following`."""


class _Scope(NamedTuple):
    is_clause: bool
    """The alternative replaces the subject and its predicates, and not only the last object."""
    is_ambiguous: bool = False


def resolve_conjunct(phrase: NounPhrase, context: Context, has_predication: bool) -> tuple[bool, str | None]:
    """Return whether `phrase` extends the clause's last constituent, and a note if that is ambiguous.

    `has_predication` means that the clause has a predicate, with or without an object.
    """
    last, connective = context.clause[-1], get_tag(context.connective)
    has_predicate = _is_predicate(context.following)
    if last.predicate is None:
        # In "a dog sleeping and a cat on a chair", the first clause has ended.
        return not has_predication and not (connective is Tag.COMMA and has_predicate), None
    if connective is Tag.OR:
        scope = _resolve_scope(phrase, context)
        name = (context.clause[0] if scope.is_clause else last).name
        note = f'"{phrase.name}" was read as an alternative to "{name}".'
        return not scope.is_clause, note if scope.is_ambiguous else None
    phrase = replace(phrase, negated=phrase.negated or inherits_negation(phrase, context))
    if last.predicate.negated and (connective is Tag.COMMA or has_predicate) and not phrase.negated:
        return False, None
    has_pronoun = isinstance(context.following, Predicate) and get_tag(context.target) is Tag.PRONOUN
    return (has_pronoun and last.is_dependent) or attachment.continues_list(last, phrase, has_predicate), None


def _resolve_scope(phrase: NounPhrase, context: Context) -> _Scope:
    """Return the scope of "or `phrase`"."""
    subject, last = context.clause[0], context.clause[-1]
    if last.predicate is None or phrase.negated:
        return _Scope(False)
    following, target = context.following, context.target
    has_subject_animacy = is_animate(phrase.name) == is_animate(subject.name) != is_animate(last.name)
    matches_subject = taxonomy.share_class(phrase.name, subject.name)
    matches_last = taxonomy.share_class(phrase.name, last.name)
    if last.mentions[-1].absent:
        # "A street with no cars or a beach", but "a street with no cars or people".
        is_repeated = isinstance(following, Predicate) and following.text == last.predicate.text
        return _Scope(matches_subject and not matches_last and (is_repeated or bool(phrase.determiner)))
    # "A cat on a sofa or a bed", but "a cat on a sofa or a dog".
    if has_subject_animacy or (
        attachment.is_parallel(phrase, subject) and (_is_predicate(following) or not is_animate(last.name))
    ):
        return _Scope(True)
    if not (isinstance(following, Predicate) and isinstance(target, NounPhrase) and target.has_box):
        return _Scope(False)
    if not phrase.has_box:
        # "A dog on a sofa or a sunset over the sea", but "a dog at sunrise or sunset on a beach".
        return _Scope(bool(phrase.determiner) and last.has_nodes)
    if following.verbs and last.predicate.verbs and is_animate(phrase.name):
        # "A man riding a horse or a dog chasing a ball".
        return _Scope(True, is_ambiguous=matches_last)
    if matches_subject != matches_last:
        return _Scope(matches_subject)
    # In "a cup on a table or a shelf in a kitchen", the kitchen is the background of both.
    is_background = is_scene_word(target.name) and not is_scene_word(last.name)
    has_last_animacy = is_animate(phrase.name) != is_animate(subject.name)
    if following.text == last.predicate.text:
        return _Scope(not (is_background and has_last_animacy), is_ambiguous=has_last_animacy)
    if is_background or has_last_animacy:
        return _Scope(False)
    return _Scope(bool(phrase.determiner), is_ambiguous=True)


def inherits_negation(phrase: NounPhrase, context: Context) -> bool:
    """Return True for the second noun of "no cars or buses" and "no cars and buses"."""
    if not context.clause[-1].mentions[-1].absent:
        return False
    match context.connective:
        case Token(tag=Tag.OR):
            return context.clause[0].is_absent or not _resolve_scope(phrase, context).is_clause
        case Token(tag=Tag.AND, text=text):
            return text != "but" and not phrase.determiner and phrase.has_box
    return False


def inherit_modifiers(previous: NounPhrase, phrase: NounPhrase) -> NounPhrase:
    """Return `phrase` with the count and attributes that it shares with `previous`, its alternative.

    Both are shared in "two black cats or dogs". A determiner ends their scope: "two black cats or a dog".
    """
    if phrase.determiner or phrase.count_range or not (phrase.has_box and previous.has_box):
        return phrase
    is_collective = singularize(previous.text).rpartition(" ")[2] in taxonomy.PERSON_GROUPS
    is_ellipsis = phrase.name == previous.name
    is_plural = all(p.plural or p.name in _INVARIANT_PLURALS for p in (previous, phrase))
    # A singular can be a mass noun, to which the determiner does not extend: "a red apple or bread".
    is_singular = (
        bool(previous.determiner)
        and not any(p.plural or p.name in lexicon.ALWAYS_PLURAL for p in (previous, phrase))
        and (previous.count_range in ((1, 1), (0, 1)) or taxonomy.share_class(previous.name, phrase.name))
    )
    if is_collective or not (is_ellipsis or is_singular or is_plural):
        return phrase
    attributes = phrase.attributes or previous.attributes
    if is_ellipsis and lexicon.COLORS.issuperset((*previous.attributes[-1:], *attributes)):
        # "A small red or blue car".
        shared = [word for word in previous.attributes if word not in lexicon.COLORS | lexicon.SHADES]
        attributes = (*shared, *attributes)
    return replace(
        phrase, attributes=attributes, determiner=previous.determiner, count_range=previous.count_range
    )


def _is_predicate(phrase: Phrase) -> bool:
    return isinstance(phrase, Predicate) or get_tag(phrase) in (Tag.COPULA, Tag.POSITION)
