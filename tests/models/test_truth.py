import numpy as np

from sg_retrieval.inference.factors.network import PAIR_FEATURE_COUNT, compute_pair_features
from sg_retrieval.models.open_vocabulary.truth import PAIR_CHUNK_SIZE, _run_pair_network


def test_pair_network_matches_solver_features():
    """The NumPy path must see the same geometry as the compiled one, across chunk boundaries."""
    rng, photo_count, unit_count = np.random.default_rng(0), PAIR_CHUNK_SIZE // 5, 4
    subjects, objects = (
        rng.uniform(0.01, 0.5, (photo_count, count, 4)).astype(np.float32) for count in (3, 4)
    )
    input_weights = rng.normal(size=(unit_count, PAIR_FEATURE_COUNT)).astype(np.float32)
    parameters = rng.normal(size=(2, 2 * unit_count + 1)).astype(np.float32)
    pairs = np.broadcast_arrays(subjects[:, :, None], objects[:, None])
    hidden = compute_pair_features(*(boxes.reshape(-1, 4) for boxes in pairs)) @ input_weights.T
    expected = [np.maximum(hidden + row[:unit_count], 0) @ row[unit_count:-1] + row[-1] for row in parameters]
    np.testing.assert_allclose(
        _run_pair_network(input_weights, parameters, subjects, objects),
        np.reshape(expected, (2, photo_count, 3, 4)),
        atol=1e-4,
    )
