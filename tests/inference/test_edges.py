import math

import numpy as np
import pytest
from scipy.special import log_expit
from sklearn.mixture import GaussianMixture

from sg_retrieval.inference.factors.mixture import compute_mixture_log_density, pack_mixture
from sg_retrieval.inference.factors.network import PAIR_FEATURE_COUNT, compute_pair_features, pack_networks
from sg_retrieval.inference.factors.pairwise import compute_edge_table, get_edge_bound
from sg_retrieval.inference.problem import MIXTURE, NETWORK
from tests.inference.problems import generate_boxes, generate_candidates, generate_mixture, generate_query


def compute_geometry(subjects, objects):
    (xs, ys, ws, hs), (xo, yo, wo, ho) = subjects.T.astype(float), objects.T.astype(float)
    return np.column_stack([(xs - xo) / ws, (ys - yo) / hs, wo / ws, ho / hs])


def fit_reference_mixture(rng, components):
    examples = compute_geometry(generate_boxes(rng, 300), generate_boxes(rng, 300))
    model = GaussianMixture(components, random_state=0).fit(examples)
    return model, (model.weights_, model.means_, model.covariances_)


def create_single_edge_query(rng, parameters):
    return generate_query(rng, 2, [(0, 1)], form=MIXTURE)._replace(edge_parameters=parameters[None])


@pytest.mark.parametrize("components", [1, 2, 6, 20])
def test_compute_mixture_log_density_matches_scikit_learn_in_tails(components):
    rng = np.random.default_rng(components)
    model, mixture = fit_reference_mixture(rng, components)
    subjects, objects = generate_boxes(rng, 203), generate_boxes(rng, 203)
    subjects[:50, 2:] /= 300
    expected = model.score_samples(compute_geometry(subjects, objects))
    assert expected.min() < -1e4
    assert compute_mixture_log_density(*mixture, subjects, objects) == pytest.approx(
        expected, rel=1e-4, abs=1e-4
    )


@pytest.mark.parametrize(("slope", "intercept"), [(0.4, 1.0), (0.0, -1.0), (3.0, 40.0)])
def test_mixture_edge_equals_calibrated_density(slope, intercept):
    rng = np.random.default_rng(0)
    model, mixture = fit_reference_mixture(rng, 6)
    query, boxes = (
        create_single_edge_query(rng, pack_mixture(*mixture, slope, intercept, max_components=9)),
        generate_boxes(rng, 21),
    )
    density = model.score_samples(compute_geometry(np.repeat(boxes, 21, axis=0), np.tile(boxes, (21, 1))))
    expected = log_expit(slope * density + intercept)
    assert compute_edge_table(query, 0, boxes, boxes).ravel() == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_mixture_edge_is_finite_for_degenerate_boxes():
    rng = np.random.default_rng(0)
    query = create_single_edge_query(rng, pack_mixture(*generate_mixture(rng, 3), 0.5, 0.0, max_components=3))
    boxes = np.array([[0, 0, 1e-30, 1e-30], [1e9, -1e9, 1e20, 1e20]], np.float32)
    assert np.isfinite(compute_edge_table(query, 0, boxes, boxes)).all()


@pytest.mark.parametrize("form", [MIXTURE, NETWORK])
def test_edge_scores_respect_upper_bound(form):
    rng = np.random.default_rng(0)
    query, boxes = (
        generate_query(rng, 2, [(0, 1)] * 20, form=form, missing=False),
        generate_candidates(rng, [60]).boxes,
    )
    tables = [compute_edge_table(query, edge, boxes, boxes) for edge in range(20)]
    for edge, table in enumerate(tables):
        assert table.max() <= get_edge_bound(query, edge)
    # The solver tests require generated edges with positive scores and with unclipped scores.
    assert (np.max(tables) > 0) == (form == NETWORK)
    assert len(np.unique(tables)) > 1000


@pytest.mark.parametrize(
    ("slope", "max_components", "expected_message"), [(-0.1, 3, "slope"), (1.0, 2, "components")]
)
def test_pack_mixture_rejects_invalid_arguments(slope, max_components, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        pack_mixture(*generate_mixture(np.random.default_rng(0), 3), slope, 0.0, max_components)


def compute_reference_features(subject, object_):
    """The network's input for one pair, in scalar float64 arithmetic."""
    subject, object_ = subject.tolist(), object_.tolist()
    features, intersection = [], 1.0
    for axis in range(2):
        (subject_start, subject_size), (object_start, object_size) = subject[axis::2], object_[axis::2]
        ends = subject_start, subject_start + subject_size, object_start, object_start + object_size
        hull = max(ends) - min(ends)
        # Negative for disjoint intervals.
        overlap = subject_size + object_size - hull
        features += [
            2 * (ends[2] - ends[0]) / hull,
            2 * (ends[3] - ends[1]) / hull,
            math.log(object_size / subject_size, 4),
            max(overlap / min(subject_size, object_size), -2),
            2 * hull - 1,
            2 * overlap / hull,
        ]
        intersection *= max(overlap, 0)
    areas = [box[2] * box[3] for box in (subject, object_)]
    mean_center_y = sum(box[1] + box[3] / 2 for box in (subject, object_)) / 2
    iou = intersection / (sum(areas) - intersection)
    return [*features, *(2 * intersection / area - 1 for area in areas), 3 * iou, 4 * mean_center_y - 2]


def test_compute_pair_features_matches_manual_calculation():
    # The hull is 0.8 by 0.5, the intersection 0.2 by 0.1, and the areas are 0.08 and 0.24.
    features = compute_pair_features(np.array([[0.1, 0.2, 0.4, 0.2]]), np.array([[0.3, 0.3, 0.6, 0.4]]))
    horizontal, vertical = [0.5, 1, 0.29248, 0.5, 0.6, 0.5], [0.4, 1.2, 0.5, 0.5, 0, 0.4]
    assert features[0] == pytest.approx([*horizontal, *vertical, -0.5, -5 / 6, 0.2, -0.4], abs=1e-5)


def test_compute_pair_features_matches_scalar_reference():
    rng = np.random.default_rng(0)
    subjects, objects = generate_boxes(rng, 203), generate_boxes(rng, 203)
    # Small boxes are mostly disjoint, which exercises the clipping.
    subjects[:100, 2:] /= 5
    expected = np.array(list(map(compute_reference_features, subjects, objects, strict=True)))
    assert expected[:, 3].min() == -2
    np.testing.assert_allclose(compute_pair_features(subjects, objects), expected, atol=2e-5)


def test_network_edge_matches_numpy_reference():
    rng = np.random.default_rng(0)
    inputs, biases, outputs = rng.normal(0, 0.3, (32, PAIR_FEATURE_COUNT)), *rng.normal(0, 0.3, (2, 1, 32))
    parameters = pack_networks(inputs, biases, outputs, np.array([0.1]), bounds=(-0.5, 0.6))
    query, boxes = (
        create_single_edge_query(rng, parameters[0])._replace(edge_form=NETWORK),
        generate_boxes(rng, 21),
    )
    features = np.array(
        [compute_reference_features(subject, object_) for subject in boxes for object_ in boxes]
    )
    expected = np.clip(np.maximum(features @ inputs.T + biases, 0) @ outputs[0] + 0.1, -0.5, 0.6)
    assert compute_edge_table(query, 0, boxes, boxes).ravel() == pytest.approx(expected, abs=2e-5)
