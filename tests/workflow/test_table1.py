"""Table 1 and the scores behind it, for each preset."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import h5py
import numpy as np
import pytest

from sg_retrieval import InputError, open_run
from sg_retrieval.core import store
from sg_retrieval.datasets.annotations import Annotations
from sg_retrieval.datasets.demo import PHOTO_SIDE, write_demo
from sg_retrieval.pipeline import table1
from sg_retrieval.pipeline.plan import Run
from tests.datasets import writers
from tests.workflows import ROOT, Workflow


def load_annotations(workflow):
    return Annotations.load(next(workflow.directory.glob("work/annotations/*/*.h5")))


def test_table1_matches_ranks_computed_from_scores(completed_workflow):
    with h5py.File(completed_workflow.directory / "results/scores.h5") as file:
        scores, query_ids, photo_ids = (
            file["scores"][()],
            file["query_ids"].asstr(),
            file["photo_ids"].asstr(),
        )
        assert list(query_ids) == list(photo_ids) == [f"scene_{number:04}.jpg" for number in range(60)]
    ranks = (scores >= scores.diagonal()[:, None]).sum(axis=1)
    small, full, repeated = completed_workflow.read_table().query("source == 'measured'").itertuples()
    assert (full.recall_at_1, full.mean_rank) == pytest.approx(
        (100 * np.mean(ranks == 1), ranks.mean()), rel=1e-4
    )
    assert full.recall_at_5 > 70
    assert (small.gallery, small.queries, full.gallery, full.training_photos) == (30, 30, 60, 40)
    assert (repeated.queries, repeated.repeats) == (20, 2)


def test_each_photo_label_and_predicate_has_a_job(completed_workflow):
    job_counts, vocabulary = (
        completed_workflow.first_job_counts,
        load_annotations(completed_workflow).vocabulary,
    )
    assert [len(completed_workflow.read_job_costs(stage)) for stage in ("proposals", "features")] == [60, 60]
    assert job_counts["rank_repeat"] == 2
    assert job_counts["fit_svm"] == len(vocabulary.objects) + len(vocabulary.attributes)
    assert job_counts["fit_relationship"] == len(vocabulary.predicates)


def test_scores_do_not_depend_on_core_count(completed_workflow, empty_workflow):
    shutil.copytree(completed_workflow.directory / "data", empty_workflow.directory / "data")
    empty_workflow.run(cores=1)
    np.testing.assert_array_equal(empty_workflow.read_scores(), completed_workflow.read_scores())


def test_photo_annotations_do_not_affect_model_that_scores_it(workflow):
    def relabel_first_photo(records):
        for scene_object in records[0]["objects"]:
            scene_object["name"], scene_object["box"] = records[30]["objects"][0]["name"], [5, 5, 60, 90]
        for relationship in records[0]["relationships"]:
            relationship["subject"], relationship["object"] = relationship["object"], relationship["subject"]

    workflow.edit_annotations(relabel_first_photo)
    workflow.run()
    splits = load_annotations(workflow).splits
    for stage, kind, field in (
        ("appearance", "AppearanceModel", "weights"),
        ("geometry", "GeometryModel", "parameters"),
    ):
        for fold in range(splits.folds):
            paths = workflow.directory.glob(f"work/{stage}/*/{fold}.h5")
            first, second = (store.read_hdf5(path, kind)[field] for path in paths)
            assert np.array_equal(first, second) == (fold == splits.gallery_folds[0])


def test_dataset_formats_give_equal_tables(workflow):
    """VRD has no attributes, and only related objects, in the order that its relationships name them."""
    scenes, tables = [], []
    for number, record in enumerate(workflow.read_annotations()):
        # GQA lists relationships by subject. With one per photo, every format has the same order.
        relationship = record["relationships"][0]
        objects = [
            record["objects"][relationship[role]] | {"attributes": []} for role in ("subject", "object")
        ]
        graph = {"objects": objects, "relationships": [relationship | {"subject": 0, "object": 1}]}
        scenes.append({"photo": f"{number}.jpg", "width": PHOTO_SIDE, "height": PHOTO_SIDE, **graph})
    for write_dataset in (writers.write_scene_graphs, writers.write_vrd):
        write_dataset(directory := workflow.directory / write_dataset.__name__, scenes)
        for path in directory.rglob("*.jpg"):
            shutil.copy(workflow.directory / f"data/photos/scene_{int(path.stem):04}.jpg", path)
        workflow.run(dataset=directory.name, run_name="formats")
        tables.append(workflow.read_table().query("source == 'measured'").astype(object))
        assert set(tables[-1].pop("dataset")) == {directory.name}
    assert all(table.equals(tables[0]) for table in tables)


def test_paper_preset_fine_tunes_and_scores(empty_workflow):
    write_demo(empty_workflow.directory / "data", photos=6, train_photos=14)
    job_counts = empty_workflow.run(
        preset="paper",
        features={"model": "random", "photo_size": 227},
        proposals={"max_boxes": 12},
        fine_tuning={"steps": 2, "foreground": 4, "background": 12},
    )
    assert job_counts["fine_tune_network"] == 1
    paths = (
        next(empty_workflow.directory.glob(f"work/{stage}/*/*.h5")) for stage in ("alexnet", "fine_tuning")
    )
    assert not np.array_equal(*(store.read_hdf5(path, "AlexNet")["features.0.weight"] for path in paths))
    row = empty_workflow.read_table().iloc[0]
    assert (row.method, row.gallery, row.training_photos) == ("paper (random weights)", 6, 14)
    assert np.isfinite(empty_workflow.read_scores()).all()


@pytest.fixture(scope="module")
def modern_workflow(tmp_path_factory):
    """The training dataset has 4 new photos, and the first 2 of `data` again."""
    settings = {"preset": "modern", "features": {"photo_size": 256}, "training_datasets": ["extra"]}
    workflow = Workflow(tmp_path_factory.mktemp("modern"), settings | {"query_set": "queries.jsonl"})
    write_demo(workflow.directory / "data", photos=12, train_photos=20)
    extra = write_demo(workflow.directory / "extra", photos=6, seed=1)
    for index in range(2):
        photo = workflow.directory / f"data/photos/test_{index:04}.jpg"
        shutil.copy(photo, extra / f"photos/scene_{index:04}.jpg")
    records = [record for record in workflow.read_annotations() if record["split"] == "test"]
    relevant = [
        record["photo"]
        for record in records
        if any(scene_object["attributes"] == ["red"] for scene_object in record["objects"])
    ]
    assert 0 < len(relevant) < len(records)
    graph = {"objects": [{"name": "shape", "attributes": ["crimson"]}]}
    (workflow.directory / "queries.jsonl").write_text(
        json.dumps({"id": "q", "graph": graph, "relevant": relevant})
    )
    workflow.first_job_counts = workflow.run("results/table1.csv", "results/query_set.csv", "results/pack.h5")
    return workflow


def test_modern_preset_retrieves_by_untrained_words(modern_workflow):
    measured = modern_workflow.read_table().query("source == 'measured'")
    assert list(measured["method"].unique()) == ["modern", "SigLIP alone"]
    assert measured["recall_at_5"].iloc[0] > 80
    modern_rank, baseline_rank = measured.drop_duplicates("method")["mean_rank"]
    assert modern_rank < baseline_rank
    assert modern_workflow.read_table("query_set")["average_precision"][0] > 0.8


def test_modern_run_opens_and_grounds_new_words(modern_workflow):
    run = open_run(modern_workflow.directory)
    first_id, second_id = run.photo_ids[:2]
    grounding = run.ground_query(run.get_query(first_id), second_id)
    assert grounding.score == pytest.approx(run.scores.loc[first_id, second_id], abs=1e-3)
    name = run.get_query(first_id).objects[0].name
    grounding = run.ground_query(f"a painted {name} and no zebra", first_id)
    assert (grounding.labels, grounding.skipped_terms) == ([f"painted {name}"], ["no zebra"])
    assert list(run.load_models(first_id)) == ["pack"]
    with pytest.raises(InputError, match="not a test photo"):
        run.get_fold("train_0000.jpg")


def test_modern_training_learns_labels_that_pretrained_models_lack(modern_workflow, tmp_path):
    """OWL-ViT knows the demo's words, so each name and color is replaced by a word that means nothing."""
    words = (consonant + ending for ending in ("ug", "orp", "ivet") for consonant in "wzvkgfn")
    invented_words = defaultdict(words.__next__)

    def rename_labels(records):
        for scene_object in (scene_object for record in records for scene_object in record["objects"]):
            scene_object["name"] = invented_words[scene_object["name"]]
            scene_object["attributes"] = [invented_words[color] for color in scene_object["attributes"]]

    workflow = Workflow(shutil.copytree(modern_workflow.directory, tmp_path / "run"), modern_workflow.config)
    workflow.edit_annotations(rename_labels)
    settings, percent_located = {"training_datasets": [], "weights": {"learn": False}}, {}
    for is_trained in (True, False):
        workflow.run("results/localisation.csv", open_vocabulary={"classifiers": is_trained}, **settings)
        percent_located[is_trained] = workflow.read_table("localisation")["iou_at_least_0.5"][0]
    assert percent_located[True] > 50 > 2 * percent_located[False]


def test_training_datasets_add_only_new_photos_and_are_not_scored(modern_workflow):
    assert len(modern_workflow.read_job_costs("features")) == 12 + 20 + 4
    assert modern_workflow.read_table()["training_photos"][0] == 20 + 4
    assert modern_workflow.read_scores().shape == (12, 12)
    assert "training_datasets=extra," in modern_workflow.read_table()["run_name"][0]
    job_counts = modern_workflow.plan_jobs(training_datasets=[])
    assert "fit_open_potentials" in job_counts and "extract_features" not in job_counts


def test_exported_pack_scores_as_its_run_did_and_refuses_its_training_photos(
    modern_workflow, tmp_path, monkeypatch
):
    workflow = Workflow(shutil.copytree(modern_workflow.directory, tmp_path / "run"), modern_workflow.config)
    # The pack decides the preset and the photo size.
    workflow.config = {"pack": "results/pack.h5", "query_set": "queries.jsonl"}
    job_counts = workflow.run("results/table1.csv", "results/query_set.csv")
    assert not {"extract_features", "fit_open_potentials", "fit_pack"} & job_counts.keys()
    np.testing.assert_allclose(workflow.read_scores(), modern_workflow.read_scores(), atol=1e-4)
    assert workflow.read_table("query_set").equals(modern_workflow.read_table("query_set"))
    run = open_run(workflow.directory)
    first_id, second_id = run.photo_ids[:2]
    grounding = run.ground_query(run.get_query(first_id), second_id)
    assert grounding.score == pytest.approx(run.scores.loc[first_id, second_id], abs=1e-3)
    assert json.loads(run.load_models(first_id)["pack"].provenance)["training_datasets"] == ["extra"]
    row = workflow.read_table().iloc[0]
    assert (row.method, row.training_photos) == ("pack pack.h5 (trained on data, extra)", 24)
    write_demo(workflow.directory / "seen", photos=6, seed=1)
    shutil.copy(
        workflow.directory / "data/photos/train_0000.jpg", workflow.directory / "seen/photos/scene_0000.jpg"
    )
    monkeypatch.chdir(workflow.directory)
    plan = Run(
        ROOT / "config", {"pack": str(Path("results/pack.h5").absolute()), "test_dataset": "seen"}
    ).plan
    with pytest.raises(InputError, match="The pack was trained on 5 of the 6 test photos of seen"):
        table1.list_table1_sources(plan)
