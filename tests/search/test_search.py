from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image
from scipy.special import expit

from sg_retrieval import Index, Inference, InputError, SceneGraph, SceneObject, parse
from sg_retrieval.commands.run import WORKFLOW
from sg_retrieval.config.load import load_settings
from sg_retrieval.core import store
from sg_retrieval.core.photos import open_photo
from sg_retrieval.models.open_vocabulary.pack import Pack
from sg_retrieval.models.open_vocabulary.photo_batch import PhotoBatch
from sg_retrieval.models.open_vocabulary.scorer import OpenVocabularyScorer
from sg_retrieval.models.scorer import score_graphs
from sg_retrieval.search import segment_writer
from sg_retrieval.search.index import INFERENCE
from tests.search.fake_model import GRID_SIZE, draw_photo, encode_graph, extract_regions, write_pack


def get_boxes(grounding):
    return [object_match.box for object_match in grounding.objects]


@pytest.fixture
def noisy_photos(tmp_path, monkeypatch):
    """Random photos that fill several segments and several batches."""
    monkeypatch.setattr(segment_writer, "MERGE_THRESHOLDS", (3, 9))
    monkeypatch.setattr("sg_retrieval.search.ranking.MAX_BATCH_SIZE", 16)
    rng, directory = np.random.default_rng(0), tmp_path / "noise"
    directory.mkdir()
    for number in range(40):
        cells = rng.integers(0, rng.integers(60, 256, 3), (GRID_SIZE, GRID_SIZE, 3), np.uint8)
        Image.fromarray(cells).save(directory / f"{number}.png")
    return directory


def test_search_distinguishes_relationship_direction(index):
    assert index.search("dog on a sofa")[0].photo == "dog on sofa.png"
    assert index.search("sofa on a dog")[0].photo == "trip/sofa on dog.png"


def test_match_has_pixel_boxes_and_confidences(index, photos):
    best = index.search("dog on a sofa")[0]
    assert (best.path, best.width, best.height) == (photos / "dog on sofa.png", 80, 40)
    assert get_boxes(best.grounding) == [(20, 10, 20, 10), (20, 20, 20, 10)]
    # The prior calibrator, at a logit of 3 and the largest margin: 2.4 * 7 / 3 + 1.5 * 4 / 3 - 2.
    assert [match.confidence for match in best.grounding.objects] == pytest.approx([expit(5.6)] * 2, abs=1e-4)


def test_missing_object_has_no_box(index):
    best = index.search("two cats and a dog")[0]
    assert best.photo == "two cats.png"
    assert set(get_boxes(best.grounding)[:2]) == {(0, 0, 20, 10), (60, 30, 20, 10)}
    assert (best.grounding.objects[2].box, best.grounding.objects[2].confidence) == (None, 0)


def test_boxes_follow_exif_orientation(tmp_path, pack):
    path = draw_photo(tmp_path / "turned" / "dog.png", dog=[(0, 0)])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    open_photo(path).save(path, exif=exif)
    (match,) = Index.build(path.parent, tmp_path / "index", pack).search("dog")
    assert (match.width, match.height, get_boxes(match.grounding)) == (40, 80, [(30, 0, 10, 20)])


@pytest.mark.parametrize(
    "text", ["puppy", "dog on a sofa under a cat", "two dogs and two big cats on a sofa"]
)
def test_search_scores_equal_evaluation_scores(tmp_path, noisy_photos, pack, text):
    graph, files, model = parse(text).graph, sorted(noisy_photos.iterdir()), store.load_record(pack, Pack)
    unquantized = PhotoBatch.from_regions(
        model.potentials, [extract_regions(open_photo(file)) for file in files]
    )
    exact = Inference(solver="exact")
    (expected,) = score_graphs(OpenVocabularyScorer(model, unquantized, encode_graph(graph)), [graph], exact)
    index = Index.build(noisy_photos, tmp_path / "index", pack)
    index.inference = exact
    results = index.search(text, top=99)
    assert {match.path: match.score for match in results} == pytest.approx(
        dict(zip(files, expected, strict=True)), abs=0.05
    )
    assert [match.score for match in results] == pytest.approx(sorted(expected, reverse=True), abs=0.05)


def test_search_uses_solver_of_modern_preset():
    assert load_settings(WORKFLOW / "config", {"preset": "modern"}).inference == INFERENCE


@pytest.mark.parametrize("text", ["dog", "puppy", "cat and sofa"])
def test_shortlist_keeps_best_photos(tmp_path, noisy_photos, pack, text):
    Index.build(noisy_photos, tmp_path / "index", pack)
    short, whole = (Index(tmp_path / "index", shortlist=size).search(text, top=4) for size in (8, None))
    assert [(match.photo, match.grounding) for match in short] == [
        (match.photo, match.grounding) for match in whole
    ]


def test_shortlist_is_never_shorter_than_top(index):
    assert len(Index(index.folder, shortlist=1).search("dog", top=2)) == 2


def test_among_accepts_ids_matches_and_paths(index):
    _, *others = index.search("dog on a sofa")
    for among in (
        [match.photo for match in others],
        index.search("dog on a sofa")[1:],
        (match.path for match in others),
        [str(match.path) for match in others],
    ):
        assert list(index.search("dog on a sofa", among=among)) == others
    assert list(index.search("dog on a sofa", among=others[0].photo)) == others[:1]
    assert list(index.search("dog on a sofa", among=[])) == []


def test_search_rejects_unknown_photo_id(index):
    with pytest.raises(InputError, match=r"'absent.png': is not in the index"):
        index.search("dog", among=["absent.png"])
    with pytest.raises(InputError, match=r"'absent.png': is not in the index"):
        index.groundings("dog", "absent.png")


def test_groundings_start_with_search_result(index):
    best = index.search("cat")[0]
    first, second = index.groundings("cat", best.photo, count=2)
    assert first == best.grounding
    assert {*get_boxes(first), *get_boxes(second)} == {(0, 0, 20, 10), (60, 30, 20, 10)}


def test_notes_report_query_interpretation(index):
    notes = index.search("a very big dog atop a sofa and a cat far from the sofa").notes
    assert notes == (
        "Matched only against the whole photo: very.",
        '"atop" was read as "on".',
        'No known relationship means "far from", so the positions of its objects are ignored.',
    )
    graph = {"objects": ["sofa", "dog"], "relationships": [{"subject": 0, "predicate": "of", "object": 1}]}
    assert index.search(graph).notes == ('"of" was read as "has", with subject and object swapped.',)
    assert index.search("dog on a sofa").notes == ()


def test_search_validates_and_normalizes_python_graphs(index):
    assert index.search(SceneGraph((SceneObject("Cat"),))) == index.search({"objects": ["cat"]})
    with pytest.raises(InputError, match="has no objects"):
        index.search(SceneGraph(()))
    with pytest.raises(InputError, match="at least 1"):
        index.search("cat", top=0)


def test_search_omits_photos_without_grounding(tmp_path, photos, described_photos):
    strict = Index.build(photos, tmp_path / "index", write_pack(tmp_path / "strict", allow_missing=False))
    cells = GRID_SIZE**2
    assert len(strict.search({"objects": ["cat"] * cells})) == 3
    assert len(strict.search({"objects": ["cat"] * (cells + 1)})) == 0


def test_groundings_omit_permutations_of_identical_objects(index):
    groundings = index.groundings("two cats", "two cats.png", count=3)
    assert len({frozenset(get_boxes(grounding)) for grounding in groundings}) == len(groundings) == 1


def test_search_accepts_parse_result(index):
    assert index.search(parse("a very big dog")) == index.search("a very big dog")


def test_results_slice_is_displayable(index):
    results = index.search("dog on a sofa")
    assert list(results[1:]) == list(results)[1:]
    assert results[1:]._repr_html_().count("<img") == 2


def test_index_expands_home_directory(photos, pack, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    index = Index.build("~/photos", "~/index", "~/model/pack.h5")
    assert index.folder == Index("~/index").folder == tmp_path / "index"
    assert index.search("dog", among=["~/photos/two cats.png"])[0].photo == "two cats.png"


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda index: index.search(None), "query has type NoneType"),
        (lambda index: index.search(["dog"]), "query has type list"),
        (lambda index: index.search(SceneGraph(("dog",))), "must hold SceneObject"),
        (lambda index: index.search("dog", top="5"), "top is '5'"),
        (lambda index: index.search("dog", among=5), "photo has type int"),
        (lambda index: index.groundings("dog", "two cats.png", count=0), "count is 0"),
        (lambda index: Index(5), "folder has type int"),
        (lambda index: Index(index.folder, inference="exact"), "inference has type str"),
        (lambda index: Index.build(None, index.folder), "photos has type NoneType"),
    ],
)
def test_wrong_argument_type_raises_input_error(index, call, expected_message):
    with pytest.raises(InputError, match=expected_message):
        call(index)


def test_concurrent_searches_equal_sequential_ones(tmp_path, noisy_photos, pack):
    index = Index.build(noisy_photos, tmp_path / "index", pack)
    queries = ["dog", "cat on a sofa", "two dogs"] * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(index.search, queries)) == list(map(index.search, queries))
