# Per-photo files, which jobs write in batches. sg_retrieval/pipeline/batches.py explains how.

from snakemake.iocontainers import Wildcards

batches.stop_batches_on_interrupt()


@cache
def is_stage_forced(directory):
    """Return whether the user forces the stage in `directory`, or one that it is made from."""
    if (paths := snakemake_internals.list_forced_paths(workflow)) is None:
        return True
    lineage = base_plan.run.keyed_stages[directory].lineage
    return any(path.startswith(f"work/{keyed.stage.name}/") for keyed in lineage for path in paths)


batch_planner = batches.BatchPlanner({stage.name for stage in stages.PHOTO_STAGES}, is_stage_forced)


def compute_batch_size(photo_count):
    is_local = not snakemake_internals.submits_jobs(workflow)
    return batches.compute_batch_size(photo_count, get_core_count() if is_local else None)


def request_photo_files(paths, batch_size=None):
    """Return `paths` as inputs: per-photo files are replaced by the receipts of the batches that write them."""
    photo_paths = list(filter(batch_planner.is_photo_file, paths))
    other_paths = [path for path in paths if not batch_planner.is_photo_file(path)]
    # A job's own process, as on a cluster, starts only once the files exist.
    if not photo_paths or not snakemake_internals.is_main_process(workflow):
        return other_paths

    def get_batch_size(missing_fraction):
        # `paths` may be one shard, and the size depends on how much the whole stage has to do.
        (keyed,) = base_plan.run.find_producers(photo_paths[:1])
        return batch_size or compute_batch_size(missing_fraction * count_photos(keyed.plan))

    return [*other_paths, *batch_planner.request_files(photo_paths, get_batch_size)]


def get_photo_input(source_rule, list_photos):
    """Like `get_input`, for a batch rule's files of the photos that `list_photos(wildcards)` returns."""
    stage_name = Path(str(source_rule.output[0])).parts[1]

    def get_paths(wildcards):
        with exit_on_error():
            keyed = get_keyed_stage(wildcards).get_ancestor(stage_name)
            network = stages.get_network(get_plan(wildcards), get_fold(wildcards))
            paths = [
                keyed.get_path(network=network, photo=photo.content_hash, boxes=photo.box_digest)
                for photo in list_photos(wildcards)
            ]
            return [ancient(jobs.write_path_list(keyed.directory, paths)), *request_photo_files(paths)]

    return get_paths


# The rules that run batches.


def get_receipt(wildcards):
    return batches.get_receipt_path(get_keyed_stage(wildcards), wildcards)


def get_photo_wildcards(wildcards, path):
    """Add `photo` and `boxes`, from the name of the per-photo file `path`, to a batch job's `wildcards`."""
    photo, _, boxes = Path(path).stem.partition("-")
    return Wildcards(fromdict={**wildcards, "photo": photo, "boxes": boxes})


def get_upstream_path(stage, wildcards):
    return get_keyed_stage(wildcards).get_ancestor(stage.name).get_path(**wildcards)


def get_batch_input(list_upstream_paths):
    """Return an input function for the per-photo files that each photo of the batch is made from."""

    def get_paths(wildcards):
        with exit_on_error():
            outputs, _ = batches.read_request(get_receipt(wildcards))
            photos = (get_photo_wildcards(wildcards, path) for path in outputs)
            paths = [path for photo in photos for path in list_upstream_paths(photo)]
            return request_photo_files(paths, batch_size=len(outputs))

    return get_paths


def get_batch_threads(wildcards):
    """A local job takes one core, since it shares its model with the other jobs."""
    return batches.CLUSTER_THREADS if IS_CLUSTER_JOB or snakemake_internals.submits_jobs(workflow) else 1


def scale_batch_runtime(seconds_per_photo):
    """Return a resource function for minutes. A retry has twice as long, and skips the finished photos."""

    def get_minutes(wildcards, attempt):
        photo_count = len(batches.read_request(get_receipt(wildcards))[0])
        return round(5 + seconds_per_photo * photo_count / 60) * 2 ** (attempt - 1)

    return get_minutes


def run_batch(wildcards, input, output, log, threads, **argument_getters):
    """Call the stage's function for each photo. `argument_getters` take the photo's wildcards."""
    keyed, call = get_keyed_stage(wildcards), get_stage_call(wildcards)

    def process_photo(path, is_forced):
        if is_forced or not Path(path).exists():
            photo = get_photo_wildcards(wildcards, path)
            arguments = {name: get_value(photo) for name, get_value in argument_getters.items()}
            arguments |= {**input, "output": path}
            jobs.run_photo(call, arguments, photo.photo, Path(keyed.get_log_path(**photo)), Path(log[0]))

    with fail_job_on_input_error():
        batches.run_batch(call.stage_name, process_photo, output[0], Path(log[0]), threads)
