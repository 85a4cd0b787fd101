import shutil
import unicodedata
from datetime import date, datetime

import pytest

from sg_retrieval import Index, InputError
from tests.search.fake_model import draw_photo


@pytest.fixture
def photos(tmp_path):
    """Only a.png shows a dog."""
    directory = tmp_path / "photos"
    draw_photo(directory / "a.png", 1, "2020:12:31 23:59:59", dog=[(0, 0)])
    draw_photo(directory / "trip" / "b.png", 2, "2021:01:01 00:00:00")
    draw_photo(directory / "trip" / unicodedata.normalize("NFD", "été") / "c.png", 3, "2021:06:05 14:30:00")
    draw_photo(directory / "trip 2" / "d.png", 4)
    return directory


def get_stems(results):
    return "".join(match.path.stem for match in results)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"after": "2021"}, "bc"),
        ({"before": "2021"}, "a"),
        ({"after": "2021-06"}, "c"),
        ({"after": date(2020, 12, 31), "before": "2021-06-05"}, "ab"),
        ({"before": datetime(2021, 6, 5, 14, 31)}, "abc"),
        ({"after": "2022-01-01T00:00+02:00"}, ""),
        ({"subdirectory": "trip"}, "bc"),
        ({"subdirectory": "./trip/été/"}, "c"),
        ({"subdirectory": "photos/trip 2"}, "d"),
        ({"subdirectory": "~/photos"}, "abcd"),
        ({"subdirectory": "trip", "before": "2021-02"}, "b"),
    ],
)
def test_search_filters_photos(index, tmp_path, monkeypatch, filters, expected):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert sorted(get_stems(index.search("dog", **filters))) == list(expected)


def test_search_filters_before_candidate_selection(index):
    assert get_stems(Index(index.folder, shortlist=1).search("dog", top=1, after="2021")) in ("b", "c")


def test_date_filter_reports_undated_photos(index):
    (note,) = index.search("dog", after="2000").notes
    assert note.endswith("no capture date: 1.")


def test_sort_by_date_orders_likely_photos_then_others_newest_first(index):
    results = index.search("dog", sort="date")
    assert get_stems(results) == "acbd"
    assert [match.to_dict()["taken"] for match in results[1::2]] == ["2021-06-05T14:30:00", None]
    assert get_stems(index.search("no cat", sort="date")) == "cbad"


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"after": "5/6/2021"}, "after is '5/6/2021'"),
        ({"before": 2021}, "before is 2021"),
        ({"after": "2021", "before": "2020"}, "No time is after"),
        ({"subdirectory": "tri"}, "'tri' holds no indexed photo"),
        ({"subdirectory": 5}, "subdirectory has type int"),
        ({"sort": "name"}, "sort is 'name'"),
    ],
)
def test_search_rejects_invalid_filter(index, arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        index.search("dog", **arguments)


def test_search_merges_copies_and_raw_file_into_one_match(index, photos):
    original, copy, raw = photos / "a.png", photos / "trip" / "a copy.jpg", photos / "trip" / "a copy.CR2"
    shutil.copy(original, copy)
    raw.write_bytes(b"sensor data")
    Index.build(photos, index.folder)
    results = index.search("dog")
    assert (len(results), len(index)) == (4, 5)
    assert (results[0].path, results[0].copies) == (original, (copy, raw))
    for filters in ({"subdirectory": "trip"}, {"among": [raw]}):
        best = index.search("dog", **filters)[0]
        assert (best.path, best.copies) == (copy, (original, raw))


def test_search_notes_moved_files(index, photos):
    (photos / "a.png").unlink()
    (note,) = index.search("dog").notes
    assert "moved or deleted since indexing: 1, such as 'a.png'" in note
