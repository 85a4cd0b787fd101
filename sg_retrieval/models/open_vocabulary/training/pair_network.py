"""Learning how a true relationship differs from the pairs that other photos offer.

A mixture says how likely a geometry is, but a wrong photo's man also wears a shirt. What ranks photos is the
ratio to the pairs that other photos offer for the same two names, which a logistic loss estimates.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float32, Int
from scipy.sparse import csr_array
from torch.nn.functional import logsigmoid, softplus

from sg_retrieval.inference.factors.network import PAIR_FEATURE_COUNT, compute_pair_features
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.pack import EmbeddingBasis, PairNetwork
from sg_retrieval.models.open_vocabulary.predicates import CONVERSES, match_predicate_form
from sg_retrieval.models.open_vocabulary.training.examples import Examples
from sg_retrieval.models.open_vocabulary.training.optimizer import (
    Chunking,
    ChunkOptimizer,
    Penalty,
    create_parameter,
)

HIDDEN_UNITS = 32
NEGATIVE_PHOTOS = 12
PAIRS_PER_PHOTO = 2
PAIR_COUNT = 1 + NEGATIVE_PHOTOS * PAIRS_PER_PHOTO
BOXES_PER_NAME = 3
MAX_POOL_PHOTOS = 800
"""Each chunk draws its negatives from this many photos of a training set."""
NAME_PENALTY, PREDICATE_PENALTY = 10.0, 1.5
APPEARANCE_AXES, APPEARANCE_ROWS = 96, 10_000
APPEARANCE_PENALTY = 80.0
BATCH_SIZE = 256
_OPPOSITE_SIDES = {"left": "right", "right": "left"}


class _Rows(NamedTuple):
    """One row a relationship. Its first pair is the true one, and the others are negatives."""

    triplets: Int[np.ndarray, "rows 3"]
    """The subject's name, the predicate and the object's name, as rows of their bases."""
    box_indices: Int[np.ndarray, "rows pairs 2"]


def _mirror_predicate(predicate: str) -> str:
    return " ".join(_OPPOSITE_SIDES.get(word, word) for word in predicate.split())


def _list_positives(
    examples: Examples, photos: np.ndarray, names: EmbeddingBasis, predicates: EmbeddingBasis
) -> _Rows:
    """Keep the relationships whose two objects the detector has found, with its boxes."""
    match_predicate, rows = cache(partial(match_predicate_form, known=predicates.words)), []
    for photo, start in zip(photos, np.searchsorted(examples.object_photos, photos).tolist(), strict=True):
        for relationship in examples.graphs[photo].relationships:
            if match := match_predicate(relationship.predicate):
                ends = (start + relationship.subject, start + relationship.object)
                rows.append((predicates.rows[match.predicate], *ends[:: -1 if match.is_reversed else 1]))
    words, objects = np.hsplit(np.array(rows, int).reshape(-1, 3), [1])
    name_rows = np.array([names.rows.get(node.name, -1) for node in examples.objects], int)[objects]
    box_indices = examples.best_boxes[objects]
    is_kept = ((name_rows >= 0) & (box_indices >= 0)).all(axis=1)
    return _Rows(np.insert(name_rows, [1], words, axis=1)[is_kept], box_indices[is_kept, None])


def _find_likely_boxes(
    examples: Examples, photos: np.ndarray, name_weights: np.ndarray
) -> tuple[Float32[torch.Tensor, "names photos top"], Int[torch.Tensor, "names photos top"]]:
    """Return the log probabilities and the indices of each name's best boxes in each of `photos`."""
    box_count, parts = examples.boxes.shape[1], []
    for part in np.array_split(photos, -(-len(photos) // 32)):
        logits = torch.from_numpy(examples.project_photos(name_weights, part)).permute(2, 0, 1)
        parts.append(logits.topk(min(BOXES_PER_NAME, box_count)))
    logits, boxes = (torch.cat(column, dim=1) for column in zip(*parts, strict=True))
    return logsigmoid(logits.clamp(min=-100)), boxes + box_count * torch.from_numpy(photos)[:, None]


def _add_negatives(
    positives: _Rows, examples: Examples, photos: np.ndarray, name_weights: np.ndarray
) -> _Rows:
    """Draw likely boxes for each triplet's names, from those of `photos` that are not labelled with it."""
    pool = photos[torch.randperm(len(photos))[:MAX_POOL_PHOTOS].numpy()]
    used, ends = np.unique(positives.triplets[:, ::2], return_inverse=True)
    scores, boxes = _find_likely_boxes(examples, pool, name_weights[used])
    best_scores = scores[..., 0].contiguous()
    triplet_ids = np.unique(positives.triplets, axis=0, return_inverse=True)[1]
    own_photos = positives.box_indices[:, 0, 0] // examples.boxes.shape[1]
    labelled = csr_array(
        (np.ones(len(ends), bool), (triplet_ids, own_photos)), (len(ends), len(examples.graphs))
    )[:, pool]

    negatives = []
    for rows in np.array_split(np.arange(len(ends)), -(-len(ends) // 1024)):
        subjects, objects = torch.from_numpy(ends[rows]).T
        fit = best_scores[subjects] + best_scores[objects]
        fit.numpy()[labelled[triplet_ids[rows]].nonzero()] -= 1000
        # Gumbel noise makes the top few a weighted draw.
        fit -= torch.rand_like(fit).log_().neg_().log_()
        drawn = fit.topk(min(NEGATIVE_PHOTOS, len(pool)), dim=1).indices
        subject_cells, object_cells = (subjects[:, None], drawn), (objects[:, None], drawn)
        pairs = torch.stack(
            torch.broadcast_tensors(boxes[subject_cells][..., None], boxes[object_cells][..., None, :]),
            dim=-1,
        ).flatten(2, 3)
        joint = (scores[subject_cells][..., None] + scores[object_cells][..., None, :]).flatten(2)
        joint -= 30 * (pairs[..., 0] == pairs[..., 1])
        choices = joint.softmax(dim=2).flatten(0, 1).multinomial(PAIRS_PER_PHOTO, replacement=True)
        negatives.append(
            pairs.take_along_dim(choices.unflatten(0, drawn.shape)[..., None], dim=2).flatten(1, 2)
        )
    # A small dataset repeats its negatives, so that all rows have one length.
    repeated = torch.cat(negatives).numpy().take(range(PAIR_COUNT - 1), axis=1, mode="wrap")
    return _Rows(positives.triplets, np.hstack([positives.box_indices, repeated]))


def _concatenate_rows(parts: list[_Rows]) -> _Rows:
    return _Rows(*map(np.concatenate, zip(*parts, strict=True)))


def _add_converses(rows: _Rows, predicates: EmbeddingBasis) -> _Rows:
    """Add each row's converse: "a behind b" says "b in front of a"."""
    converses = np.array([predicates.rows.get(CONVERSES.get(word, ""), -1) for word in predicates.words], int)
    triplets = rows.triplets[:, ::-1].copy()
    triplets[:, 1] = converses[triplets[:, 1]]
    is_kept = triplets[:, 1] >= 0
    return _concatenate_rows([rows, _Rows(triplets[is_kept], rows.box_indices[is_kept, :, ::-1])])


def fit_appearance_basis(examples: Examples) -> Float32[np.ndarray, "axes width+1"]:
    """Return the principal components of the objects' standardized features, partly whitened, bias last."""
    box_indices = np.unique(np.append(examples.best_boxes.clip(0), 0))
    sample = examples.get_box_features(box_indices[:: max(1, len(box_indices) // APPEARANCE_ROWS)]).numpy()
    mean, scale = sample.mean(axis=0), 1 / (sample.std(axis=0) + 1e-6)
    standardized = (sample - mean) * scale
    variances, axes = (
        part[..., ::-1][..., :APPEARANCE_AXES]
        for part in np.linalg.eigh(standardized.T @ standardized / len(sample))
    )
    weights = (axes / np.sqrt(variances.clip(0) + variances.mean() + 1e-6)).T * scale
    return np.column_stack([weights, -weights @ mean])


class PairTrainer:
    def __init__(
        self,
        names: EmbeddingBasis,
        predicates: EmbeddingBasis,
        appearance_basis: np.ndarray,
        embeddings: TextEmbeddings,
        mirror: bool,
        chunking: Chunking,
    ) -> None:
        """With `mirror`, each step mirrors half of its rows."""
        self._names, self._predicates, self._appearance_basis = names, predicates, appearance_basis
        self._predicate_vectors = embeddings.get_phrase_vectors(predicates.words)
        self._predicate_codes = predicates.encode_words(predicates.words, self._predicate_vectors)
        self._name_codes = names.project_vectors(embeddings.get_phrase_vectors(names.words))
        self._mirrored_predicates = np.array(
            [predicates.rows.get(_mirror_predicate(word), -1) if mirror else -1 for word in predicates.words],
            int,
        )
        predicate_penalties = predicates.build_penalties(PREDICATE_PENALTY, PREDICATE_PENALTY, 1)
        code_penalties = np.pad(
            predicate_penalties, (0, 2 * self._name_codes.shape[1]), constant_values=NAME_PENALTY
        )
        self._input_weights = (0.3 * torch.randn(HIDDEN_UNITS, PAIR_FEATURE_COUNT)).requires_grad_()
        self._conditioning = create_parameter(len(code_penalties), 2 * HIDDEN_UNITS + 1)
        self._appearance = create_parameter(len(predicate_penalties), 2 * len(appearance_basis))
        with torch.no_grad():
            self._conditioning[len(predicate_penalties) - 1, HIDDEN_UNITS:-1].normal_(0, 0.1)
        penalties: list[Penalty] = [
            (self._input_weights, 1),
            (self._conditioning, torch.from_numpy(code_penalties)[:, None]),
            (self._appearance, APPEARANCE_PENALTY),
        ]
        self._optimizer = ChunkOptimizer(
            penalties, learning_rate=0.02, epochs=8 if mirror else 4, chunking=chunking
        )

    def _compute_logits(
        self, triplets: np.ndarray, boxes: Float32[np.ndarray, "rows pairs 2 4"], components: torch.Tensor
    ) -> Float32[torch.Tensor, "rows pairs"]:
        subjects, words, objects = triplets.T
        # This is `encode_triplets`, with each word's code looked up.
        codes = torch.from_numpy(
            np.hstack([self._predicate_codes[words], self._name_codes[subjects], self._name_codes[objects]])
        )
        geometry = torch.from_numpy(compute_pair_features(*boxes.reshape(-1, 2, 4).swapaxes(0, 1)))
        hidden_biases, output_weights, biases = (codes @ self._conditioning).split(HIDDEN_UNITS, dim=1)
        hidden = (
            (geometry @ self._input_weights.T).unflatten(0, boxes.shape[:2]) + hidden_biases[:, None]
        ).relu_()
        appearance_weights = codes[:, : len(self._appearance)] @ self._appearance
        return (output_weights[:, None] @ hidden.mT + appearance_weights[:, None] @ components.mT)[
            :, 0
        ] + biases

    def fit_chunk(self, examples: Examples, photos: np.ndarray, name_weights: np.ndarray) -> None:
        """Learn from the photos of `examples` at the indices `photos`. `name_weights` find the negatives."""
        parts = [_Rows(np.zeros((0, 3), int), np.zeros((0, PAIR_COUNT, 2), int))]
        for source in np.unique(examples.sources[photos]):
            source_photos = photos[examples.sources[photos] == source]
            positives = _list_positives(examples, source_photos, self._names, self._predicates)
            if len(positives.triplets):
                parts.append(_add_negatives(positives, examples, source_photos, name_weights))
        rows = _add_converses(_concatenate_rows(parts), self._predicates)
        is_used = np.bincount(rows.box_indices.ravel(), minlength=examples.is_valid.size) > 0
        components = torch.from_numpy(examples.project_boxes(self._appearance_basis, np.flatnonzero(is_used)))
        component_rows = is_used.cumsum() - 1

        def compute_loss(batch: torch.Tensor) -> torch.Tensor:
            triplets, box_indices = (part[batch.numpy()] for part in rows)
            boxes = examples.boxes.reshape(-1, 4).take(box_indices, axis=0)
            mirrored_words = self._mirrored_predicates[triplets[:, 1]]
            is_mirrored = (mirrored_words >= 0) & (torch.rand(len(batch)).numpy() < 0.5)
            triplets[is_mirrored, 1] = mirrored_words[is_mirrored]
            boxes[is_mirrored, ..., 0] = 1 - boxes[is_mirrored, ..., 0] - boxes[is_mirrored, ..., 2]
            batch_components = components.index_select(
                0, torch.from_numpy(component_rows[box_indices.ravel()])
            )
            logits = self._compute_logits(triplets, boxes, batch_components.view(len(batch), PAIR_COUNT, -1))
            return softplus(-logits[:, 0]).sum() + softplus(logits[:, 1:]).mean(dim=1).sum()

        self._optimizer.fit_chunk(compute_loss, len(rows.triplets), BATCH_SIZE)

    def export_network(self) -> PairNetwork:
        return PairNetwork(
            self._predicates,
            self._predicate_vectors,
            self._input_weights.detach().numpy(),
            self._conditioning.detach().numpy(),
            self._appearance_basis,
            self._appearance.detach().numpy(),
        )
