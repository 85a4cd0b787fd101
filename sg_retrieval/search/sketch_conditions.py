"""The second stage of candidate selection: positions, colors and relationships, looked up in tables."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from jaxtyping import Float32

from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.models.linear import sigmoid
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.instances import Instances
from sg_retrieval.models.open_vocabulary.pack import OpenPotentials, get_color_index
from sg_retrieval.models.open_vocabulary.photo_batch import PhotoBatch
from sg_retrieval.models.open_vocabulary.truth import (
    COLOR_BIAS,
    COLOR_SLOPE,
    TruthModel,
    compute_position_probability,
)
from sg_retrieval.search.codec import load_codec
from sg_retrieval.search.sketch_kernels import (
    GRID_SIZE,
    MAX_OFFSET,
    OFFSET_BINS,
    RATIO_BINS,
    SIZE_BINS,
    Bytes,
    compute_evidence,
    sum_pairs,
)
from sg_retrieval.search.sketch_regression import SketchName
from sg_retrieval.search.sketch_scan import RowGroups
from sg_retrieval.search.sketches import CODES_PER_NAT, DETECTION_BLOCKS, LOGITS, encode_logits

MIN_EVIDENCE_LOGIT = -4.0
"""A box's evidence is its logit above this."""
OBJECT_WEIGHT, OBJECT_RANGE = 0.8, (1, 20)
PAIR_WEIGHT, PAIR_RANGE = 0.6, (2, 200)
"""The weight of the log of the summed evidence, and the range beyond which that sum hardly matters."""
TYPICAL_SIZE = 0.4
"""Of the larger box of a pair, as a fraction of the photo."""


def list_colors(potentials: OpenPotentials, attributes: Iterable[str]) -> list[int]:
    """Return the rows of a sketch's `colors` that are among `attributes`."""
    colors = map(get_color_index, attributes) if len(potentials.color_weights) else ()
    return [color for color in colors if color is not None]


def _build_position_table(node: SceneObject) -> Float32[np.ndarray, "grid grid sizes"]:
    x, y, size_bins = np.indices((GRID_SIZE, GRID_SIZE, SIZE_BINS)) + 0.5
    sides = 2 ** ((size_bins - SIZE_BINS) / 2)
    boxes = np.stack([x / GRID_SIZE - sides / 2, y / GRID_SIZE - sides / 2, sides, sides], axis=3)
    table = np.ones(sides.shape, np.float32)
    for word in node.position:
        table *= compute_position_probability(word, boxes)
    return table


def build_typical_pairs() -> Float32[np.ndarray, "2 bins*bins 4"]:
    """Return a subject's box and an object's for each horizontal and vertical bin of `sum_pairs`."""
    offset_bins, ratio_bins = np.indices((OFFSET_BINS, RATIO_BINS)).reshape(2, -1) + 0.5
    offsets, log_ratios = (2 * offset_bins / OFFSET_BINS - 1) * MAX_OFFSET, ratio_bins - RATIO_BINS / 2
    signs = np.array([[-1], [1]])
    sizes = TYPICAL_SIZE * 2 ** np.minimum(signs * log_ratios, 0)
    starts = 0.5 + signs * offsets * TYPICAL_SIZE / 2 - sizes / 2
    x, y = np.indices((len(offsets), len(offsets))).reshape(2, -1)
    return np.stack([starts[:, x], starts[:, y], sizes[:, x], sizes[:, y]], axis=2, dtype=np.float32)


def _build_pair_table(
    potentials: OpenPotentials, graph: SceneGraph, edge: Relationship, embeddings: TextEmbeddings
) -> Float32[np.ndarray, "horizontal_bins vertical_bins"]:
    """Return the scorer's probability of `edge` for each bin, between boxes of average appearance."""
    subjects, targets = build_typical_pairs()
    indices, codec = np.zeros((len(subjects), 1), int), load_codec(potentials.detector)
    photos = PhotoBatch(
        np.arange(len(subjects) + 1),
        subjects,
        lambda weights: np.repeat(codec.encode_weights(weights)[1][:, None], len(subjects), axis=1),
        np.empty(0),
        {"top_name_indices": indices, "top_name_logits": indices},
    )
    instances = [
        Instances(
            indices, (subjects if index == edge.subject else targets)[:, None], np.empty(0), np.empty(0)
        )
        for index in range(len(graph.objects))
    ]
    graph = replace(graph, relationships=(edge,))
    (factor,) = TruthModel(potentials, photos, embeddings, [graph]).build_edges(graph, instances)
    return factor.table.astype(np.float32).reshape(OFFSET_BINS * RATIO_BINS, -1)


def _sum_logs(sums: Float32[np.ndarray, "conditions photos"], floor: float, ceiling: float) -> np.ndarray:
    return np.log(np.minimum(sums + floor, ceiling)).sum(axis=0)


class SketchConditions:
    """The conditions on the required objects of one variant of a query. It is false if there are none."""

    def __init__(
        self,
        potentials: OpenPotentials,
        graph: SceneGraph,
        embeddings: TextEmbeddings,
        names: Mapping[str, SketchName],
    ) -> None:
        required = {
            index: node for index, node in enumerate(graph.objects) if node.min_count and not node.absent
        }
        self._pair_tables = {
            edge: _build_pair_table(potentials, graph, edge, embeddings)
            for edge in graph.relationships
            if {edge.subject, edge.object} <= required.keys()
        }
        self._conditioned = [
            index
            for index, node in required.items()
            if node.position or list_colors(potentials, node.attributes)
        ]
        self._objects = {}
        for index in {
            *self._conditioned,
            *(end for edge in self._pair_tables for end in (edge.subject, edge.object)),
        }:
            node = required[index]
            colors = list_colors(potentials, node.attributes)[:1]
            color_table = sigmoid(COLOR_SLOPE * LOGITS + COLOR_BIAS) if colors else np.ones_like(LOGITS)
            tables = _build_position_table(node) / CODES_PER_NAT, color_table
            self._objects[index] = node.name, names[node.name].build_model(), colors, tables

    def __bool__(self) -> bool:
        return bool(self._objects)

    def _sum_evidence(self, groups: RowGroups, best_codes: Mapping[str, Bytes]) -> np.ndarray:
        min_code, parts, start = int(encode_logits(np.array(MIN_EVIDENCE_LOGIT))), [], 0
        for segment, rows in groups:
            names, codes, boxes, _ = map(segment.sketch_blocks.__getitem__, DETECTION_BLOCKS)
            evidence = {}
            for index, (word, model, colors, tables) in self._objects.items():
                # Without a color, the table is constant and any bytes will do.
                color_codes = segment.load_color_sketch(*colors) if colors else codes.reshape(len(codes), -1)
                best = best_codes[word][start : start + len(rows)]
                evidence[index] = compute_evidence(
                    names, codes, boxes, color_codes, rows, model, best, min_code, *tables
                )
            start += len(rows)
            parts.append(
                [evidence[index].sum(axis=1) for index in self._conditioned]
                + [
                    sum_pairs(boxes, rows, evidence[edge.subject], evidence[edge.object], table)
                    for edge, table in self._pair_tables.items()
                ]
            )
        return np.hstack(parts)

    def score_photos(
        self, groups: RowGroups, best_codes: Mapping[str, Bytes]
    ) -> Float32[np.ndarray, " photos"]:
        objects, pairs = np.split(self._sum_evidence(groups, best_codes), [len(self._conditioned)])
        return OBJECT_WEIGHT * _sum_logs(objects, *OBJECT_RANGE) + PAIR_WEIGHT * _sum_logs(pairs, *PAIR_RANGE)
