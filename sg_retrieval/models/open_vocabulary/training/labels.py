"""Choosing the labels that get parameters or text vectors, whose number is bounded for any dataset."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.models.open_vocabulary.embeddings import format_attribute_phrase
from sg_retrieval.models.open_vocabulary.predicates import match_predicate_form

MIN_EXAMPLES = 10
"""From which a label of an additional dataset gets parameters of its own."""
MAX_ADDED_LABELS = 500
"""Of each kind."""
MAX_NAMES = 2000
"""Beside the vocabulary, only this many of the most frequent names get a text vector."""
MAX_ATTRIBUTE_PHRASES = 8000
"""Only this many of the most frequent phrases such as "red car" get a text vector."""


class LabelCounts(NamedTuple):
    names: Counter[str]
    attributes: Counter[str]
    predicates: Counter[str]
    pairs: Counter[tuple[str, str]]
    """Of an attribute and the name that it describes."""


def count_labels(graphs: Iterable[SceneGraph]) -> LabelCounts:
    counts = LabelCounts(Counter(), Counter(), Counter(), Counter())
    for graph in graphs:
        pairs = [(word, node.name) for node in graph.objects for word in node.attributes]
        counts.names.update(node.name for node in graph.objects)
        counts.attributes.update(word for word, _ in pairs)
        counts.predicates.update(relationship.predicate for relationship in graph.relationships)
        counts.pairs.update(pairs)
    return counts


def sum_label_counts(parts: Iterable[LabelCounts]) -> LabelCounts:
    totals = count_labels([])
    for part in parts:
        totals.names.update(part.names)
        totals.attributes.update(part.attributes)
        totals.predicates.update(part.predicates)
        totals.pairs.update(part.pairs)
    return totals


def _extend_words(words: Sequence[str], counts: Counter[str]) -> tuple[str, ...]:
    frequent = (word for word, count in counts.most_common() if count >= MIN_EXAMPLES and word not in words)
    return *words, *sorted(islice(frequent, MAX_ADDED_LABELS))


def extend_vocabulary(vocabulary: Vocabulary, counts: LabelCounts) -> Vocabulary:
    """Append the frequent labels of `counts`. A predicate that only inflects a known one is not new."""
    predicates = counts.predicates.copy()
    for predicate in counts.predicates:
        match = match_predicate_form(predicate, vocabulary.predicates)
        if match and len(match.predicate.split()) >= len(predicate.replace(" the ", " ").split()):
            del predicates[predicate]
    return Vocabulary(
        _extend_words(vocabulary.objects, counts.names),
        _extend_words(vocabulary.attributes, counts.attributes),
        _extend_words(vocabulary.predicates, predicates),
    )


def list_training_phrases(vocabulary: Vocabulary, counts: LabelCounts) -> list[str]:
    """Return the words of `vocabulary`, and the most frequent names and attribute phrases of `counts`."""
    names = {*vocabulary.objects, *(name for name, _ in counts.names.most_common(MAX_NAMES))}
    attributes = set(vocabulary.attributes)
    phrases = (
        format_attribute_phrase(word, name)
        for (word, name), _ in counts.pairs.most_common()
        if word in attributes and name in names
    )
    return sorted({*names, *attributes, *vocabulary.predicates, *islice(phrases, MAX_ATTRIBUTE_PHRASES)})
