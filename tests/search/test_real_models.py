"""Indexing with the built-in pack and the real networks, through the workflow and through Python."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw

from sg_retrieval import Index
from sg_retrieval.core.boxes import compute_iou
from sg_retrieval.search.builder import UpdateSummary, update_index
from sg_retrieval.search.model import DEFAULT_PACK

TOP, BOTTOM = (150, 30, 180, 180), (150, 260, 180, 180)


def draw_balls(path, **boxes_by_color):
    photo = Image.new("RGB", (480, 480), "white")
    for color, (x, y, width, height) in boxes_by_color.items():
        ImageDraw.Draw(photo).ellipse((x, y, x + width, y + height), color)
    photo.save(path)


def test_built_in_pack_is_small():
    assert DEFAULT_PACK.stat().st_size <= 5_000_000


def test_update_index_continues_workflow_index(tmp_path):
    photos, index_directory = tmp_path / "photos", tmp_path / "results" / "index"
    photos.mkdir()
    draw_balls(photos / "red above.png", red=TOP, blue=BOTTOM)
    (photos / "broken.jpg").write_text("no photo")
    command = [
        sys.executable,
        "-m",
        "sg_retrieval",
        "run",
        "--cores=2",
        "results/index",
        "--config",
        "photos=photos",
    ]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "broken.jpg: has an unsupported format" in run.stderr

    draw_balls(photos / "blue above.png", blue=TOP, red=BOTTOM)
    assert update_index(photos, index_directory) == UpdateSummary(2, 1, 0, 1)
    assert sum(path.stat().st_size for path in index_directory.glob("segments/*")) < 2 * 100_000
    for upper, lower in (("red", "blue"), ("blue", "red")):
        best = Index(index_directory).search(f"a {upper} ball above a {lower} ball")[0]
        assert best.photo == f"{upper} above.png"
        boxes = np.array([object_match.box for object_match in best.grounding.objects])
        assert compute_iou(boxes, np.array([TOP, BOTTOM])) == pytest.approx([1, 1], abs=0.2)
