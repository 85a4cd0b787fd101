import base64
import io
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageColor

from sg_retrieval.core.drawing import PALETTE
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.search.results import Grounding, Match, ObjectMatch, Results, draw_match

QUERY = SceneGraph(
    (SceneObject("dog"), SceneObject("<b>cat"), SceneObject("sofa", ("red",))), (Relationship(0, "on", 2),)
)


def build_grounding(*boxes):
    return Grounding(1.5, tuple(ObjectMatch(box, 0.5, 0.25, 0.5) for box in boxes), (0.75,), (0.5,))


@pytest.fixture
def match(tmp_path):
    """The photo has EXIF orientation 6, and is displayed as 600 x 800."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / "<i>.jpg"
    Image.new("RGB", (800, 600), "white").save(path, exif=exif)
    return Match(
        path.name, path, 600, 800, 2.0, 0.5, build_grounding((100, 200, 300, 100), None, (50, 500, 400, 200))
    )


def find_color_pixels(image, index):
    return (np.asarray(image) == ImageColor.getrgb(PALETTE[index].fill)).all(axis=2)


@pytest.mark.parametrize(("side", "scale"), [(1600, 1), (400, 0.5)])
def test_draw_match_draws_boxes_on_oriented_photo_in_object_colors(match, side, scale):
    image = draw_match(QUERY, match, side)
    assert image.size == (600 * scale, 800 * scale)
    for index, corners in [(0, (100, 400, 300)), (2, (50, 450, 700))]:
        rows, columns = np.nonzero(find_color_pixels(image, index))
        assert [columns.min(), columns.max(), rows.max()] == [edge * scale for edge in corners]
    assert not find_color_pixels(image, 1).any()


def test_draw_match_keeps_coincident_captions_visible(match):
    corner = (590, 0, 10, 10)
    image = draw_match(QUERY, replace(match, grounding=build_grounding(corner, corner, corner)))
    heights = [find_color_pixels(image, index)[:, 540:589].any(axis=1).sum() for index in range(3)]
    assert min(heights) >= 15


def test_results_are_a_sequence_with_public_json_form(match):
    second = replace(match, score=np.float32(1), grounding=build_grounding((1.0, 2.0, 3.0, 4.0), None, None))
    results = Results(QUERY, (match, second))
    assert (len(results), results[-1], tuple(results[:1]), list(results)) == (
        2,
        second,
        (match,),
        [match, second],
    )
    serialized = json.loads(json.dumps(results.to_dict()))
    assert serialized["query"] == QUERY.to_dict()
    assert [serialized["results"][1][key] for key in ("photo", "score", "boxes")] == [
        str(match.path),
        1,
        [[1, 2, 3, 4], None, None],
    ]


def test_results_html_is_self_contained_and_escaped(match):
    moved = replace(match, path=match.path.with_name("<i>moved.jpg"))
    html = Results(QUERY, (match, moved), ("<u>note",))._repr_html_()
    [source] = re.findall(r'src="([^"]*)"', html)
    thumbnail = base64.b64decode(source.removeprefix("data:image/jpeg;base64,"))
    assert Image.open(io.BytesIO(thumbnail)).size == (270, 360)
    assert not re.search("<[biu]>", html)
    assert all(
        text in html for text in ("&lt;b&gt;cat", "&lt;u&gt;note", "&lt;i&gt;moved.jpg: cannot be read")
    )
