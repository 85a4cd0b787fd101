"""Fit the basis in which an index stores box features. It wrote sg_retrieval/search/feature_basis.h5.

The basis minimizes the squared error of a box's logit, averaged over boxes and over linear classifiers. Half
of that average is over OWL-ViT's own weights for many texts, and the rest is a prior for trained classifiers.
It uses no labels and no trained weights, so it favors no pack.
"""

import argparse
from pathlib import Path

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.core.photo_files import scan_photos
from sg_retrieval.core.photos import open_photo
from sg_retrieval.search.codec import FeatureBasis, compute_network_digest
from sg_retrieval.search.model import DEFAULT_PACK, Model

AXIS_COUNT = 336
PRIOR_WEIGHT = 0.5
SCALAR_FEATURE_COUNT = 3
"""The gain, the shift and the match to any name, which a classifier can weight heavily."""


def compute_matrix_power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, 1e-12 * values.max()) ** exponent) @ vectors.T


def fit_basis(features: np.ndarray, text_weights: np.ndarray, network_digest: str) -> FeatureBasis:
    """`features` has a row per selected box, and `text_weights` one per text."""
    deviations, correlation = features.std(axis=0, dtype=float), np.corrcoef(features.T)
    standardized = text_weights * deviations
    scalars = np.diag(np.arange(len(deviations)) >= len(deviations) - SCALAR_FEATURE_COUNT)
    # Regularized training gives a direction a weight that falls with the direction's variance.
    parts = standardized.T @ standardized, compute_matrix_power(correlation, -0.5), scalars
    moments = sum(
        weight * part / np.sum(part * correlation)
        for weight, part in zip((1, PRIOR_WEIGHT, PRIOR_WEIGHT), parts, strict=True)
    )
    root = compute_matrix_power(moments, 0.5)
    values, vectors = np.linalg.eigh(root @ correlation @ root)
    axes = (root @ vectors / np.sqrt(np.abs(values)))[:, ::-1][:, :AXIS_COUNT]
    encoder = (axes / deviations[:, None]).astype(np.float16)
    # The least-squares decoder of the rounded encoder.
    cross = encoder.T.astype(float) @ (correlation * np.outer(deviations, deviations))
    decoder = np.linalg.solve(cross @ encoder, cross).astype(np.float16)
    return FeatureBasis(
        network_digest, features.mean(axis=0, dtype=float).astype(np.float32), encoder, decoder
    )


def compute_text_weights(model: Model) -> np.ndarray:
    """Return OWL-ViT's weights for the pack's names, and for each of its attributes before several names."""
    potentials, rng = model.pack.potentials, np.random.default_rng(0)
    names = potentials.names.basis.words
    phrases = [
        f"{word} {name}" for word in potentials.attributes.basis.words for name in rng.choice(names, 5)
    ]
    vectors = np.vstack([potentials.vocabulary_vectors, model.encode_phrases(phrases).phrase_vectors])
    return potentials.detector.compute_weights(vectors)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.search_basis", description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory of about 1,500 photos")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    model = Model(DEFAULT_PACK)
    detector = model.pack.potentials.detector
    features = [
        detector.select_boxes(model.extract_regions(open_photo(path, model.features.photo_size))).features
        for path in scan_photos(arguments.photos).paths
    ]
    basis = fit_basis(
        np.concatenate(features, dtype=np.float32),
        compute_text_weights(model),
        compute_network_digest(detector),
    )
    store.save_record(arguments.output, basis)


if __name__ == "__main__":
    main()
