"""Each analysis on a small input whose result is known."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.datasets.query_set import JudgedQuery
from sg_retrieval.evaluation import scoring
from sg_retrieval.evaluation.analyses import (
    Method,
    ambiguity,
    classes,
    coverage,
    direction,
    oracles,
    siblings,
)
from sg_retrieval.evaluation.analyses.costs import analyze_costs
from sg_retrieval.evaluation.analyses.folds import compare_folds
from sg_retrieval.evaluation.analyses.geometry import MAP_SIZE, compute_geometry_map
from sg_retrieval.evaluation.analyses.partial import analyze_partial_queries
from sg_retrieval.evaluation.analyses.recall import compute_recall_curve
from sg_retrieval.evaluation.queries import build_partial_queries, save_queries
from sg_retrieval.inference.factors.mixture import pack_mixture
from sg_retrieval.inference.problem import MIXTURE, Query
from sg_retrieval.models.scorer import Problem, build_candidates


def build_graph(*names):
    relationships = (Relationship(0, "near", 1),) if len(names) == 2 else ()
    return SceneGraph(tuple(map(SceneObject, names)), relationships)


def build_mixture_query(mean):
    parameters = pack_mixture(np.ones(1), np.array([mean]), 0.1 * np.eye(4)[None], 1, 0, 1)[None]
    indices, zeros = np.arange(3, dtype=np.int32), np.zeros(2, np.float32)
    return Query(
        indices, indices[:2], zeros, indices[:2], 1.0, indices[None, :2], MIXTURE, parameters, zeros[:1]
    )


def test_recall_curve_has_range_of_repeats():
    table = compute_recall_curve(np.array([1, 1, 2, 4]), [np.array([1, 1]), np.array([2, 4])], 4)
    assert table.to_numpy().T.tolist() == [[1, 2, 3, 4], [50, 75, 75, 100], [0, 50, 50, 100], [100] * 4]


def test_ambiguity_bins_by_size_and_similar_photos():
    graphs = [build_graph("a", "b"), build_graph("a", "c", "c"), build_graph(*"uvwxyz")]
    assert ambiguity.count_similar_graphs(graphs).tolist() == [2, 1, 1]
    table = ambiguity.compute_ambiguity(graphs, np.array([7, 1, 1]))
    assert table["range"].tolist() == ["1-5", "6-10", "1", "2"]
    assert table["recall_at_1"].tolist() == [50, 100, 100, 0]


def test_coverage_depends_on_box_count_and_iou():
    ranked_boxes = np.array([[5, 5, 1, 1]] * 6 + [[0, 0, 1, 0.65]])
    ious = coverage.compute_best_ious(np.array([[0, 0, 1, 1], [5, 5, 1, 1]]), ranked_boxes)
    table = coverage.compute_coverage(ious, 7).set_index(["boxes", "iou"])
    assert [table["coverage"][key] for key in ((5, 0.5), (7, 0.6), (7, 0.7))] == [50, 100, 50]


def test_name_precisions_omit_names_without_photos():
    scores, is_annotated = np.array([[3, 2, 1], [1, 2, 3]]), np.array([[0, 1, 0], [0, 0, 0]])
    (row,) = classes.compute_name_precisions(["a", "b"], scores, is_annotated, seed=0).itertuples()
    assert (row.name, row.photos, row.average_precision) == ("a", 1, 50)
    assert (row.low, row.high) == pytest.approx((100 / 3, 100))


def test_weighted_precisions_match_scikit_learn():
    rng = np.random.default_rng(0)
    scores, labels, weights = rng.integers(9, size=40), rng.permutation(40) < 9, rng.integers(3, size=(5, 40))
    expected = [average_precision_score(labels, scores, sample_weight=row) for row in weights]
    assert classes.compute_weighted_precisions(scores, labels, weights) == pytest.approx(expected)


def test_confusions_separate_classifier_from_features():
    labels, features = np.array([0, 0, 1, 1]), np.array([[1, 0], [1, 0.1], [0, 1], [0.1, 1]])
    assert siblings.find_nearest_neighbors(features, np.array([0, 0, 1, 2]))[0] in (2, 3)
    neighbor_labels = labels[siblings.find_nearest_neighbors(features, np.arange(4))]
    table = siblings.count_confusions(["bus", "van"], labels, np.array([1, 0, 1, 1]), neighbor_labels)
    assert table.to_numpy().tolist() == [["bus", "van", 1, 50, 0, 2]]


def test_direction_separates_beam_from_model():
    scores = np.arange(20.0)
    scenes = [(build_graph("a", "a", "b"), np.array([[0, 0, 1, 1], [0, 0, 1, 1], [0, 0, 2, 2]]))]
    queries = [JudgedQuery("", build_graph(*names), (19,)) for names in ("ab", "ba")]
    scores_by_solver = {"beam": np.array([scores, -scores]), "exact": np.array([scores] * 2)}
    table = direction.compare_directions(queries, scores_by_solver, scenes)
    # The relevant photo has rank 1, except for the reversed query under the beam, where it has rank 20.
    assert table.to_numpy().tolist() == [["a", "near", "b", 2, 0.25, 0, 100, 100 - 5, 0]]
    gains = direction.compute_subject_gains(pd.concat([table, table]), "beam")
    assert gains == {"rarer": (-95, -95, -95), "larger": (-95, -95, -95)}


def test_true_labels_score_only_annotated_boxes():
    boxes, graph = np.array([[0, 0, 1, 1], [2, 2, 1, 1]] * 2, np.float32), build_graph("a", "b")
    candidates = build_candidates(np.array([0, 2, 4]), boxes, np.ones((2, 4), np.float32))
    boxes_by_label = oracles.find_labeled_boxes(
        candidates, [(graph, boxes[:2]), (build_graph("a"), boxes[1:2])]
    )
    problem = Problem(build_mixture_query([0] * 4), candidates, np.zeros(2), [0, 1])
    scores = oracles.apply_true_labels(problem, graph, boxes_by_label).candidates.term_scores
    assert (scores / oracles.WRONG_LABEL_SCORE).tolist() == [[0, 1, 1, 0], [1, 0, 1, 1]]


def test_geometry_map_of_above_peaks_below_subject():
    values = compute_geometry_map(build_mixture_query([0, -1, 1, 1]), 0, np.full(4, 0.2))
    peak = np.array(np.unravel_index(values.argmax(), values.shape)) / (MAP_SIZE - 1)
    assert peak == pytest.approx([0.7, 0.5])


def test_folds_expose_a_model_with_higher_scores():
    folds = np.array([0, 0, 1, 1])
    table = compare_folds(np.eye(4) + 2 * folds, folds)
    assert table["recall_at_1"].tolist() == [0, 100, 100]
    assert table["recall_at_1_within_fold"].tolist() == [100, 100, 100]
    assert table["share_of_wrong_first_places"].tolist() == [0, 100, 100]


def test_costs_sum_only_listed_successful_jobs(tmp_path):
    for name, seconds in (("a", 2), ("b", 3), ("other_dataset", 100)):
        (tmp_path / name).write_text(
            json.dumps({"job": "fit", "seconds": seconds, "process_peak_mb": seconds})
        )
    (tmp_path / "failed").write_text("Traceback\nKeyError: {}")
    table = analyze_costs([tmp_path / name for name in ("a", "b", "failed", "deleted")]).table
    assert table.to_numpy().tolist() == [["fit", 2, 5, 3]]


@pytest.mark.parametrize("include_published", [False, True])
def test_partial_table_matches_manual_ranks(tmp_path, write_hdf5, create_gallery, include_published):
    def build_scene(color):
        return SceneGraph((SceneObject("cup", (color,)), SceneObject("table")), (Relationship(0, "on", 1),))

    queries = build_partial_queries(create_gallery([build_scene("blue")] * 5 + [build_scene("red")] * 5), 0)
    save_queries(tmp_path / "queries", queries)
    # Photos 0 to 4 lead for both queries: the blue one has ranks 1 to 4, and the red one ranks 6 to 9.
    ids = {"query_ids": ("blue", "red"), "photo_ids": tuple("0123456789")}
    scores_path = write_hdf5("scores", scores=np.tile(-np.arange(10.0), (2, 1)), **ids)
    scoring.rank_full_gallery(scores_path, tmp_path / "queries", tmp_path / "ranks")
    method = Method({"source": "measured", "method": "ours"}, "", "", tmp_path / "ranks")
    table = analyze_partial_queries([method], include_published).table
    expected_precision = 100 * (1 + (1 / 6 + 2 / 7 + 3 / 8 + 4 / 9) / 4) / 2
    assert table.iloc[0, 2:].tolist() == pytest.approx([10, 2, 50, 50, 100, 3.5, 3.5, expected_precision])
    assert table["recall_at_1"][1:].tolist() == ([5.9, 4.2, 10.9] if include_published else [])
