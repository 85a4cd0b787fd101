"""Rewrites the phrases around "or", so that each alternative is a complete phrase."""

from dataclasses import replace

from sg_retrieval.core.graph import POSITIONS
from sg_retrieval.parsing import lexicon
from sg_retrieval.parsing.phrases import NounPhrase, Phrase, Predicate, get_tag
from sg_retrieval.parsing.tokenization import Tag, Token


def rewrite_disjunctions(phrases: list[Phrase]) -> list[Phrase]:
    # "With or without" and "or more" are not alternatives, so they must not turn numbers into ranges.
    phrases = _remove_idioms(phrases)
    return _distribute_disjunctions(phrases) if Tag.OR in map(get_tag, phrases) else phrases


def _remove_idioms(phrases: list[Phrase]) -> list[Phrase]:
    """Rewrite "one dog or more" and "a dog or two" as counts, and remove "with or without a hat"."""
    rewritten: list[Phrase] = []
    for phrase in reversed(phrases):
        rewritten.insert(0, phrase)
        match rewritten:
            case [NounPhrase() as counted, Token(tag=Tag.OR), NounPhrase(text=text, determiner=""), *rest]:
                count = counted.count or 1
                ranges = {"more": (count, None), "fewer": (0, count), "less": (0, count)}
                if (number := lexicon.NUMBERS.get(text, 0)) > count:
                    ranges[text] = (count, number)
                if count_range := ranges.get(text):
                    rewritten = [replace(counted, count=None, count_range=count_range), *rest]
            case [
                Predicate(text="with", negated=False),
                Token(tag=Tag.OR),
                Predicate(text="with", negated=True),
                NounPhrase(),
                *rest,
            ]:
                while len(rest) > 1 and get_tag(rest[0]) is Tag.OR and isinstance(rest[1], NounPhrase):
                    rest = rest[2:]
                rewritten = rest
    return rewritten


def _distribute_disjunctions(phrases: list[Phrase]) -> list[Phrase]:
    """Rewrite "a, b or c" as "a or b or c", and "on or under a table" as "on a table or under the table"."""
    rewritten: list[Phrase] = []
    for phrase in reversed(phrases):
        match phrase, rewritten[:2]:
            case Token(tag=Tag.POSITION, text="left" | "right") as side, [
                Token(tag=Tag.OR),
                Predicate(text="left of" | "right of"),
            ]:
                # "To the left or right of a dog".
                phrase = Predicate(
                    (), (f"{side.text} of",), start=side.start, end=side.end, negated=side.negated
                )
        match phrase, rewritten[:3]:
            case Token(tag=Tag.COMMA), [Token(tag=Tag.OR), *_]:
                continue
            case Token(tag=Tag.COMMA) as comma, [NounPhrase(negated=False), Token(tag=Tag.OR), NounPhrase()]:
                phrase = replace(comma, tag=Tag.OR)
            case NounPhrase(count=int(count)) as counted, _:
                # An alternative is a single node.
                phrase = replace(counted, count=None, count_range=(count, None))
            case Token(tag=Tag.POSITION) as position, [Token(tag=Tag.OR), NounPhrase() as region, *_] if (
                region.text in POSITIONS
            ):
                # "On the left or right", "at the top left or right".
                regions = (*position.text.split()[:-1], region.text)
                text = " ".join(regions) if region.text in ("left", "right") else region.text
                rewritten[1] = replace(position, text=text, start=region.start, end=region.end)
            case Predicate() as first, [Token(tag=Tag.OR), Predicate() as second, NounPhrase() as target]:
                phrase = first if first.prepositions else replace(first, prepositions=second.prepositions)
                rewritten[1] = second if second.verbs else replace(second, verbs=first.verbs)
                rewritten[2] = replace(target, determiner="the")
                rewritten.insert(0, target)
        rewritten.insert(0, phrase)
    return rewritten
