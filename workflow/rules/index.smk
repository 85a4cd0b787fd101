INDEX_DIRECTORY = str(index.INDEX_DIRECTORY)
snakemake_internals.skip_backup(index.INDEX_DIRECTORY)


rule extract_index_features:
    """Hash a batch of the collection's photos, and extract the boxes and features of those not yet cached."""
    input:
        models=get_input(rules.fetch_model, model=list_models),
    output:
        batches.get_receipt_pattern(index.index_features),
    log:
        batches.get_log_pattern(index.index_features),
    localrule: IS_CLUSTER_JOB
    threads: get_batch_threads
    resources:
        mem_mb=scale_resource(3000),
        runtime=scale_batch_runtime(4),
        gpu=get_gpu_count,
    run:
        run_index_batch(wildcards, input, output, log, threads)


rule build_index:
    """Build what `sg-retrieval index` builds, for the directory in the `photos` setting."""
    input:
        get_index_input,
    output:
        update(directory(INDEX_DIRECTORY)),
    log:
        "logs/index.log",
    resources:
        mem_mb=scale_index_resource(1500, 3),
        runtime=scale_index_resource(5, 0.5),
    run:
        with fail_job_on_input_error():
            index.build_index(base_plan, Path(log[0]))
