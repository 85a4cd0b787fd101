"""Opening a finished run, and a pairwise potential from the user's own file, as the docs describe them."""

import re
import shutil

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from sg_retrieval import Inference, InputError, open_run
from sg_retrieval.core.boxes import compute_iou
from sg_retrieval.datasets.annotations import Annotations
from sg_retrieval.datasets.demo import PHOTO_SIDE
from sg_retrieval.datasets.splits import TEST, TRAIN, VALIDATION
from sg_retrieval.inference.solve import solve
from tests.inference.problems import enumerate_scores
from tests.workflows import ROOT, Workflow

PHOTO_ID = "scene_0007.jpg"
OWN_SETTINGS = {"pairwise_potential": "mine.py", "run_name": "mine"}
COUNTING_SOURCE = """
fit_regressions = fit_parameters

def fit_parameters(scenes, seed):
    return fit_regressions(scenes, seed) | {"first boxes": [boxes[0] for _, boxes in scenes]}
"""


@pytest.fixture(scope="module")
def own_workflow(completed_workflow, tmp_path_factory):
    """Two kept runs. The latest has the example potential, which also stores a box of each training photo."""
    workflow = Workflow(shutil.copytree(completed_workflow.directory, tmp_path_factory.mktemp("own") / "run"))
    source = (ROOT / "examples/logistic_potential.py").read_text()
    (workflow.directory / "mine.py").write_text(source + COUNTING_SOURCE)
    workflow.job_counts = workflow.run(**OWN_SETTINGS)
    return workflow


@pytest.fixture(scope="module")
def run(completed_workflow):
    return open_run(completed_workflow.directory)


def test_worked_notebook_runs_and_draws(workflow):
    notebook = nbformat.read(ROOT / "notebooks/explore_run.ipynb", as_version=4)
    (directory := workflow.directory / "notebooks").mkdir()
    NotebookClient(notebook, resources={"metadata": {"path": directory}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 5
    assert not [output for output in outputs if output.get("name") == "stderr"]


def test_documented_calls_run(completed_workflow, monkeypatch):
    monkeypatch.chdir(completed_workflow.directory)
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/notebooks.md").read_text(), re.DOTALL)
    exec(source, variables := {})
    assert variables["grounding"].labels == ["red circle", "star"]


def test_both_kept_runs_reproduce_their_scores_from_any_directory(own_workflow, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    latest, earlier = open_run(own_workflow.directory), open_run(own_workflow.directory, run.name)
    assert (latest.name, latest.settings["pairwise_potential"]) == ("mine", "mine.py")
    assert earlier.scores.equals(run.scores) and not latest.scores.equals(run.scores)
    photo_ids = {run.get_fold(photo_id): photo_id for photo_id in run.photo_ids}.values()
    assert len(photo_ids) == 3
    for opened in (latest, earlier):
        scores = [opened.ground_query(run.get_query(PHOTO_ID), photo_id).score for photo_id in photo_ids]
        assert scores == pytest.approx(list(opened.scores.loc[PHOTO_ID, photo_ids]), abs=1e-4)
    assert not list(tmp_path.iterdir())


def test_grounding_labels_match_annotated_boxes(run, completed_workflow):
    grounding = run.ground_query(run.get_query(PHOTO_ID), PHOTO_ID, Inference(solver="exact"))
    objects = completed_workflow.read_annotations()[7]["objects"]
    assert grounding.labels == [f"{node['attributes'][0]} {node['name']}" for node in objects]
    boxes = grounding.objects[["x", "y", "width", "height"]].to_numpy() * PHOTO_SIDE
    assert (compute_iou(boxes, np.array([node["box"] for node in objects], float)) > 0.4).all()
    total = grounding.objects["score"].sum() + grounding.relationships["score"].sum()
    assert total + grounding.problem.photo_scores[0] == pytest.approx(grounding.score, abs=1e-4)


def test_marginals_match_enumeration(run):
    grounding = run.ground_query("a zeppelin and a circle above a star", PHOTO_ID)
    assert grounding.labels == ["circle", "star"]
    assert grounding.skipped_terms == ["zeppelin", "above (zeppelin, star)"]
    weights = np.exp(enumerate_scores(grounding.problem.query, grounding.problem.candidates, 0))
    for node, label in enumerate(grounding.node_labels):
        expected = weights.sum(axis=1 - node) / weights.sum()
        assert grounding.marginals[label].to_numpy() == pytest.approx(expected, abs=1e-5)
    solution = solve(grounding.problem.query, grounding.problem.candidates, Inference())
    assert grounding.objects["box"][grounding.node_labels].tolist() == solution.boxes[0].tolist()


def test_wrong_names_get_messages_with_alternatives(run, completed_workflow):
    with pytest.raises(InputError, match="holds no finished run"):
        open_run(completed_workflow.directory / "results")
    with pytest.raises(InputError, match=f"no run named 'other'. It has: {re.escape(run.name)}"):
        open_run(completed_workflow.directory, "other")
    with pytest.raises(InputError, match=f"Did you mean '{PHOTO_ID}'"):
        run.get_query("scene_0007")
    with pytest.raises(InputError, match="zeppelin"):
        run.ground_query("a zeppelin", PHOTO_ID)
    with pytest.raises(InputError, match=r"Its labels are \['star'\]"):
        run.ground_query("a star", PHOTO_ID).draw_marginals("circle")


def test_run_names_what_is_no_longer_stored(workflow):
    (workflow.directory / "data/photos" / PHOTO_ID).unlink()
    grounding = open_run(workflow.directory).ground_query("a star", PHOTO_ID)
    with pytest.raises(InputError, match=f"{PHOTO_ID} was moved or changed"):
        grounding.draw_boxes()
    shutil.rmtree(workflow.directory / "work/appearance")
    run = open_run(workflow.directory)
    assert run.scores.shape == (60, 60)
    with pytest.raises(InputError, match=r"work/appearance/\w+/\d\.h5, which work/ no longer holds"):
        run.ground_query("a star", PHOTO_ID)


def test_own_potential_ranks_by_relationships(own_workflow):
    assert not own_workflow.job_counts.keys() & {"fit_svm", "calibrate_appearance", "extract_features"}
    row = own_workflow.read_table().iloc[1]
    # Without relationships, the demo's ties limit R@1 to 40.
    assert row.method == "classic (with mine.py)" and row.recall_at_1 > 50


def test_own_potential_never_sees_its_test_photos(own_workflow):
    run = open_run(own_workflow.directory)
    dataset = Annotations.load(next(own_workflow.directory.glob("work/annotations/*/annotations.h5")))
    fold = run.get_fold(PHOTO_ID)
    assert dataset.splits.roles[fold, dataset.ids.index(PHOTO_ID)] == TEST
    expected = [boxes[0] for _, boxes in dataset.get_scenes(fold, TRAIN, VALIDATION)]
    np.testing.assert_array_equal(run.load_models(PHOTO_ID)["pairwise_potential"]["first boxes"], expected)


def test_edited_potential_reruns_and_leaves_finished_run_intact(own_workflow, tmp_path):
    workflow = Workflow(shutil.copytree(own_workflow.directory, tmp_path / "run"))
    (workflow.directory / "mine.py").write_text("def fit_parameters(scenes, seed):\n    return {}\n")
    assert "must define score_pairs(parameters, triplet" in workflow.get_error(**OWN_SETTINGS, cores=1)
    run = open_run(workflow.directory)
    score = run.ground_query(run.get_query(PHOTO_ID), PHOTO_ID).score
    assert score == pytest.approx(run.scores.loc[PHOTO_ID, PHOTO_ID], abs=1e-4)
