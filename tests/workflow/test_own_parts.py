"""Runs that bring their own features, scores, pack or test dataset, and the results requested by name."""

import json
import shutil
from urllib.parse import quote

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from sg_retrieval.core.boxes import compute_iou_matrix
from sg_retrieval.datasets.demo import write_demo
from tests.workflows import Workflow

ODD_NAME = "50% t-shirt / top {é}"


def read_lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def read_json(workflow, name):
    return json.loads((workflow.directory / "results" / name).read_bytes())


@pytest.fixture(scope="module")
def precomputed_workflow(tmp_path_factory):
    """Trains on `data` and tests on `other`, whose ids collide. A box's features are its one-hot labels."""
    settings = {"test_dataset": "other", "features": {"backbone": "precomputed", "model": "features"}}
    workflow = Workflow(tmp_path_factory.mktemp("precomputed"), settings)
    for name, count, seed in (("data", 24, 0), ("other", 10, 1)):
        path = write_demo(workflow.directory / name, photos=count, seed=seed) / "annotations.jsonl"
        path.write_text(path.read_text().replace('"circle"', json.dumps(ODD_NAME)))
    workflow.run("results/photos.jsonl")
    photos, rng = read_lines(workflow.directory / "results/photos.jsonl"), np.random.default_rng(0)
    objects = [scene_object for photo in photos for scene_object in photo["objects"]]
    workflow.labels = sorted({label for item in objects for label in (item["name"], *item["attributes"])})
    for photo in photos:
        boxes = [[0, 0, 12, 12], *(item["box"] for item in photo["objects"])]
        labels = [[], *([item["name"], *item["attributes"]] for item in photo["objects"])]
        features = np.array([np.isin(workflow.labels, row) for row in labels]) * 5.0
        (path := workflow.directory / "features" / f"{photo['photo']}.npz").parent.mkdir(exist_ok=True)
        np.savez(path, boxes=boxes, features=features + rng.normal(3, 0.1, features.shape))
    targets = [f"svms/object/{quote(ODD_NAME, ' /')}.json", "mixtures/Left of.json", "table1.csv"]
    workflow.first_job_counts = workflow.run(*(f"results/{name}" for name in targets))
    return workflow


def test_precomputed_features_train_and_test_on_two_datasets(precomputed_workflow):
    assert not {"propose_boxes", "fetch_model"} & precomputed_workflow.first_job_counts.keys()
    (row,) = precomputed_workflow.read_table().itertuples()
    assert (row.dataset, row.method) == ("other", "classic (precomputed features, trained on data)")
    assert (row.training_photos, row.gallery, row.recall_at_1) == (24, 10, 100)


def test_exported_svm_separates_its_label_in_stored_features(precomputed_workflow):
    svm = read_json(precomputed_workflow, f"svms/object/{quote(ODD_NAME, ' /')}.json")
    (fold,), column = svm["folds"], precomputed_workflow.labels.index(ODD_NAME)
    paths = precomputed_workflow.directory.glob("features/*.npz")
    features = np.concatenate([np.load(path)["features"] for path in paths])
    assert svm["label"] == ODD_NAME and (features[:, column] > 5).any()
    assert np.array_equal(features @ fold["weights"] + fold["bias"] > 0, features[:, column] > 5)


def test_exported_mixture_prefers_its_direction(precomputed_workflow):
    mixture = read_json(precomputed_workflow, "mixtures/Left of.json")["folds"][0]["left of"]
    components = list(zip(mixture["weights"], mixture["means"], mixture["covariances"], strict=True))
    left, right = sum(
        weight * multivariate_normal(mean, covariance).pdf([[-1.4, 0, 1, 1], [1.4, 0, 1, 1]])
        for weight, mean, covariance in components
    )
    assert sum(mixture["weights"]) == pytest.approx(1) and left > 100 * right


@pytest.fixture(scope="module")
def scored_workflow(completed_workflow, tmp_path_factory):
    """A kept run of a shuffled matrix with an extra row and column, in which 15 of 60 queries rank second."""
    workflow = Workflow(
        shutil.copytree(completed_workflow.directory, tmp_path_factory.mktemp("scores") / "run")
    )
    names = ("queries.jsonl", "proposals/scene_0007.jpg.json", "features/scene_0007.jpg.npz")
    workflow.run(*(f"results/{name}" for name in names))
    ids = np.array(
        [query["id"] for query in read_lines(workflow.directory / "results/queries.jsonl")] + ["x"]
    )
    scores = np.eye(61)
    # In float32, this margin would be a tie for the other 45 too.
    scores[:, 59] = np.where(np.arange(61) < 15, 2, 1 - 1e-12)
    scores[59, 59] = 1
    rows, columns = (np.random.default_rng(seed).permutation(61) for seed in (0, 1))
    np.savez(
        workflow.directory / "mine.npz",
        scores=scores[rows][:, columns],
        query_ids=ids[rows],
        photo_ids=ids[columns],
    )
    shutil.copy(workflow.directory / "results/queries.jsonl", workflow.directory)
    options = {"scores": "mine.npz", "query_set": "queries.jsonl", "run_name": "mine"}
    workflow.first_job_counts = workflow.run("results/comparison.csv", "results/query_set.csv", **options)
    return workflow


def test_given_scores_are_ranked_and_paired_with_kept_run(scored_workflow, completed_workflow):
    assert not {"score_shard", "fit_svm", "extract_features"} & scored_workflow.first_job_counts.keys()
    base, mine = scored_workflow.read_table("comparison").query("queries == 60").itertuples()
    assert (mine.run_name, mine.method, mine.recall_at_1, mine.mean_rank) == (
        "mine",
        "scores of mine.npz",
        75,
        1.25,
    )
    assert np.isnan(mine.training_photos) and "computed elsewhere" in mine.note
    scores = completed_workflow.read_scores()
    differences = 100.0 * (np.arange(60) >= 15) - 100.0 * (
        (scores >= scores.diagonal()[:, None]).sum(axis=1) == 1
    )
    expected = differences.mean() + np.array([0, 1.96]) * differences.std(ddof=1) / 60**0.5
    assert mine.reference_run == base.run_name
    assert [mine.recall_at_1_difference, mine.difference_high] == pytest.approx(expected, abs=0.01)
    assert scored_workflow.read_table("query_set")["rank"].tolist() == [2] * 15 + [1] * 45


def test_comparison_without_settings_lists_kept_runs_and_starts_none(scored_workflow, tmp_path):
    workflow = Workflow(shutil.copytree(scored_workflow.directory, tmp_path / "run"))
    command = workflow.build_command("results/comparison.csv")
    workflow.build_command = lambda *arguments, **options: command[: command.index("--config")]
    assert workflow.run().keys() == {"write_comparison", "publish_comparison"}
    assert workflow.read_table("comparison").equals(scored_workflow.read_table("comparison"))
    assert workflow.read_record()["table1.csv"]["current"]


def test_exported_proposals_and_features_are_those_of_the_photo(scored_workflow):
    proposals = read_json(scored_workflow, "proposals/scene_0007.jpg.json")
    annotated = np.array([item["box"] for item in scored_workflow.read_annotations()[7]["objects"]])
    assert compute_iou_matrix(annotated, np.array(proposals["boxes"])).max(axis=1).mean() > 0.8
    with np.load(scored_workflow.directory / "results/features/scene_0007.jpg.npz") as arrays:
        np.testing.assert_allclose(arrays["boxes"], proposals["boxes"], atol=0.01)
        assert (arrays["photo"], len(arrays["features"])) == ("scene_0007.jpg", len(proposals["boxes"]))
