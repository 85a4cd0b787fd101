"""The third stage of candidate selection: the scorer itself, on a few boxes of each photo's sketch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float32

from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.models.linear import log_sigmoid
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.pack import OpenPotentials
from sg_retrieval.models.open_vocabulary.photo_batch import PhotoBatch, Term
from sg_retrieval.models.open_vocabulary.truth import TruthModel, count_instances
from sg_retrieval.search.sketch_conditions import list_colors
from sg_retrieval.search.sketch_kernels import Bytes, choose_instances, estimate_logits
from sg_retrieval.search.sketch_regression import (
    NameModel,
    SketchName,
    build_logit_table,
    encode_models,
    encode_vocabulary,
)
from sg_retrieval.search.sketch_scan import RowGroups, WholePhotoMatrix
from sg_retrieval.search.sketches import (
    APPEARANCE_ZERO,
    CODES_PER_DEVIATION,
    CODES_PER_NAT,
    DETECTION_BLOCKS,
    LOGITS,
    MAX_BYTE,
    find_appearance_axes,
)

UNLISTED_LOGIT = -7.0
"""Of a name on a box that gives no sign of it."""
COVERED_PENALTY = 2.0
"""On a box that lists only a name that it covers, a name's logit is lower by this much."""
LOG_PROBABILITIES = log_sigmoid(LOGITS)


def _gather_instances(
    groups: RowGroups, searches: Sequence[tuple[NameModel, Bytes, int]], colors: Sequence[int]
) -> list[np.ndarray]:
    """Return the estimated codes of the instances of `searches`, their blocks, and each of their `colors`."""
    parts, start = [], 0
    for segment, rows in groups:
        blocks = names, codes, boxes, _ = list(map(segment.sketch_blocks.__getitem__, DETECTION_BLOCKS))
        instances = (
            choose_instances(names, codes, boxes, rows, model, best_codes[start : start + len(rows)], count)
            for model, best_codes, count in searches
        )
        chosen, estimates = (np.concatenate(arrays, axis=1) for arrays in zip(*instances, strict=True))
        parts.append(
            [estimates]
            + [block.reshape(-1, block.shape[2]).take(chosen, axis=0) for block in blocks]
            + [segment.load_color_sketch(color).take(chosen) for color in colors]
        )
        start += len(rows)
    return list(map(np.concatenate, zip(*parts, strict=True)))


class SketchTruthModel(TruthModel):
    """The factors of `graphs`, all of whose names are known, from the sketches of `groups`."""

    def __init__(
        self,
        potentials: OpenPotentials,
        groups: RowGroups,
        embeddings: TextEmbeddings,
        graphs: Sequence[SceneGraph],
        names: Mapping[str, SketchName],
        best_codes: Mapping[str, Bytes],
    ) -> None:
        """`best_codes` are over all boxes of each photo, including those outside its sketch."""
        nodes = [node for graph in graphs for node in graph.objects]
        colors = list_colors(
            potentials, {word for node in nodes for word in (*node.attributes, *node.negated_attributes)}
        )
        counts = np.max([[count_instances(graph).get(word, 0) for word in names] for graph in graphs], axis=0)
        searches = [
            (name.build_model(), best_codes[word], count)
            for (word, name), count in zip(names.items(), counts, strict=True)
        ]
        estimates, self._names, self._codes, boxes, appearance, *color_codes = _gather_instances(
            groups, searches, colors
        )
        self._appearance = (
            appearance.reshape(-1, appearance.shape[2]) - np.float32(APPEARANCE_ZERO)
        ) / CODES_PER_DEVIATION
        photo_count, box_count, _ = boxes.shape
        indices = np.broadcast_to(np.arange(box_count), (photo_count, box_count))
        self._instance_indices = dict(zip(names, np.hsplit(indices, counts.cumsum()[:-1]), strict=True))
        log_probabilities = np.zeros((len(potentials.color_weights), photo_count, box_count), np.float32)
        for color, codes in zip(colors, color_codes, strict=True):
            log_probabilities[color] = LOG_PROBABILITIES.take(codes)
        whole_photos: Any = WholePhotoMatrix(groups)
        self.photos = PhotoBatch(
            box_count * np.arange(photo_count + 1),
            np.maximum(boxes.reshape(-1, 4), np.float32(0.5)) / MAX_BYTE,
            lambda weights: np.array(list(map(self._estimate_products, weights))),
            whole_photos,
            {
                "top_name_indices": self._names,
                "top_name_logits": LOGITS.take(self._codes),
                "color_log_probabilities": np.moveaxis(log_probabilities, 0, 2),
                "presence": np.broadcast_to(np.float32(1), (photo_count, len(potentials.co_occurrence))),
            },
        )
        super().__init__(potentials, self.photos, embeddings, graphs)
        estimates = np.maximum(LOGITS[0] + estimates / CODES_PER_NAT, UNLISTED_LOGIT)
        for word, name in names.items():
            logits = self.logits[Term("name", word)] = self._estimate_own_logits(name, estimates).ravel()
            weights = potentials.detector.compute_weights(embeddings.get_phrase_vectors([word]))
            intercept, slope = name.model.regress_model(encode_models(potentials, weights))
            self.logits[Term("zero_shot", word)] = intercept + slope * logits

    def _get_instance_indices(self, name: str) -> np.ndarray:
        return self._instance_indices[name]

    def _estimate_products(self, weights: np.ndarray) -> np.ndarray:
        """The part of `weights` along the appearance axes is stored, and the rest is regressed on names."""
        potentials = self._potentials
        target, axes = (
            encode_models(potentials, weights[None]),
            encode_models(potentials, find_appearance_axes(potentials)),
        )
        along_axes = axes.weights @ target.weights[0]
        rest = target._replace(weights=target.weights - along_axes @ axes.weights)
        table = build_logit_table(*encode_vocabulary(potentials).regress_model(rest))
        return estimate_logits(self._names, self._codes, table).ravel() + self._appearance @ along_axes

    def _estimate_own_logits(
        self, name: SketchName, estimates: np.ndarray
    ) -> Float32[np.ndarray, "photos boxes"]:
        """`estimates` include the names that `name` covers. Only its own instances' values are used."""
        intercepts = np.select([name.is_same, name.covers], [0, -COVERED_PENALTY], LOGITS[0])
        listed = estimate_logits(self._names, self._codes, build_logit_table(intercepts, name.covers))
        return np.where(listed > LOGITS[0], listed, estimates)
