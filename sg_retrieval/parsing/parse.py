"""Parses a text query into a scene graph, a caption for the whole photo, and notes for the user."""

import re
import unicodedata
from dataclasses import dataclass, replace
from itertools import pairwise

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import (
    MAX_CAPTION_LENGTH,
    MAX_NEGATED_CAPTIONS,
    SceneGraph,
    SceneObject,
    normalize_caption,
)
from sg_retrieval.parsing import lexicon, taxonomy
from sg_retrieval.parsing.builder import MAX_OBJECTS
from sg_retrieval.parsing.clauses import parse_clauses
from sg_retrieval.parsing.disjunctions import rewrite_disjunctions
from sg_retrieval.parsing.inflection import NEGATED_PREFIX, PRIVATIVE_PREFIX, is_pure_adjective, singularize
from sg_retrieval.parsing.nesting import flatten_alternatives
from sg_retrieval.parsing.phrases import Phrase, parse_phrases
from sg_retrieval.parsing.tagging import has_non_latin_letters, tag_tokens
from sg_retrieval.parsing.tokenization import Tag, Token, tokenize_text

MAX_CHARACTERS = MAX_CAPTION_LENGTH

_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2212_", "''\"\"- ")
_PICTURES = rf"(?:(?:this is|all|of|an?|the|some|any|my|our) )*(?:{'|'.join(lexicon.PICTURES)})s?"
_SEARCH_FILLER = re.compile(
    rf"(?:(?:{'|'.join(sorted(lexicon.REQUESTS, key=len, reverse=True))}) )*"
    rf"(?:{_PICTURES} (?:of|with|shows|showing|where|containing|featuring|in which"
    r"|that (?:shows?|have|has|contains?)) )?",
    re.IGNORECASE,
)
# "-people" excludes one word or quotation, and "a - b" excludes the text up to the next operator.
_EXCLUSION = re.compile(
    r"""(?<!\S)[-!](?P<word>"[^"]+"|[^\W\d][\w'-]*)(?:(?=\ (?P<next>\w+)))?"""
    r"|(?<=[^.:]\ )-\ (?!\d)(?P<phrase>.+?)(?=\ [-+]|[.;]\ |$)"
)
_CONNECTIVE = r"(?:[\s,;:+&(]|\b(?:and|but|or|that|which|who|where|while|there|is|are|was|were|do|does)\b)"


@dataclass(frozen=True, slots=True)
class Parsed:
    graph: SceneGraph
    unused: tuple[str, ...]
    """Words, other than filler, that are in no object or relationship. The caption still has them."""
    notes: tuple[str, ...] = ()
    """Sentences that tell the user how the text was interpreted."""


def parse(text: str) -> Parsed:
    """Parse `text`. Raise InputError if it is blank or exceeds a limit."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"The text has {len(text):,} characters. Shorten it to {MAX_CHARACTERS:,} or fewer.")
    text = _normalize_text(text)
    if not text:
        raise InputError('The text is empty. Describe the photo, as in "a dog on a sofa".')
    included_text, exclusions = _split_exclusions(text)
    is_foreign = _is_foreign(included_text)
    parsed = Parsed(SceneGraph((), caption=included_text), ()) if is_foreign else _parse_text(included_text)
    graph = parsed.graph
    for exclusion in exclusions:
        graph = _add_exclusion(graph, exclusion)
    negated_captions = tuple(dict.fromkeys(filter(None, map(normalize_caption, graph.negated_captions))))
    if len(negated_captions) > MAX_NEGATED_CAPTIONS:
        raise InputError(
            f"The text excludes {len(negated_captions)} phrases. Exclude at most {MAX_NEGATED_CAPTIONS}."
        )
    caption = graph.caption or ("" if graph.objects or negated_captions else text)
    graph = replace(graph, caption=caption, negated_captions=negated_captions)
    notes = _build_notes(graph, parsed.unused, is_foreign or has_non_latin_letters(text))
    return Parsed(graph, parsed.unused, (*notes, *parsed.notes))


def _normalize_text(text: str) -> str:
    text = re.sub(r"(?<=[^\s.!?,;:])[^\S\n]*\n(?=\s*\S)", ". ", unicodedata.normalize("NFKC", text))
    text = _replace_emoji(normalize_caption(text.translate(_PUNCTUATION)))
    # Normalization can lengthen the text.
    return normalize_caption(unicodedata.normalize("NFKC", text)[:MAX_CHARACTERS])


def _replace_emoji(text: str) -> str:
    """Replace an emoji by its Unicode name if that is a known object, or if `text` has no words."""
    has_words = any(map(str.isalnum, text))
    parts: list[str] = []
    follows_emoji = False
    for char in text.replace("\N{VARIATION SELECTOR-16}", ""):
        name = unicodedata.name(char, "").lower() if unicodedata.category(char) == "So" else ""
        if taxonomy.is_known_object(animal := name.removesuffix(" face")):
            name = animal
        is_replaced = (
            bool(name) and (taxonomy.is_known_object(name) or not has_words) and name not in text.lower()
        )
        if is_replaced and follows_emoji:
            parts = ["".join(parts).rstrip(), ","]
        parts.append(f" {name} " if is_replaced else char)
        follows_emoji = is_replaced or (follows_emoji and char == " ")
    return "".join(parts)


def _split_exclusions(text: str) -> tuple[str, list[str]]:
    """Return `text` without the operands of its minus operators, and those operands."""
    parts, exclusions = [], []
    offset = 0
    for match in _EXCLUSION.finditer(text):
        exclusion, end = match["word"] or match["phrase"], match.end()
        if match["phrase"] and exclusion.lower().partition(" ")[0] in (
            *lexicon.PREPOSITIONS,
            "no",
            "not",
            "without",
        ):
            # "A dog - on a beach" has a dash.
            continue
        compound = f"{exclusion} {match['next']}".lower()
        is_compound = taxonomy.is_known_object(compound) or singularize(compound) in lexicon.COMPOUNDS
        if match["next"] and (is_compound or is_pure_adjective(exclusion.lower())):
            exclusion, end = compound, match.end("next")
        parts.append(text[offset : match.start()])
        exclusions.append(exclusion.strip('" '))
        offset = end
    if not exclusions:
        return text, []
    return ", ".join(filter(None, (part.strip(" ,+") for part in [*parts, text[offset:]]))), exclusions


def _is_foreign(text: str) -> bool:
    """Return whether `text` has more non-English function words than known English words."""
    words = re.findall(r"\w+", text.lower())
    english_words = (lexicon.PREPOSITIONS, lexicon.DEFINITE, lexicon.ADJECTIVES, lexicon.VERBS, ("and", "is"))
    english_count = sum(
        taxonomy.is_known_object(word) or any(word in entries for entries in english_words)
        for word in set(words) - lexicon.FOREIGN_FUNCTION_WORDS
    )
    foreign_count = sum(word in lexicon.FOREIGN_FUNCTION_WORDS for word in words)
    has_toponym = any(" ".join(pair) in taxonomy.TOPONYMS for pair in pairwise(words))
    return len(words) > 1 and foreign_count > english_count + has_toponym


def _parse_text(text: str) -> Parsed:
    """Parse `text`, which has no minus operator. The result has only the notes on alternatives."""
    text = _SEARCH_FILLER.sub("", text, count=1)
    tokens, unused_tokens = tag_tokens(tokenize_text(text))
    phrases, ungrouped_tokens = parse_phrases(tokens)
    builder, negated_phrases = parse_clauses(rewrite_disjunctions(phrases))
    unused = []
    for token in (*unused_tokens, *ungrouped_tokens):
        if token.negated:
            negated_phrases.append(token)
            builder.negated_captions += [token.text] if token.tag is Tag.UNUSED else []
        elif not any(phrase.start <= token.start < phrase.end for phrase in negated_phrases):
            unused.append(token.text)
    caption = _remove_negations(text, negated_phrases, tokens)
    unused = [word for word in (*unused, *builder.unused) if word and not re.fullmatch(_PICTURES, word)]
    attributes = {attribute for node in builder.objects for attribute in node.attributes if " " in attribute}
    unused = [
        word
        for word in unused
        if not any(f" {word} " in f" {other} " for other in {*unused, *attributes} - {word})
    ]
    graph, omitted_names = flatten_alternatives(builder.build_graph(), MAX_OBJECTS)
    notes = list(dict.fromkeys(builder.notes))
    if omitted := ", ".join(dict.fromkeys((*builder.omitted_labels, *omitted_names))):
        notes.append(
            f'Not required, because the graph cannot limit it to one side of "or": {omitted}. '
            "Search for each side separately."
        )
    return Parsed(replace(graph, caption=caption), tuple(dict.fromkeys(unused)), tuple(notes))


def _remove_negations(text: str, negated_phrases: list[Phrase], tokens: list[Token]) -> str:
    """Return `text` without its negated phrases, the connectives before them, and its negated adjectives."""
    spans = [(phrase.start, phrase.end, True) for phrase in negated_phrases if phrase.end]
    spans += [
        (token.start, token.end, False)
        for token in tokens
        if token.tag is Tag.CONTENT and token.text.startswith((NEGATED_PREFIX, PRIVATIVE_PREFIX))
    ]
    if not spans:
        return text
    caption = ""
    offset = 0
    for start, end, is_phrase in sorted(spans):
        caption += text[offset:start]
        caption = _strip_trailing_connectives(caption) if is_phrase else caption.rstrip()
        offset = max(offset, end)
    caption = _strip_trailing_connectives((caption + text[offset:]).rstrip(" .!?)"))
    caption = re.sub(rf"^{_CONNECTIVE}+", "", caption, flags=re.IGNORECASE)
    is_empty = re.fullmatch(rf"{_PICTURES}|an?|the|\W*", caption, re.IGNORECASE)
    return "" if is_empty else normalize_caption(caption)


def _strip_trailing_connectives(text: str) -> str:
    while (stripped := re.sub(rf"{_CONNECTIVE}$", "", text, count=1, flags=re.IGNORECASE)) != text:
        text = stripped
    return text


def _add_exclusion(graph: SceneGraph, text: str) -> SceneGraph:
    """Add the objects of `text` to `graph` as absent. If there are none, add `text` as a negated caption."""
    excluded = _parse_text(text).graph
    offset = len(graph.objects)
    fits = 0 < len(excluded.objects) <= MAX_OBJECTS - offset
    if not fits or any(node.absent for node in excluded.objects):
        return replace(graph, negated_captions=(*graph.negated_captions, text))
    objects = (
        SceneObject(node.name, node.attributes, node.negated_attributes, absent=True, position=node.position)
        for node in excluded.objects
    )
    relationships = (
        replace(edge, subject=edge.subject + offset, object=edge.object + offset)
        for edge in excluded.relationships
    )
    return replace(
        graph, objects=(*graph.objects, *objects), relationships=(*graph.relationships, *relationships)
    )


def _build_notes(graph: SceneGraph, unused: tuple[str, ...], is_foreign: bool) -> tuple[str, ...]:
    notes = []
    if is_foreign:
        notes.append(
            "The text does not appear to be English. Queries must be in English for reliable results."
        )
    if graph.caption and not graph.objects:
        notes.append("No object was recognized in the text, so it is matched only against the whole photo.")
    elif unused:
        notes.append(f"Matched only against the whole photo: {', '.join(unused)}.")
    if len(graph.objects) >= MAX_OBJECTS and unused:
        notes.append(f"A text query has at most {MAX_OBJECTS} objects.")
    if any(taxonomy.is_year(word) for words in unused for word in words.split()):
        notes.append("A year in the text does not filter by date. Use the date filter for that.")
    return tuple(notes)
