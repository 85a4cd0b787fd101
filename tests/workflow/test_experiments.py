"""The results beyond Table 1."""

import json
import shutil

import numpy as np
import pytest

from sg_retrieval.core import store
from sg_retrieval.evaluation.analyses import list_analyses
from sg_retrieval.evaluation.queries import load_queries
from tests.workflows import Workflow, copy_checkout

SWEEP = "variants:\n- queries: {attributes: [true, false], relationships: false}\n"


@pytest.fixture(scope="module")
def reported_workflow(completed_workflow, tmp_path_factory):
    workflow = Workflow(
        shutil.copytree(completed_workflow.directory, tmp_path_factory.mktemp("report") / "run")
    )
    (workflow.directory / "sweep.yaml").write_text(SWEEP)
    # The log of another dataset's photo, in the directory that all datasets share.
    log_path = next(workflow.directory.glob("logs/proposals/*/*.log"))
    shutil.copy(log_path, log_path.with_stem("0" * 16))
    tables = (
        f"results/{name}.csv"
        for name in ("ablations", "partial", "pairs", "localisation", "folds", "solvers")
    )
    targets = ["results/report.html", "results/analysis/query.png", *tables]
    workflow.run(*targets, sweep="sweep.yaml", query_id="scene_0005.jpg")
    return workflow


def test_ablations_show_that_attributes_and_relationships_help(reported_workflow):
    ablations = reported_workflow.read_table("ablations")
    whole, without_relationships, objects_only = ablations["recall_at_1"]
    assert whole > without_relationships > objects_only
    assert ablations["recall_at_1_difference"][2] == pytest.approx(objects_only - whole, abs=1e-3)


def test_experiments_beat_chance(reported_workflow):
    assert reported_workflow.read_table("localisation")["iou_at_least_0.5"][0] > 50
    assert reported_workflow.read_table("pairs")["preference"][0] > 60
    assert reported_workflow.read_table("folds")["queries"][:3].sum() == 60
    optimal = reported_workflow.read_table("solvers").set_index("solver")["percent_optimal"]
    assert optimal["exact"] == 100 > optimal["beam"].iloc[0]


def test_partial_table_matches_ranks_computed_from_scores(reported_workflow):
    directory = reported_workflow.directory
    stages = reported_workflow.read_record()["partial.csv"]["stages"]
    (queries_path,), (scores_path,) = (
        [directory / stage / f"{name}.h5" for stage in stages if stage.startswith(f"work/{name}/")]
        for name in ("queries", "scores")
    )
    ranks = []
    for query, scores in zip(
        load_queries(queries_path), store.read_hdf5(scores_path, "scores")["scores"], strict=True
    ):
        assert len(query.graph.objects) == 2 and len(query.relevant) >= 4
        other_scores = np.delete(scores, [*query.relevant, *query.unjudged])
        ranks.append(1 + np.sum(other_scores >= scores[list(query.relevant)].max()))
    row = reported_workflow.read_table("partial").iloc[0]
    assert row.queries == len(ranks) > 0
    expected = 100 * np.mean(np.equal(ranks, 1)), np.mean(ranks)
    assert (row.recall_at_1, row.mean_rank) == pytest.approx(expected, rel=1e-4)


def test_costs_count_only_this_datasets_jobs(reported_workflow):
    job_counts = reported_workflow.read_table("analysis/costs").set_index("job")["jobs"]
    assert (job_counts["proposals"], job_counts["features"], job_counts["shards"]) == (60, 60, 3)


def test_report_is_self_contained(reported_workflow):
    page = (reported_workflow.directory / "results/report.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") > 10
    assert all(
        analysis.title in page
        for analysis in list_analyses()
        if analysis.position is not None and not analysis.required_setting
    )
    assert f"{reported_workflow.read_table()['recall_at_1'][1]:.1f}" in page
    assert "scene_0005.jpg" in set(reported_workflow.read_table("analysis/query")["photo"])


def test_query_set_ranks_as_table1_does(workflow):
    scores, record = workflow.read_scores(), workflow.read_annotations()[7]
    objects = [
        {"name": scene_object["name"].upper(), "attributes": scene_object["attributes"]}
        for scene_object in record["objects"]
    ]
    known_graph = {"objects": objects, "relationships": record["relationships"]}
    unknown_graph = {"objects": [{"name": "zeppelin"}]}
    queries = [
        {"id": "known", "graph": known_graph, "relevant": ["scene_0020.jpg"]},
        {"id": "=unknown", "graph": unknown_graph, "relevant": ["scene_0000.jpg", "scene_0001.jpg"]},
    ]
    (workflow.directory / "queries.jsonl").write_text("\n".join(map(json.dumps, queries)))
    workflow.run("results/query_set.csv", query_set="queries.jsonl")
    known, unknown = workflow.read_table("query_set").itertuples()
    assert known.rank == (scores[7] >= scores[7, 20]).sum()
    assert (unknown.id, unknown.rank) == ("'=unknown", 59)
    assert unknown.average_precision == pytest.approx((1 / 59 + 2 / 60) / 2, rel=1e-4)
    assert workflow.read_record()["table1.csv"]["current"]


def test_seed_sweep_on_demo_uses_same_photos(empty_workflow):
    (empty_workflow.directory / "sweep.yaml").write_text("variants:\n- seed: [1, 2]\n")
    job_counts = empty_workflow.plan_jobs(
        "results/ablations.csv", cores=150, dataset="demo", sweep="sweep.yaml"
    )
    assert (job_counts["extract_features"], job_counts["store_annotations"]) == (150, 3)


ANALYSIS_SOURCE = """
from sg_retrieval.core import store
from sg_retrieval.evaluation.analyses import Analysis, Finding

def find_worst_rank(ranks):
    import pandas as pd
    table = pd.DataFrame({"rank": [store.read_hdf5(ranks, "ranks")["ranks"].max()]})
    return Finding(table, None, "A caption.")

ANALYSES = [Analysis("worst", "The worst rank", find_worst_rank, position=None)]
"""
STAGE_SOURCE = """
from sg_retrieval.core import store

def write_best_score(scores, seed, output):
    store.write_text(output, f"{seed} {store.read_hdf5(scores, 'scores')['scores'].max()}")
"""
STAGE_DECLARATION = """
from sg_retrieval.evaluation.best import write_best_score

best = Stage("best", write_best_score, {"output": "best.txt"}, upstream=[scores], settings={"seed": "seed"})
RESULTS.append(Result("best", ["best.txt"], lambda plan: [plan[best].get_path()]))
"""
STAGE_RULE = """
rule write_best_score:
    input:
        scores=get_input(rules.gather_scores),
    output:
        **stages.best.output_patterns,
    log:
        stages.best.log_pattern,
    run:
        run_stage(wildcards, input, params, output, log)
"""


def test_new_analysis_takes_one_file_and_new_stage_three(workflow, tmp_path, monkeypatch):
    workflow.root = copy_checkout(tmp_path / "checkout", monkeypatch)
    additions = {
        "sg_retrieval/evaluation/analyses/worst.py": ANALYSIS_SOURCE,
        "sg_retrieval/evaluation/best.py": STAGE_SOURCE,
        "sg_retrieval/pipeline/stages/evaluation.py": STAGE_DECLARATION,
        "workflow/rules/evaluation.smk": STAGE_RULE,
    }
    for name, text in additions.items():
        with (workflow.root / name).open("a") as file:
            file.write(text)
    assert sum(workflow.run("results/analysis/worst.csv", "results/best.txt").values()) == 4
    scores = workflow.read_scores()
    assert (
        workflow.read_table("analysis/worst")["rank"][0]
        == (scores >= scores.diagonal()[:, None]).sum(axis=1).max()
    )
    assert (workflow.directory / "results/best.txt").read_text() == f"0 {scores.max()}"
