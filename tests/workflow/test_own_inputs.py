"""The checks of users' own files and names, without running the workflow."""

import json
import shutil

import h5py
import numpy as np
import pytest

from sg_retrieval.core import store
from sg_retrieval.core.errors import InputError
from sg_retrieval.datasets.annotations import Annotations
from sg_retrieval.datasets.demo import write_demo
from sg_retrieval.evaluation.given_scores import import_scores
from sg_retrieval.evaluation.packs import FINGERPRINTS_DATASET
from sg_retrieval.evaluation.queries import build_whole_graph_queries, save_queries
from sg_retrieval.features import precomputed
from sg_retrieval.features.regions import Regions
from sg_retrieval.pipeline import exports, stages, table1
from sg_retrieval.pipeline.dataset import load_planned_dataset
from sg_retrieval.pipeline.plan import Run
from sg_retrieval.pipeline.results import get_run_name
from sg_retrieval.search.model import DEFAULT_PACK
from tests.workflows import ROOT

BOXES = np.array([[20, 10, 100, 50], [100, 50, 80, 40], [120, 60, 60, 30], [150, 70, 40, 20]])
FEATURES = np.arange(8.0).reshape(4, 2)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("own_inputs")
    write_demo(root / "data", photos=20)
    return root


@pytest.fixture
def create_plan(root, monkeypatch):
    monkeypatch.chdir(root)
    yield lambda **overrides: Run(ROOT / "config", {"dataset": str(root / "data"), **overrides}).plan
    load_planned_dataset.cache_clear()


def import_regions(directory, **changes):
    """Import the file of one photo of 200 x 100 pixels."""
    (directory / "trip").mkdir()
    np.savez(directory / "trip/a b.npz", **{"boxes": BOXES, "features": FEATURES} | changes)
    files = precomputed.find_feature_files(
        directory, [("trip/a b.jpg", "path", (200, 100))], directory / "cache"
    )
    precomputed.import_features([], [], "path", files, directory / "out.h5")
    return store.load_record(directory / "out.h5", Regions)


@pytest.mark.parametrize(
    "changes",
    [{}, {"boxes": BOXES * 2, "size": [400, 200]}, {"boxes": BOXES / [200, 100, 200, 100], "size": [1, 1]}],
)
def test_precomputed_boxes_become_fractions(tmp_path, changes):
    regions = import_regions(tmp_path, **changes)
    np.testing.assert_allclose(regions.boxes[0], [0.1, 0.1, 0.5, 0.5], rtol=1e-6)
    np.testing.assert_array_equal(regions.features, FEATURES)


def test_annotated_box_takes_closest_given_box_with_its_coordinates(tmp_path):
    np.savez(
        tmp_path / "a.npz",
        boxes=BOXES,
        features=FEATURES,
        annotated_boxes=[[0, 0, 20, 10]],
        annotated_features=[[9, 9]],
    )
    files = precomputed.find_feature_files(tmp_path, [("a.jpg", "path", (200, 100))], tmp_path / "cache")
    annotated = np.array([[0.5, 0.5, 0.45, 0.45], [0, 0, 0.1, 0.1]])
    precomputed.import_box_features([], "", "path", annotated, files, tmp_path / "out.h5")
    regions = store.load_record(tmp_path / "out.h5", Regions)
    np.testing.assert_allclose(regions.boxes, [[0.5, 0.5, 0.4, 0.4], [0, 0, 0.1, 0.1]], rtol=1e-6)
    assert regions.features.tolist() == [[2, 3], [9, 9]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"boxes": np.hstack([BOXES[:, :2], BOXES[:, :2] + BOXES[:, 2:]])}, "not corners"),
        ({"boxes": BOXES / 200}, r"Add size=\[1, 1\]"),
        ({"features": FEATURES[:3]}, r"shape \(3, 2\), but must have shape \(4, any\)"),
        ({"features": FEATURES * 1e5}, "largest in float16"),
        ({"features": FEATURES * np.nan}, "NaN"),
        ({"features": FEATURES.astype(object)}, "Python objects are not loaded"),
        ({"annotated_boxes": BOXES}, "both annotated_boxes and annotated_features"),
        ({"size": [0, 1]}, "two positive numbers"),
    ],
)
def test_invalid_feature_file_is_explained(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        import_regions(tmp_path, **changes)


def test_missing_and_inconsistent_feature_files_are_named(tmp_path):
    photos = [(f"{name}.jpg", name, (200, 100)) for name in "ab"]
    np.savez(tmp_path / "a.jpg.npz", boxes=BOXES, features=FEATURES)
    with pytest.raises(InputError, match=r"no file for 1 of 2 photos, such as b\.jpg\.npz"):
        precomputed.find_feature_files(tmp_path, photos, tmp_path / "cache")
    np.savez(tmp_path / "b.jpg.npz", boxes=BOXES, features=FEATURES[:, :1])
    with pytest.raises(InputError, match=r"b\.jpg\.npz: has 1 features a box"):
        precomputed.find_feature_files(tmp_path, photos, tmp_path / "cache")


@pytest.fixture
def import_matrix(create_plan, tmp_path):
    annotations = Annotations.load(create_plan(scores="unused").dataset.annotations_path)
    annotations.save(tmp_path / "annotations.h5")
    save_queries(tmp_path / "queries.h5", build_whole_graph_queries(annotations))

    def import_file(path):
        import_scores(tmp_path / "annotations.h5", tmp_path / "queries.h5", path, tmp_path / "out.h5")
        return store.read_hdf5(tmp_path / "out.h5", "shard scores")["scores"]

    return import_file


IDS = [f"scene_{number:04}.jpg" for number in range(20)]
MATRIX = {"scores": np.arange(400.0).reshape(20, 20), "query_ids": IDS, "photo_ids": IDS}


def test_hdf5_matrix_may_omit_suffixes(import_matrix, tmp_path):
    with h5py.File(tmp_path / "mine.h5", "w") as file:
        file.update(MATRIX | {"photo_ids": [name.removesuffix(".jpg") for name in IDS[::-1]]})
    np.testing.assert_array_equal(import_matrix(tmp_path / "mine.h5"), MATRIX["scores"][:, ::-1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query_ids": ["other", *IDS[1:]]}, 'query_ids lacks 1 of 20 ids, such as "scene_0000.jpg"'),
        ({"photo_ids": [IDS[1], *IDS[1:]]}, 'photo_ids has "scene_0001.jpg" more than once'),
        ({"scores": np.ones((20, 19))}, r"must have shape \(20, 20\): query_ids by photo_ids"),
        (
            {"scores": np.where(MATRIX["scores"] == 21, np.nan, 0)},
            'query "scene_0001.jpg" and photo .* is NaN',
        ),
        ({"photo_ids": np.array(IDS, object)}, "dtype str"),
    ],
)
def test_invalid_matrix_is_explained(import_matrix, tmp_path, changes, message):
    np.savez(tmp_path / "mine.npz", **MATRIX | changes)
    with pytest.raises(InputError, match=message):
        import_matrix(tmp_path / "mine.npz")


def test_built_in_pack_is_labeled_and_trains_nothing(create_plan):
    plan = create_plan(pack="built-in", training_datasets=["absent"])
    pack_row, baseline_row = map(table1.get_row_labels, stages.list_methods(plan))
    assert pack_row["method"].startswith("the built-in pack (trained on sg_dataset, ")
    assert pack_row["training_photos"] > 1000, "export it as results/pack.h5, which records its photos"
    assert (baseline_row["method"], get_run_name(plan).startswith("classic")) == ("SigLIP alone", False)
    assert not {"packs", "open_potentials"} & {keyed.stage.name for keyed in plan[table1.table].lineage}


@pytest.mark.parametrize("training_dataset", ["data", "another"])
def test_pack_without_recorded_photos_is_refused_or_marked(create_plan, tmp_path, training_dataset):
    with h5py.File(shutil.copy(DEFAULT_PACK, tmp_path / "old.h5"), "r+") as file:
        del file[FINGERPRINTS_DATASET]
        file["provenance"][()] = json.dumps(
            json.loads(file["provenance"][()]) | {"dataset": training_dataset}
        )
    plan = create_plan(pack=str(tmp_path / "old.h5"))
    if training_dataset == "data":
        with pytest.raises(InputError, match="was trained on data, so it cannot be evaluated on it"):
            table1.list_table1_sources(plan)
    else:
        assert "does not record its training photos" in table1.get_row_labels(plan)["note"]


def test_sampled_gallery_is_noted_in_every_row(create_plan):
    plan = create_plan(preset="modern", evaluation={"max_gallery": 4})
    notes = [table1.get_row_labels(method)["note"] for method in stages.list_methods(plan)]
    assert len(notes) == 2 and all("sample of 4 of the 20 photos" in note for note in notes)
    assert (len(plan.dataset.folds), plan.dataset.training_photo_count) == (1, 16)


@pytest.mark.parametrize(
    ("stage_name", "name", "overrides", "message"),
    [
        ("object_svm", "circel", {}, r'"circel" is not an object name .* are: circle, '),
        ("attribute_svm", "circle", {}, "is not an attribute"),
        ("photo_features", "scene_0107.jpg", {}, r"not a photo id of results/photos\.jsonl.* scene_00[01]"),
        ("predicate_mixtures", "../../above", {}, "Write each slash as %2F"),
        ("object_svm", "circle", {"preset": "modern"}, "Only the presets classic and paper"),
        ("photo_proposals", "scene_0001.jpg", {"preset": "modern"}, "owlvit backbone uses no proposals"),
        ("photo_features", "scene_0001.jpg", {"scores": "mine.npz"}, "needs boxes"),
    ],
)
def test_invalid_named_result_is_explained(create_plan, stage_name, name, overrides, message):
    with pytest.raises(InputError, match=message):
        exports.find_export(stage_name).get_result(name).get_sources(create_plan(**overrides))


def test_sweep_variants_have_names_presets_and_datasets(create_plan, root):
    write_demo(root / "2024_06", photos=20, seed=1)
    (root / "sweep.yaml").write_text(
        "variants:\n"
        "- name: 007\n"
        "- {Name: wide, seed: [0, 1], inference: {beam_width: [10, 20]}}\n"
        "- {preset: modern, training_datasets: [2024_06]}\n"
        "- {preset: modern, training_datasets: [2024_06], inference: {beam_width: 5}}\n"
        "- dataset: 2024_06\n"
    )
    variants = create_plan(sweep="sweep.yaml").sweep
    assert [(name, sorted(changes)) for name, changes, _ in variants] == [
        ("007", []),
        ("wide, inference.beam_width=10", ["inference.beam_width"]),
        ("wide, inference.beam_width=20", ["inference.beam_width"]),
        ("wide, inference.beam_width=10", ["inference.beam_width", "seed"]),
        ("wide, inference.beam_width=20", ["inference.beam_width", "seed"]),
        (None, ["preset", "training_datasets"]),
        (None, ["inference.beam_width", "preset", "training_datasets"]),
        (None, ["dataset"]),
    ]
    assert variants[5].plan.settings.features.backbone == "owlvit"
    assert table1.get_row_labels(variants[-1].plan)["dataset"] == "2024_06"
    # The base plan runs the per-photo jobs that it shares with a variant on another dataset.
    base, other = variants[0].plan, variants[-1].plan.dataset
    assert base.get_photo_path(other.photos[0].content_hash) == str(root / "2024_06/photos/scene_0000.jpg")
    np.testing.assert_array_equal(
        base.get_annotated_boxes(other.photos[0].box_digest),
        Annotations.load(other.annotations_path).boxes[0],
    )
