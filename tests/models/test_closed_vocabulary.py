import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.stats import multivariate_normal
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

from sg_retrieval.config.schema import Appearance, Relations
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.datasets.annotations import Annotations
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.datasets.splits import TEST, TRAIN, Splits
from sg_retrieval.features.regions import Regions
from sg_retrieval.inference.factors.mixture import compute_mixture_log_density, pack_mixture
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.solve import solve
from sg_retrieval.models.closed_vocabulary import geometry, svm
from sg_retrieval.models.closed_vocabulary.geometry import (
    collect_fold_pairs,
    compute_percentiles,
    compute_relative_geometry,
    fit_mixture,
    fit_relationship,
    read_mixtures,
)
from sg_retrieval.models.closed_vocabulary.geometry_calibration import (
    select_annotated_pairs,
    select_candidate_pairs,
)
from sg_retrieval.models.closed_vocabulary.platt import ValidationScores, fit_calibrators
from sg_retrieval.models.closed_vocabulary.potentials import AppearanceModel, GeometryModel, ScoredPhoto
from sg_retrieval.models.closed_vocabulary.refinement import BoxRefiner
from sg_retrieval.models.closed_vocabulary.scorer import ClosedVocabularyScorer, compute_fold_offset
from sg_retrieval.models.linear import fit_whitening
from sg_retrieval.models.open_vocabulary.training.structured_svm import fit_structured_svm

RELATIONS = Relations(max_components=6, specific_threshold=30, covariance_floor=0.05, outlier_weight=0)


@pytest.mark.parametrize("seed", range(3))
def test_fit_svm_with_mining_reaches_optimum_over_all_negatives(seed, monkeypatch):
    monkeypatch.setattr(svm, "MAPPED_ROWS", 700)
    rng = np.random.default_rng(seed)
    positive = np.arange(8000) < 80
    rows = svm.quantize_features(
        (rng.normal(size=(8000, 20)) + 0.8 * positive[:, None]).astype(np.float32) / 4
    )
    inputs = (
        np.column_stack([rows.values * rows.scales[:, None], np.ones(8000)])
        * np.where(positive, 1, -1)[:, None]
    )

    def compute_objective(weights):
        slack = np.maximum(1 - inputs @ weights, 0)
        return weights @ weights / 2 + 0.5 * slack @ slack, weights - slack @ inputs

    settings = Appearance(cost=0.5, balanced=False, mining_rounds=3, attribute_negatives="all")
    fitted_weights = svm.fit_svm(
        lambda: rows, np.flatnonzero(positive), np.flatnonzero(~positive), settings, rng
    )
    assert compute_objective(fitted_weights)[0] == pytest.approx(
        minimize(compute_objective, np.zeros(21), jac=True).fun, rel=0.01
    )


@pytest.mark.parametrize("strength", [0, 0.9])
def test_unwhiten_weights_preserves_scores(strength):
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(500, 6)) @ rng.normal(size=(6, 6)) + 3).astype(np.float32)
    whitening, weights = fit_whitening(features, strength), rng.normal(size=(2, 7)).astype(np.float32)
    whitened, raw = whitening.whiten_features(features), whitening.unwhiten_weights(weights)
    assert np.square(whitened).sum(axis=1).mean() == pytest.approx(1, rel=1e-3)
    np.testing.assert_allclose(
        features @ raw[:, :-1].T + raw[:, -1], whitened @ weights[:, :-1].T + weights[:, -1], atol=1e-4
    )


@pytest.mark.parametrize(("rows", "strength"), [(500, 0.5), (10, 0.99)])
def test_whiten_features_gives_mahalanobis_inner_products(rows, strength):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, 40)) @ rng.normal(size=(40, 40))
    standardized = (features - features.mean(axis=0)) / features.std(axis=0)
    mixed = strength * np.corrcoef(features.T) + (1 - strength) * np.eye(40)
    expected = standardized @ np.linalg.solve(mixed, standardized.T)
    whitened = fit_whitening(features, strength).whiten_features(features)
    np.testing.assert_allclose(whitened @ whitened.T, expected / expected.diagonal().mean(), atol=1e-3)


def test_fit_calibrators_matches_logistic_regression_at_negative_ratio():
    rng = np.random.default_rng(0)
    label = ValidationScores(rng.normal(1, 1, 200), rng.normal(-1, 1, 600))
    reference = LogisticRegression(alpha=1e-9, tol=1e-8).fit(
        np.concatenate(label)[:, None], np.arange(800) < 200
    )
    doubled = ValidationScores(label.positives, np.tile(label.negatives, 2))
    assert fit_calibrators([doubled], 3, 1e-3)[0] == pytest.approx(
        [reference.coef_.item(), reference.intercept_.item()], abs=1e-3
    )


def test_fit_calibrators_clips_negative_slope_and_pools_label_without_positives():
    rng = np.random.default_rng(0)
    informative, inverted = (
        ValidationScores(rng.normal(gap, 1, size), rng.normal(0, 1, 900))
        for gap, size in ((2, 900), (-2, 100))
    )
    without_positives = ValidationScores(np.zeros(0), rng.normal(0, 1, 50))
    calibrators = fit_calibrators([informative, inverted, without_positives], 3, 5)
    assert calibrators[1, 0] == 0
    assert 0 < calibrators[2, 0] < calibrators[0, 0]


def test_compute_relative_geometry_matches_manual_calculation():
    assert compute_relative_geometry(np.array([[10.0, 20, 4, 10]]), np.array([[8.0, 30, 8, 5]])).tolist() == [
        [0.5, -1, 2, 0.5]
    ]


def test_fit_mixture_on_identical_examples_gives_one_nonsingular_gaussian():
    examples = np.tile([0.5, -1, 2, 0.5], (5, 1))
    mixture = fit_mixture(examples, compute_percentiles(examples), RELATIONS, 0)
    np.testing.assert_allclose(mixture.means, examples[:1])
    assert (np.linalg.eigvalsh(mixture.covariances) > 1e-5).all()


@pytest.mark.parametrize("seed", range(3))
def test_fit_structured_svm_matches_grid_search(seed):
    rng = np.random.default_rng(seed)
    advantages, prior = rng.normal([1.5, 0.2, 1], 1, (40, 5, 3)), np.array([1.0, 2.0, 0.0])

    def compute_objective(weights):
        hinge = np.maximum(1 - np.einsum("erf,wf->wer", advantages, weights).min(axis=2), 0)
        return np.square(weights[:, :2] / prior[:2] - 1).sum(axis=1) / 2 + 4 * hinge.mean(axis=1)

    grid = np.dstack([*np.meshgrid(*[np.linspace(0, 3, 151)] * 2), np.zeros((151, 151))]).reshape(-1, 3)
    fitted_weights = fit_structured_svm(list(advantages), prior, margin=1, cost=4)
    assert fitted_weights[2] == 0
    assert compute_objective(fitted_weights[None])[0] == pytest.approx(
        compute_objective(grid).min(), abs=5e-3
    )


def test_balanced_svm_matches_liblinear_with_class_weights():
    rng = np.random.default_rng(0)
    positive = np.arange(1020) < 20
    rows = svm.quantize_features(np.float32(rng.normal(size=(1020, 10)) + positive[:, None]) / 3)
    settings = Appearance(cost=0.1, balanced=True, mining_rounds=0, attribute_negatives="all")
    weights = svm.fit_svm(lambda: rows, np.flatnonzero(positive), np.flatnonzero(~positive), settings, rng)
    reference = LinearSVC(C=0.1, class_weight={1: 50}).fit(rows.values * rows.scales[:, None], positive)
    np.testing.assert_allclose(weights, np.append(reference.coef_, reference.intercept_), atol=0.05)


def test_outlier_component_bounds_density_of_distant_pair():
    examples = np.random.default_rng(0).normal([0, 0, 5, 5], 1, (200, 4))
    subject, distant = np.array([[0, 0, 0.01, 0.01]]), np.array([[0.2, 0, 0.05, 0.05]])
    plain, robust = (
        fit_mixture(
            examples,
            compute_percentiles(examples),
            RELATIONS.model_copy(update={"outlier_weight": weight}),
            0,
        )
        for weight in (0, 0.3)
    )
    assert robust.weights.sum() == pytest.approx(1)
    assert compute_mixture_log_density(*plain, subject, distant) < -100
    expected = np.log(0.3) + multivariate_normal([0, 0, 5, 5], 100).logpdf([-20, 0, 5, 5])
    assert compute_mixture_log_density(*robust, subject, distant) == pytest.approx(expected, abs=0.5)


GRAPH = SceneGraph((SceneObject("cat"), SceneObject("sofa")), (Relationship(0, "on", 1),))


def build_appearance(bias=0.0):
    """Feature 0 is the logit of "cat" and feature 1 that of "sofa", which is localized better."""
    return AppearanceModel(
        ("object:cat", "object:sofa"),
        np.float32([[1, 0, bias], [0, 1, bias]]),
        (),
        BoxRefiner({}, {}, 0, 1),
        0.5,
        validation_peaks=np.tile([[bias], [bias], [0]], 40),
        mean_ious=np.array([0.2, 0.6]),
    )


def build_scorer(appearance, is_cross_fitted):
    row = pack_mixture(np.ones(1), np.zeros((1, 4)), np.eye(4)[None], 0, 0, 1)
    photo = Regions(np.float32([[0, 0, 1, 1], [0, 0, 0.5, 0.5]]), np.float16([[-12, -9], [-8, -12]]))
    return ClosedVocabularyScorer(
        appearance,
        GeometryModel(("on",), row[None], (), np.log([0.5])),
        Vocabulary(("cat", "sofa"), (), ("on",)),
        [photo],
        is_cross_fitted=is_cross_fitted,
    )


def test_scorer_orders_nodes_by_localization_and_keeps_edge_direction():
    (problem,) = build_scorer(build_appearance(), False).build_problems([GRAPH])
    assert problem.objects == [1, 0]
    assert problem.query.edges.tolist() == [[1, 0]]
    assert solve(problem.query, problem.candidates, Inference(solver="beam")).boxes.tolist() == [[0, 1]]


@pytest.mark.parametrize(("is_cross_fitted", "expected"), [(False, [-17.69, -23.69]), (True, [-17, -18.2])])
def test_scorer_removes_bias_of_fold_only_when_cross_fitted(is_cross_fitted, expected):
    # The bias costs 6, of which 40 validation photos restore 1 / (1 + (20 / 40)²) = 80%.
    scorers = (build_scorer(build_appearance(bias), is_cross_fitted) for bias in (0, -3))
    scores = [scorer.score_photos([GRAPH], Inference(solver="beam"))[0].item() for scorer in scorers]
    assert scores == pytest.approx(expected, abs=0.01)


def test_select_candidate_pairs_takes_closest_top_boxes_and_other_photos():
    boxes = np.float32([[0.1 * index, 0, 0.1, 0.1] for index in range(5)])
    scores = np.float32([[4, 3, 2, 1, 0], [0, 1, 2, 3, 4], [0, 0, 0, 0, 0]])
    scenes = [(GRAPH, boxes[[1, 3]]), (SceneGraph((), ()), boxes[:0])]
    photos = [ScoredPhoto(boxes, scores), ScoredPhoto(boxes * 2, scores)]
    on, under = select_candidate_pairs(scenes, photos, build_appearance(), ["on", "under"])
    np.testing.assert_array_equal(on.positives, boxes[[[1, 3]]])
    np.testing.assert_array_equal(on.negatives, 2 * boxes[[[0, 3], [1, 2], [2, 4]]])
    assert not under.positives.size


@pytest.mark.parametrize(("related_only", "expected_negatives"), [(True, []), (False, [[1, 0]])])
def test_select_annotated_pairs_adds_unrelated_pairs_unless_related_only(related_only, expected_negatives):
    boxes, rng = np.float32([[0, 0, 0.1, 0.1], [0, 0, 0.5, 0.5]]), np.random.default_rng(0)
    triplet, under = select_annotated_pairs([(GRAPH, boxes)], ["cat_on_sofa", "under"], related_only, rng)
    np.testing.assert_array_equal(triplet.positives, [boxes])
    assert triplet.negatives.tolist() == boxes[expected_negatives].tolist()
    assert (len(under.positives), len(under.negatives)) == (0, 1 + len(expected_negatives))


@pytest.mark.parametrize(("max_examples", "expected_width"), [(5, 3), (2, 2.5)])
def test_fit_relationship_fits_training_pairs_of_predicate_and_frequent_triplets(
    max_examples, expected_width, tmp_path, monkeypatch
):
    monkeypatch.setattr(geometry, "MAX_MIXTURE_EXAMPLES", max_examples)
    triplets = ["cat on sofa", "dog on sofa", "cat by sofa", "cat on sofa", "dog on bed", "dog on sofa"]
    graphs = tuple(
        SceneGraph((SceneObject(subject), SceneObject(target)), (Relationship(0, predicate, 1),))
        for subject, predicate, target in map(str.split, [*triplets, "dog on bed"])
    )
    boxes = tuple(np.float32([[0, 0, 1, 1], [0, 0, width, 1]]) for width in (1, 2, 9, 3, 4, 5, 9))
    splits, vocabulary = Splits(np.int8([[TRAIN] * 6 + [TEST]])), Vocabulary((), (), ("by", "on"))
    Annotations(tuple("abcdefg"), graphs, boxes, splits, vocabulary).save(tmp_path / "annotations.h5")
    collect_fold_pairs(tmp_path / "annotations.h5", 0, tmp_path / "pairs.h5")
    settings = RELATIONS.model_copy(update={"max_components": 1, "specific_threshold": 2})
    fit_relationship([tmp_path / "pairs.h5"], "on", settings, 0, tmp_path / "on.h5")
    widths = {name: mixture.means[0, 2] for name, mixture in read_mixtures([tmp_path / "on.h5"], 0).items()}
    assert widths == pytest.approx({"on": expected_width, "cat_on_sofa": 2, "dog_on_sofa": 3.5})


def test_compute_fold_offset_matches_manual_calculation():
    # 20 photos with a mean of -10 and a deviation of 2 give half of -10 + 1.5 * 2.
    assert compute_fold_offset(np.tile([-12.0, -8.0], 10)) == pytest.approx(-3.5)
