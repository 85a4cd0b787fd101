"""Linear models of box features: batched scoring and feature whitening."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32

from sg_retrieval.features.runtime import resolve_device

SAMPLE_ROWS = 30_000
"""Approximate number of rows that callers pass to `fit_whitening`."""


def compute_products(
    weights: Float32[np.ndarray, "labels width"], features: Float[np.ndarray, "boxes width"], device: str
) -> Float32[np.ndarray, "labels boxes"]:
    """Return `weights @ features.T`, computed on `device` if CUDA is usable and otherwise on the CPU."""
    if device == "cpu" or resolve_device("auto") != "cuda":
        return weights @ features.astype(np.float32, copy=False).T
    import torch

    device_weights, device_features = (
        torch.tensor(array, device="cuda" if device == "auto" else device) for array in (weights, features)
    )
    return (device_weights @ device_features.float().T).cpu().numpy()


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.minimum(-logits, 80)))


def log_sigmoid(logits: np.ndarray) -> np.ndarray:
    """Equivalent to `scipy.special.log_expit`, but several times as fast: NumPy vectorizes exp and log."""
    return np.minimum(logits, 0) - np.log(1 + np.exp(-np.abs(logits)))


class Whitening(NamedTuple):
    """The affine transform `((features - mean) * scale) @ mixing`."""

    mean: Float32[np.ndarray, " width"]
    scale: Float32[np.ndarray, " width"]
    mixing: Float32[np.ndarray, "width width"]
    """Empty if features are only standardized."""

    def whiten_features(self, features: Float[np.ndarray, "rows width"]) -> Float32[np.ndarray, "rows width"]:
        standardized = (features - self.mean) * self.scale
        return standardized @ self.mixing if self.mixing.size else standardized

    def unwhiten_weights(
        self, weights: Float32[np.ndarray, "labels width+1"]
    ) -> Float32[np.ndarray, "labels width+1"]:
        """Convert linear models of whitened features (bias last) to equivalent models of raw features."""
        raw_weights = (weights[:, :-1] @ self.mixing.T if self.mixing.size else weights[:, :-1]) * self.scale
        return np.column_stack([raw_weights, weights[:, -1] - raw_weights @ self.mean])


def fit_whitening(features: Float[np.ndarray, "rows width"], strength: float) -> Whitening:
    """Fit a transform that gives the rows of `features` a mean squared norm of 1.

    `strength` interpolates the matrix to invert between the identity (0) and the correlation matrix (1).
    """
    from scipy.linalg import solve_triangular

    sample = features.astype(np.float32)
    mean, deviation = sample.mean(axis=0), sample.std(axis=0)
    scale = 1 / np.maximum(deviation, 0.05 * deviation.mean() + 1e-6)
    standardized = (sample - mean) * scale
    if not strength:
        return Whitening(
            mean, scale / np.sqrt(max(standardized.var(axis=0).sum(), 1)), np.zeros((0, 0), np.float32)
        )
    correlation = standardized.T @ standardized / len(standardized)
    identity = np.eye(len(mean), dtype=np.float32)
    # Whitening transforms differ only by a rotation, and the Cholesky one is the fastest to compute.
    factor = np.linalg.cholesky(strength * correlation + (1 - strength) * identity)
    mixing = solve_triangular(factor, identity, lower=True).T
    return Whitening(mean, scale / np.sqrt(max(np.vdot(correlation @ mixing, mixing), 1)), mixing)
