"""Measure `modern`'s workflow on generated datasets in Visual Genome's format, without training a model.

For each size, Snakemake runs up to feature extraction, plans again, and runs from random shard scores to
Table 1. Its main process runs all those jobs. With --features, the two jobs whose cost depends only on the
gallery follow, with the built-in pack. `benchmarks.training_scale` measures the training stages.
"""

import argparse
import json
import sys
from collections import Counter
from contextlib import chdir
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.generated_visual_genome import write_visual_genome
from benchmarks.measure import measure_command, print_measurement
from sg_retrieval.commands.run import WORKFLOW
from sg_retrieval.config.load import load_settings
from sg_retrieval.core import store
from sg_retrieval.evaluation.queries import embed_queries, load_queries, save_queries
from sg_retrieval.evaluation.scoring import score_shard
from sg_retrieval.features import hub
from sg_retrieval.models.loading import OpenVocabularyModel
from sg_retrieval.pipeline import stages
from sg_retrieval.pipeline.dataset import SHARD_PHOTO_COUNT, load_planned_dataset
from sg_retrieval.pipeline.jobs import limit_library_threads
from sg_retrieval.pipeline.plan import Plan, Run
from sg_retrieval.search.model import DEFAULT_PACK

SETTINGS = {"dataset": "data", "preset": "modern"}
RULES_BEFORE_EXTRACTION = ("store_queries", "fetch_model")


def measure_workflow(label: str, *options: str) -> None:
    """Run Snakemake in the working directory, and print its cost and that of each stage's new jobs."""
    earlier_logs = set(Path("logs").glob("*/*/*.log"))
    command = [sys.executable, "-m", "sg_retrieval", "run", "results/table1.csv", "--cores=2", *options]
    cost = measure_command([*command, "--config", *(f"{name}={value}" for name, value in SETTINGS.items())])
    print_measurement(f"  {label}", cost)
    cpu_seconds: Counter[str] = Counter()
    for path in set(Path("logs").glob("*/*/*.log")) - earlier_logs:
        job = json.loads(path.read_bytes())
        cpu_seconds[job["job"]] += job["cpu_seconds"]
    for stage_name, seconds in cpu_seconds.most_common():
        print_measurement(f"    of which {stage_name}", f"CPU {seconds:,.1f} s")


def write_random_shards(plan: Plan) -> None:
    rng, query_count = np.random.default_rng(0), len(plan.dataset.splits.gallery)
    for method in stages.list_methods(plan):
        names = ["scores", *["probabilities"] * stages.get_family(method).model_type.SCORES_ARE_LOG_ODDS]
        paths = stages.list_shard_paths(method[stages.shards])
        for path, (_, photos) in zip(paths, plan.dataset.shards, strict=True):
            scores = rng.random((query_count, len(photos)), np.float32)
            store.write_hdf5(path, "shard scores", **dict.fromkeys(names, scores))


def run_gallery_job(rule: str, directory: str, features: str) -> None:
    """Call the function of `rule` on the queries in `directory`, with the default settings."""
    limit_library_threads()
    settings = load_settings(WORKFLOW / "config", {"preset": "modern", "features": {"precision": "int8"}})
    queries, embeddings, scores = (f"{directory}/{name}.h5" for name in ("queries", "embeddings", "scores"))
    if rule == "embed_queries":
        models = [str(hub.download_model(name)) for name in settings.features.model_names]
        embed_queries(models, queries, settings.features, embeddings)
    else:
        regions = list(islice(cycle(map(str, sorted(Path(features).glob("*.h5")))), SHARD_PHOTO_COUNT))
        model = OpenVocabularyModel(embeddings, str(DEFAULT_PACK))
        score_shard(queries, model, regions, "cpu", settings.inference, 1, scores)


def measure_gallery_jobs(directory: Path, features: Path, query_counts: list[int]) -> None:
    queries = load_queries(next(directory.glob("work/queries/*/*.h5")))
    for query_count in query_counts:
        save_queries(directory / "queries.h5", sample := queries[:query_count])
        for rule in ("embed_queries", "score_shard"):
            arguments = rule, str(directory), str(features)
            code = f"from benchmarks.dataset_planning import run_gallery_job; run_gallery_job{arguments!r}"
            cost = measure_command([sys.executable, "-c", code])
            print_measurement(f"  {rule}, {len(sample):,} of {len(queries):,} queries", cost)


def measure_dataset(photo_count: int) -> None:
    write_visual_genome(Path("data"), photo_count)
    megabytes = sum(path.stat().st_size for path in Path("data").glob("*.json")) / 1e6
    print(f"{photo_count:,} generated photos, with {megabytes:,.0f} MB of JSON", flush=True)
    measure_workflow("first run, until feature extraction", "--until", *RULES_BEFORE_EXTRACTION)
    measure_workflow("planning a later run", "--dry-run")
    load_planned_dataset.cache_clear()  # The previous size had the same settings.
    write_random_shards(Run(WORKFLOW / "config", SETTINGS).plan)
    measure_workflow("from the shards to Table 1")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.dataset_planning", description=__doc__)
    parser.add_argument("--photos", type=int, nargs="+", default=[10_000, 100_000], help="the dataset sizes")
    parser.add_argument("--features", type=Path, help="work/features/KEY/all of any run of the modern preset")
    parser.add_argument("--queries", type=int, nargs="+", default=[500, 5000], help="for --features")
    parser.add_argument("--directory", type=Path, help="where to create temporary files, 30 KB a photo")
    arguments = parser.parse_args()
    if arguments.features and not any(arguments.features.glob("*.h5")):
        parser.error(f"--features {arguments.features} holds no .h5 files")
    for photo_count in arguments.photos:
        with TemporaryDirectory(dir=arguments.directory) as name:
            with chdir(directory := Path(name).absolute()):
                measure_dataset(photo_count)
            if arguments.features and photo_count == arguments.photos[-1]:
                measure_gallery_jobs(directory, arguments.features.absolute(), arguments.queries)


if __name__ == "__main__":
    main()
