# The input, params and resource functions of the rules, by the file that uses them.


# features.smk


def get_photo_path(wildcards):
    return get_plan(wildcards).get_photo_path(wildcards.photo)


def list_models(wildcards):
    return list(range(len(get_plan(wildcards).settings.features.model_names)))


def get_model_name(wildcards):
    return get_plan(wildcards).settings.features.model_names[int(wildcards.model)]


def get_model_revision(wildcards):
    return get_plan(wildcards).model_revisions[int(wildcards.model)]


def get_network_input(wildcards):
    """Return the weights that extract features: fine-tuned, AlexNet's, or those of hub models."""
    if stages.uses_precomputed_features(get_plan(wildcards)):
        return []
    if wildcards.network != stages.SHARED_NETWORK:
        return [get_input(rules.fine_tune_network, fold=lambda wildcards: wildcards.network)(wildcards)]
    if stages.uses_alexnet(get_plan(wildcards)):
        return [get_input(rules.fetch_alexnet)(wildcards)]
    return get_input(rules.fetch_model, model=list_models)(wildcards)


def list_proposal_paths(wildcards):
    """A detector finds its own boxes, and reads no proposals."""
    if stages.uses_detector(get_plan(wildcards)) or stages.uses_precomputed_features(get_plan(wildcards)):
        return []
    return [get_upstream_path(stages.proposals, wildcards)]


def get_features_path(wildcards):
    return get_upstream_path(stages.features, wildcards)


def get_annotated_boxes(wildcards):
    return get_plan(wildcards).get_annotated_boxes(wildcards.boxes)


# closed_vocabulary.smk


def list_labels(wildcards):
    return list(stages.map_label_files(get_dataset(wildcards)))


def get_label(wildcards):
    return stages.map_label_files(get_dataset(wildcards))[wildcards.label]


def list_predicates(wildcards):
    return list(stages.map_predicate_files(get_dataset(wildcards)))


def get_predicate(wildcards):
    return stages.map_predicate_files(get_dataset(wildcards))[wildcards.predicate]


def get_candidate_pair_input(get_paths):
    """Return an input function that gives no file if Ψ is calibrated on annotated pairs."""
    return lambda wildcards: get_paths(wildcards) if stages.uses_candidate_pairs(get_plan(wildcards)) else []


# open_vocabulary.smk


def list_training_datasets(wildcards):
    return list(range(len(get_plan(wildcards).training_datasets)))


def get_training_annotations_path(wildcards):
    return get_plan(wildcards).training_datasets[int(wildcards.dataset)].annotations_path


def list_open_training_photos(wildcards):
    return stages.list_fold_photos(get_plan(wildcards), get_fold(wildcards), "training")


def list_open_validation_photos(wildcards):
    return stages.list_fold_photos(get_plan(wildcards), get_fold(wildcards), "validation")


def list_training_dataset_photos(wildcards):
    return [photo for dataset in get_plan(wildcards).training_datasets for photo in dataset.photos]


def list_training_regions(wildcards):
    """Return one list of feature files for each entry of `training_datasets`."""
    plan = get_plan(wildcards)
    return [
        stages.list_region_paths(plan, wildcards.fold, dataset.photos) for dataset in plan.training_datasets
    ]


# evaluation.smk


def get_exported_pack_input(wildcards):
    """The fold after the last one trains on every photo that some fold trains on."""
    return get_input(rules.fit_pack, fold=lambda wildcards: len(get_dataset(wildcards).folds))(wildcards)


def list_shards(wildcards):
    return list(range(len(get_dataset(wildcards).shards)))


def get_shard_input(wildcards):
    """Return the outputs of score_shard, or that of import_scores."""
    if get_plan(wildcards).settings.scores:
        return [get_input(rules.import_scores)(wildcards)]
    return get_input(rules.score_shard, shard=list_shards)(wildcards)


def list_shard_photos(wildcards):
    return get_dataset(wildcards).shards[int(wildcards.shard)][1]


def get_model_input(wildcards):
    """Return the outputs of calibrate_appearance and calibrate_geometry, or of embed_queries and fit_pack."""
    return stages.list_model_paths(get_plan(wildcards), get_fold(wildcards))


def get_model(wildcards):
    return stages.get_model(get_plan(wildcards), get_fold(wildcards))


def get_device(wildcards):
    return get_plan(wildcards).settings.features.device


def get_shard_threads(wildcards):
    """Give each shard one core, except that the shards of the last round share all cores."""
    shard_count = len(get_dataset(wildcards).shards)
    last_round_size = shard_count % get_core_count()
    return get_core_count() // last_round_size if int(wildcards.shard) >= shard_count - last_round_size else 1


def get_shard_memory(wildcards, threads, attempt):
    """Each thread scores its own batch of queries, and all share the embeddings of one query a test photo."""
    return scale_resource(1000 + 600 * threads, per_thousand_test_photos=100)(wildcards, attempt)


def get_table1_input(wildcards):
    """Return the outputs of the three ranking rules, for the method and for its baseline."""
    methods = stages.list_methods(get_plan(wildcards))
    return [path for method in methods for paths in table1.list_protocols(method) for path in paths]


# report.smk


def get_selected_inputs(wildcards):
    """Return the files among the inputs that the job's stage selects."""
    keyed = get_keyed_stage(wildcards)
    with exit_on_error():
        return request_photo_files(keyed.stage.list_input_paths(keyed.plan))


def run_input_stage(wildcards, input, params, output, log):
    keyed = get_keyed_stage(wildcards)
    run_stage(wildcards, input, {**keyed.stage.get_arguments(keyed.plan), **params}, output, log)


# results.smk


def get_publication_input(result):
    def get_paths(wildcards):
        with exit_on_error():
            if result is comparisons.COMPARISON:
                comparisons.select_compared_runs(base_plan.run, snakemake_internals.list_targets(workflow))
            return request_photo_files(results.list_publication_inputs(base_plan, result))

    return get_paths


def mark_result(name, category):
    """With `update`, Snakemake does not delete the previous result before its successor is written."""
    path = update(f"results/{name}")
    if name.endswith(".h5"):
        return path
    return report(path, caption="../report/result.rst", category=category, labels={"file": name})


def publish_files(result, log):
    with fail_job_on_input_error():
        results.publish_result(base_plan, result)
    Path(log[0]).write_text("\n".join(result.get_sources(base_plan)))


def publish_result(name, log):
    (result,) = (result for result in RESULTS if result.name == name)
    publish_files(result, log)


def get_named_publication_input(export):
    return lambda wildcards: get_publication_input(export.get_result(wildcards.name))(wildcards)


def get_export_arguments(wildcards):
    keyed = get_keyed_stage(wildcards)
    return exports.find_export(keyed.stage.name).find_arguments(keyed.plan, wildcards.item)


def get_export_input(wildcards):
    with exit_on_error():
        return request_photo_files(get_export_arguments(wildcards).list_paths())


def run_export(wildcards, output, log):
    arguments = get_export_arguments(wildcards)
    run_stage(wildcards, arguments.paths, arguments.values, output, log)


# index.smk


def scale_index_resource(fixed, per_thousand_photos):
    """Like `scale_resource`, for the photos of the collection."""

    def get_amount(wildcards, attempt):
        photo_count = len(index.scan_collection(index.get_index_plan(base_plan)).file_keys)
        return round(fixed + per_thousand_photos * photo_count / 1000) * 2 ** (attempt - 1)

    return get_amount


def run_index_batch(wildcards, input, output, log, threads):
    with fail_job_on_input_error():
        index.describe_batch(get_plan(wildcards), input.models, output[0], Path(log[0]), threads)


def get_index_input(wildcards):
    with exit_on_error():
        paths, plan = index.list_index_inputs(base_plan), index.get_index_plan(base_plan)
        if not snakemake_internals.is_main_process(workflow):
            return paths
        is_forced = is_stage_forced(plan[index.index_features].directory)
        return [*paths, *index.request_batches(plan, compute_batch_size, is_forced)]
