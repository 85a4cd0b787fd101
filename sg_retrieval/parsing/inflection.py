"""English words without sentence context: inflection, numerals, adjectives and compounds."""

import re

from sg_retrieval.parsing import lexicon

# The tagger rewrites "non-red" as "not red", and "helmetless" as "without helmet".
NEGATED_PREFIX = "not "
PRIVATIVE_PREFIX = "without "


def singularize(name: str) -> str:
    """Return `name` with a singular last word: "wine glasses" gives "wine glass", but "jeans" stays."""
    if name in lexicon.ALWAYS_PLURAL:
        return name
    first_words, space, word = name.rpartition(" ")
    if word == "glasses" and first_words not in ("", "sun", "eye", "safety"):
        return f"{first_words} glass"
    return first_words + space + _singularize_word(word)


def _singularize_word(word: str) -> str:
    if word in lexicon.IRREGULAR_PLURALS:
        return lexicon.IRREGULAR_PLURALS[word]
    if word.endswith("men") and word not in lexicon.SINGULARS_IN_MEN:
        return f"{word[:-3]}man"
    if (
        word in lexicon.ALWAYS_PLURAL
        or word in lexicon.SINGULARS_IN_S
        or not re.search(r"[a-z][a-rtv-z]s$", word)
    ):
        return word
    if word.endswith("ies") and word[:-1] not in lexicon.SINGULARS_IN_IE:
        return f"{word[:-3]}y"
    return word[:-2] if word.endswith(("sses", "shes", "ches", "xes")) else word[:-1]


def is_plural(name: str) -> bool:
    return singularize(name) != name


def lemmatize_verb(word: str) -> str | None:
    """Return the lemma of `word` in `lexicon.VERBS`, or None."""
    if word in lexicon.IRREGULAR_FORMS:
        return lexicon.IRREGULAR_FORMS[word]
    candidates = [word]
    if inflected := re.fullmatch(r"(.{2,}?)(ing|ed|es|s)", word):
        stem, ending = inflected.groups()
        candidates += [stem] if ending == "s" else [f"{stem}e", stem, re.sub(r"(.)\1$", r"\1", stem)]
        candidates.append(re.sub(r"i$", "y", stem))
    return next((candidate for candidate in candidates if candidate in lexicon.VERBS), None)


def is_present_participle(word: str) -> bool:
    return len(word) > 4 and word.endswith("ing")


def is_past_form(word: str) -> bool:
    if word in lexicon.IRREGULAR_FORMS:
        return word != "has" and not is_present_participle(word)
    return (
        len(word) > 3 and word.endswith("ed") and word not in lexicon.NOUNS_IN_ED and not word.endswith("eed")
    )


def is_adjective(word: str) -> bool:
    """Return whether `word` is an attribute when it precedes a noun."""
    if word in lexicon.ADJECTIVES or word.startswith((NEGATED_PREFIX, PRIVATIVE_PREFIX)):
        return True
    if " " in word or word in lexicon.NOUNS_IN_ING or word in lexicon.NOUNS_WITH_ADJECTIVE_ENDINGS:
        return False
    last_part = word.rpartition("-")[2]
    return (
        last_part in lexicon.COLORS
        or last_part in lexicon.QUALITIES
        or is_past_form(last_part)
        or is_present_participle(last_part)
        or (word.endswith(lexicon.ADJECTIVE_ENDINGS) and len(word) > 4 and not word.endswith("fish"))
    )


def is_pure_adjective(word: str) -> bool:
    """Return whether `word` is an adjective that is not also a noun."""
    return is_adjective(word) and word not in lexicon.ALSO_NOUNS


def is_number(word: str) -> bool:
    return word in lexicon.NUMBERS or re.fullmatch(r"[0-9]+", word) is not None


def parse_number(words: list[str]) -> int:
    """Return the value of number words: "twenty two" is a sum, and "two dozen" a product."""
    total, *values = (lexicon.NUMBERS.get(word) or int(word) for word in words)
    for value in values:
        total = total + value if total >= 20 and value < min(total, 100) else total * value
    return total


def split_name(words: list[str]) -> tuple[list[str], str]:
    """Return the modifiers and the name, which is the last noun with the nouns before it: "tennis racket"."""
    name_end = len(words)
    # "A dog asleep".
    while name_end and _is_postmodifier(words[name_end - 1]):
        name_end -= 1
    if all(map(is_pure_adjective, words[:name_end])):
        name_end = len(words)
    name_start = max(
        (
            index + 1
            for index, word in enumerate(words[: name_end - 1])
            if is_adjective(word)
            or (word in lexicon.MEASURES and index and is_number(words[index - 1].partition("-")[0]))
        ),
        default=0,
    )
    return words[:name_start] + words[name_end:], " ".join(words[name_start:name_end])


def _is_postmodifier(word: str) -> bool:
    return is_pure_adjective(word) and (word in lexicon.ADJECTIVES or " " in word)


def group_attributes(words: list[str]) -> tuple[str, ...]:
    """Return one attribute per word, except for pairs such as "light blue", "snow covered", "two story"."""
    attributes: list[str] = []
    for previous, word in zip(["", *words], words, strict=False):
        is_shade = previous in lexicon.SHADES and word in lexicon.COLORS
        is_measure = is_number(previous.partition("-")[0]) and word in lexicon.MEASURES
        if is_shade or is_measure or (previous and word in lexicon.COMPOUND_PARTICIPLES):
            attributes[-1] += f" {word}"
        else:
            attributes.append(word)
    return tuple(attributes)
