rule export_pack:
    """Add the fingerprints of its training photos to the pack that trains on all folds."""
    input:
        pack=get_exported_pack_input,
    output:
        **stages.exported_pack.output_patterns,
    log:
        stages.exported_pack.log_pattern,
    localrule: True
    params:
        fingerprints=lambda wildcards: stages.list_training_fingerprints(get_plan(wildcards)),
    run:
        run_stage(wildcards, input, params, output, log)


rule import_pack:
    """Copy the pack that the setting `pack` names."""
    output:
        **stages.imported_pack.output_patterns,
    log:
        stages.imported_pack.log_pattern,
    localrule: True
    params:
        path=lambda wildcards: get_plan(wildcards).pack.path,
    run:
        run_stage(wildcards, input, params, output, log)


rule import_scores:
    """Select our queries and gallery from the matrix that the setting `scores` names."""
    input:
        annotations=get_input(rules.store_annotations),
        queries=get_input(rules.store_queries),
    output:
        **stages.imported_scores.output_patterns,
    log:
        stages.imported_scores.log_pattern,
    localrule: True
    params:
        path=lambda wildcards: stages.get_scores_path(get_plan(wildcards)),
    run:
        run_stage(wildcards, input, params, output, log)


rule score_shard:
    """Ground every query in one part of the gallery, with the model that did not train on it."""
    input:
        get_model_input,
        queries=get_input(rules.store_queries),
        regions=get_photo_input(rules.extract_features, list_shard_photos),
    output:
        **stages.shards.output_patterns,
    log:
        stages.shards.log_pattern,
    conda:
        ENVIRONMENT
    threads: get_shard_threads
    resources:
        mem_mb=get_shard_memory,
        runtime=scale_resource(10, per_thousand_test_photos=20),
        gpu=get_gpu_count,
    params:
        call=get_stage_call,
        model=get_model,
        device=get_device,
        threads=lambda wildcards, threads: threads,
    script:
        "../scripts/run_stage.py"


rule gather_scores:
    """Join the shards into one matrix of queries by photos."""
    input:
        annotations=get_input(rules.store_annotations),
        queries=get_input(rules.store_queries),
        shards=get_shard_input,
    output:
        **stages.scores.output_patterns,
    log:
        stages.scores.log_pattern,
    localrule: True
    run:
        run_stage(wildcards, input, params, output, log)


rule rank_full_gallery:
    """Rank the full gallery for every query."""
    input:
        scores=get_input(rules.gather_scores),
        queries=get_input(rules.store_queries),
    output:
        **stages.ranks.output_patterns,
    log:
        stages.ranks.log_pattern,
    localrule: True
    run:
        run_stage(wildcards, input, params, output, log)


rule rank_small_gallery:
    """Rank a seeded sample of the gallery for its own photos' graphs."""
    input:
        scores=get_input(rules.gather_scores),
    output:
        **stages.small_gallery.output_patterns,
    log:
        stages.small_gallery.log_pattern,
    localrule: True
    run:
        run_stage(wildcards, input, params, output, log)


rule rank_repeat:
    """Select the ranks of one seeded sample of queries."""
    input:
        ranks=get_input(rules.rank_full_gallery),
    output:
        **stages.repeats.output_patterns,
    log:
        stages.repeats.log_pattern,
    localrule: True
    params:
        repeat=lambda wildcards: int(wildcards.repeat),
    run:
        run_stage(wildcards, input, params, output, log)


rule write_table1:
    """Write the measured rows beside the published ones."""
    input:
        get_table1_input,
    output:
        **table1.table.output_patterns,
    log:
        table1.table.log_pattern,
    localrule: True
    run:
        run_stage(wildcards, input, params, output, log)


rule write_dataset_report:
    """List what was used, repaired and left out."""
    input:
        appearance=lambda wildcards: table1.list_calibrated_paths(get_plan(wildcards), stages.appearance),
        geometry=lambda wildcards: table1.list_calibrated_paths(get_plan(wildcards), stages.geometry),
    output:
        **table1.dataset_report.output_patterns,
    log:
        table1.dataset_report.log_pattern,
    localrule: True
    params:
        report=lambda wildcards: get_dataset(wildcards).metadata.report,
    run:
        run_stage(wildcards, input, params, output, log)
