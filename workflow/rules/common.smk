import os
import sys
import traceback
from contextlib import contextmanager
from functools import cache

from snakemake.exceptions import WorkflowError

from sg_retrieval.config.load import restore_text_settings, select_known_settings
from sg_retrieval.core.errors import InputError
from sg_retrieval.datasets.splits import TRAIN, VALIDATION
from sg_retrieval.pipeline import (
    analyses,
    batches,
    comparisons,
    exports,
    index,
    jobs,
    results,
    snakemake_internals,
    stages,
    summary,
    table1,
)
from sg_retrieval.pipeline.plan import PRECISIONS_VARIABLE, Run

ENVIRONMENT = str(ROOT / "envs" / "sg-retrieval.yaml")
RESULTS = [table1.RESULT, *stages.RESULTS, *analyses.RESULTS, *comparisons.RESULTS, *exports.RESULTS]
IS_CLUSTER_JOB = snakemake_internals.is_cluster_job(workflow)


@contextmanager
def exit_on_error():
    """Exit on any error. Snakemake would ignore one from an input function if an earlier result exists."""
    try:
        yield
    except InputError as error:
        sys.exit(f"Error: {error}")
    except Exception:
        sys.exit(traceback.format_exc())


def format_summary():
    targets = snakemake_internals.list_targets(workflow)
    return summary.format_summary([path for path in targets if path.startswith("results/")])


jobs.configure_logging(logger if snakemake_internals.is_main_process(workflow) else None)
jobs.limit_library_threads()
jobs.serialize_imports()
snakemake_internals.patch_scheduler()
snakemake_internals.silence_metadata_warnings()
snakemake_internals.set_summary(workflow, format_summary)
if snakemake_internals.is_main_process(workflow):
    os.environ[PRECISIONS_VARIABLE] = "{}"
with exit_on_error():
    overrides = restore_text_settings(overrides, *snakemake_internals.get_config_sources(workflow))
    if snakemake_internals.is_module(workflow):
        overrides = select_known_settings(overrides)
    base_plan = Run(ROOT / "config", overrides).plan
if not snakemake_internals.is_module(workflow):
    config.update(base_plan.settings.model_dump(mode="json"))


envvars:
    PRECISIONS_VARIABLE,


wildcard_constraints:
    fold=r"\d+",
    network=rf"\d+|{stages.SHARED_NETWORK}",
    batch=r"[0-9a-f]+",


# The stage and plan of a job.


@cache
def load_keyed_stage(name, key):
    snakemake_internals.configure_thread_execution(workflow)
    with exit_on_error():
        if name == index.index_features.name:
            # A batch of the index must neither load the dataset nor list the collection.
            index.get_index_plan(base_plan)[index.index_features]
        keyed = results.find_keyed_stage(
            base_plan, [*RESULTS, *exports.NAMED_RESULTS, index.RESULT], name, key
        )
        for ancestor in keyed.lineage:
            ancestor.write_key_file()
    return keyed


def get_keyed_stage(wildcards):
    """A job's first wildcard has the name of its stage, and the key as its value."""
    return load_keyed_stage(*next(iter(wildcards.items())))


def get_plan(wildcards):
    return get_keyed_stage(wildcards).plan


def get_dataset(wildcards):
    return get_plan(wildcards).dataset


# Inputs.


def get_input(source_rule, output="output", **wildcard_getters):
    """Return an input function for the output `output` of `source_rule`, under the job's settings.

    The wildcards of that output are the job's own, or come from `wildcard_getters`. A getter that returns a
    list gives a list of files. It is an error if the job's stage does not declare that rule's stage upstream.
    """
    pattern = str(source_rule.output[0] if len(source_rule.output) == 1 else source_rule.output.get(output))
    stage_name = Path(pattern).parts[1]

    def get_paths(wildcards):
        with exit_on_error():
            values = {**wildcards, stage_name: get_keyed_stage(wildcards).get_ancestor(stage_name).key}
            values |= {name: get_value(wildcards) for name, get_value in wildcard_getters.items()}
        if not (lists := {name: value for name, value in values.items() if isinstance(value, list)}):
            return pattern.format_map(values)
        rows = zip(*lists.values(), strict=True)
        return [pattern.format_map(values | dict(zip(lists, row))) for row in rows]

    return get_paths


def get_fold(wildcards):
    """Return the job's fold: its own wildcard, or the fold whose model scores its shard."""
    if "fold" in wildcards.keys():
        return int(wildcards.fold)
    return get_dataset(wildcards).shards[int(wildcards.shard)][0]


def list_folds(wildcards):
    return list(get_dataset(wildcards).folds)


def list_training_photos(wildcards):
    return get_dataset(wildcards).list_photos(wildcards.fold, TRAIN)


def list_validation_photos(wildcards):
    return get_dataset(wildcards).list_photos(wildcards.fold, VALIDATION)


# Resources.


def get_core_count():
    """`--rulegraph` and `--report` build the DAG without `--cores`."""
    try:
        return workflow.cores
    except WorkflowError:
        return 1


def count_photos(plan):
    return sum(len(dataset.photos) for dataset in [plan.dataset, *plan.training_datasets])


def scale_resource(fixed, per_thousand_photos=0, per_thousand_test_photos=0):
    """Return a resource function for megabytes or minutes. The amount doubles with each retry."""

    def get_amount(wildcards, attempt):
        amount = fixed
        if per_thousand_photos:
            amount += per_thousand_photos * count_photos(get_plan(wildcards)) / 1000
        if per_thousand_test_photos:
            amount += per_thousand_test_photos * len(get_dataset(wildcards).splits.gallery) / 1000
        return round(amount) * 2 ** (attempt - 1)

    return get_amount


def get_gpu_count(wildcards):
    return int(get_plan(wildcards).settings.features.device.startswith("cuda"))


def get_network_gpu_count(wildcards):
    """AlexNet runs on every box, which is impractical without a GPU, so it requests one under `auto` too."""
    plan = get_plan(wildcards)
    return get_gpu_count(wildcards) or int(
        stages.uses_alexnet(plan) and plan.settings.features.device == "auto"
    )


def get_group(name):
    """Small jobs share a submission. Inside it they are local: SLURM's plugin would give each a process."""
    return None if IS_CLUSTER_JOB else name


# Running a job.


def get_stage_call(wildcards):
    keyed = get_keyed_stage(wildcards)
    return jobs.StageCall(keyed.stage.name, keyed.stage.function, keyed.arguments)


@contextmanager
def fail_job_on_input_error():
    try:
        yield
    except InputError as error:
        raise WorkflowError(str(error)) from None


def run_stage(wildcards, input, params, output, log):
    """Call the stage's function. Inputs without a name are dependencies only, and are not passed."""
    with fail_job_on_input_error():
        jobs.run_job(get_stage_call(wildcards), input, params, output, Path(log[0]))
