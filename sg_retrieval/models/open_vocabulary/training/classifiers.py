"""Learning what to add to OWL-ViT's logits for names and for attributes.

With a median of twenty examples a label, most of the gain comes from what similar words share.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float32
from scipy.sparse import csr_array
from torch.nn.functional import binary_cross_entropy_with_logits

from sg_retrieval.models.linear import Whitening
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings, format_attribute_phrase
from sg_retrieval.models.open_vocabulary.instances import list_covered_names
from sg_retrieval.models.open_vocabulary.pack import (
    Classifiers,
    Detector,
    EmbeddingBasis,
    compute_attribute_matches,
)
from sg_retrieval.models.open_vocabulary.training.examples import Examples
from sg_retrieval.models.open_vocabulary.training.labels import LabelCounts
from sg_retrieval.models.open_vocabulary.training.optimizer import (
    Chunking,
    ChunkOptimizer,
    Penalty,
    create_parameter,
)
from sg_retrieval.parsing.inflection import singularize

# Logits are centered on these while they train, which decorrelates a gain from a bias.
MEAN_NAME_LOGIT, MEAN_ATTRIBUTE_LOGIT = -5.0, -3.0
# Adam moves every parameter equally fast, and one gain has the effect of hundreds of weights.
GAIN_STEP = 0.3
MIN_ASSIGNMENT = 0.15
FULL_RATE_BOXES = 16
"""A step samples an unassigned box of objectness rank r with probability FULL_RATE_BOXES / r."""


class _LinearModel:
    """The trainable part of `Classifiers`, whose parameters apply to whitened features."""

    def __init__(
        self, basis: EmbeddingBasis, whitening: Whitening, embeddings: TextEmbeddings, gains: list[float]
    ) -> None:
        self.basis, self.whitening = basis, whitening
        self.coordinates = torch.from_numpy(
            basis.encode_words(basis.words, embeddings.get_phrase_vectors(basis.words))[:, len(basis.words) :]
        )
        code_size = len(basis.words) + self.coordinates.shape[1]
        self.weights, self.biases = (
            create_parameter(code_size, len(whitening.mean)),
            create_parameter(code_size),
        )
        self.initial_gains, self.gain_changes = torch.tensor(gains), create_parameter(len(gains))
        self.mean = torch.from_numpy(whitening.mean)
        self.unwhitening = torch.from_numpy(whitening.mixing.T * whitening.scale).float()

    @property
    def gains(self) -> torch.Tensor:
        return self.initial_gains + GAIN_STEP * self.gain_changes

    def compute_word_weights(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each word's weights and bias on raw features, since a batch has fewer words than boxes."""
        word_count = len(self.coordinates)
        whitened, biases = (
            parameter[:word_count] + self.coordinates @ parameter[word_count:]
            for parameter in (self.weights, self.biases)
        )
        weights = whitened @ self.unwhitening
        return weights, biases - weights @ self.mean

    def list_penalties(self, own: float, similar: float, shared: float) -> list[Penalty]:
        return [
            (self.weights, torch.from_numpy(self.basis.build_penalties(own, similar, shared))[:, None]),
            (self.biases, torch.from_numpy(self.basis.build_penalties(1, 1, 0))),
            (self.gain_changes, 1.0),
        ]

    def export_classifiers(self, offset: float) -> Classifiers:
        weights = self.whitening.unwhiten_weights(
            torch.column_stack([self.weights, self.biases]).detach().numpy()
        )
        weights[-1, -1] += offset
        return Classifiers(self.basis, weights, self.gains.detach().numpy())


def _map_implied_names(labels: set[str], basis: EmbeddingBasis) -> dict[str, list[int]]:
    """Return the rows of `basis` that each label is an example of.

    A man is also an example of "person". A box labelled "trees" is none of "tree".
    """
    general_rows = defaultdict(list)
    for row, name in enumerate(basis.words):
        for covered in list_covered_names(name) - {singularize(name)}:
            general_rows[covered].append(row)
    return {
        label: general_rows.get(singularize(label), []) + ([basis.rows[label]] if label in basis.rows else [])
        for label in labels
    }


def _build_name_targets(examples: Examples, basis: EmbeddingBasis) -> csr_array:
    """Return the target of each box for each name of `basis`."""
    implied = _map_implied_names({node.name for node in examples.objects}, basis)
    rows = [implied[node.name] for node in examples.objects]
    columns = np.array([row for part in rows for row in part], int)
    names = csr_array(
        (np.ones(len(columns), np.float32), columns, np.cumsum([0, *map(len, rows)])),
        (len(rows), len(basis.words)),
    )
    objects, box_indices, weights = examples.list_assignments(0)
    return (
        csr_array((weights, (box_indices, objects)), (examples.is_valid.size, len(rows))) @ names
    ).minimum(1)


class NameTrainer:
    """Until the first `fit_chunk`, the classifiers leave OWL-ViT's logits as they are."""

    def __init__(
        self,
        detector: Detector,
        basis: EmbeddingBasis,
        whitening: Whitening,
        embeddings: TextEmbeddings,
        label_counts: Sequence[LabelCounts],
        chunking: Chunking,
    ) -> None:
        """`label_counts` has one entry a training set, which says nothing of a name that it never labels."""
        self._model = _LinearModel(basis, whitening, embeddings, [1.0])
        self._zero_shot = torch.from_numpy(
            detector.compute_weights(embeddings.get_phrase_vectors(basis.words))
        )
        self._labelled_rows = [
            np.flatnonzero([name in counts.names for name in basis.words]) for counts in label_counts
        ]
        # Datasets differ in how much they label. Logits are kept on the scale of the main one.
        self._rate_offsets = create_parameter(len(label_counts) - 1)
        penalties = [*self._model.list_penalties(1.5, 0.75, 0.01), (self._rate_offsets, 0)]
        self._optimizer = ChunkOptimizer(penalties, learning_rate=0.1, epochs=6, chunking=chunking)

    def _compute_word_weights(self) -> tuple[torch.Tensor, torch.Tensor]:
        (weights, biases), gain = self._model.compute_word_weights(), self._model.gains
        return weights + gain * self._zero_shot, biases + MEAN_NAME_LOGIT * (1 - gain)

    def compute_name_weights(self) -> Float32[np.ndarray, "names width+1"]:
        return torch.column_stack(self._compute_word_weights()).detach().numpy()

    def fit_chunk(self, examples: Examples, photos: np.ndarray) -> None:
        """Learn from the photos of `examples` at the indices `photos`."""
        all_targets, box_count = _build_name_targets(examples, self._model.basis), examples.boxes.shape[1]
        targets = [all_targets[:, rows] for rows in self._labelled_rows]
        assigned = all_targets.sum(axis=1).reshape(-1, box_count) / MIN_ASSIGNMENT
        rates = np.maximum(assigned, FULL_RATE_BOXES / np.arange(1, box_count + 1, dtype=np.float32))
        rates = rates.clip(max=1) * examples.is_valid

        def compute_loss(batch: torch.Tensor) -> torch.Tensor:
            """Return a surrogate with the gradient of the logistic loss, which takes far fewer passes."""
            (weights, biases), total = self._compute_word_weights(), torch.zeros(())
            batch_photos = photos[batch.numpy()]
            for source, (rows, offset) in enumerate(
                zip(self._labelled_rows, [0, *self._rate_offsets], strict=True)
            ):
                part = batch_photos[examples.sources[batch_photos] == source]
                sampled, boxes = np.nonzero(torch.rand(len(part), box_count).numpy() < rates[part])
                box_indices = part[sampled] * box_count + boxes
                features = examples.get_box_features(box_indices)
                source_weights, source_biases = weights[rows], biases[rows] + offset
                with torch.no_grad():
                    errors = torch.addmm(source_biases, features, source_weights.T).sigmoid_()
                    positives = targets[source][box_indices].tocoo()
                    errors.numpy()[positives.coords] -= positives.data
                    errors /= torch.from_numpy(rates.ravel()[box_indices, None])
                total += (source_weights * (errors.T @ features)).sum() + source_biases @ errors.sum(dim=0)
            return total

        self._optimizer.fit_chunk(compute_loss, len(photos), max(32, len(photos) // 40))

    def export_classifiers(self) -> Classifiers:
        return self._model.export_classifiers(MEAN_NAME_LOGIT * (1 - self._model.gains.item()))


class AttributeTrainer:
    """Compares a box only with boxes of the same name, so that "is an object" is not counted twice."""

    def __init__(
        self,
        detector: Detector,
        basis: EmbeddingBasis,
        whitening: Whitening,
        embeddings: TextEmbeddings,
        label_counts: Sequence[LabelCounts],
        chunking: Chunking,
    ) -> None:
        """An attribute trains on a name if `label_counts` pairs them and `embeddings` has their phrase."""
        self._model = _LinearModel(basis, whitening, embeddings, [0.5, 0.0])
        self._has_attributes = np.array([bool(counts.attributes) for counts in label_counts])
        phrases, words_by_name = set(embeddings.phrases), defaultdict(set)
        for word, name in (pair for counts in label_counts for pair in counts.pairs):
            if word in basis.rows and name in phrases and format_attribute_phrase(word, name) in phrases:
                words_by_name[name].add(word)
        self._name_rows = {name: row for row, name in enumerate(words_by_name)}
        self._is_paired = np.zeros((len(words_by_name), len(basis.words)), bool)
        self._phrase_weights, word_weights = [], np.zeros((len(basis.words), len(whitening.mean)), np.float32)
        for row, (name, words) in enumerate(words_by_name.items()):
            columns = sorted(basis.rows[word] for word in words)
            pairs = [(basis.words[column], name) for column in columns]
            phrase_weights, word_weights[columns] = compute_attribute_matches(
                detector, basis, pairs, embeddings
            )
            self._phrase_weights.append(np.pad(phrase_weights, ((0, 0), (0, 1))))
            self._is_paired[row, columns] = True
        self._word_weights = torch.from_numpy(word_weights)
        # How common an attribute is for a name is the same in every photo, so only training needs it.
        self._priors = create_parameter(*self._is_paired.shape)
        penalties = [*self._model.list_penalties(1.0, 0.2, 0.1), (self._priors, 1.0)]
        self._optimizer = ChunkOptimizer(penalties, learning_rate=0.1, epochs=8, chunking=chunking)

    def fit_chunk(self, examples: Examples) -> None:
        word_rows = self._model.basis.rows
        object_names = np.array([self._name_rows.get(node.name, -1) for node in examples.objects], int)
        is_used = (object_names >= 0) & self._has_attributes[examples.sources[examples.object_photos]]
        labels = np.zeros((len(object_names), len(word_rows)), bool)
        for index, node in enumerate(examples.objects):
            for word in word_rows.keys() & node.attributes:
                labels[index, word_rows[word]] = True
        assignments = examples.list_assignments(MIN_ASSIGNMENT)
        objects, box_indices, loss_weights = (part[is_used[assignments.objects]] for part in assignments)
        names = object_names[objects]
        phrase_matches = np.zeros((len(objects), len(word_rows)), np.float16)
        for name, phrase_weights in enumerate(self._phrase_weights):
            rows = np.flatnonzero(names == name)
            cells = np.ix_(rows, self._is_paired[name])
            phrase_matches[cells] = examples.project_boxes(phrase_weights, box_indices[rows])

        def compute_loss(batch: torch.Tensor) -> torch.Tensor:
            rows, (phrase_gain, word_gain) = batch.numpy(), self._model.gains
            weights, biases = self._model.compute_word_weights()
            logits = (
                examples.get_box_features(box_indices[rows]) @ (weights + word_gain * self._word_weights).T
                + (biases + MEAN_ATTRIBUTE_LOGIT)
                + phrase_gain * torch.from_numpy(phrase_matches[rows]).float()
                + self._priors.index_select(0, torch.from_numpy(names[rows]))
            )
            return binary_cross_entropy_with_logits(
                logits,
                torch.from_numpy(labels[objects[rows]]).float(),
                torch.from_numpy(self._is_paired[names[rows]] * loss_weights[rows, None]),
                reduction="sum",
            )

        self._optimizer.fit_chunk(compute_loss, len(objects), max(1024, len(objects) // 40))

    def export_classifiers(self) -> Classifiers:
        return self._model.export_classifiers(MEAN_ATTRIBUTE_LOGIT)
