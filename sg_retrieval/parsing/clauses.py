"""Converts phrases to a graph. A clause is a list: its subject, then the object of each predicate."""

from dataclasses import replace

from sg_retrieval.parsing import attachment, coordination, lexicon, taxonomy
from sg_retrieval.parsing.attachment import Constituent
from sg_retrieval.parsing.builder import GraphBuilder, Mention
from sg_retrieval.parsing.inflection import NEGATED_PREFIX
from sg_retrieval.parsing.phrases import AdjectivePhrase, NounPhrase, Phrase, Predicate, get_tag
from sg_retrieval.parsing.taxonomy import is_animate
from sg_retrieval.parsing.tokenization import BOUNDARY, Tag, Token

_HAS = Predicate(("has",), ())


def parse_clauses(phrases: list[Phrase]) -> tuple[GraphBuilder, list[Phrase]]:
    """Return the builder that holds the graph, and the phrases in the scope of a negation."""
    parser = _ClauseParser(phrases)
    parser.parse_clauses()
    return parser.builder, parser.negated_phrases


class _ClauseParser:
    def __init__(self, phrases: list[Phrase]) -> None:
        self.phrases = phrases
        self.index = 0
        self.builder = GraphBuilder()
        self.negated_phrases = [phrase for phrase in phrases if phrase.negated]
        self.checkpoint = self.builder.create_checkpoint()
        self.clause: list[Constituent] = []
        # The tag of the preceding connective, and the subject that it selects for the next predicate.
        self.connective: Tag | None = None
        self.next_subject: Constituent | None = None
        self.last_subject: Constituent | None = None
        # Fronted constituents: "the horse that a man rides", "on the table is a cup", "on the left, a dog".
        self.fronted_object: Constituent | None = None
        self.fronted_location: Constituent | None = None
        self.fronted_position: Token | None = None
        # The fronted location of the current clause, which applies to all of its coordinated subjects.
        self.location: Constituent | None = None
        self.position: Token | None = None
        # The clauses that precede the current one in a list with commas, and those that "or" has joined.
        self.listed_clauses: list[list[Constituent]] = []
        self.alternative_clauses: list[list[Constituent]] = []

    def parse_clauses(self) -> None:
        while self.index < len(self.phrases):
            self.index += 1
            match phrase := self.phrases[self.index - 1]:
                case NounPhrase():
                    self._handle_noun_phrase(phrase)
                case Predicate():
                    self._handle_predicate(phrase)
                case AdjectivePhrase():
                    self._handle_adjective_phrase(phrase)
                case Token(tag=Tag.POSITION):
                    self._handle_position(phrase)
                case Token():
                    self._handle_connective(phrase)
        self._end_sentence()
        for clause in self.alternative_clauses:
            mentions = [mention for constituent in clause for mention in constituent.mentions]
            self.builder.restrict_to_alternative(clause[0].mentions[-1], mentions)

    def _peek_phrase(self, offset: int = 0) -> Phrase:
        index = self.index + offset
        return self.phrases[index] if 0 <= index < len(self.phrases) else BOUNDARY

    def _handle_connective(self, token: Token) -> None:
        if token.tag is Tag.END:
            self._end_sentence()
        elif token.tag is Tag.PRONOUN:
            if referent := attachment.resolve_pronoun(token.text, self.builder.mentions):
                self._start_clause([referent])
            elif (name := taxonomy.VISIBLE_NAMES.get(token.text)) and (
                get_tag(self._peek_phrase()) is not Tag.COPULA
                or not isinstance(self._peek_phrase(1), NounPhrase)
            ):
                self._start_clause([self.builder.add_mention(NounPhrase(name))])
        elif token.text == "whose" and self.clause and isinstance(self._peek_phrase(), NounPhrase):
            self.next_subject = self.clause[-1]
            self._handle_predicate(_HAS)
            self.next_subject = self.clause[-1]
        elif token.tag is not Tag.POSSESSIVE and self.clause:
            self.next_subject = self._select_next_subject(token)
            self.connective = token.tag

    def _select_next_subject(self, connective: Token) -> Constituent | None:
        match connective.tag:
            case Tag.RELATIVE:
                candidates = (
                    c for c in reversed(self.clause) if connective.text != "who" or is_animate(c.name)
                )
                subject = next((c for c in candidates if c.has_nodes), self.clause[0])
                # In "a boy and a girl who is running", only the girl runs.
                following = self._peek_phrase()
                verb = following.text.partition(" ")[0] if isinstance(following, Predicate | Token) else "is"
                has_alternatives = any(get_tag(phrase) is Tag.OR for phrase in self.phrases[: self.index])
                is_singular = verb.endswith("s") and not has_alternatives
                return replace(subject, mentions=subject.mentions[-1:]) if is_singular else subject
            case Tag.COPULA:
                return self.next_subject or self.clause[0]
            case Tag.SUBORDINATOR:
                return self.clause[0]
            case _:
                return self.last_subject

    def _set_fronted_location(self, location: Constituent | None) -> None:
        if self.fronted_location and self.fronted_location.predicate and self.fronted_location.has_nodes:
            self.builder.unused.append(self.fronted_location.predicate.text)
        self.fronted_location = location

    def _end_sentence(self) -> None:
        self._set_fronted_location(None)
        self.clause, self.position = [], None
        self.connective = self.next_subject = self.last_subject = self.fronted_object = self.location = None

    def _start_clause(self, mentions: list[Mention]) -> None:
        is_listed = self.connective is Tag.COMMA and len(self.clause) > 1
        self.listed_clauses = [*self.listed_clauses, self.clause] if is_listed else []
        self.clause = [Constituent(mentions)]
        self.connective = self.next_subject = self.last_subject = None
        self.location, self.fronted_location = self.fronted_location, None
        self.position, self.fronted_position = self.fronted_position, None
        self._apply_location(mentions)

    def _apply_location(self, mentions: list[Mention]) -> None:
        if position := self.position:
            self.builder.set_position(mentions[-1], tuple(position.text.split()), position.negated)
        if self.location and self.location.predicate:
            attachment.attach_target(
                self.builder, Constituent(mentions), self.location.predicate, self.location.mentions[0]
            )

    def _begin_predication(self, subject: Constituent) -> Constituent:
        """Return the subject of a predicate, which after "or" is an alternative copy of `subject`."""
        if self.connective is Tag.OR and subject is self.last_subject and not subject.is_absent:
            subject = Constituent([self.builder.branch_mention(m, self.checkpoint) for m in subject.mentions])
        self.checkpoint = self.builder.create_checkpoint()
        self.last_subject = subject
        self.connective = self.next_subject = None
        return subject

    def _handle_position(self, token: Token) -> None:
        precedes_subject = self.connective in (Tag.AND, Tag.COMMA) and isinstance(
            self._peek_phrase(), NounPhrase
        )
        if not self.clause or precedes_subject:
            self._end_sentence()
            self.fronted_position = token
            return
        subject = self._begin_predication(
            self.next_subject or attachment.select_position_subject(self.clause)
        )
        for mention in subject.mentions[-1:] if subject.predicate else subject.mentions:
            self.builder.set_position(mention, tuple(token.text.split()), token.negated)
            # "With hills in the background" states no relationship.
            self.builder.remove_relationships("with", mention)
        if subject.is_absent:
            self.negated_phrases.append(token)

    def _handle_adjective_phrase(self, phrase: AdjectivePhrase) -> None:
        if all(attribute.startswith(NEGATED_PREFIX) for attribute in phrase.attributes):
            self.negated_phrases.append(phrase)
        if not self.clause:
            self.builder.add_attributes(None, phrase.attributes)
            return
        for mention in self._begin_predication(self.next_subject or self.clause[-1]).mentions:
            self.builder.add_attributes(mention, phrase.attributes)

    def _handle_noun_phrase(self, phrase: NounPhrase) -> None:
        connective, last = self.connective, self.clause[-1] if self.clause else None
        context = coordination.Context(self.clause, *map(self._peek_phrase, (-2, 0, 1)))
        is_coordinated = False
        if last and connective in (Tag.AND, Tag.OR, Tag.COMMA):
            is_coordinated, note = coordination.resolve_conjunct(
                phrase, context, self.last_subject is not None
            )
            self.builder.notes += filter(None, [note])
        if last and coordination.inherits_negation(phrase, context):
            phrase = replace(phrase, negated=True)
        if not phrase.name and connective is not Tag.COPULA and (member := self.builder.select_member()):
            self.builder.add_attributes(member, phrase.attributes)
            self._start_clause([member])
        elif (
            connective is Tag.COPULA
            and self.next_subject
            and self.next_subject.has_nodes
            and phrase.determiner != "no"
        ):
            # "The dog is a poodle".
            words = (NEGATED_PREFIX + phrase.text,) if phrase.negated else (*phrase.attributes, phrase.name)
            self._handle_adjective_phrase(AdjectivePhrase(tuple(filter(None, words))))
        elif last and is_coordinated and not self.fronted_location:
            self._extend_constituent(last, phrase)
        elif mention := self._resolve_noun_phrase(phrase, []):
            if connective is Tag.OR and last:
                self._start_alternative_clause(mention)
                return
            if mention.absent and last and last.has_nodes and connective is None:
                # In "a street, no cars" and "a man no hat on a bike", the clause continues.
                self.clause.append(Constituent([mention], Predicate((), ("with",)), last))
                return
            self.fronted_object = last if connective in (Tag.RELATIVE, None) else None
            self._start_clause([mention])

    def _extend_constituent(self, last: Constituent, phrase: NounPhrase) -> None:
        if last.predicate and last.predicate.negated:
            phrase = replace(phrase, negated=True)
        typed_phrase, previous = phrase, self._peek_phrase(-3)
        if self.connective is Tag.OR and isinstance(previous, NounPhrase):
            # The next alternative inherits from this one: "two cats, dogs or rabbits".
            phrase = self.phrases[self.index - 1] = coordination.inherit_modifiers(previous, phrase)
        if mention := self._resolve_noun_phrase(phrase, last.mentions, last.subject, last.predicate):
            if self.connective is Tag.OR:
                shares_count = phrase.count_range != typed_phrase.count_range
                self.builder.add_alternative(last.mentions[-1], mention, shares_count)
            last.mentions.append(mention)
            if last.subject and last.predicate:
                attachment.attach_target(self.builder, last.subject, last.predicate, mention)
            else:
                self._apply_location([mention])
        self.connective = self.next_subject = None

    def _start_alternative_clause(self, subject: Mention) -> None:
        clauses = [c for c in (*self.listed_clauses, self.clause) if not c[0].mentions[-1].absent]
        for clause in clauses:
            self.builder.add_alternative(clause[0].mentions[-1], subject)
        self.fronted_object = None
        self._start_clause([subject])
        self.alternative_clauses += [*clauses, self.clause] if clauses else []

    def _handle_predicate(self, predicate: Predicate) -> None:
        following = self._peek_phrase()
        is_intransitive = predicate.last_word in lexicon.ACTIVITIES
        target = following if isinstance(following, NounPhrase) and not is_intransitive else None
        if (
            target
            and target.negated
            and predicate.lemma in lexicon.INTRANSITIVE
            and not predicate.prepositions
        ):
            target = None
        pronoun = following if isinstance(following, Token) and following.tag is Tag.PRONOUN else None
        has_subject = any(constituent.has_nodes for constituent in self.clause)
        if not has_subject and not self._imply_person(predicate):
            self._handle_initial_predicate(predicate, target)
            return
        if self.clause[-1].is_absent and not (predicate.verbs or target or pronoun or self.connective):
            # "With nobody around", "with no hat on".
            self.negated_phrases.append(predicate)
            return
        if get_tag(following) is Tag.RELATIVE and not predicate.verbs:
            # "A tree behind which a man stands".
            self.index += 1
            self._set_fronted_location(Constituent(self.clause[-1].mentions, predicate))
            return
        if (
            self.connective is Tag.OR
            and self.negated_phrases
            and self.negated_phrases[0].start < predicate.start
        ):
            # "Not sitting or standing".
            previous = next(
                (p for p in reversed(self.phrases[: self.index - 1]) if isinstance(p, Predicate)), None
            )
            predicate = replace(predicate, negated=predicate.negated or previous in self.negated_phrases)
            self.connective = None if predicate.negated else self.connective
        subject = self._begin_predication(
            self.next_subject
            or attachment.select_subject(self.clause, predicate, target, pronoun is not None)
        )
        if subject.is_absent or predicate.negated:
            self.negated_phrases += [predicate, *filter(None, [pronoun])]

        if pronoun:
            self.index += 1
            attachment.attach_pronoun(self.builder, self.clause, subject, predicate, pronoun.text)
        elif target:
            self.index += 1
            self._relate_to_target(subject, predicate, target, not has_subject)
        elif self.fronted_object and predicate.verbs and not predicate.negated and predicate.requires_object:
            attachment.attach_target(self.builder, subject, predicate, self.fronted_object.mentions[-1])
            self.clause, self.fronted_object = [self.fronted_object], None
        else:
            attachment.attach_verb(self.builder, subject, predicate)
            if (
                predicate.verbs
                and not isinstance(following, NounPhrase)
                and get_tag(following) in (None, Tag.POSITION)
            ):
                self.next_subject = subject

    def _imply_person(self, predicate: Predicate) -> bool:
        """Start a clause with a person if `predicate` is a human activity that has no subject."""
        has_later_subject = get_tag(self._peek_phrase(1)) is Tag.COMMA and isinstance(
            self._peek_phrase(2), NounPhrase
        )
        verb = "".join(predicate.verbs[:1])
        is_activity = verb in lexicon.PERSON_ACTIVITIES or verb.partition(" ")[0] in lexicon.PERSON_ACTIVITIES
        if not is_activity or (has_later_subject and predicate.prepositions):
            return False
        self._start_clause([self.builder.add_mention(NounPhrase("person"))])
        return True

    def _handle_initial_predicate(self, predicate: Predicate, target: NounPhrase | None) -> None:
        has_subject = bool(self.clause)
        if target and (predicate.negated or target.negated):
            self.negated_phrases.append(predicate)
            target = replace(target, negated=True)
        self.index += target is not None
        if not target or not (mention := self._resolve_noun_phrase(target, [])):
            if predicate.verbs or not has_subject:
                (self.builder.negated_captions if predicate.negated else self.builder.unused).append(
                    predicate.text
                )
        elif self.clause in self.alternative_clauses[-1:]:
            self.clause.append(Constituent([mention], predicate, self.clause[0]))
        elif has_subject or mention.absent or predicate.text in ("of", "with", "has"):
            # In "sunset over the ocean", the ocean is the first object.
            self._start_clause([mention])
        else:
            self.clause = [Constituent([mention])]
            self._set_fronted_location(Constituent([mention], predicate))

    def _relate_to_target(
        self, subject: Constituent, predicate: Predicate, target: NounPhrase, is_implied: bool
    ) -> None:
        # "No man on a bike" is negated jointly, but "no cars on the street" has a street.
        is_presupposed = target.determiner in lexicon.DEFINITE or taxonomy.is_scene_word(target.name)
        if predicate.negated or (subject.is_absent and target.has_box and not is_presupposed):
            target = replace(target, negated=True)
        if target.negated:
            self.negated_phrases.append(predicate)
            if not target.has_box and predicate.verbs:
                target = replace(target, text=f"{predicate.text} {target.text}")
        elif not target.has_box and predicate.last_word not in ("like", "as"):
            is_sport = predicate.lemma in ("play", "do", "practice") and not predicate.prepositions
            verbs = (f"{predicate.text} {target.text}",) if is_sport else predicate.verbs
            attachment.attach_verb(self.builder, subject, Predicate(verbs, ()))
        elif is_implied and predicate.prepositions and taxonomy.is_scene_word(target.name):
            # The activity is the point of "skiing in the mountains".
            attachment.attach_verb(self.builder, subject, replace(predicate, prepositions=()))
            predicate = replace(predicate, verbs=())
        if mention := self._resolve_noun_phrase(target, subject.mentions, subject, predicate):
            attachment.attach_target(self.builder, subject, predicate, mention)
            self.clause.append(Constituent([mention], predicate, subject))

    def _resolve_noun_phrase(
        self,
        phrase: NounPhrase,
        excluded: list[Mention],
        subject: Constituent | None = None,
        predicate: Predicate | None = None,
    ) -> Mention | None:
        """Return the mention of `phrase`, or of what it possesses: "the man's dog" is the dog."""
        if not phrase.name:
            name = attachment.find_antecedent_name(self.builder, self.clause, predicate)
            if not name:
                self.builder.unused.append(" ".join((phrase.determiner, phrase.text)).strip())
                return None
            phrase = replace(phrase, name=name, determiner=phrase.determiner or "one")
        owner = None
        while True:
            marker, possessed = self._peek_phrase(), self._peek_phrase(1)
            if not (
                isinstance(marker, Token)
                and marker.text == lexicon.POSSESSIVE
                and isinstance(possessed, NounPhrase)
                and possessed.name
            ):
                possessed = BOUNDARY
            elif not attachment.is_owner_visible(phrase, possessed):
                phrase = replace(phrase, has_box=False)
            if phrase.negated:
                self.negated_phrases.append(phrase)
            candidates = [
                m
                for m in self.builder.mentions
                if m not in excluded
                and attachment.is_coreferent(phrase, m, self.clause, self.connective, predicate is not None)
            ]
            mention = attachment.find_coreferent(
                self.builder, phrase, candidates
            ) or self.builder.add_mention(phrase, attachment.get_implied_count(phrase, subject, predicate))
            if owner:
                self.builder.add_relationships([owner], _HAS.text, mention)
            if not isinstance(possessed, NounPhrase):
                return mention
            self.index += 2
            owner, excluded, subject = mention, [mention, *excluded], None
            phrase = replace(
                possessed, start=marker.start, negated=phrase.negated, determiner="a" if owner.indices else ""
            )
