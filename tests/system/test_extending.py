"""A backbone, a solver and a dataset format, each added as docs/architecture.md says, and a potential."""

import json

import pytest

from sg_retrieval.datasets.demo import write_demo
from tests.workflows import ROOT, Workflow, copy_checkout, replace_text

pytestmark = pytest.mark.system

BACKBONE = """
import numpy as np
from sg_retrieval.core.boxes import to_corners
from sg_retrieval.features.regions import Regions

class Backbone:
    min_side = None

    def __init__(self, model_directory, settings):
        pass

    def describe(self, photo, boxes):
        corners = (to_corners(boxes) * np.tile(photo.size, 2)).tolist()
        thumbnails = [np.ravel(photo.crop(box).resize((6, 6))) / 255 for box in corners]
        return Regions(boxes, np.float16(thumbnails))
"""
SOLVER = """
import numpy as np
from sg_retrieval.core.jit import jit
from sg_retrieval.inference.solvers.batch import load_photo

def create_workspace(query, capacity, field_count, options):
    return 0

@jit
def search_photos(batch, workspace):
    for row in batch.rows:
        if load_photo(batch, row):
            offsets, photo = batch.candidates.offsets, batch.photos[row]
            batch.results.scores[row] = 0
            for node in range(len(batch.unary)):
                box = np.argmax(batch.unary[node, : offsets[photo + 1] - offsets[photo]])
                batch.results.boxes[row, node] = box
                batch.results.scores[row] += batch.unary[node, box]
"""
FORMAT = """
from sg_retrieval.core.graph import SceneGraph, SceneObject
from sg_retrieval.core.json_input import stream_json_object
from sg_retrieval.datasets.formats.base import Format, Scene, read_box_list, stack_boxes

def read_scenes(directory, diagnostics):
    for photo, record in stream_json_object(directory.find_file("things.json"), "photo"):
        fields = record.read_items("object")
        graph = SceneGraph(tuple(SceneObject(field.get("name").read_label()) for field in fields))
        boxes = stack_boxes([read_box_list(field.get("box")) for field in fields])
        directories = tuple(directory.find_photo_directories("photos"))
        yield Scene(record.location, photo, directories, "test", None, graph, boxes)

FORMAT = Format("Things", ("things.json",), read_scenes)
"""
# A new module, its source, the file that registers it, and the text to replace in that file.
ADDITIONS = [
    ("features/backbones/thumbnail.py", BACKBONE, "config/schema.py", '["roi",', '["roi", "thumbnail",'),
    (
        "inference/solvers/greedy.py",
        SOLVER,
        "inference/solvers/__init__.py",
        "MODULES = {",
        'MODULES = {"greedy": "sg_retrieval.inference.solvers.greedy",',
    ),
    (
        "datasets/formats/things.py",
        FORMAT,
        "datasets/load.py",
        "FORMATS = (",
        "from sg_retrieval.datasets.formats import things\nFORMATS = (things.FORMAT,",
    ),
]


def test_backbone_solver_and_format_each_take_one_new_file_and_one_entry(tmp_path, monkeypatch):
    root = copy_checkout(tmp_path / "checkout", monkeypatch)
    for module, source, registry, old, new in ADDITIONS:
        (root / "sg_retrieval" / module).write_text(source)
        replace_text(root / "sg_retrieval" / registry, old, new)
    lines = write_demo(tmp_path / "data", photos=30) / "annotations.jsonl"
    records = map(json.loads, lines.read_text().splitlines())
    things = {record["photo"]: record["objects"] for record in records}
    lines.with_name("things.json").write_text(json.dumps(things))
    lines.unlink()

    workflow = Workflow(tmp_path, root=root)
    workflow.run(features={"backbone": "thumbnail"}, inference={"solver": "greedy"})
    greedy = workflow.read_scores()
    # With no relationships, each object's best box is the optimum.
    workflow.run(features={"backbone": "thumbnail"})
    assert greedy == pytest.approx(workflow.read_scores(), abs=1e-4)
    assert greedy.shape == (30, 30) and greedy.std() > 0


def test_report_with_own_potential_omits_only_exact_search(tmp_path):
    write_demo(tmp_path / "data", photos=30)
    workflow = Workflow(tmp_path)
    workflow.run("results/report.html", pairwise_potential=str(ROOT / "examples/logistic_potential.py"))
    rows = workflow.read_table("analysis/oracles")["row"]
    assert list(rows) == ["As measured", "Oracle: annotated boxes", "Oracle: true labels"]
    direction = workflow.read_table("analysis/direction")
    assert direction["gain_beam"].abs().max() > 0 and direction["gain_exact"].isna().all()
    maps = workflow.read_table("analysis/geometry")
    above = maps[maps["triplet"].str.contains(" above ")]
    assert above["y"][above["psi"].idxmax()] > 0.5
