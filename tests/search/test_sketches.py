"""Sketches and their kernels, against NumPy and against the scorer."""

from dataclasses import replace

import numpy as np
import pytest

from sg_retrieval import parse
from sg_retrieval.core.boxes import compute_iou
from sg_retrieval.core.graph import SceneGraph, SceneObject
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings, list_captions
from sg_retrieval.models.open_vocabulary.instances import LOGIT_CENTER, LOGIT_INPUT, LOGIT_SCALE
from sg_retrieval.models.open_vocabulary.photo_batch import Term
from sg_retrieval.models.open_vocabulary.scorer import OpenVocabularyScorer
from sg_retrieval.models.open_vocabulary.truth import TruthModel
from sg_retrieval.search import sketch_kernels
from sg_retrieval.search.codec import load_codec, pack_nibbles, quantize_columns
from sg_retrieval.search.gallery import GalleryBatch
from sg_retrieval.search.index import INFERENCE
from sg_retrieval.search.model import DEFAULT_PACK, Model
from sg_retrieval.search.segments import summarize_records
from sg_retrieval.search.sketch_batch import SketchTruthModel
from sg_retrieval.search.sketch_conditions import SketchConditions, build_typical_pairs
from sg_retrieval.search.sketch_regression import NameModel, SketchName, encode_vocabulary
from sg_retrieval.search.sketch_scan import NameStatistics, SketchScan
from sg_retrieval.search.sketches import LOGITS, build_sketches


@pytest.mark.parametrize("width", [2, 70, 768])
def test_multiply_nibbles_matches_matrix_product(width):
    rng = np.random.default_rng(width)
    values, vector, rows = rng.normal(3, 1, (50, width)), rng.normal(size=width), rng.permutation(50)[:20]
    lows, steps, codes = quantize_columns(values, 15, np.float32)
    products = np.empty(len(rows), np.float32)
    sketch_kernels.multiply_nibbles(pack_nibbles(codes), rows, np.float32(vector), lows, steps, products)
    assert products == pytest.approx((lows + steps * codes)[rows] @ vector, abs=0.002 * width**0.5)


def test_combine_rows_rounds_and_saturates():
    codes = np.uint8([[0, 10, 200, 255], [100, 3, 0, 1]])
    assert sketch_kernels.combine_rows(np.float32([1.5, -1]), 0.7, codes).tolist() == [0, 13, 255, 255]


def test_choose_instances_matches_greedy_suppression():
    rng, rows = np.random.default_rng(0), np.arange(1, 30, 2)
    boxes = rng.integers((0, 0, 60, 60), (40, 40, 120, 120), (30, 32, 4)).astype(np.uint8)
    codes = np.array([1 + rng.permutation(255)[:32] for _ in boxes], np.uint8)[..., None]
    model, best_codes = (
        NameModel(np.uint8([1]), np.zeros((1, 2), np.float32), np.zeros(256, np.float32), True),
        codes[rows].max(axis=(1, 2)),
    )
    chosen, chosen_codes = sketch_kernels.choose_instances(
        np.zeros(codes.shape, np.int16), codes, boxes, rows, model, best_codes, 2
    )
    for row, actual in zip(rows, chosen - 32 * rows[:, None], strict=True):
        best, *others = np.argsort(codes[row, :, 0])[::-1]
        is_distinct = compute_iou(np.float32(boxes[row, others]), np.float32(boxes[row, best])) <= 0.5
        assert actual.tolist() == [best, others[is_distinct.argmax()]]
    assert chosen_codes.tolist() == codes.take(chosen).tolist()


@pytest.mark.parametrize(
    ("best_code", "expected"),
    [(100, [100, 0, 0]), (170, [100, 0, 0]), (130, [127, 117, 100]), (160, [157, 117, 100])],
)
def test_unlisted_boxes_are_estimated_only_if_best_box_is_unlisted(best_code, expected):
    """Name 0 is sought. Name 1 resembles it, and name 2 does not. A box's last code is a bound."""
    names, codes = np.int16([[[1, 2], [1, 2], [2, 0]]]), np.uint8([[[200, 160], [190, 120], [180, 100]]])
    boxes = np.uint8([[[0, 0, 9, 9], [20, 0, 9, 9], [40, 0, 9, 9]]])
    model = NameModel(
        np.uint8([1, 0, 0]), np.float32([[0, 0.1], [-1, 0.1], [0, 0]]), np.full(256, 3, np.float32), True
    )
    _, actual = sketch_kernels.choose_instances(
        names, codes, boxes, np.array([0]), model, np.uint8([best_code]), 3
    )
    assert actual.tolist() == [expected]


def test_each_typical_pair_falls_in_its_own_bin():
    boxes = np.rint(255 * build_typical_pairs()).astype(np.uint8).swapaxes(0, 1).copy()
    subjects, targets = (np.tile(np.float32(evidence), (len(boxes), 1)) for evidence in ([1, 0], [0, 2]))
    table = np.arange(len(boxes), dtype=np.float32).reshape(
        -1, sketch_kernels.OFFSET_BINS * sketch_kernels.RATIO_BINS
    )
    sums = sketch_kernels.sum_pairs(boxes, np.arange(len(boxes)), subjects, targets, table)
    assert sums.tolist() == (2 * table.ravel()).tolist()


class RandomSegment:
    """Photos with random boxes for the built-in pack. Box 0 of each is a bus."""

    def __init__(self):
        rng, self.model = np.random.default_rng(0), Model(DEFAULT_PACK)
        self.potentials = potentials = self.model.pack.potentials
        codec, vocabulary = load_codec(potentials.detector), encode_vocabulary(potentials)
        bus = potentials.vocabulary.index("bus")
        coordinates = rng.normal(size=(60, 30, vocabulary.weights.shape[1]))
        coordinates[:, 0] += vocabulary.weights[bus] * (3 - vocabulary.means[bus]) / vocabulary.variances[bus]
        self.features = codec._decode_features(np.float32(coordinates))
        self.records = np.concatenate(
            [
                codec.encode_regions(
                    Regions(rng.uniform(0.05, 0.5, (30, 4)), features, rng.normal(0, 0.03, 768))
                )
                for features in self.features
            ]
        )
        summaries = summarize_records(self.model, self.records)
        self.photos = GalleryBatch(None, (), codec, self.records, summaries).photos
        self.all_rows = np.arange(len(self.records))
        self.columns = build_sketches(potentials, self.records, summaries)

    @property
    def sketch_blocks(self):
        return {name: self.columns["blocks"][name][0] for name in self.columns["blocks"].dtype.names}

    def load_color_sketch(self, color):
        return np.ascontiguousarray(self.columns["colors"][color])

    def is_listed(self, name, instances):
        """A sketch knows a photo's best instance only if `name` is among that box's top names."""
        return name.covers[instances.gather_values(self.photos.top_names.indices)[:, 0]].any(axis=1)

    def get_best_codes(self, *names):
        return {
            name: self.columns["name_statistics"][2 * self.potentials.vocabulary.index(name)]
            for name in names
        }

    def embed_names(self, *names):
        vectors = self.potentials.vocabulary_vectors[list(map(self.potentials.vocabulary.index, names))]
        return TextEmbeddings(names, np.float32(vectors), (), np.zeros((0, 768), np.float32))


@pytest.fixture(scope="module")
def segment():
    return RandomSegment()


@pytest.mark.parametrize("name", ["bus", "person", "chair"])
def test_name_statistic_is_logit_of_scorers_best_instance(segment, name):
    graph = parse(name).graph
    truth = TruthModel(segment.potentials, segment.photos, segment.embed_names(name), [graph])
    (instances,) = truth.build_nodes(graph)[1]
    expected = LOGIT_CENTER + LOGIT_SCALE * instances.inputs[:, 0, LOGIT_INPUT]
    actual = LOGITS[segment.get_best_codes(name)[name]]
    # A float16 probability resolves no higher logit.
    assert actual.clip(max=6) == pytest.approx(expected.clip(max=6), abs=0.2)


@pytest.mark.parametrize("color", ["white", "black"])
def test_sketch_gives_scorers_color_and_position_of_clear_object(segment, color):
    graph, embeddings = parse(f"a bus on the left that is not {color}").graph, segment.embed_names("bus")
    names, groups = {"bus": SketchName(segment.potentials, "bus", embeddings)}, [(segment, np.arange(60))]
    sketch = SketchTruthModel(
        segment.potentials, groups, embeddings, [graph], names, segment.get_best_codes("bus")
    )
    truth = TruthModel(segment.potentials, segment.photos, embeddings, [graph])
    ((actual,), _), ((expected,), (instances,)) = sketch.build_nodes(graph), truth.build_nodes(graph)
    is_listed = segment.is_listed(names["bus"], instances)
    assert is_listed.sum() > 20
    assert np.ptp(expected.attributes[0][is_listed, 0]) > 0.5
    assert actual.attributes[0][is_listed, 0] == pytest.approx(expected.attributes[0][is_listed, 0], abs=0.05)
    assert actual.position[is_listed, 0] == pytest.approx(expected.position[is_listed, 0], abs=0.05)


def test_sketch_gives_appearance_term_of_relationship(segment):
    graph, embeddings = parse("a person riding a bus").graph, segment.embed_names("person", "bus", "bus")
    embeddings, term = replace(embeddings, phrases=("person", "bus", "riding")), Term("object", "riding")
    names = {name: SketchName(segment.potentials, name, embeddings) for name in ("bus", "person")}
    groups, best_codes = [(segment, np.arange(60))], segment.get_best_codes(*names)
    sketch = SketchTruthModel(segment.potentials, groups, embeddings, [graph], names, best_codes)
    truth = TruthModel(segment.potentials, segment.photos, embeddings, [graph])
    instances = truth.build_nodes(graph)[1][1]
    is_listed = segment.is_listed(names["bus"], instances)
    actual = sketch.logits[term].reshape(60, -1)[is_listed, 0]
    expected = instances.gather_values(segment.photos.pad_boxes(truth.logits[term], 0))[is_listed, 0]
    assert np.corrcoef(actual, expected)[0, 1] > 0.7


def test_second_stage_prefers_photos_whose_object_has_color(segment):
    graph, embeddings = parse("a white bus").graph, segment.embed_names("bus")
    names = {"bus": SketchName(segment.potentials, "bus", embeddings)}
    scores = SketchConditions(segment.potentials, graph, embeddings, names).score_photos(
        [(segment, np.arange(60))], segment.get_best_codes("bus")
    )
    truth = TruthModel(segment.potentials, segment.photos, embeddings, [graph])
    (node,), (instances,) = truth.build_nodes(graph)
    is_listed = segment.is_listed(names["bus"], instances)
    assert np.corrcoef(scores[is_listed], np.log(node.attributes[0][is_listed, 0]))[0, 1] > 0.7


def test_neighbors_predict_logit_of_unknown_name(segment):
    potentials = segment.potentials
    vector = segment.embed_names("bus", "train").phrase_vectors.mean(axis=0, keepdims=True)
    name = SketchName(
        potentials, "trolleybus", TextEmbeddings(("trolleybus",), vector, (), np.zeros((0, 768)))
    )
    rows, slopes, bias = name.regress_best_logit()
    features = np.column_stack([segment.features[:, 1], np.ones(60)])
    expected = features @ potentials.compute_name_weights(["trolleybus"], vector)[0]
    actual = features @ potentials.vocabulary_weights[rows].T @ slopes + bias
    assert not name.is_known
    assert np.abs(actual - expected).mean() < 0.3 * expected.std()


def test_scan_of_long_graph_follows_scorer_across_cluttered_photos(segment):
    words, pack = segment.potentials.vocabulary[:24], segment.model.pack
    graph = SceneGraph(tuple(map(SceneObject, words)))
    captions = tuple(list_captions([graph]))
    embeddings = replace(
        segment.embed_names(*words),
        captions=captions,
        caption_vectors=np.zeros((len(captions), 768), np.float32),
    )
    statistics = {
        word: NameStatistics(*segment.columns["name_statistics"][2 * row : 2 * row + 2])
        for row, word in enumerate(words)
    }
    actual = SketchScan(pack, graph, embeddings, statistics).score_names([segment])
    (expected,) = OpenVocabularyScorer(pack, segment.photos, embeddings).score_photos([graph], INFERENCE)
    assert np.corrcoef(actual, expected)[0, 1] > 0.85
