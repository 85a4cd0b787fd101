"""Groups tagged tokens into noun phrases, adjective phrases and predicates."""

from dataclasses import dataclass, replace

from sg_retrieval.parsing import lexicon, taxonomy
from sg_retrieval.parsing.inflection import (
    NEGATED_PREFIX,
    group_attributes,
    is_adjective,
    is_number,
    is_plural,
    is_present_participle,
    is_pure_adjective,
    lemmatize_verb,
    parse_number,
    singularize,
    split_name,
)
from sg_retrieval.parsing.tokenization import BOUNDARY, CountRange, Tag, Token

MAX_NAME_LENGTH = 100
_MAX_PREPOSITIONS = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class _Span:
    start: int = 0
    end: int = 0
    negated: bool = False


@dataclass(frozen=True, slots=True)
class NounPhrase(_Span):
    """`name` is singular, or empty for an anaphor: "another", "a blue one"."""

    name: str
    attributes: tuple[str, ...] = ()
    determiner: str = ""
    plural: bool = False
    count: int | None = None
    """A bare number, which gives repeated objects."""
    count_range: CountRange | None = None
    has_box: bool = True
    """False for a time, place, event, style or concept."""
    text: str = ""


@dataclass(frozen=True, slots=True)
class AdjectivePhrase(_Span):
    """Predicative attributes: "the car is small and red"."""

    attributes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Predicate(_Span):
    """Verbs followed by prepositions. One of the two may be empty."""

    verbs: tuple[str, ...]
    prepositions: tuple[str, ...]

    @property
    def text(self) -> str:
        return " ".join((*self.verbs, *self.prepositions))

    @property
    def last_word(self) -> str:
        return (self.verbs + self.prepositions)[-1]

    @property
    def lemma(self) -> str | None:
        """The lemma of the main verb, if the lexicon has it."""
        return lemmatize_verb(self.verbs[-1].partition(" ")[0]) if self.verbs else None

    @property
    def requires_object(self) -> bool:
        return bool(self.prepositions) or self.lemma not in lexicon.INTRANSITIVE


type Phrase = NounPhrase | AdjectivePhrase | Predicate | Token


def parse_phrases(tokens: list[Token]) -> tuple[list[Phrase], list[Token]]:
    """Return the phrases in order, and the tokens that only the caption uses."""
    parser = _PhraseParser(tokens)
    return parser.parse_phrases(), parser.unused


def get_tag(phrase: Phrase) -> Tag | None:
    return phrase.tag if isinstance(phrase, Token) else None


class _PhraseParser:
    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.index = 0
        self.phrases: list[Phrase] = []
        self.unused: list[Token] = []

    def parse_phrases(self) -> list[Phrase]:
        while self.index < len(self.tokens):
            if self._peek_token().tag in (Tag.DETERMINER, Tag.NUMBER, Tag.CONTENT):
                self._parse_noun_phrase()
            elif self._peek_token().tag in (Tag.VERB, Tag.PREPOSITION):
                self._parse_predicate()
            else:
                self.phrases.append(self._take_token())
        return self.phrases

    def _peek_token(self, offset: int = 0) -> Token:
        index = self.index + offset
        return self.tokens[index] if 0 <= index < len(self.tokens) else BOUNDARY

    def _take_token(self) -> Token:
        self.index += 1
        return self._peek_token(-1)

    def _take_run(self, first_index: int, *tags: Tag) -> list[Token]:
        """Take tokens with `tags`. A negation ends the phrase that starts at `first_index`."""
        run = []
        while self._peek_token().tag in tags and not (
            self._peek_token().negated and self.index > first_index
        ):
            run.append(self._take_token())
        return run

    def _parse_predicate(self) -> None:
        first, first_index = self._peek_token(), self.index
        if first.text == "to" and self._peek_token(1).tag is Tag.VERB:
            self.index += 1
        verbs = [self._take_token().text] if self._peek_token().tag is Tag.VERB else []
        if verbs and self._peek_token().text == "to" and self._peek_token(1).tag is Tag.VERB:
            verbs += [self._take_token().text, self._take_token().text]
        elif verbs and verbs[0].endswith(" to") and self._peek_token().tag is Tag.VERB:
            verbs.append(self._take_token().text)
        run = self._take_run(first_index, Tag.PREPOSITION)[-_MAX_PREPOSITIONS:]
        prepositions = tuple(lexicon.SIDES.get(token.text, token.text) for token in run)
        end = self._peek_token(-1).end
        self.phrases.append(
            Predicate(tuple(verbs), prepositions, start=first.start, end=end, negated=first.negated)
        )

    def _parse_noun_phrase(self) -> None:
        first, previous, first_index = self._peek_token(), self._peek_token(-1), self.index
        follows_copula = previous.tag is Tag.COPULA
        follows_posture = previous.tag is Tag.VERB and lemmatize_verb(previous.text) in lexicon.INTRANSITIVE
        follows_adjective = previous.tag in (Tag.OR, Tag.AND) and isinstance(
            self.phrases[-2] if len(self.phrases) > 1 else None, AdjectivePhrase | Predicate
        )
        openers = self._take_run(first_index, Tag.DETERMINER, Tag.NUMBER)
        content = self._take_content(first_index, follows_copula and not openers)
        words = [token.text for token in content]
        can_be_predicative = follows_posture or follows_adjective or previous.tag in (Tag.COMMA, Tag.POSITION)
        is_predicative = (
            (follows_copula and not first.negated)
            or (
                can_be_predicative
                and all(is_pure_adjective(word) or word in lexicon.COLORS for word in words)
            )
            or all(word.startswith(NEGATED_PREFIX) for word in words)
        )
        if is_predicative and not openers and (words != ["orange"] or previous.tag is not Tag.COMMA):
            self.phrases.append(
                AdjectivePhrase(group_attributes(words), start=first.start, end=content[-1].end)
            )
            return
        if not content and not any(token.text in lexicon.OTHER for token in openers):
            self.unused += openers
            return
        modifiers: list[Token] = []
        if (
            self._peek_token().text.endswith(" of")
            and self._peek_token().tag is Tag.DETERMINER
            and all(map(is_adjective, words))
        ):
            # "Large" describes the scissors of "a large pair of scissors", but not "a large group of people".
            (modifiers if self._peek_token().text in lexicon.PAIRS else self.unused).extend(content)
            openers += self._take_run(first_index, Tag.DETERMINER, Tag.NUMBER)
            content = self._take_content(first_index, False)
        while self._is_partitive(content):
            # The count applies to the pieces, so it is dropped with them.
            self.unused += [token for token in openers if token.tag is Tag.NUMBER]
            modifiers += [token for token in content[:-1] if token.text in lexicon.COLORS]
            self.index += 1
            openers = self._take_run(first_index, Tag.DETERMINER, Tag.NUMBER)
            content = self._take_content(first_index, False)
        # "Kids snow" is a list of keywords, and not a compound.
        if (
            len(content) > 1
            and taxonomy.is_animate(content[-2].text)
            and taxonomy.is_scene_word(content[-1].text)
        ):
            self.index -= 1
            content.pop()
        phrase = self._build_noun_phrase(openers, modifiers + content, previous)
        phrase = replace(phrase, start=first.start, end=self._peek_token(-1).end, negated=first.negated)
        self._complete_ellipsis(phrase)
        self.phrases.append(phrase)

    def _is_partitive(self, content: list[Token]) -> bool:
        return (
            bool(content)
            and singularize(content[-1].text) in lexicon.PARTITIVES
            and self._peek_token().text == "of"
            and self._peek_token(1).tag in (Tag.DETERMINER, Tag.NUMBER, Tag.CONTENT)
            and not self._peek_token(1).negated
        )

    def _take_content(self, first_index: int, is_predicative: bool) -> list[Token]:
        """Take a run of nouns and adjectives, which continues through "and" and commas between adjectives."""
        content = self._take_run(first_index, Tag.CONTENT)
        while content and all(is_adjective(token.text) or token.text in lexicon.SHADES for token in content):
            gap = 0
            while self._peek_token(gap).tag in (Tag.AND, Tag.COMMA):
                gap += 1
            following = self._peek_token(gap)
            if not gap or following.tag is not Tag.CONTENT or following.negated:
                break
            ends_sentence = self._peek_token(gap + 1).tag is Tag.END
            if not is_adjective(following.text) and not (is_predicative and ends_sentence):
                break
            self.index += gap
            content += self._take_run(first_index, Tag.CONTENT)
        return content

    def _build_noun_phrase(self, openers: list[Token], content: list[Token], previous: Token) -> NounPhrase:
        opener_words = [token.text for token in openers]
        text = " ".join(t.text for t in self.tokens[: self.index] if content and t.start >= content[0].start)
        words = self._remove_context_words(content, previous)
        if words[-1:] in (["one"], ["ones"]):
            modifiers, typed_name = words[:-1], ""
        elif (
            opener_words
            and opener_words[-1] in ("one", *lexicon.OTHER)
            and all(map(is_pure_adjective, words))
        ):
            # "Two cats, one black and the other white".
            modifiers, typed_name = words, ""
        else:
            modifiers, typed_name = split_name(words)
        if typed_name in lexicon.COLORS and previous.text in ("in", "wearing") and not openers:
            # "A woman in red".
            modifiers, typed_name = [*modifiers, typed_name], "clothing"

        numbers = [word for word in opener_words if is_number(word)]
        if lexicon.PAIRS.intersection(opener_words) and typed_name not in lexicon.ALWAYS_PLURAL:
            numbers.append("two")
        count = parse_number(numbers[:4]) if numbers else None
        count_range = next((token.count_range for token in openers if token.count_range), None)
        is_counted = (count or 1) > 1 or count_range is not None or self._peek_token().text == "of"
        name = "glass" if typed_name == "glasses" and is_counted else singularize(typed_name)
        has_box = not typed_name or self._has_box(typed_name, bool(openers), previous)
        plural = is_plural(typed_name)
        if name in taxonomy.PERSON_GROUPS:
            name, plural, count, count_range = "person", True, None, (2, None)
        for token in openers:
            if token.text in lexicon.VAGUE_AMOUNTS and count is None:
                # A detector often gives one box to a heap of inanimate objects.
                if taxonomy.is_animate(name) or token.text in ("several", "multiple"):
                    count_range = count_range or (2, None)
                else:
                    self.unused.append(token)
        determiner = next((word for word in opener_words if word in lexicon.OTHER), "".join(opener_words[:1]))
        # The mother in "a foal with its mother" is not a woman.
        has_box &= not (
            name in taxonomy.VISIBLE_NAMES
            and determiner in lexicon.DEFINITE - {"my", "our"}
            and self._follows_animal()
        )
        name = taxonomy.VISIBLE_NAMES.get(name, name)
        return NounPhrase(
            name, group_attributes(modifiers), determiner, plural, count, count_range, has_box, text
        )

    def _remove_context_words(self, content: list[Token], previous: Token) -> list[str]:
        """Return the words of `content` without those that describe the photo: "blurry dog 2019 photos"."""
        tokens = list(content)
        generic_heads = taxonomy.GENERIC_HEADS | (lexicon.PICTURES if previous.tag is Tag.END else set())
        if (
            len(tokens) > 2
            and tokens[-2].text in ("last", "next")
            and taxonomy.is_time_or_toponym(tokens[-1].text)
        ):
            self.unused.append(tokens.pop(-2))
        while len(tokens) > 1 and not is_adjective(tokens[-2].text):
            head = tokens[-1].text
            is_context = singularize(head) in generic_heads or taxonomy.is_time_or_toponym(head)
            has_visible_modifier = taxonomy.is_animate(tokens[-2].text) or taxonomy.is_scene_word(
                tokens[-2].text
            )
            if not (is_context or (taxonomy.is_abstract(head) and has_visible_modifier)):
                break
            self.unused.append(tokens.pop())
        has_scene_head = bool(tokens) and taxonomy.is_scene_word(tokens[-1].text)
        for token in tokens[:-1]:
            is_context = has_scene_head and taxonomy.is_time_or_toponym(token.text)
            if is_context or token.text in taxonomy.STYLES or taxonomy.is_year(token.text):
                tokens.remove(token)
                self.unused.append(token)
        return [token.text for token in tokens]

    def _has_box(self, typed_name: str, has_opener: bool, previous: Token) -> bool:
        name, following = singularize(typed_name), self._peek_token()
        is_first = not any(isinstance(phrase, NounPhrase) and phrase.has_box for phrase in self.phrases)
        predicate = self.phrases[-1] if self.phrases and isinstance(self.phrases[-1], Predicate) else None
        lemma = predicate.lemma if predicate else None
        if name.rpartition(" ")[2] in taxonomy.MEDIA and is_first and following.text == "of":
            return False
        if name in lexicon.PICTURES:
            # "A picture on a wall" is an object. "Old pictures" and "posing for a picture" have none.
            is_located = following.text in ("on", "above", "hanging", "next to", "beside", "behind", "over")
            if is_first:
                return is_located and name == typed_name
            return lemma != "take" and previous.text not in ("for", "in")
        if name == "camera" and (lemma in ("look", "smile", "stare", "face", "pose", "wave", "gaze")):
            return False
        if (name in taxonomy.BALL_GAMES and lemma == "play") or previous.text in (
            "during",
            "like",
            "about",
            "as",
        ):
            return False
        if not has_opener and self._is_proper_name(typed_name, previous):
            return False
        if name == "top":
            return lemma == "wear" or self._peek_token(-2).text in lexicon.COLORS
        is_modifier = is_pure_adjective(name) and not (has_opener and is_present_participle(name))
        return (
            (name in taxonomy.PERSON_GROUPS or not (is_modifier or taxonomy.is_abstract(typed_name)))
            and len(name) <= MAX_NAME_LENGTH
            and any(map(str.isalpha, name))
        )

    def _follows_animal(self) -> bool:
        names = [phrase.name for phrase in self.phrases if isinstance(phrase, NounPhrase)]
        return any(map(taxonomy.is_animate, names)) and not any(map(taxonomy.is_person, names))

    def _is_proper_name(self, name: str, previous: Token) -> bool:
        """Return True for "hiking in Patagonia", but False for "Dog on Skateboard"."""
        is_title = all(token.capitalized for token in self.tokens[1:] if token.tag in (Tag.CONTENT, Tag.VERB))
        return (
            self._peek_token(-1).capitalized
            and previous.tag in (Tag.PREPOSITION, Tag.AND)
            and not (is_title and self.tokens[0].capitalized and self.tokens[0].tag is Tag.CONTENT)
            and not taxonomy.is_known_object(name.rpartition(" ")[2])
        )

    def _complete_ellipsis(self, phrase: NounPhrase) -> None:
        """Copy the name of `phrase` to the earlier conjuncts: "a red and a blue car", "red or blue car"."""
        index = len(self.phrases) - 2
        while index >= 0 and phrase.attributes and get_tag(self.phrases[index + 1]) in (Tag.AND, Tag.OR):
            first = self.phrases[index]
            if not isinstance(first, NounPhrase):
                return
            is_conjunct = get_tag(self.phrases[index + 1]) is Tag.OR or first.determiner in ("a", "an")
            shares_class = first.name in lexicon.COLORS and phrase.attributes[0] in lexicon.COLORS
            if not is_conjunct or not (
                is_pure_adjective(first.name) or (shares_class and not phrase.determiner)
            ):
                return
            # "Red, green or blue car" has three alternatives.
            colors = [word for word in first.attributes if shares_class and word in lexicon.COLORS]
            shared = tuple(word for word in first.attributes if word not in colors)
            conjuncts: list[Phrase] = []
            for attribute in (*colors, first.name):
                conjunct = replace(
                    first, name=phrase.name, attributes=(*shared, attribute), has_box=phrase.has_box
                )
                conjuncts += [conjunct, self.phrases[index + 1]]
            self.phrases[index : index + 2] = conjuncts
            index -= 2
