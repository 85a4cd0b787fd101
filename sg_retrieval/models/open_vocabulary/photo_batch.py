"""What the open-vocabulary model needs of some photos, and the logits of a query's words on their boxes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int64

from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.linear import compute_products
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.instances import TopNames
from sg_retrieval.models.open_vocabulary.pack import OpenPotentials, encode_triplets
from sg_retrieval.models.open_vocabulary.predicates import PredicateMatch, match_predicate
from sg_retrieval.models.scorer import compute_offsets


def summarize_photos(potentials: OpenPotentials, selected: Sequence[Regions]) -> dict[str, np.ndarray]:
    """Return each array of `OpenPotentials.summarize_boxes`, with a leading axis of photos."""
    summaries = list(map(potentials.summarize_boxes, selected))
    return {name: np.stack([summary[name] for summary in summaries]) for name in summaries[0]}


@dataclass(frozen=True, eq=False)
class PhotoBatch:
    offsets: Int64[np.ndarray, " photos+1"]
    boxes: Boxes
    """Of all photos, end to end."""
    project: Callable[[Float32[np.ndarray, "terms width"]], Float32[np.ndarray, "terms boxes"]]
    """The product of weights with every box's features, however those are stored."""
    whole_photos: Float32[np.ndarray, "photos whole_photo_width"]
    summaries: Mapping[str, np.ndarray]
    """The result of `summarize_photos`."""

    @classmethod
    def from_selected(
        cls, potentials: OpenPotentials, selected: Sequence[Regions], device: str = "cpu"
    ) -> PhotoBatch:
        features = np.concatenate([photo.features for photo in selected], dtype=np.float32)
        return cls(
            compute_offsets([photo.boxes for photo in selected]),
            np.concatenate([photo.boxes for photo in selected]),
            lambda weights: compute_products(weights, features, device),
            np.array([photo.whole_photo for photo in selected], np.float32),
            summarize_photos(potentials, selected),
        )

    @classmethod
    def from_regions(
        cls, potentials: OpenPotentials, photos: Iterable[Regions], device: str = "cpu"
    ) -> PhotoBatch:
        return cls.from_selected(
            potentials, [potentials.detector.select_boxes(photo) for photo in photos], device
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def _is_valid(self) -> Bool[np.ndarray, "photos boxes"]:
        return np.arange(self.top_names.indices.shape[1]) < np.diff(self.offsets)[:, None]

    def pad_boxes(self, values: np.ndarray, fill: float) -> np.ndarray:
        """Reshape one value a box, end to end, into one row a photo."""
        shape = *self._is_valid.shape, *values.shape[1:]
        if len(values) == self._is_valid.size:
            return values.reshape(shape)
        padded = np.full(shape, fill, values.dtype)
        padded[self._is_valid] = values
        return padded

    @cached_property
    def top_names(self) -> TopNames:
        indices, logits = (self.summaries[name] for name in ("top_name_indices", "top_name_logits"))
        return TopNames(np.ascontiguousarray(indices), logits.astype(np.float32))


class Term(NamedTuple):
    """A linear model of a box's features."""

    kind: Literal["name", "zero_shot", "attribute", "subject", "object"]
    word: str
    name: str = ""
    """The name that an attribute describes."""


type TermLogits = dict[Term, Float32[np.ndarray, " boxes"]]


class MatchedEdge(NamedTuple):
    """A relationship as the model reads it: its ends are swapped where its predicate is passive."""

    subject: int
    predicate: str | None
    object: int


def match_predicates(
    potentials: OpenPotentials, graph: SceneGraph, embeddings: TextEmbeddings
) -> list[PredicateMatch | None]:
    network, predicates = potentials.pairs, [relationship.predicate for relationship in graph.relationships]
    return [
        match_predicate(predicate, vector, network.predicates.words, network.predicate_vectors)
        for predicate, vector in zip(predicates, embeddings.get_phrase_vectors(predicates), strict=True)
    ]


def match_edges(
    potentials: OpenPotentials, graph: SceneGraph, embeddings: TextEmbeddings
) -> list[MatchedEdge]:
    edges = []
    for relationship, match in zip(
        graph.relationships, match_predicates(potentials, graph, embeddings), strict=True
    ):
        subject, target = (relationship.subject, relationship.object)[
            :: -1 if match and match.is_reversed else 1
        ]
        edges.append(MatchedEdge(subject, match.predicate if match else None, target))
    return edges


def condition_edges(
    potentials: OpenPotentials, graph: SceneGraph, edges: Sequence[MatchedEdge], embeddings: TextEmbeddings
) -> Float32[np.ndarray, "edges 2*units+1"]:
    """Return the pair network's parameters for each edge, which are 0 for an unknown predicate."""
    network = potentials.pairs
    known = [index for index, edge in enumerate(edges) if edge.predicate in network.predicates.rows]
    words = [str(edges[index].predicate) for index in known]
    vectors = (
        embeddings.get_phrase_vectors(graph.objects[edges[index].subject].name for index in known),
        network.predicate_vectors[[network.predicates.rows[word] for word in words]],
        embeddings.get_phrase_vectors(graph.objects[edges[index].object].name for index in known),
    )
    parameters = np.zeros((len(edges), network.conditioning.shape[1]), np.float32)
    parameters[known] = (
        encode_triplets(network.predicates, potentials.names.basis, words, vectors) @ network.conditioning
    )
    return parameters


def _compute_term_weights(
    potentials: OpenPotentials, terms: Sequence[Term], embeddings: TextEmbeddings
) -> np.ndarray:
    """Return the weights, bias last, of `terms`, which are all of one kind."""
    words, network = [term.word for term in terms], potentials.pairs
    match terms[0].kind:
        case "name":
            return potentials.compute_name_weights(words, embeddings.get_phrase_vectors(words))
        case "zero_shot":
            return np.pad(
                potentials.detector.compute_weights(embeddings.get_phrase_vectors(words)), ((0, 0), (0, 1))
            )
        case "attribute":
            return potentials.compute_attribute_weights(
                [(term.word, term.name) for term in terms], embeddings
            )
        case end:
            vectors = network.predicate_vectors[[network.predicates.rows[word] for word in words]]
            both = network.predicates.encode_words(words, vectors) @ network.appearance_conditioning
            return np.hsplit(both, 2)[end == "object"] @ network.appearance_basis


def compute_term_logits(
    potentials: OpenPotentials, photos: PhotoBatch, terms: Iterable[Term], embeddings: TextEmbeddings
) -> TermLogits:
    """Score all `terms` in one pass over the features."""
    ordered = sorted(set(terms))
    if not ordered:
        return {}
    weights = np.vstack(
        [
            _compute_term_weights(potentials, list(group), embeddings)
            for _, group in groupby(ordered, attrgetter("kind"))
        ]
    )
    logits = photos.project(np.ascontiguousarray(weights[:, :-1]))
    logits += weights[:, -1:]
    return dict(zip(ordered, logits, strict=True))
