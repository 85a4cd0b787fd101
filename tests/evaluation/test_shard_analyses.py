"""Analyses of a scorer whose nodes are not in the graph's order, and whose boxes are not the stored ones."""

from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

from sg_retrieval.core import store
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.datasets.annotations import Annotations
from sg_retrieval.datasets.query_set import JudgedQuery, restrict_query
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.datasets.splits import TEST, Splits
from sg_retrieval.evaluation.analyses import Shard, cases, coverage, geometry, localization, oracles, siblings
from sg_retrieval.evaluation.grounding import QueryGrounding
from sg_retrieval.evaluation.queries import save_queries
from sg_retrieval.features.regions import Regions
from sg_retrieval.inference.factors.mixture import pack_mixture
from sg_retrieval.inference.factors.pairwise import validate_problem
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import MIXTURE, Query
from sg_retrieval.models.loading import Model
from sg_retrieval.models.scorer import Problem, Scorer, build_candidates

NAMES = ("cup", "lamp", "table")
VOCABULARY = Vocabulary(NAMES, (), ("on",))
GRAPH = SceneGraph(tuple(map(SceneObject, ("zeppelin", *NAMES))), (Relationship(1, "on", 3),))
BOXES = np.array(
    [[0, 0.9, 0.1, 0.1], [0.4, 0.3, 0.2, 0.2], [0.7, 0, 0.2, 0.3], [0.2, 0.5, 0.6, 0.4]], np.float32
)
SHIFT = np.array([0.02, 0, 0, 0], np.float32)


class RotatingScorer(Scorer):
    """Moves each box by SHIFT, and rotates the nodes. A box's features are its names' log probabilities."""

    def __init__(self, photos):
        (photo,) = photos
        scores = photo.features.T.astype(np.float32)
        self.candidates = build_candidates(np.array([0, len(photo.boxes)]), photo.boxes + SHIFT, scores)

    def build_problems(self, graphs):
        parameters = pack_mixture(np.ones(1), np.array([[1, -1, 3, 2]]), np.eye(4)[None], 1, 4, 1)[None]
        indices, terms = np.arange(4), np.array([1, 2, 0])
        query = Query(
            indices, terms, np.full(3, -np.inf), terms, 1.0, np.int32([[2, 1]]), MIXTURE, parameters, [0]
        )
        for graph in graphs:
            object_indices = restrict_query(graph, VOCABULARY).object_indices
            query, _ = validate_problem(query, self.candidates)
            yield Problem(query, self.candidates, np.zeros(1), [object_indices[term] for term in terms])

    def score_names(self, names):
        return self.candidates


@dataclass(frozen=True)
class RotatingModel(Model):
    def create_scorer(self, photos, device):
        return RotatingScorer(photos)

    def load_vocabulary(self):
        return VOCABULARY


@pytest.fixture
def shard(tmp_path):
    store.save_record(tmp_path / "regions", Regions(BOXES[1:] - SHIFT, np.float16(9 * np.eye(3) - 9)))
    dataset = Annotations(("a",), (GRAPH,), (BOXES,), Splits(np.array([[TEST]])), VOCABULARY)
    return Shard(dataset, [GRAPH], RotatingModel(), [tmp_path / "regions"], [0], "cpu")


def test_localization_and_coverage_use_moved_boxes(shard):
    measurement = localization.localize_objects(shard, Inference())
    assert measurement["ious"] == pytest.approx([0, 1, 1, 1], abs=1e-5)
    assert measurement["unassigned_count"] == 1
    assert coverage.measure_coverage(shard)["ious"][:, -1] == pytest.approx([0, 1, 1, 1], abs=1e-5)


def test_confusions_take_features_of_moved_boxes(shard):
    measurement = siblings.classify_covered_objects(shard)
    assert measurement["features"].argmax(axis=1).tolist() == measurement["labels"].tolist() == [0, 1, 2]


def test_geometry_map_has_sizes_of_subject_and_object(shard):
    measurement = geometry.measure_geometry(shard)
    assert measurement["triplets"] == ("cup on table",)
    assert measurement["sizes"][0] == pytest.approx([0.2, 0.2, 0.6, 0.4])


def test_true_labels_follow_node_order(shard):
    (problem,) = shard.scorer.build_problems([GRAPH])
    boxes_by_label = oracles.find_labeled_boxes(problem.candidates, shard.scenes)
    scores = oracles.apply_true_labels(problem, GRAPH, boxes_by_label).candidates.term_scores
    assert scores.argmax(axis=1).tolist() == [1, 2, 0]


def test_grounding_tables_are_in_graph_order(shard):
    grounding = QueryGrounding(GRAPH, shard.model, shard.region_paths[0], Inference(), None)
    assert (grounding.labels, grounding.node_labels) == (list(NAMES), ["lamp", "table", "cup"])
    assert grounding.objects[["x", "y", "width", "height"]].to_numpy() == pytest.approx(BOXES[1:])
    assert grounding.marginals.idxmax().to_dict() == {"cup": 0, "lamp": 1, "table": 2}
    assert (grounding.objects["marginal"] > 0.99).all()


def test_example_query_lists_boxes_by_object_and_names_skipped_terms(shard, tmp_path, write_hdf5):
    Image.new("RGB", (60, 40)).save(tmp_path / "a.png")
    shard.dataset.save(tmp_path / "annotations")
    save_queries(tmp_path / "queries", [JudgedQuery("a", GRAPH, (0,))])
    gallery = [cases.GalleryPhoto(tmp_path / "a.png", shard.model, shard.region_paths[0])]
    scores = write_hdf5("scores", scores=np.zeros((1, 1)), photo_ids=("a",))
    finding = cases.show_success(
        tmp_path / "annotations", tmp_path / "queries", scores, gallery, Inference(), 0
    )
    assert finding.table["phrase"].tolist() == list(NAMES)
    assert finding.table[["x", "y", "width", "height"]].to_numpy() == pytest.approx(BOXES[1:])
    assert finding.caption.endswith("neither scored nor drawn: zeppelin.")


def test_true_label_oracle_ignores_offset_of_fold(shard, monkeypatch):
    def score_rows():
        measurement = oracles.score_oracles(shard, shard.region_paths, Inference(), 0)
        return dict(zip(measurement["rows"], measurement["scores"].ravel(), strict=True))

    original = score_rows()
    (problem,) = shard.scorer.build_problems([GRAPH])
    monkeypatch.setattr(shard.scorer, "build_problems", lambda _: [problem._replace(photo_scores=np.ones(1))])
    shifted = score_rows()
    assert shifted["As measured"] == pytest.approx(original["As measured"] + 1)
    assert shifted["Oracle: true labels"] == original["Oracle: true labels"]
