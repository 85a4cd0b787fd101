"""The texts that a graph gives to the text encoders, and their vectors."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from jaxtyping import Float32

from sg_retrieval.core.graph import Relationship, SceneGraph
from sg_retrieval.core.store import Layout
from sg_retrieval.models.open_vocabulary.variants import expand_alternatives
from sg_retrieval.parsing.taxonomy import is_scene_word

MAX_SCENE_WORD_OBJECTS = 6
"""A larger graph is decided by its other objects, so its scene words are not worth a caption each."""


def format_attribute_phrase(attribute: str, name: str) -> str:
    return f"{attribute} {name}"


def list_box_phrases(graphs: Iterable[SceneGraph]) -> list[str]:
    """Return every text that is matched to a box or that conditions a relationship."""
    phrases = set()
    for graph in graphs:
        for scene_object in graph.objects:
            attributes = (*scene_object.attributes, *scene_object.negated_attributes)
            phrases |= {scene_object.name, *attributes}
            phrases |= {format_attribute_phrase(attribute, scene_object.name) for attribute in attributes}
        phrases |= {relationship.predicate for relationship in graph.relationships}
    return sorted(phrases)


def list_scene_words(graph: SceneGraph) -> list[str]:
    """Return the names in `graph` that are also matched against the whole photo."""
    if len(graph.objects) > MAX_SCENE_WORD_OBJECTS:
        return []
    return sorted({scene_object.name for scene_object in graph.objects if is_scene_word(scene_object.name)})


def list_wordings(graph: SceneGraph) -> list[list[str]]:
    """Return the wordings whose mean vector stands for `graph`, each as a list of phrases.

    A caption is used as typed. Any other graph is worded as its objects and as its statements, whose mean
    ranks better than either. Absent objects are left out, since they must not attract.
    """
    if graph.caption:
        return [[graph.caption]]
    unmentioned = {index: node.phrase for index, node in enumerate(graph.objects) if not node.absent}
    objects = list(dict.fromkeys(unmentioned.values()))

    def format_statement(relationship: Relationship) -> str:
        subject, target = (
            unmentioned.pop(end, graph.objects[end].name)
            for end in (relationship.subject, relationship.object)
        )
        return f"{subject} {relationship.predicate} {target}"

    statements = [
        format_statement(relationship)
        for relationship in graph.relationships
        if not (graph.objects[relationship.subject].absent or graph.objects[relationship.object].absent)
    ]
    return [objects, list(dict.fromkeys([*statements, *unmentioned.values()]))] if objects else []


def format_caption_key(wordings: Iterable[Iterable[str]]) -> str:
    return "\n".join(", ".join(phrases) for phrases in wordings)


def list_captions(graphs: Iterable[SceneGraph]) -> dict[str, list[list[str]]]:
    """Return the wordings of everything in `graphs` that is matched against whole photos, by key."""
    captions = []
    for graph in (
        form
        for query in graphs
        for form in (query, *(variant.graph for variant in expand_alternatives(query)))
    ):
        captions += [list_wordings(graph)]
        captions += [[[text]] for text in (*graph.negated_captions, *list_scene_words(graph))]
    return {format_caption_key(wordings): wordings for wordings in captions if wordings}


@dataclass(frozen=True, eq=False)
class TextEmbeddings:
    """The vectors of some graphs' texts, so that training and scoring need no text encoder."""

    LAYOUT: ClassVar = Layout(
        "TextEmbeddings",
        phrases="phrases",
        phrase_vectors="phrase_vectors",
        captions="captions",
        caption_vectors="caption_vectors",
    )

    phrases: tuple[str, ...]
    phrase_vectors: Float32[np.ndarray, "phrases width"]
    captions: tuple[str, ...]
    caption_vectors: Float32[np.ndarray, "captions whole_photo_width"]

    @cached_property
    def _phrase_rows(self) -> dict[str, int]:
        return {phrase: row for row, phrase in enumerate(self.phrases)}

    @cached_property
    def _caption_rows(self) -> dict[str, int]:
        return {caption: row for row, caption in enumerate(self.captions)}

    def get_phrase_vectors(self, phrases: Iterable[str]) -> Float32[np.ndarray, "phrases width"]:
        return self.phrase_vectors[[self._phrase_rows[phrase] for phrase in phrases]]

    def get_caption_vector(self, key: str) -> Float32[np.ndarray, " whole_photo_width"]:
        return self.caption_vectors[self._caption_rows[key]]

    def compute_similarities(
        self, graph: SceneGraph, whole_photos: Float32[np.ndarray, "photos whole_photo_width"]
    ) -> Float32[np.ndarray, " photos"]:
        """Return each photo's cosine similarity to `graph`, or 0 if `graph` asks for nothing to be there."""
        if key := format_caption_key(list_wordings(graph)):
            return whole_photos @ self.get_caption_vector(key)
        return np.zeros(len(whole_photos), np.float32)
