"""From a graph's words to calibrated probabilities on each photo's instances."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Float32

from sg_retrieval.core.boxes import Boxes, compute_area
from sg_retrieval.core.graph import MAX_RESOLVED_COUNT, SceneGraph
from sg_retrieval.inference.factors.pair_geometry import compute_geometry_features
from sg_retrieval.models.linear import log_sigmoid, sigmoid
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings, list_scene_words
from sg_retrieval.models.open_vocabulary.instances import Instances, build_name_context, find_instances
from sg_retrieval.models.open_vocabulary.pack import OpenPotentials, get_color_index
from sg_retrieval.models.open_vocabulary.photo_batch import (
    MatchedEdge,
    PhotoBatch,
    Term,
    TermLogits,
    compute_term_logits,
    condition_edges,
    match_edges,
)
from sg_retrieval.models.open_vocabulary.predicates import (
    CONVERSES,
    DEPTH_PREDICATES,
    DIRECTIONS,
    compute_direction_probability,
)
from sg_retrieval.models.open_vocabulary.probability import Edge, Node

MIN_INSTANCES, SPARE_INSTANCES = 6, 3
RARE_NAME_PRIOR = -1.2
"""The calibrator learns from common objects. One that no training set labels is less likely to be there."""
MAX_CACHED_GRAPHS = 64
PAIR_CHUNK_SIZE = 1024
"""The hidden layer of this many pairs stays in the CPU's cache."""
RELATIONSHIP_SLOPE = 1.5
NEGATED_RELATIONSHIP_BIAS = 2.5
"""Most helmets near a head are worn, so a typical pair must already contradict "without a helmet"."""
ATTRIBUTE_SLOPE, ATTRIBUTE_BIAS = 1.3, 2.2
COLOR_SLOPE, COLOR_BIAS = 1.8, 2.0
DEPTH_SLOPE = 1.5
CAPTION_SIMILARITY, CAPTION_SOFTNESS = 0.055, 0.012
"""The similarity at which a text is as likely true of a photo as not, and how much more adds a nat."""


def compute_caption_probability(similarities: np.ndarray) -> np.ndarray:
    return sigmoid((similarities - CAPTION_SIMILARITY) / CAPTION_SOFTNESS)


def compute_position_probability(position: str, boxes: Boxes) -> np.ndarray:
    """Return the probability that each box lies at `position`, which is one of `graph.POSITIONS`."""
    x, y = np.moveaxis(boxes[..., :2] + boxes[..., 2:] / 2 - 0.5, -1, 0)
    if position in ("foreground", "background"):
        # Near objects are large, and stand low in the frame.
        nearness = np.log(compute_area(boxes) / 0.05) + 4 * (boxes[..., 1] + boxes[..., 3] - 0.7)
        return sigmoid(1.5 * nearness * (1 if position == "foreground" else -1))
    offset = {"left": -x, "right": x, "top": -y, "bottom": y, "center": 0.26 - np.hypot(x, y / 2)}[position]
    return sigmoid((offset - 0.08) / 0.03)


def count_instances(graph: SceneGraph) -> dict[str, int]:
    """Return how many instances of each name in a photo are considered."""
    counts: Counter[str] = Counter()
    for node in graph.objects:
        counts[node.name] += node.max_count or node.min_count
    return {
        name: max(MIN_INSTANCES, min(count, 2 * MAX_RESOLVED_COUNT) + SPARE_INSTANCES)
        for name, count in counts.items()
    }


def _run_pair_network(
    input_weights: Float32[np.ndarray, "units features"],
    parameters: Float32[np.ndarray, "readings 2*units+1"],
    subjects: Float32[np.ndarray, "photos subjects 4"],
    objects: Float32[np.ndarray, "photos objects 4"],
) -> Float32[np.ndarray, "readings photos subjects objects"]:
    # With photos on the last axis, each NumPy operation runs over long contiguous rows.
    columns = np.ascontiguousarray(subjects.T)[:, :, None], np.ascontiguousarray(objects.T)[:, None]
    geometry = np.array(compute_geometry_features(*columns, np.maximum, np.minimum, np.log2), np.float32)
    features = geometry.reshape(len(geometry), -1)
    hidden_biases, output_weights = np.hsplit(parameters[:, :-1], 2)
    ratios = np.empty((len(parameters), features.shape[1]), np.float32)
    for start in range(0, features.shape[1], PAIR_CHUNK_SIZE):
        pairs = slice(start, start + PAIR_CHUNK_SIZE)
        hidden = input_weights @ features[:, pairs]
        for row, biases, weights in zip(ratios, hidden_biases, output_weights, strict=True):
            # relu(x + b) = max(x, -b) + b, which saves a pass over the hidden layer.
            row[pairs] = weights @ np.maximum(hidden, -biases[:, None])
    ratios += (np.vecdot(output_weights, hidden_biases) + parameters[:, -1])[:, None]
    return ratios.reshape(-1, *geometry.shape[1:]).transpose(0, 3, 1, 2)


class TruthModel:
    """Scores the words of `graphs` on a batch of photos once, and builds each graph's factors from that."""

    def __init__(
        self,
        potentials: OpenPotentials,
        photos: PhotoBatch,
        embeddings: TextEmbeddings,
        graphs: Sequence[SceneGraph],
        extra_terms: Iterable[Term] = (),
    ) -> None:
        """`extra_terms` are scored in the same pass over the features, for `get_log_probabilities`."""
        self._potentials, self._photos, self._embeddings = potentials, photos, embeddings
        terms = (term for graph in graphs for term in self._list_terms(graph))
        self.logits = compute_term_logits(potentials, photos, [*terms, *extra_terms], embeddings)
        self._log_probabilities: TermLogits = {}
        self._instances: dict[tuple[str, int], tuple[Instances, np.ndarray]] = {}
        self._factors: dict[SceneGraph, tuple[list[Node], list[Edge]]] = {}

    def _get_color_column(self, attribute: str) -> int | None:
        """Return the column of `attribute` in the stored softmax over colors, if it has one."""
        return get_color_index(attribute) if len(self._potentials.color_weights) else None

    def _list_terms(self, graph: SceneGraph) -> list[Term]:
        terms = []
        for node in graph.objects:
            terms += [Term("name", node.name), Term("zero_shot", node.name)]
            terms += [
                Term("attribute", word, node.name)
                for word in (*node.attributes, *node.negated_attributes)
                if self._get_color_column(word) is None
            ]
        for edge in match_edges(self._potentials, graph, self._embeddings):
            for reading in self._list_readings(edge):
                terms += [Term("subject", str(reading.predicate)), Term("object", str(reading.predicate))]
        return terms

    def get_log_probabilities(self, terms: Sequence[Term]) -> TermLogits:
        """Return the log sigmoid of each term's logits. It also scores terms that the constructor did not."""
        missing = (term for term in terms if term not in self.logits)
        self.logits |= compute_term_logits(self._potentials, self._photos, missing, self._embeddings)
        for term in terms:
            if term not in self._log_probabilities:
                self._log_probabilities[term] = log_sigmoid(self.logits[term])
        return {term: self._log_probabilities[term] for term in terms}

    def _gather_logits(self, term: Term, instances: Instances) -> Float32[np.ndarray, "photos instances"]:
        return instances.gather_values(self._photos.pad_boxes(self.logits[term], 0))

    def _get_instance_indices(self, name: str) -> np.ndarray | None:
        """Return the boxes that are the instances of `name`, for a subclass that knows them already."""
        return None

    def _find_instances(
        self, name: str, count: int
    ) -> tuple[Instances, Float32[np.ndarray, "photos instances"]]:
        """Return the instances of `name`, and the probability that each exists."""
        if (name, count) not in self._instances:
            potentials, photos = self._potentials, self._photos
            (vector,) = self._embeddings.get_phrase_vectors([name])
            similarities = potentials.compute_vocabulary_similarities(vector)
            context = build_name_context(
                name, potentials.vocabulary, similarities, name in potentials.names.basis.rows
            )
            logits, zero_shot = (
                photos.pad_boxes(self.logits[term], -np.inf)
                for term in (Term("name", name), Term("zero_shot", name))
            )
            instances = find_instances(
                logits,
                zero_shot,
                photos.pad_boxes(photos.boxes, 1),
                photos.top_names,
                potentials.compute_whole_photo_logits(name, photos.whole_photos),
                context,
                count,
                self._get_instance_indices(name),
            )
            prior = 0 if potentials.covers_trained_name(name) else RARE_NAME_PRIOR
            existence = (
                sigmoid(potentials.instances.compute_logits(instances.inputs) + prior) * instances.is_valid
            )
            self._instances[name, count] = instances, existence
        return self._instances[name, count]

    def _add_scene_evidence(self, name: str, existence: np.ndarray) -> np.ndarray:
        """A beach need not fit one box, so the whole photo can also make its best instance real."""
        whole = compute_caption_probability(
            self._photos.whole_photos @ self._embeddings.get_caption_vector(name)
        )
        return np.column_stack([1 - (1 - existence[:, 0]) * (1 - whole), existence[:, 1:]])

    def _compute_attribute_logits(self, attribute: str, name: str, instances: Instances) -> np.ndarray:
        """Colors compete for a box, so that a blue bus is not red."""
        if (color := self._get_color_column(attribute)) is None:
            return (
                ATTRIBUTE_SLOPE * self._gather_logits(Term("attribute", attribute, name), instances)
                + ATTRIBUTE_BIAS
            )
        column = self._photos.summaries["color_log_probabilities"][..., color]
        log_probabilities = instances.gather_values(column).astype(np.float32)
        return COLOR_SLOPE * (log_probabilities - np.log1p(1e-3 - np.exp(log_probabilities))) + COLOR_BIAS

    def _list_readings(self, edge: MatchedEdge) -> list[MatchedEdge]:
        """Return the edges whose ratios decide `edge`: itself, and for depth also its opposite."""
        if edge.predicate is None or edge.predicate in DIRECTIONS:
            return []
        if (
            edge.predicate in DEPTH_PREDICATES
            and CONVERSES[edge.predicate] in self._potentials.pairs.predicates.rows
        ):
            return [edge, edge._replace(predicate=CONVERSES[edge.predicate])]
        return [edge]

    def _compute_edge_table(
        self,
        graph: SceneGraph,
        edge: MatchedEdge,
        parameters: Mapping[MatchedEdge, np.ndarray],
        subjects: Instances,
        objects: Instances,
    ) -> np.ndarray:
        """`parameters` holds the pair network's parameters for each reading of `edge`."""
        if edge.predicate is None:
            return np.ones((*subjects.indices.shape, objects.indices.shape[1]), np.float32)
        if edge.predicate in DIRECTIONS:
            return compute_direction_probability(
                edge.predicate, subjects.boxes[:, :, None], objects.boxes[:, None]
            )
        readings = self._list_readings(edge)
        ratios = _run_pair_network(
            self._potentials.pairs.input_weights,
            np.array([parameters[reading] for reading in readings]),
            subjects.boxes,
            objects.boxes,
        )
        for reading, ratio in zip(readings, ratios, strict=True):
            ratio += self._gather_logits(Term("subject", str(reading.predicate)), subjects)[:, :, None]
            ratio += self._gather_logits(Term("object", str(reading.predicate)), objects)[:, None]
        if len(ratios) == 2:
            return sigmoid(DEPTH_SLOPE * (ratios[0] - ratios[1]))
        is_negated = graph.objects[edge.subject].absent or graph.objects[edge.object].absent
        return sigmoid(RELATIONSHIP_SLOPE * ratios[0] + is_negated * NEGATED_RELATIONSHIP_BIAS)

    def get_factors(self, graph: SceneGraph) -> tuple[list[Node], list[Edge]]:
        """`graph` is one of those given to the constructor, and has no alternatives."""
        if graph not in self._factors:
            if len(self._factors) >= MAX_CACHED_GRAPHS:
                del self._factors[next(iter(self._factors))]
            nodes, instances = self.build_nodes(graph)
            self._factors[graph] = nodes, self.build_edges(graph, instances)
        return self._factors[graph]

    def build_nodes(self, graph: SceneGraph) -> tuple[list[Node], list[Instances]]:
        counts, scene_words = count_instances(graph), list_scene_words(graph)
        nodes, node_instances = [], []
        for node in graph.objects:
            min_count = min(node.min_count, MAX_RESOLVED_COUNT)
            instances, existence = self._find_instances(node.name, counts[node.name])
            if node.name in scene_words:
                existence = self._add_scene_evidence(node.name, existence)
            position = np.ones_like(existence)
            for word in node.position:
                position *= compute_position_probability(word, instances.boxes)
            max_count = None if (node.max_count or 0) > MAX_RESOLVED_COUNT else node.max_count
            attributes = [
                sigmoid(sign * self._compute_attribute_logits(word, node.name, instances))
                for sign, words in ((1, node.attributes), (-1, node.negated_attributes))
                for word in words
            ]
            nodes.append(
                Node(
                    node.name,
                    node,
                    instances.boxes,
                    existence,
                    position,
                    attributes,
                    min_count,
                    max_count,
                    node.absent,
                )
            )
            node_instances.append(instances)
        return nodes, node_instances

    def build_edges(self, graph: SceneGraph, instances: Sequence[Instances]) -> list[Edge]:
        matched = match_edges(self._potentials, graph, self._embeddings)
        readings = [reading for edge in matched for reading in self._list_readings(edge)]
        rows = condition_edges(self._potentials, graph, readings, self._embeddings)
        parameters = dict(zip(readings, rows, strict=True))
        return [
            Edge(
                edge.subject,
                edge.object,
                str(edge.predicate),
                self._compute_edge_table(
                    graph, edge, parameters, instances[edge.subject], instances[edge.object]
                ),
            )
            for edge in matched
        ]
