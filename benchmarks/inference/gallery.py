"""Load the scorers and queries of a completed run of the workflow."""

from contextlib import chdir
from pathlib import Path

from sg_retrieval.commands.run import WORKFLOW
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.evaluation.queries import load_queries
from sg_retrieval.models.scorer import Scorer
from sg_retrieval.pipeline import stages
from sg_retrieval.pipeline.plan import Run


def open_run(directory: Path, overrides: dict[str, str]) -> tuple[list[Scorer], list[SceneGraph]]:
    """Return one scorer per gallery shard, and the whole-graph queries that were not used for tuning."""
    with chdir(directory):
        plan = Run(WORKFLOW / "config", overrides).plan
        if not Path(queries_path := plan[stages.queries].get_path()).is_file():
            raise SystemExit(
                f"Build results/table1.csv in {directory} first, with the same dataset and preset."
            )
        scorers = [
            stages.get_model(plan, fold).load_scorer(stages.list_region_paths(plan, fold, photos), "cpu")
            for fold, photos in plan.dataset.shards
        ]
        queries = load_queries(queries_path)
    splits = plan.dataset.splits
    # With cross-fitting, fold 0's queries are the development queries.
    is_held_out = (splits.gallery_folds > 0) | (splits.folds == 1)
    return scorers, [query.graph for query, held_out in zip(queries, is_held_out, strict=True) if held_out]
