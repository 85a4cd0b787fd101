"""Which jobs rerun after a change of settings, data or code."""

import shutil
import subprocess
from collections import Counter
from contextlib import chdir
from pathlib import Path

import pytest
from PIL import Image

from sg_retrieval.config.load import merge_settings
from sg_retrieval.pipeline import stages
from sg_retrieval.pipeline.plan import Run
from tests.workflows import ROOT, copy_checkout, replace_text

PUBLISHING = {"publish_table1"}
RANKING = {"gather_scores", "rank_full_gallery", "rank_small_gallery", "rank_repeat", "write_table1"}
SCORING = {"score_shard", "write_manifest", *RANKING, *PUBLISHING}
APPEARANCE = {"fit_refiner", "collect_windows", "fit_svm", "calibrate_appearance", "write_dataset_report"}
GEOMETRY = {"fit_relationship", "calibrate_geometry", "write_dataset_report"}
TRAINING = {"store_annotations", "store_queries", "collect_pairs", *APPEARANCE, *GEOMETRY}


def test_second_run_has_no_jobs(workflow):
    assert workflow.run(cores=8) == {}


@pytest.mark.parametrize(
    ("overrides", "expected_rules"),
    [
        ({"inference": {"beam_width": 7}}, SCORING),
        ({"relations": {"max_components": 2}}, GEOMETRY | SCORING),
        (
            {"calibration": {"negative_ratio": 1}},
            {"calibrate_appearance", "calibrate_geometry", "write_dataset_report", *SCORING},
        ),
        (
            {
                "query_id": "x",
                "photos": "absent",
                "query_set": "data/photos/scene_0001.jpg",
                "sweep": "absent",
            },
            set(),
        ),
    ],
)
def test_setting_reruns_only_stages_that_read_it(workflow, overrides, expected_rules):
    assert set(workflow.plan_jobs(**overrides)) == expected_rules


def test_annotated_pairs_calibrate_geometry_without_appearance_model(workflow):
    for stage_name in ("appearance", "windows", "features"):
        shutil.rmtree(workflow.directory / "work" / stage_name)
    settings = merge_settings(workflow.config, {"dataset": "data", "calibration": {"pairs": "annotated"}})
    with chdir(workflow.directory):
        target = Run(ROOT / "config", settings).plan[stages.geometry].get_path(fold=0)
    assert workflow.run(target, **settings) == {"calibrate_geometry": 1}


def test_more_repeats_reuse_earlier_ones_and_reverting_only_copies(workflow):
    original_table = workflow.read_table()
    assert workflow.run(evaluation={"repeats": 5}) == {
        "rank_repeat": 3,
        "write_table1": 1,
        "publish_table1": 1,
    }
    assert workflow.read_table()["repeats"][2] == 5
    assert set(workflow.run()) == PUBLISHING
    assert workflow.read_table().equals(original_table)


def assert_one_photo_is_processed(job_counts):
    assert (job_counts.pop("propose_boxes"), job_counts.pop("extract_features")) == (1, 1)
    assert job_counts.pop("extract_annotated_features", 0) <= 1


def test_replaced_photo_reruns_no_other_photo(workflow):
    path = workflow.directory / "data/photos/scene_0003.jpg"
    Image.open(path).convert("L").save(path)
    assert_one_photo_is_processed(job_counts := workflow.plan_jobs())
    assert set(job_counts) == APPEARANCE | SCORING | {"calibrate_geometry"}


def test_added_photo_reruns_no_other_photo(workflow):
    photos = workflow.directory / "data/photos"
    Image.open(photos / "scene_0003.jpg").convert("L").save(photos / "new.jpg")
    workflow.edit_annotations(lambda records: records.append(records[3] | {"photo": "new.jpg"}))
    assert_one_photo_is_processed(job_counts := workflow.plan_jobs())
    assert set(job_counts) == TRAINING | SCORING


def test_edited_annotation_reruns_no_photo(workflow):
    workflow.edit_annotations(lambda records: records[0]["objects"][0].update(attributes=[]))
    assert set(workflow.plan_jobs()) == TRAINING | SCORING


def test_unannotated_photo_rewrites_only_dataset_report(workflow):
    photos = workflow.directory / "data/photos"
    shutil.copy(photos / "scene_0003.jpg", photos / "unannotated.jpg")
    assert set(workflow.run()) == {"write_dataset_report", *PUBLISHING}
    assert "unannotated.jpg" in (workflow.directory / "results/dataset.txt").read_text()


def test_forcerun_recomputes_photos_only_downstream_of_forced_rule(workflow):
    assert "extract_features" not in workflow.plan_jobs("results/table1.csv", "--forcerun", "collect_windows")
    modification_times = {path: path.stat().st_mtime_ns for path in workflow.directory.glob("work/**/*.h5")}
    workflow.run("results/dataset.txt", "--forcerun=extract_annotated_features", "--until=collect_windows")
    changed_stages = Counter(
        path.relative_to(workflow.directory).parts[1]
        for path, time in modification_times.items()
        if path.stat().st_mtime_ns != time
    )
    assert changed_stages.keys() == {"annotated_features", "windows"}
    assert changed_stages["annotated_features"] == len(workflow.read_job_costs("annotated_features"))


def test_rulegraph_of_finished_run_has_batch_rules_and_needs_no_cores(workflow):
    command = workflow.build_command("--rulegraph")
    del command[command.index("--cores") : command.index("--cores") + 2]
    assert '"propose_boxes"' in subprocess.check_output(command, cwd=workflow.root, text=True)


def test_edited_docstrings_messages_schema_and_other_backbones_rerun_nothing(workflow, tmp_path, monkeypatch):
    workflow.root = copy_checkout(tmp_path / "checkout", monkeypatch)
    package, message_count = workflow.root / "sg_retrieval", 0
    for path in package.rglob("*.py"):
        text = path.read_text()
        message_count += text.count('raise InputError(f"')
        text = text.replace('raise InputError(f"', 'raise InputError(f"Reworded: ')
        path.write_text(text.replace('    """Return ', '    """Reworded. Return ') + "# A comment.\n")
    assert message_count > 10
    replace_text(package / "config/schema.py", "Field(ge=64)", "Field(ge=32)")
    replace_text(package / "config/schema.py", 'Literal["roi",', 'Literal["roi", "other",')
    for backbone in ("owlvit", "alexnet", "other"):
        with Path(package, "features/backbones", f"{backbone}.py").open("a") as file:
            file.write("\nprint(end='')\n")
    assert workflow.plan_jobs() == {}


def test_edited_stage_code_reruns_it_and_not_its_module(workflow, tmp_path, monkeypatch):
    workflow.root = copy_checkout(tmp_path / "checkout", monkeypatch)
    path = workflow.root / "sg_retrieval/evaluation/scoring.py"
    replace_text(path, '"repeat", repeat', '"sample", repeat')
    assert set(workflow.plan_jobs()) == {"rank_repeat", "write_table1", *PUBLISHING}
    (solver,) = workflow.root.glob("sg_retrieval/inference/**/beam.py")
    solver.write_text(solver.read_text() + "ADDED_CONSTANT = 1\n")
    assert set(workflow.plan_jobs()) == SCORING
