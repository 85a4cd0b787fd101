"""Splits text into tokens with character offsets. A multiword expression is one token."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto

from sg_retrieval.parsing import lexicon, taxonomy
from sg_retrieval.parsing.inflection import is_plural, is_present_participle, parse_number, singularize


class Tag(Enum):
    CONTENT = auto()  # A noun or an adjective.
    DETERMINER = auto()
    NUMBER = auto()
    VERB = auto()
    PREPOSITION = auto()
    POSITION = auto()
    COPULA = auto()
    RELATIVE = auto()
    PRONOUN = auto()
    POSSESSIVE = auto()
    AND = auto()
    OR = auto()
    COMMA = auto()
    SUBORDINATOR = auto()
    END = auto()
    UNUSED = auto()  # Only the caption has it.
    FILLER = auto()


type CountRange = tuple[int, int | None]


@dataclass(frozen=True, slots=True)
class Token:
    """`text` is normalized, and `start` and `end` are offsets into the input. `tag` is None until known."""

    text: str
    start: int = 0
    end: int = 0
    tag: Tag | None = None
    capitalized: bool = False
    negated: bool = False
    count_range: CountRange | None = None


BOUNDARY = Token("", tag=Tag.END)

_NUMBER_WORD = rf"(?:{'|'.join(lexicon.NUMBERS)})\b"
_NUMBER = rf"(?:[0-9]{{1,3}}\b|{_NUMBER_WORD}(?:[ -]{_NUMBER_WORD}){{0,3}})"
_PICTURE = rf"(?:{'|'.join(lexicon.PICTURES)}|frame|scene)\b"
# Text on a sign, or a topic of speech, which names no visible object.
_LITERAL = r"""
    (?:(?:that|which)\ (?:says?|reads?)|says|saying|(?:talk|speak|think|dream)\w*\ about)
    \ (?:"[^"]*"|'[^']*'|.+?(?=[,.;]|\ (?:on|in|at|near|next|beside|behind|above|under|while)\b|$))
    | (?:reading|reads|labell?ed|marked|titled|(?:with\ )?(?:the\ )?(?:words?|text))\ "[^"]*"
"""
_COUNT = rf"""
    (?:exactly|precisely|only|just|at\ least|at\ most|(?:not?\ )?(?:more|fewer|less)\ than
        |(?:^|(?<=with\ ))(?:over|up\ to))\ (?:a\ )?{_NUMBER}
    | between\ {_NUMBER}\ and\ {_NUMBER}
    | {_NUMBER}(?:\ or\ (?:more|fewer|less)\b|\+|\ (?:or|to)\ {_NUMBER})
    | {_NUMBER}\ ?-\ ?[0-9]{{1,3}}\b(?![ -]years?\b|-)
    | (?:a|one)\ single\b
"""
_POSTFIX_COUNT = rf"{_NUMBER}(?=(?:\ \w+){{1,2}}\ (?:only|exactly)(?:[,.]|$))"
_POSITION = rf"""
    (?:(?:on|in|at|to|towards?|near)\ (?:the\ )?(?:(?:far|very)\ )?
        |(?=(?:top|bottom|upper|lower)[ -][lr])|(?=\w+\ (?:side|half)\ of\ the\ {_PICTURE}))
    (?:(?:(?:top|upper|bottom|lower)[ -])?(?:left|right)(?:[ -]hand)?|(?<!on\ )top|bottom|upper|lower
        |middle|center|centre|(?:fore|back)\ ?ground|distance|(?<=in\ the\ )(?:front|back)|(?<=in\ )front)\b
    (?:\ (?:side|corner|half|edge|part|third)\b)?(?P<frame>\ of\ (?:the\ |this\ )?{_PICTURE})?
"""
_TOKEN = re.compile(
    rf"""
    (?P<literal>{_LITERAL}) | (?P<count>{_COUNT}|{_POSTFIX_COUNT}) | (?P<position>{_POSITION})
    | (?:to|on)\ (?P<owner>its|his|her|their)\ (?P<side>left|right)(?:\ side)?(?=[,.]|$|\ and\b)
    | (?:a\ no\ \w+|no\ (?:\w+ing|entry|exit|vacancy|u-turn))\ (?:sign|zone)s?\b
    | w/o\b | and/or | \b\w{{1,2}}[/&]\w{{1,2}}\b(?<!w/..)(?<!w/a) | w/ | 's\b | \d+(?:[.,:/]\d+)+
    | \w+(?:[-']\w+)*'? | \S
    """,
    re.VERBOSE | re.IGNORECASE,
)
_MAX_TOKEN_LENGTH = 80
_WORD = re.compile(r"\S+")
_POSITION_WORDS = {
    "left": "left", "right": "right", "top": "top", "upper": "top", "bottom": "bottom", "lower": "bottom",
    "middle": "center", "center": "center", "centre": "center", "foreground": "foreground",
    "fore": "foreground", "front": "foreground", "background": "background", "back": "background",
    "distance": "background",
}  # fmt: skip
_SEPARATORS = frozenset("()[]{}-\N{EN DASH}\N{EM DASH}")
_NEGATIVE_CONTRACTION = re.compile(r"(is|are|was|were|has|have|does|do|did|ca|could|wo)n'?t|(can)not")
_POSSESSIVES_WITHOUT_APOSTROPHE = lexicon.split_entries(
    "mans womans childs mens womens childrens babys ladys"
)
_REGION_MODIFIERS = lexicon.split_entries(
    "the a an one each either both other opposite far near very back front"
)

_MULTIWORD_EXPRESSIONS = frozenset().union(
    *(lexicon.NEGATIVE_DETERMINERS, lexicon.NEGATIVE_PRONOUNS, lexicon.NEGATIVE_PREPOSITIONS),
    *(lexicon.EXCLUSIONS, lexicon.FILLERS, lexicon.DEFINITE, lexicon.OTHER, lexicon.VAGUE_AMOUNTS),
    *(lexicon.PAIRS, lexicon.MEASURES, lexicon.CONJUNCTIONS, lexicon.RECIPROCALS, lexicon.PREPOSITIONS),
    *(lexicon.ADVERBS, lexicon.COMPOUNDS, lexicon.QUALITIES, lexicon.IDIOMS, lexicon.ACTIVITIES),
    *(taxonomy.TOPONYMS, {"one of them", "one of which", "one of whom"}),
)
_MAX_EXPRESSION_LENGTH = max(expression.count(" ") for expression in _MULTIWORD_EXPRESSIONS) + 1
_FUNCTION_WORDS = _MULTIWORD_EXPRESSIONS.union(
    *(lexicon.COPULAS, lexicon.INDEFINITE, lexicon.SUBORDINATORS, lexicon.NUMBERS, lexicon.RELATIVES),
    *(lexicon.DISJUNCTIONS, lexicon.NEGATIVE_ADVERBS, {"has", "have"}),
)


def tokenize_text(text: str) -> list[Token]:
    """Return the tokens of `text`, which has single spaces and ASCII quotation marks."""
    tokens: list[Token] = []
    for match in _TOKEN.finditer(text):
        token = Token(match[0].lower().strip(), *match.span(), capitalized=match[0].istitle())
        if match["literal"] or len(token.text) > _MAX_TOKEN_LENGTH:
            tokens.append(replace(token, tag=Tag.UNUSED))
        elif match["count"]:
            tokens.append(replace(token, tag=Tag.NUMBER, count_range=_parse_count_range(token.text)))
        elif match["position"] and (match["frame"] or _ends_position(text[token.end :].lower())):
            regions = (_POSITION_WORDS.get(word) for word in re.findall(r"\w+", token.text))
            tokens.append(replace(token, text=" ".join(filter(None, regions)), tag=Tag.POSITION))
        elif match["side"]:
            pronoun = {"its": "it", "his": "him", "her": "her"}.get(match["owner"].lower(), "them")
            tokens += [replace(token, text=f"{match['side'].lower()} of"), replace(token, text=pronoun)]
        elif match["position"]:
            tokens += [Token(word[0].lower(), *word.span()) for word in _WORD.finditer(text, *match.span())]
        else:
            tokens += _split_clitics(token, tokens[-1] if tokens else BOUNDARY)
    return _restore_possessives(_join_expressions(tokens))


def _parse_count_range(text: str) -> CountRange:
    text = text.replace("one single", "single")
    values = [parse_number(re.split("[ -]", number)) for number in re.findall(rf"\b{_NUMBER}", text)]
    if len(values) != 1:
        return min(values, default=1), max(values, default=1)
    (value,) = values
    if re.search(r"at most|not? more|up to|or (?:fewer|less)", text):
        return 0, value
    if re.search(r"at least|not? (?:fewer|less)|or more|\+", text):
        return value, None
    if re.match(r"more|over", text):
        return value + 1, None
    return (0, max(value - 1, 0)) if re.match(r"fewer|less", text) else (value, value)


def _ends_position(remainder: str) -> bool:
    """Return False if `remainder` continues the phrase: "on the left shelf", "on the left of a bed"."""
    following = re.match(r"-| (\w*)", remainder)
    if not following:
        return True
    word = following[1]
    if word is None or word == "of":
        return False
    is_verb = is_present_participle(word) or (word.endswith("s") and word[:-1] in lexicon.TRANSITIVE)
    return not word.isalpha() or is_verb or word in _FUNCTION_WORDS or taxonomy.is_animate(word)


def _split_clitics(token: Token, previous: Token) -> list[Token]:
    text = token.text
    if text in ('"', "'", "`"):
        return []
    if text in _SEPARATORS:
        return [replace(token, text=",")]
    if text.startswith("a no "):
        return [replace(token, text=text[2:])]
    if contraction := _NEGATIVE_CONTRACTION.fullmatch(text):
        verb = contraction[1] or ""
        if verb not in (*lexicon.COPULAS, "has", "have"):
            return [replace(token, text="not")]
        return _split_token(token, verb, "not")
    if text.endswith("s'"):
        return _split_token(token, text[:-1], lexicon.POSSESSIVE)
    if text.endswith("'"):
        return _split_clitics(replace(token, text=text[:-1]), previous)
    if text == "it's" and previous.text in lexicon.PREPOSITIONS:
        return [replace(token, text="its")]
    if text.endswith(("'s", "'re")) and text not in lexicon.FILLERS and (stem := text.rpartition("'")[0]):
        is_copula = stem in lexicon.PRONOUNS or stem in lexicon.RELATIVES
        return _split_token(token, stem, "is" if is_copula else lexicon.POSSESSIVE)
    if text in _POSSESSIVES_WITHOUT_APOSTROPHE:
        return _split_token(token, text[:-1], lexicon.POSSESSIVE)
    if re.fullmatch(rf"{_NUMBER_WORD}-{_NUMBER_WORD}", text):
        return _split_token(token, *text.split("-"))
    return [replace(token, text="with") if text == "w/" else token]


def _split_token(token: Token, first: str, second: str) -> list[Token]:
    offset = token.start + len(first)
    return [Token(first, token.start, offset), Token(second, offset, token.end)]


def _join_expressions(tokens: list[Token]) -> list[Token]:
    joined = []
    index = 0
    while index < len(tokens):
        length, text, tag = _match_expression(tokens[index : index + _MAX_EXPRESSION_LENGTH + 1])
        joined.append(replace(tokens[index], text=text, end=tokens[index + length - 1].end, tag=tag))
        index += length
    return joined


def _match_expression(tokens: list[Token]) -> tuple[int, str, Tag | None]:
    """Return the token count, text and tag of the longest expression at the start of `tokens`."""
    words = [token.text if token.tag is None else "" for token in tokens]
    for length in range(len(words), 1, -1):
        text = " ".join(words[:length])
        if text in lexicon.ADVERBS and words[0] in lexicon.PREPOSITIONS:
            # "On top" is an adverb, but not in "on top shelf".
            following = "".join(words[length : length + 1])
            if (
                following.isalpha()
                and not is_present_participle(following)
                and following not in _FUNCTION_WORDS
            ):
                continue
        if text in _MULTIWORD_EXPRESSIONS or singularize(text) in lexicon.COMPOUNDS:
            return length, "one" if text.startswith("one of") else text, None
        if (
            length > 2
            and words[0] in ("on", "in", "at", "by", "from", "near", "along", "over", "to", "off")
            and words[length - 1] == "of"
            and (region := singularize(words[length - 2])) in lexicon.REGIONS
            and _REGION_MODIFIERS.issuperset(words[1 : length - 2])
        ):
            return length, f"{words[0]} the {region} of", Tag.PREPOSITION
        if (
            words[length - 1] in ("than", "then")
            and words[0].isalpha()
            and words[0] not in _FUNCTION_WORDS - lexicon.QUALITIES
        ):
            is_comparative = length == 2 and (words[1] == "than" or words[0][:-2] in lexicon.QUALITIES)
            if is_comparative or (length == 3 and words[0] in ("more", "less")):
                return length, " ".join((*words[: length - 1], "than")), Tag.PREPOSITION
    return 1, tokens[0].text, tokens[0].tag


def _restore_possessives(tokens: list[Token]) -> list[Token]:
    """Read "the dogs tail" as "the dog's tail"."""
    restored = []
    for token, following in zip(tokens, [*tokens[1:], BOUNDARY], strict=False):
        if (
            token.tag is None
            and token.text.endswith("s")
            and is_plural(token.text)
            and taxonomy.is_animate(token.text)
            and taxonomy.is_worn_or_body_part(following.text)
            and following.text not in lexicon.VERBS
        ):
            restored += _split_token(token, singularize(token.text), lexicon.POSSESSIVE)
        else:
            restored.append(token)
    return restored
