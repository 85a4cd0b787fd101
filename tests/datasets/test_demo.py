from collections import Counter

import numpy as np
import pytest

from sg_retrieval.core.boxes import to_corners
from sg_retrieval.core.photos import open_photo
from sg_retrieval.datasets.demo import COLORS, write_demo
from sg_retrieval.datasets.load import load_dataset
from tests.datasets.writers import get_contents, load_source

PREDICATE_TESTS = {
    "left of": lambda a, b: a[2] <= b[0],
    "right of": lambda a, b: a[0] >= b[2],
    "above": lambda a, b: a[3] <= b[1],
    "below": lambda a, b: a[1] >= b[3],
    "inside": lambda a, b: (a[:2] > b[:2]).all() and (a[2:] < b[2:]).all(),
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return load_dataset("demo", tmp_path_factory.mktemp("work"))


def test_demo_has_one_split_and_no_diagnostics(demo):
    assert (demo.generated, demo.diagnostics) == (True, ())
    assert Counter(photo.split for photo in demo.photos) == {"test": 150}


def test_demo_boxes_enclose_shapes_of_their_color(demo):
    for photo in demo.photos[::7]:
        pixels = np.asarray(open_photo(photo.path), dtype=int)
        for scene_object, corners in zip(photo.graph.objects, to_corners(photo.boxes), strict=True):
            rows, columns = np.nonzero(abs(pixels - COLORS[scene_object.attributes[0]]).max(axis=2) < 40)
            inside = (
                (columns >= corners[0] - 2)
                & (columns <= corners[2] + 2)
                & (rows >= corners[1] - 2)
                & (rows <= corners[3] + 2)
            )
            assert inside.mean() > 0.98
            assert np.ptp(rows[inside]) > 0.85 * (corners[3] - corners[1])


def test_demo_ties_are_broken_by_attributes_then_relationships(demo):
    ties = Counter()
    for query in demo.photos:
        names = [scene_object.name for scene_object in query.graph.objects]
        same_names = [
            photo
            for photo in demo.photos
            if [scene_object.name for scene_object in photo.graph.objects] == names
        ]
        same_colors = [photo for photo in same_names if photo.graph.objects == query.graph.objects]
        ties[len(same_names), len(same_colors)] += 1
        matching = [
            photo
            for photo in same_colors
            if all(
                PREDICATE_TESTS[relationship.predicate](
                    *to_corners(photo.boxes)[[relationship.subject, relationship.object]]
                )
                for relationship in query.graph.relationships
            )
        ]
        assert matching == [query]
    assert ties == {(10, 4): 60, (10, 3): 45, (10, 2): 30, (10, 1): 15}


def test_write_demo_is_deterministic_per_seed(tmp_path):
    first, again, other = (
        load_source(write_demo(tmp_path / name, photos=2, seed=seed, train_photos=3))
        for name, seed in zip("abc", (1, 1, 2), strict=True)
    )
    assert get_contents(first) == get_contents(again) != get_contents(other)
    assert [photo.split for photo in first.photos] == ["test"] * 2 + ["train"] * 3
