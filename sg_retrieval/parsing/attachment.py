"""Attaches a phrase to the earlier constituent that it modifies or refers to."""

from dataclasses import dataclass

from sg_retrieval.parsing import lexicon
from sg_retrieval.parsing.builder import GraphBuilder, Mention
from sg_retrieval.parsing.inflection import NEGATED_PREFIX, is_past_form, is_present_participle
from sg_retrieval.parsing.phrases import NounPhrase, Predicate
from sg_retrieval.parsing.taxonomy import (
    PATTERNS,
    is_animate,
    is_body_part,
    is_clothing,
    is_handheld,
    is_person,
    is_scene_word,
    is_worn_or_body_part,
)
from sg_retrieval.parsing.tokenization import Tag

_POSSESSIVE_PREPOSITIONS = ("with", "of", "full of")
_PROXIMITY_PREPOSITIONS = ("next to", "beside", "near", "by", "close to")


@dataclass(slots=True)
class Constituent:
    """Coordinated mentions, with the predicate and subject that introduced them."""

    mentions: list[Mention]
    predicate: Predicate | None = None
    subject: Constituent | None = None

    @property
    def name(self) -> str:
        return self.mentions[-1].name

    @property
    def is_absent(self) -> bool:
        return all(mention.absent for mention in self.mentions)

    @property
    def has_nodes(self) -> bool:
        return any(mention.indices for mention in self.mentions)

    @property
    def is_dependent(self) -> bool:
        """Worn, held, owned, absent or abstract, so that a later phrase more likely modifies the subject."""
        if self.predicate is None:
            return False
        return (
            (self.predicate.lemma in lexicon.HANDLING_VERBS and not self.predicate.prepositions)
            or self.predicate.last_word in _POSSESSIVE_PREPOSITIONS
            or is_worn_or_body_part(self.name)
            or self.is_absent
            or not self.has_nodes
        )


def select_subject(
    clause: list[Constituent], predicate: Predicate, target: NounPhrase | None, has_pronoun: bool
) -> Constituent:
    """Return the subject of `predicate`. `has_pronoun` means that its object is a pronoun: "a vase on it"."""
    last = clause[-1]
    if has_pronoun and len(clause) > 1:
        return last
    candidates = [constituent for constituent in reversed(clause) if not constituent.is_absent] or clause[
        ::-1
    ]
    if not predicate.verbs:
        return _select_preposition_subject(candidates, predicate, target)

    verb = predicate.verbs[0].partition(" ")[0]
    if is_past_form(verb) and (predicate.prepositions or target is None):
        # "With his eyes closed" and "a shirt covered in mud", but "a bus with a red roof parked outside".
        if target is None or predicate.lemma not in (*lexicon.INTRANSITIVE, "park", "stop", "dress"):
            return last
        return last if last.is_absent else _find_independent(candidates)
    if not is_present_participle(verb) and predicate.verbs[0] not in lexicon.ACTIVITIES:
        return clause[0]

    agents = [constituent for constituent in candidates if is_animate(constituent.name)]
    people = [constituent for constituent in agents if is_person(constituent.name)]
    if is_animate(last.name) and last.is_absent and not agents:
        return last
    if people and predicate.lemma in lexicon.PERSON_VERBS:
        return people[0]
    if predicate.lemma in lexicon.INANIMATE_VERBS:
        return last
    if not agents:
        return _find_independent(candidates) if target else candidates[0]
    for agent in agents:
        if agent.predicate and agent.predicate.lemma in ("watch", "see"):
            return agent
    # In "a cat lying on a bed with a man sitting on a chair", the cat already has its verb.
    has_verb = any(constituent.predicate and constituent.predicate.verbs for constituent in clause)
    if agents[0] is last and last.predicate and last.predicate.last_word == "with" and has_verb:
        return last
    return _find_independent(agents)


def select_position_subject(clause: list[Constituent]) -> Constituent:
    """Return the constituent that a frame position such as "on the left" modifies."""
    last = clause[-1]
    if last.predicate and last.predicate.last_word == "with" and not is_worn_or_body_part(last.name):
        return last
    return _find_independent([c for c in reversed(clause) if not is_scene_word(c.name)] or [last])


def _select_preposition_subject(
    candidates: list[Constituent], predicate: Predicate, target: NounPhrase | None
) -> Constituent:
    last = candidates[0]
    if target is None or predicate.text in ("of", "full of", "to", "into", "onto"):
        return last
    agent = next((constituent for constituent in candidates if is_animate(constituent.name)), None)
    if predicate.text == "with":
        if is_clothing(last.name) and target.name in PATTERNS:
            return last
        # "A man on a beach with a kite", but "a cat on a table with a lamp".
        is_personal = (
            is_animate(target.name) or is_worn_or_body_part(target.name) or target.determiner == "its"
        )
        if agent and (is_personal or is_person(agent.name)):
            return agent
        return _find_independent(candidates)
    if is_worn_or_body_part(target.name):
        # "A man on a bench in a red coat", but "a dog with a ball in its mouth".
        return agent if agent and predicate.text == "in" and is_clothing(target.name) else last
    has_posture = last.predicate is not None and last.predicate.lemma in lexicon.INTRANSITIVE
    if agent and agent is last.subject and has_posture and predicate.text in _PROXIMITY_PREPOSITIONS:
        return agent
    # In "a horse in a field next to a fence", the field is the background of both.
    return _find_independent([c for c in candidates if not is_scene_word(c.name)] or candidates)


def _find_independent(candidates: list[Constituent]) -> Constituent:
    return next((constituent for constituent in candidates if not constituent.is_dependent), candidates[-1])


def continues_list(last: Constituent, phrase: NounPhrase, has_predicate: bool) -> bool:
    """Return whether "and `phrase`" extends `last` ("a hat and a scarf") or starts a new clause."""
    if last.predicate is None:
        return True
    last_word = last.predicate.last_word
    if last_word.endswith("between") and len(last.mentions) == 1 and not last.mentions[0].plural:
        return True
    if is_worn_or_body_part(last.name) and is_worn_or_body_part(phrase.name):
        return True
    if phrase.negated:
        # "Holding a cup but no phone" is a list, unlike "next to a tree but no cars".
        return (
            last.is_absent
            or last_word == "with"
            or (last.predicate.lemma == "hold" and is_handheld(phrase.name))
        )
    if last.predicate.lemma == "wear" or last_word in lexicon.SINGLE_TARGET_PREDICATES:
        return False
    has_same_animacy = is_animate(phrase.name) == is_animate(last.name)
    if not has_predicate:
        return has_same_animacy or last_word in lexicon.LIST_PREDICATES
    # "A plate with rice and beans on a table", but "a man with a dog and a woman with a cat".
    return last.is_dependent and has_same_animacy and not (last.subject and is_parallel(phrase, last.subject))


def is_parallel(phrase: NounPhrase, subject: Constituent) -> bool:
    """Return whether `phrase` is of the same class as `subject`, and so probably starts a parallel clause."""
    return phrase.name in ("", subject.name) or (is_person(phrase.name) and is_person(subject.name))


def resolve_pronoun(pronoun: str, candidates: list[Mention]) -> Mention | None:
    """Return the last of `candidates` that agrees with `pronoun`, or else the last."""
    candidates = [mention for mention in candidates if mention.indices and not mention.absent]
    if pronoun in ("they", "them"):
        agreeing = [mention for mention in candidates if mention.plural]
    else:
        agreeing = [mention for mention in candidates if is_person(mention.name) != pronoun.startswith("it")]
    return next(reversed(agreeing or candidates), None)


def is_coreferent(
    phrase: NounPhrase, mention: Mention, clause: list[Constituent], connective: Tag | None, is_object: bool
) -> bool:
    """Return whether `phrase` refers to the earlier `mention`."""
    containing = [constituent for constituent in clause if mention in constituent.mentions]
    if phrase.determiner in lexicon.DEFINITE:
        # "The bus" may be a school bus, but a boy is not "in the car" that is his toy car.
        is_held = is_object and any(constituent.is_dependent for constituent in containing)
        return phrase.name == mention.name or (not is_held and mention.name.endswith(f" {phrase.name}"))
    if phrase.determiner or phrase.name != mention.name:
        return False
    # "Man on horse, man wearing hat" has one man, but "man on horse and man on bike" has two.
    return connective is Tag.COMMA or not (containing or (connective in (Tag.AND, Tag.OR) and not is_object))


def is_owner_visible(owner: NounPhrase, possessed: NounPhrase) -> bool:
    """Return True for "the man's hat", but False for "women's shoes" and "my brother's truck"."""
    if is_body_part(possessed.name) or not possessed.has_box:
        return True
    if not owner.determiner:
        return is_clothing(possessed.name) and not owner.plural
    return owner.determiner not in ("my", "our") and owner.name != "driver"


def get_implied_count(phrase: NounPhrase, subject: Constituent | None, predicate: Predicate | None) -> int:
    """Return 2 for the hats of "two men wearing hats". Any other plural without a number is one object."""
    if not (phrase.plural and subject and predicate):
        return 1
    is_distributive = predicate.lemma in lexicon.DISTRIBUTIVE_VERBS and not predicate.prepositions
    if is_distributive or is_worn_or_body_part(phrase.name):
        return max(1, sum(len(mention.indices) for mention in subject.mentions))
    return 1


def find_coreferent(builder: GraphBuilder, phrase: NounPhrase, candidates: list[Mention]) -> Mention | None:
    """Return the last of `candidates` that agrees with `phrase` in number and attributes."""
    if phrase.count or phrase.count_range or phrase.negated or not phrase.has_box:
        return None
    # Each person has their own shirt, even if the two mentions are equal.
    if phrase.determiner != "the" and is_worn_or_body_part(phrase.name):
        return None
    for mention in reversed(candidates):
        if (
            mention.plural == phrase.plural
            and not mention.absent
            and builder.has_attributes(mention, phrase.attributes)
        ):
            return mention
    return None


def find_antecedent_name(
    builder: GraphBuilder, clause: list[Constituent], predicate: Predicate | None
) -> str:
    """Return the name for "another" or "a blue one": the predicate's earlier object, or the subject."""
    for relationship in builder.relationships:
        if predicate and relationship.predicate == predicate.text:
            return builder.objects[relationship.object].name
    mentions = [*(clause[0].mentions[::-1] if clause else ()), *builder.mentions]
    return next((mention.name for mention in mentions if mention.indices), "")


def attach_verb(builder: GraphBuilder, subject: Constituent, predicate: Predicate) -> None:
    """Add a verb that has no object as an attribute: "a man standing", "a dog lying down"."""
    particles = [word for word in predicate.prepositions[:1] if predicate.verbs and word in lexicon.PARTICLES]
    attribute = " ".join((*predicate.verbs, *particles))
    if not predicate.verbs or (predicate.lemma in lexicon.LIGHT_VERBS and " " not in attribute):
        if predicate.text not in ("", "with"):
            (builder.negated_captions if predicate.negated else builder.unused).append(predicate.text)
        return
    for mention in subject.mentions:
        builder.add_attributes(mention, (NEGATED_PREFIX * predicate.negated + attribute,))
    builder.unused += predicate.prepositions[len(particles) :]


def attach_target(builder: GraphBuilder, subject: Constituent, predicate: Predicate, target: Mention) -> None:
    if predicate.prepositions == ("by",) and (verb := lexicon.ACTIVE_FORMS.get(" ".join(predicate.verbs))):
        for mention in subject.mentions:
            builder.add_relationships([target], verb, mention)
    elif not builder.add_relationships(subject.mentions, predicate.text, target) and target.indices:
        builder.unused.append(predicate.text)


def attach_pronoun(
    builder: GraphBuilder, clause: list[Constituent], subject: Constituent, predicate: Predicate, pronoun: str
) -> None:
    if predicate.negated:
        builder.negated_captions.append(f"{predicate.text} {pronoun}")
        return
    if pronoun in lexicon.RECIPROCALS:
        group = next((c for c in (subject, *clause) if len(c.mentions) > 1), subject)
        if builder.add_reciprocal_relationships(group.mentions, predicate.text):
            return
    elif not pronoun.endswith(("self", "selves")):
        # In "a cat on a table with a vase on it", "it" is the table. After "behind", it is the cat.
        is_contact = predicate.text.endswith(("on", "in", "on top of", "inside", "inside of"))
        preferred = subject.subject if is_contact else clause[0]
        candidates = [*builder.mentions, *(preferred.mentions if preferred else ())]
        if referent := resolve_pronoun(pronoun, [m for m in candidates if m not in subject.mentions]):
            for mention in subject.mentions if not is_contact else ():
                builder.remove_relationships("with", mention)
            attach_target(builder, subject, predicate, referent)
            return
    if not subject.is_absent:
        builder.unused.append(f"{predicate.text} {pronoun}")
