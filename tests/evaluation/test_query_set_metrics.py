from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, precision_score, recall_score, roc_auc_score

from sg_retrieval.core.graph import SceneGraph, SceneObject
from sg_retrieval.datasets.query_set import JudgedQuery
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.evaluation.analyses import Method
from sg_retrieval.evaluation.analyses.query_set import (
    ALL_KINDS,
    analyze_query_set,
    evaluate_queries,
    summarize_by_kind,
    write_query_set,
)
from sg_retrieval.evaluation.queries import save_queries
from sg_retrieval.models.loading import ClosedVocabularyModel, OpenVocabularyModel

GRAPH = SceneGraph((), caption="anything")


@pytest.mark.parametrize("seed", range(5))
def test_summary_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels, probabilities = rng.permutation(40) % 4, rng.random(40)
    query = JudgedQuery("a-0", GRAPH, *(tuple(np.flatnonzero(labels == label)) for label in range(3)))
    summary = summarize_by_kind(evaluate_queries([query], probabilities[None], probabilities[None])).iloc[0]
    truth, judged = labels[labels != 2] == 0, probabilities[labels != 2]
    assert summary["mean_average_precision"] == pytest.approx(100 * average_precision_score(truth, judged))
    assert summary["precision"] == pytest.approx(100 * precision_score(truth, judged >= 0.5))
    assert summary["recall"] == pytest.approx(100 * recall_score(truth, judged >= 0.5))
    tied_scores = probabilities.round(1)
    assert evaluate_queries([query], tied_scores[None])["contrast"][0] == pytest.approx(
        roc_auc_score(labels[labels < 2] == 0, tied_scores[labels < 2])
    )


def test_summary_averages_over_queries_then_over_kinds():
    queries = [
        JudgedQuery("a-0", GRAPH, (0,), contradicting=(1,)),
        JudgedQuery("a-1", GRAPH, (1,), contradicting=(0,)),
        JudgedQuery("a-2", GRAPH, (1,), unjudged=(0,)),
        JudgedQuery("b-0", GRAPH, (2, 3)),
    ]
    scores = np.tile([0.9, 0.6, 0.5, -np.inf], (4, 1))
    summary = summarize_by_kind(evaluate_queries(queries, scores, scores.clip(0))).set_index("kind")
    precision_a, precision_b = 100 * (1 + 1 / 2 + 1) / 3, 100 * (1 / 3 + 2 / 4) / 2
    assert list(summary.index) == ["a", "b", ALL_KINDS]
    np.testing.assert_allclose(
        summary[["queries", "mean_average_precision", "contrast", "recall_at_1", "precision", "recall"]],
        [
            [3, precision_a, 50, 200 / 3, 300 / 8, 100],
            [1, precision_b, np.nan, np.nan, 100 / 3, 50],
            [4, (precision_a + precision_b) / 2, 50, 200 / 3, 400 / 11, 80],
        ],
    )


def test_summary_omits_precision_and_recall_without_probabilities():
    summary = summarize_by_kind(evaluate_queries([JudgedQuery("q", GRAPH, (0,))], np.array([[1.0, 0.0]])))
    assert summary[["precision", "recall"]].isna().all(axis=None)
    assert summary["recall_at_1"].tolist() == [100, 100]


def test_summary_lists_baseline_beside_each_kind(tmp_path, write_hdf5):
    save_queries(
        path := tmp_path / "queries", [JudgedQuery(name, GRAPH, (0,), (1,)) for name in ("b-0", "a-0")]
    )
    probabilities = np.array([[0.8, 0.1], [0.3, 0.1]])
    score_paths = {
        "ours": write_hdf5("scores", scores=probabilities, probabilities=probabilities),
        "baseline": write_hdf5("scores", scores=-probabilities),
    }
    methods = [Method({"method": name}, path, scores, "") for name, scores in score_paths.items()]
    table, figure, caption = analyze_query_set(methods, OpenVocabularyModel("", ""))
    assert table["kind"].tolist() == ["a", "a", "b", "b", ALL_KINDS, ALL_KINDS]
    assert table["method"].tolist() == ["ours", "baseline"] * 3
    assert table["contrast"].tolist() == [100, 0] * 3
    np.testing.assert_array_equal(table["recall"], [0, np.nan, 100, np.nan, 50, np.nan])
    np.testing.assert_allclose(figure.axes[-1].lines[1].get_xydata(), [[0.1, 0], [0.3, 1], [0.8, 1]])
    assert "100.0 for ours and 50.0 for baseline" in caption


def test_query_table_lists_terms_that_closed_vocabulary_skips(tmp_path, write_hdf5, create_gallery):
    dog = SceneObject("dog")
    dataset = replace(create_gallery([SceneGraph((dog,))]), vocabulary=Vocabulary(("car", "dog"), (), ()))
    dataset.save(tmp_path / "annotations")
    graph = SceneGraph((dog, SceneObject("zeppelin"), SceneObject("car", absent=True)))
    queries = [
        JudgedQuery("a", SceneGraph((dog,)), (0,)),
        JudgedQuery("b", graph, (0,), unparsed_words=("hm",)),
    ]
    save_queries(tmp_path / "queries", queries)
    model = ClosedVocabularyModel(tmp_path / "annotations", "", "")
    write_query_set(
        tmp_path / "queries", write_hdf5("scores", scores=np.ones((2, 1))), model, tmp_path / "out"
    )
    assert pd.read_csv(tmp_path / "out")["skipped"].fillna("").tolist() == ["", "zeppelin; no car; hm"]
