"""Error decomposition: recall with one source of error removed by an oracle."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.core.boxes import Boxes, compute_iou_matrix
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.evaluation.analyses import Analysis, Finding, Measurement, Scene, Shard, concatenate_photos
from sg_retrieval.evaluation.metrics import compute_own_photo_ranks, summarize_ranks
from sg_retrieval.evaluation.plots import plot_percentages
from sg_retrieval.features.regions import Regions, label_boxes
from sg_retrieval.inference.options import Inference
from sg_retrieval.inference.problem import Candidates
from sg_retrieval.inference.solve import solve
from sg_retrieval.models.closed_vocabulary.potentials import get_object_terms
from sg_retrieval.models.scorer import Problem, build_candidates

QUERY_COUNT = 100
WRONG_LABEL_SCORE = -5.0
"""The log potential of a label that a box does not have. It is finite, since proposals miss objects."""
ROW_DESCRIPTIONS = {
    "Grounding score alone": "drops the score's other terms, as the rows below it do",
    "Oracle: exact search": "finds the optimum",
    "Oracle: annotated boxes": (
        "replaces the candidate boxes (with a detector, each takes the features of the nearest detected box)"
    ),
    "Oracle: true labels": "replaces Φ on the candidate boxes",
}


def find_labeled_boxes(candidates: Candidates, scenes: Sequence[Scene]) -> dict[str, list[int]]:
    """Return for each label the indices of the boxes that match an object annotated with it."""
    boxes_by_label: dict[str, list[int]] = defaultdict(list)
    for photo, (graph, annotated_boxes) in enumerate(scenes):
        start, stop = candidates.offsets[photo : photo + 2]
        matches = label_boxes(candidates.boxes[start:stop], annotated_boxes).matches
        for node, is_match in zip(graph.objects, matches.T, strict=True):
            for label in get_object_terms(node):
                boxes_by_label[label] += (start + np.flatnonzero(is_match)).tolist()
    return boxes_by_label


def apply_true_labels(problem: Problem, graph: SceneGraph, boxes_by_label: dict[str, list[int]]) -> Problem:
    """Replace the unary potentials of `problem` by ones that come from the annotations."""
    node_count = len(problem.objects)
    scores = np.zeros((node_count, len(problem.candidates.boxes)), np.float32)
    for row, index in zip(scores, problem.objects, strict=True):
        for label in get_object_terms(graph.objects[index]):
            row += WRONG_LABEL_SCORE
            row[boxes_by_label.get(label, [])] -= WRONG_LABEL_SCORE
    offsets = np.arange(node_count + 1, dtype=np.int32)
    return problem._replace(
        query=problem.query._replace(node_offsets=offsets, node_terms=offsets[:-1]),
        candidates=build_candidates(problem.candidates.offsets, problem.candidates.boxes, scores),
    )


def _solve_problems(problems: Iterable[Problem], inference: Inference) -> list[np.ndarray]:
    return [
        solve(problem.query, problem.candidates, inference).scores + problem.photo_scores
        for problem in problems
    ]


def _copy_nearest_features(photo: Regions, annotated_boxes: Boxes) -> Regions:
    """A detector has no features for a given box, so each annotated box takes those of the closest one."""
    nearest = compute_iou_matrix(annotated_boxes, photo.boxes).argmax(axis=1)
    return Regions(annotated_boxes, photo.features[nearest], photo.whole_photo)


def score_oracles(shard: Shard, annotated_regions: list[str], inference: Inference, seed: int) -> Measurement:
    """`annotated_regions` has the annotated boxes' features for each gallery photo, or is empty."""
    query_indices = shard.sample_queries(QUERY_COUNT, seed)
    graphs = [shard.query_graphs[index] for index in query_indices]
    problems = list(shard.scorer.build_problems(graphs))
    annotated_photos = (
        store.load_record(annotated_regions[index], Regions)
        if annotated_regions
        else _copy_nearest_features(store.load_record(path, Regions), boxes)
        for index, path, (_, boxes) in zip(
            shard.gallery_indices, shard.region_paths, shard.scenes, strict=True
        )
    )
    annotated_scorer = shard.model.create_scorer(annotated_photos, shard.device)
    # The photo scores are kept: a photo reduced to its annotated boxes would appear uncluttered.
    annotated_box_problems = (
        problem._replace(photo_scores=original.photo_scores)
        for problem, original in zip(annotated_scorer.build_problems(graphs), problems, strict=True)
    )
    boxes_by_label = find_labeled_boxes(problems[0].candidates, shard.scenes)
    true_label_problems = (
        apply_true_labels(problem, graph, boxes_by_label)
        for problem, graph in zip(problems, graphs, strict=True)
    )
    if shard.model.load_vocabulary():
        # A closed vocabulary's photo scores offset its fold's scale of Φ, which true labels do not have.
        zeros = np.zeros(len(shard.region_paths))
        true_label_problems = (problem._replace(photo_scores=zeros) for problem in true_label_problems)
    scores = {"As measured": shard.scorer.score_photos(graphs, inference)}
    if shard.model.SCORES_ARE_LOG_ODDS:
        # Such a score has terms beyond the CRF, and the oracles modify only the CRF.
        scores["Grounding score alone"] = _solve_problems(problems, inference)
    if shard.has_fast_exact_solver:
        scores["Oracle: exact search"] = _solve_problems(problems, Inference(solver="exact"))
    scores |= {
        "Oracle: annotated boxes": _solve_problems(annotated_box_problems, inference),
        "Oracle: true labels": _solve_problems(true_label_problems, inference),
    }
    return {"rows": tuple(scores), "scores": np.array(list(scores.values())), "queries": query_indices}


def analyze_oracles(measurements: list[Measurement]) -> Finding:
    import pandas as pd

    names, query_indices = measurements[0]["rows"], measurements[0]["queries"]
    table = pd.DataFrame(
        {"row": name, **summarize_ranks(compute_own_photo_ranks(scores, query_indices))}
        for name, scores in zip(names, concatenate_photos(measurements, "scores"), strict=True)
    )
    descriptions = (
        f'"{name.removeprefix("Oracle: ")}" {text}'
        for name, text in ROW_DESCRIPTIONS.items()
        if name in names
    )
    caption = (
        f"Recall with one source of error removed at a time, on {len(query_indices)} sampled queries, with "
        f"95% intervals: {'; '.join(descriptions)}. Rows that read the annotations are only diagnostics."
    )
    axis_titles = {"recall_at_1": "R@1 (%)", "recall_at_10": "R@10 (%)"}
    return Finding(table, plot_percentages(table, names, axis_titles, len(query_indices)), caption)


ANALYSES = [
    Analysis("oracles", "Sources of error", analyze_oracles, position=40, measure_shard=score_oracles)
]
