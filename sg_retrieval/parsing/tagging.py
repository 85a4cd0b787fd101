"""Part-of-speech tagging: function words by lookup, verbs by context, and the start of each negation."""

import re
import unicodedata
from dataclasses import replace
from itertools import pairwise, takewhile

from sg_retrieval.parsing import lexicon, taxonomy
from sg_retrieval.parsing.inflection import (
    NEGATED_PREFIX,
    PRIVATIVE_PREFIX,
    is_adjective,
    is_past_form,
    is_plural,
    is_present_participle,
    is_pure_adjective,
    lemmatize_verb,
)
from sg_retrieval.parsing.taxonomy import is_animate, is_person
from sg_retrieval.parsing.tokenization import BOUNDARY, Tag, Token

_NOUN_PHRASE_OPENERS = (Tag.DETERMINER, Tag.NUMBER, Tag.PRONOUN)
_LOCATIVE_TAGS = {*_NOUN_PHRASE_OPENERS, Tag.VERB, Tag.PREPOSITION, Tag.CONTENT, Tag.POSSESSIVE}

_LEXICON_TAGS = {
    text: tag
    for tag, entries in (
        (Tag.UNUSED, lexicon.ADVERBS),
        (Tag.FILLER, lexicon.FILLERS),
        (Tag.PREPOSITION, lexicon.PREPOSITIONS),
        (Tag.PRONOUN, lexicon.PRONOUNS | lexicon.RECIPROCALS),
        (Tag.DETERMINER, lexicon.INDEFINITE | lexicon.DEFINITE | lexicon.OTHER),
        (Tag.DETERMINER, lexicon.VAGUE_AMOUNTS | lexicon.PAIRS - {"couple"}),
        (Tag.NUMBER, lexicon.NUMBERS),
        (Tag.VERB, lexicon.IDIOMS | lexicon.ACTIVITIES | {"has", "have", "had"}),
        (Tag.COPULA, lexicon.COPULAS),
        (Tag.RELATIVE, lexicon.RELATIVES),
        (Tag.POSSESSIVE, {lexicon.POSSESSIVE, "whose"}),
        (Tag.AND, lexicon.CONJUNCTIONS),
        (Tag.OR, lexicon.DISJUNCTIONS),
        (Tag.COMMA, {","}),
        (Tag.SUBORDINATOR, lexicon.SUBORDINATORS),
        (Tag.END, lexicon.SENTENCE_ENDS),
    )
    for text in entries
}


def tag_tokens(tokens: list[Token]) -> tuple[list[Token], list[Token]]:
    """Return the tagged tokens that the grammar uses, and the tokens that only the caption uses."""
    pending = _mark_negations([replace(token, tag=token.tag or _look_up_tag(token.text)) for token in tokens])
    tagged: list[Token] = []
    unused = []
    for index, token in enumerate(pending):
        following = next((later for later in pending[index + 1 :] if later.tag is not Tag.UNUSED), BOUNDARY)
        token = replace(token, tag=_resolve_tag(token, tagged, following))
        if token.tag is Tag.UNUSED:
            unused.append(token)
        elif token.tag is not Tag.FILLER:
            tagged.append(token)
    return _negate_adjectives(tagged), unused


def has_non_latin_letters(text: str) -> bool:
    return any(char.isalpha() and not unicodedata.name(char, "").startswith("LATIN") for char in text)


def _look_up_tag(text: str) -> Tag:
    if text in _LEXICON_TAGS:
        return _LEXICON_TAGS[text]
    if re.fullmatch(r"[1-9][0-9]{0,2}", text):
        return Tag.NUMBER
    is_adverb = text.endswith("ly") and text not in lexicon.NOUNS_IN_LY and text not in lexicon.QUALITIES
    is_adverb |= re.fullmatch(r"(?:up|down|back|for|in|out|on|sky)wards?", text) is not None
    is_word = any(map(str.isalnum, text)) and not has_non_latin_letters(text)
    return Tag.CONTENT if is_word and not is_adverb else Tag.UNUSED


def _mark_negations(tokens: list[Token]) -> list[Token]:
    """Replace each negation word by the `negated` flag of the token at which its scope starts."""
    marked = []
    negation: Token | None = None
    for token, following in zip(tokens, [*tokens[1:], BOUNDARY], strict=False):
        text = token.text
        if text in lexicon.NEGATIVE_ADVERBS or text in lexicon.EXCLUSIONS:
            if text in lexicon.EXCLUSIONS:
                marked.append(replace(token, text="or" if text == "nor" else "but", tag=Tag.AND))
            negation = token
            continue
        if negation and (token.tag is Tag.FILLER or text in ("very", "too", "so", "really", "even")):
            continue
        if text in lexicon.NEGATIVE_DETERMINERS:
            token = replace(token, text="no", tag=Tag.DETERMINER, negated=True)
        elif text in lexicon.NEGATIVE_PRONOUNS:
            marked.append(replace(token, text="no", tag=Tag.DETERMINER, negated=True))
            token = replace(token, text="person", tag=Tag.CONTENT)
        elif text in lexicon.NEGATIVE_PREPOSITIONS or (text == "missing" and following.tag is Tag.DETERMINER):
            token = replace(token, text="with", tag=Tag.PREPOSITION, negated=True)
        elif prefixed := re.fullmatch(r"no[nt]-(.+)", text):
            token = replace(token, text=NEGATED_PREFIX + prefixed[1], tag=Tag.CONTENT)
        elif (stem := re.sub(r"-?less$|-free$|^no-", "", text)) not in (
            text,
            "top",
        ) and taxonomy.is_known_object(stem):
            token = replace(token, text=PRIVATIVE_PREFIX + stem, tag=Tag.CONTENT)
        if negation and token.tag is not Tag.END:
            token = replace(token, start=negation.start, negated=True)
        negation = None
        marked.append(token)
    return marked


def _negate_adjectives(tokens: list[Token]) -> list[Token]:
    """Rewrite each adjective in the scope of a negation as one token, such as "not light blue"."""
    rewritten: list[Token] = []
    index = 0
    while index < len(tokens):
        token = tokens[index]
        previous, before_previous = (*rewritten[:-3:-1], BOUNDARY, BOUNDARY)[:2]
        words = [later.text for later in tokens[index : index + 3]]
        is_shade = words[0] in lexicon.SHADES and "".join(words[1:2]) in lexicon.COLORS
        length = 3 if words == ["black", "and", "white"] else 1 + is_shade
        following = tokens[index + length] if index + length < len(tokens) else BOUNDARY
        continues_scope = previous.text == "or" and before_previous.text.startswith(NEGATED_PREFIX)
        # In "dogs but not black cats", the negation covers the noun phrase.
        negates_noun = (
            previous.tag in (Tag.AND, Tag.COMMA)
            and following.tag is Tag.CONTENT
            and not is_adjective(before_previous.text)
        )
        is_modifier = is_shade or is_pure_adjective(token.text) or token.text in lexicon.COLORS
        is_modifier |= previous.tag is Tag.COPULA and is_adjective(token.text)
        if (
            token.tag is Tag.CONTENT
            and is_modifier
            and (continues_scope or token.negated)
            and not negates_noun
        ):
            if continues_scope:
                rewritten.pop()
            start = previous.start if continues_scope else token.start
            text = NEGATED_PREFIX + " ".join(words[:length]).removeprefix(NEGATED_PREFIX)
            rewritten.append(Token(text, start, tokens[index + length - 1].end, Tag.CONTENT))
            index += length
        else:
            rewritten.append(token)
            index += 1
    return rewritten


def _resolve_tag(token: Token, preceding: list[Token], following: Token) -> Tag | None:
    previous = preceding[-1] if preceding else BOUNDARY
    follows_noun = previous.tag is Tag.CONTENT and _can_end_name(previous.text)
    match token.text:
        case "her" if following.tag not in (Tag.CONTENT, Tag.NUMBER):
            return Tag.PRONOUN
        case "that" if previous.tag in (Tag.END, Tag.PREPOSITION, Tag.VERB):
            return Tag.DETERMINER
        case "one" if following.tag is not Tag.CONTENT or previous.tag is Tag.CONTENT:
            return Tag.CONTENT
        case "one" if (
            previous.tag is Tag.SUBORDINATOR
            or previous.text in lexicon.OTHER
            or is_present_participle(following.text)
        ):
            return Tag.CONTENT
        case "can" | "well" if (
            previous.tag is Tag.DETERMINER or lemmatize_verb(following.text) != following.text
        ):
            return Tag.CONTENT
        case "has" | "have" | "had" if following.text == "been":
            return Tag.FILLER
        case "do" | "does" if following.tag is Tag.DETERMINER and previous.tag is Tag.CONTENT:
            return Tag.VERB
        case "couple" if (
            following.tag is Tag.CONTENT and is_plural(following.text) and not lemmatize_verb(following.text)
        ):
            return Tag.DETERMINER
        case "round" if previous.tag is not Tag.VERB or following.tag is Tag.CONTENT:
            return Tag.CONTENT
        case "nearby" if following.tag is Tag.END:
            return Tag.UNUSED
        case "nearby" | "opposite" | "outside" | "inside" if previous.tag is Tag.DETERMINER:
            return Tag.CONTENT
        case "about" | "around" if following.tag is Tag.NUMBER and previous.tag in (Tag.END, Tag.PREPOSITION):
            return Tag.UNUSED
        case "right" if following.text in lexicon.INTENSIFIED_BY_RIGHT:
            return Tag.UNUSED
        case "back" | "away" if previous.tag is Tag.VERB and following.tag is not Tag.CONTENT:
            return Tag.PREPOSITION
        case "as" if previous.tag is Tag.VERB and is_past_form(previous.text):
            return Tag.PREPOSITION
    if (token.tag is Tag.COPULA or token.text in lexicon.THERE_IS) and _lacks_subject(preceding):
        # "On the table are apples" is parsed as "on the table, apples".
        return Tag.FILLER if previous.tag is Tag.END else Tag.COMMA
    if token.tag is Tag.UNUSED and _is_false_adverb(token.text, previous, following):
        return Tag.CONTENT
    if token.tag is Tag.NUMBER and not _is_count(token, previous, following):
        return Tag.CONTENT
    if token.tag is Tag.CONTENT and _is_verb(token, preceding, following, follows_noun):
        return Tag.VERB
    return token.tag


def _lacks_subject(preceding: list[Token]) -> bool:
    """Return True for "on the table", but False for "in the hall the walls"."""
    tags = [token.tag for token in takewhile(lambda token: token.tag is not Tag.END, reversed(preceding))][
        ::-1
    ]
    return tags in ([], [Tag.POSITION]) or (
        (tags[0] is Tag.PREPOSITION or tags[:2] == [Tag.VERB, Tag.PREPOSITION])
        and _LOCATIVE_TAGS.issuperset(tags)
        and not any(
            first is Tag.CONTENT and second in _NOUN_PHRASE_OPENERS for first, second in pairwise(tags)
        )
    )


def _is_false_adverb(text: str, previous: Token, following: Token) -> bool:
    """Return True for "prickly pear" and "a dolly", but False for "brightly lit" and "a man gently holds"."""
    if not text.endswith("ly") or text in lexicon.ADVERBS or " " in text:
        return False
    if following.tag is not Tag.CONTENT:
        return previous.tag is Tag.DETERMINER
    opens_phrase = previous.tag in (Tag.END, Tag.DETERMINER, Tag.NUMBER, Tag.PREPOSITION, Tag.VERB)
    return not is_adjective(following.text) and (opens_phrase or lemmatize_verb(following.text) is None)


def _is_count(token: Token, previous: Token, following: Token) -> bool:
    """Return False for the numbers in "a two story house", "a 747 jet", "route 66 sign" and "7 eleven"."""
    number = token.text
    if following.text in lexicon.MEASURES:
        return number.endswith("one") and following.text not in ("piece", "way")
    if token.count_range:
        return True
    if number.isdigit() and previous.text in ("a", "an", "number"):
        return False
    if number.isdigit() and following.tag is Tag.NUMBER and following.text not in ("dozen", "hundred"):
        return False
    precedes_plural = number != "1" and (is_plural(following.text) or is_adjective(following.text))
    if number.isdigit() and previous.tag is Tag.CONTENT:
        # After a noun, only one digit next to a plural is a count: "2 dogs 1 cat".
        if len(number) > 1 or not (precedes_plural or is_plural(previous.text)):
            return False
    elif number.isdigit() and len(number) > 2 and not (precedes_plural or is_animate(following.text)):
        return False
    return following.tag in (Tag.CONTENT, Tag.NUMBER) or following.text == "other"


def _can_end_name(text: str) -> bool:
    return not is_adjective(text) or text in lexicon.ALSO_NOUNS - lexicon.COLORS


def _is_verb(token: Token, preceding: list[Token], following: Token, follows_noun: bool) -> bool:
    text = token.text
    previous = preceding[-1] if preceding else BOUNDARY
    if " " in text or previous.tag in (Tag.DETERMINER, Tag.NUMBER, Tag.POSSESSIVE):
        return False
    if following.text == "by" and text in lexicon.ACTIVE_FORMS:
        return True
    if token.negated and text in lexicon.VERBS - lexicon.MOSTLY_NOUNS - lexicon.QUALITIES:
        return True
    if is_present_participle(text):
        return _is_verbal_participle(text, preceding, following, follows_noun)
    if is_past_form(text):
        # "A car parked outside" and "a boy kicked balls", but "a parked car" and "snow covered hills".
        if text in taxonomy.STYLES:
            return False
        if following.tag is not Tag.CONTENT or is_present_participle(following.text):
            return True
        has_agent = previous.tag is Tag.RELATIVE or (follows_noun and is_animate(previous.text))
        return has_agent and text not in lexicon.COMPOUND_PARTICIPLES
    return _is_finite_verb(text, preceding, following, follows_noun)


def _is_verbal_participle(text: str, preceding: list[Token], following: Token, follows_noun: bool) -> bool:
    before_previous, previous = [BOUNDARY, BOUNDARY, *preceding][-2:]
    # "A man in white playing tennis".
    follows_noun |= (
        previous.text in lexicon.COLORS and before_previous.text == "in" and text in lexicon.PERSON_ACTIVITIES
    )
    lemma = lemmatize_verb(text)
    has_object = following.tag in (*_NOUN_PHRASE_OPENERS, Tag.CONTENT)
    follows_agent = previous.tag is Tag.CONTENT and is_animate(previous.text)
    if text in lexicon.NOUNS_IN_ING:
        # "A man painting a fence", but "a brick building".
        if lemma in (None, text):
            return False
        return (
            previous.tag is Tag.COPULA
            or (following.tag is Tag.DETERMINER and not following.negated)
            or (follows_agent and (has_object or is_person(previous.text)))
            or (previous.tag is Tag.END and text == "opening" and has_object)
        )
    if following.tag is not Tag.CONTENT or follows_noun:
        return True
    if previous.tag in (Tag.COPULA, Tag.RELATIVE, Tag.PRONOUN, Tag.SUBORDINATOR, Tag.POSITION):
        return True
    # "A cat and sleeping dog", but "wearing a hat and holding flowers".
    if previous.tag in (Tag.AND, Tag.OR, Tag.COMMA) or lemmatize_verb(previous.text) in lexicon.INTRANSITIVE:
        has_agent = any(token.tag is Tag.VERB or is_animate(token.text) for token in preceding)
        return has_agent and lemma not in lexicon.INTRANSITIVE
    if previous.tag is Tag.END and text in lexicon.PERSON_ACTIVITIES and lemma not in lexicon.INTRANSITIVE:
        # "Playing guitar", but "playing children".
        return lemma in lexicon.TRANSITIVE or not is_animate(following.text)
    return lemma in lexicon.TRANSITIVE and text != "surrounding"


def _is_finite_verb(text: str, preceding: list[Token], following: Token, follows_noun: bool) -> bool:
    previous = preceding[-1] if preceding else BOUNDARY
    lemma = lemmatize_verb(text)
    is_third_person = is_plural(text)
    has_determiner = following.tag in _NOUN_PHRASE_OPENERS and not following.negated
    if previous.tag is Tag.RELATIVE or previous.text in lexicon.SUBJECT_PRONOUNS or previous.text == "it":
        return lemma is not None or has_determiner
    if lemma is None:
        if previous.text == "to":
            return has_determiner and not taxonomy.is_known_object(text)
        if (
            not follows_noun
            or is_adjective(text)
            or taxonomy.is_known_object(text)
            or taxonomy.is_abstract(text)
        ):
            return False
        if is_third_person:
            return has_determiner and following.tag is Tag.DETERMINER
        # "Two goats browse on a hill".
        has_plural_agent = is_plural(previous.text) and is_animate(previous.text)
        return has_plural_agent and following.tag in (Tag.PREPOSITION, Tag.DETERMINER)
    is_unambiguous = lemma not in lexicon.MOSTLY_NOUNS
    if previous.text == "to":
        is_catenative = len(preceding) > 1 and lemmatize_verb(preceding[-2].text) in lexicon.CATENATIVE_VERBS
        return not is_third_person and (has_determiner or is_unambiguous or is_catenative)
    if previous.tag in (Tag.AND, Tag.OR, Tag.COMMA):
        return has_determiner or (is_unambiguous and any(token.tag is Tag.VERB for token in preceding))
    if previous.tag is Tag.POSITION:
        return is_third_person
    if previous.tag is not Tag.CONTENT or following.tag is Tag.COPULA:
        return previous.text.endswith(" to") and previous.tag is Tag.VERB
    if has_determiner:
        return follows_noun or is_third_person
    if not follows_noun:
        # "A woman in red holds flowers", but "a red watch".
        return (
            is_third_person
            and is_unambiguous
            and previous.text in lexicon.COLORS
            and lemma in lexicon.TRANSITIVE
        )
    if is_present_participle(following.text) and not is_unambiguous:
        return lemma in lexicon.INTRANSITIVE and is_animate(previous.text)
    if is_third_person:
        # A plural is rarely the first word of a compound, so "dog faces camera" has a verb.
        precedes_noun = following.tag is Tag.CONTENT and not is_past_form(following.text)
        return precedes_noun or is_unambiguous or _is_plausible_subject(previous.text, lemma, following)
    # "Kids play", "a man and a woman walk", but "a dog park".
    if is_plural(previous.text):
        return not taxonomy.is_scene_word(text) or following.tag is Tag.PREPOSITION
    is_likely = is_unambiguous or (lemma in ("rest", "stand") and following.tag is Tag.PREPOSITION)
    return is_animate(previous.text) and is_likely and text not in lexicon.QUALITIES


def _is_plausible_subject(noun: str, lemma: str, following: Token) -> bool:
    """Distinguish "a man stands by a door" from "street lights by a door"."""
    if is_animate(noun):
        return following.tag is Tag.PREPOSITION or lemma in lexicon.INTRANSITIVE
    return following.tag is Tag.PREPOSITION and lemma in ("stand", "rest", "land", "fall", "crash", "pass")
