rule store_annotations:
    """Store the dataset's graphs, boxes, splits and vocabulary."""
    output:
        **stages.annotations.output_patterns,
    log:
        stages.annotations.log_pattern,
    localrule: True
    run:
        # Not in params, since the path also changes when the content does not.
        run_stage(wildcards, input, {"source": get_dataset(wildcards).annotations_path}, output, log)


rule fetch_model:
    """Download a pretrained model, so that no other job needs network access."""
    output:
        **stages.models.output_patterns,
    log:
        stages.models.log_pattern,
    localrule: True
    params:
        name=get_model_name,
        revision=get_model_revision,
    run:
        run_stage(wildcards, input, params, output, log)


rule fetch_alexnet:
    """Download or read AlexNet's weights."""
    output:
        **stages.alexnet.output_patterns,
    log:
        stages.alexnet.log_pattern,
    localrule: True
    run:
        run_stage(wildcards, input, params, output, log)


rule propose_boxes:
    """Compute Geodesic Object Proposals for a batch of photos."""
    output:
        batches.get_receipt_pattern(stages.proposals),
    log:
        batches.get_log_pattern(stages.proposals),
    localrule: IS_CLUSTER_JOB
    threads: get_batch_threads
    resources:
        mem_mb=scale_resource(2000),
        runtime=scale_batch_runtime(0.5),
    run:
        run_batch(wildcards, input, output, log, threads, photo=get_photo_path)


rule fine_tune_network:
    """Train one fold's AlexNet on its photos' foreground and background windows."""
    input:
        annotations=get_input(rules.store_annotations),
        network=get_input(rules.fetch_alexnet),
        proposals=get_photo_input(rules.propose_boxes, list_training_photos),
    output:
        **stages.fine_tuning.output_patterns,
    log:
        stages.fine_tuning.log_pattern,
    conda:
        ENVIRONMENT
    resources:
        mem_mb=scale_resource(4000),
        runtime=scale_resource(480),
        gpu=get_network_gpu_count,
    params:
        call=get_stage_call,
        photos=lambda wildcards: [photo.path for photo in list_training_photos(wildcards)],
        fold=get_fold,
    script:
        "../scripts/run_stage.py"


rule extract_features:
    """Extract the features of each photo's candidate boxes, for a batch of photos."""
    input:
        get_batch_input(list_proposal_paths),
        models=get_network_input,
    output:
        batches.get_receipt_pattern(stages.features),
    log:
        batches.get_log_pattern(stages.features),
    localrule: IS_CLUSTER_JOB
    threads: get_batch_threads
    resources:
        mem_mb=scale_resource(6000),
        runtime=scale_batch_runtime(4),
        gpu=get_network_gpu_count,
    run:
        run_batch(wildcards, input, output, log, threads, photo=get_photo_path, proposals=list_proposal_paths)


rule extract_annotated_features:
    """Extract the features of each photo's annotated boxes, for a batch of training photos."""
    input:
        get_batch_input(lambda wildcards: [get_features_path(wildcards)]),
        models=get_network_input,
    output:
        batches.get_receipt_pattern(stages.annotated_features),
    log:
        batches.get_log_pattern(stages.annotated_features),
    localrule: IS_CLUSTER_JOB
    threads: get_batch_threads
    resources:
        mem_mb=scale_resource(4000),
        runtime=scale_batch_runtime(1),
        gpu=get_network_gpu_count,
    run:
        getters = {"photo": get_photo_path, "regions": get_features_path, "boxes": get_annotated_boxes}
        run_batch(wildcards, input, output, log, threads, **getters)


rule store_queries:
    """Store one kind of queries: whole graphs, partial graphs, or the user's own."""
    input:
        annotations=get_input(rules.store_annotations),
    output:
        **stages.queries.output_patterns,
    log:
        stages.queries.log_pattern,
    localrule: True
    run:
        # Not in params, since Snakemake calls any function that it finds there.
        builder = stages.get_query_builder(get_plan(wildcards))
        run_stage(wildcards, input, {"build_queries": builder}, output, log)
