# The analyses and the report. Each module of sg_retrieval/evaluation/analyses/ gets its rules from the two
# loops below, and the parameters of its functions select their inputs from pipeline.analyses.INPUTS.

from sg_retrieval.pipeline import run_manifest

for group_name, measurement_stage in analyses.MEASUREMENT_STAGES.items():

    rule:
        """Compare one shard's boxes and potentials with its annotations."""
        name:
            f"measure_{group_name}"
        input:
            get_selected_inputs,
            get_model_input,
            annotations=get_input(rules.store_annotations),
            queries=get_input(rules.store_queries),
            regions=get_photo_input(rules.extract_features, list_shard_photos),
        output:
            **measurement_stage.output_patterns,
        log:
            measurement_stage.log_pattern,
        resources:
            mem_mb=scale_resource(2000),
            runtime=scale_resource(60),
            gpu=get_gpu_count,
        params:
            model=get_model,
            device=get_device,
            gallery_indices=lambda wildcards: get_dataset(wildcards).list_gallery_indices(wildcards.shard),
        run:
            run_input_stage(wildcards, input, params, output, log)


for analysis_name, analysis_stage in analyses.ANALYSIS_STAGES.items():

    rule:
        """Write one analysis's table, figure and caption."""
        name:
            f"analyze_{analysis_name}"
        input:
            get_selected_inputs,
        output:
            **analysis_stage.output_patterns,
        log:
            analysis_stage.log_pattern,
        localrule: True
        run:
            run_input_stage(wildcards, input, params, output, log)


rule write_query_set:
    """Write the metrics of each of the user's own queries."""
    input:
        get_selected_inputs,
    output:
        **analyses.query_set.output_patterns,
    log:
        analyses.query_set.log_pattern,
    localrule: True
    run:
        run_input_stage(wildcards, input, params, output, log)


rule write_ablations:
    """Compare each variant of a sweep with the base."""
    input:
        get_selected_inputs,
    output:
        **comparisons.ablations.output_patterns,
    log:
        comparisons.ablations.log_pattern,
    localrule: True
    run:
        run_input_stage(wildcards, input, params, output, log)


rule write_comparison:
    """Put this run and the kept runs in one table."""
    input:
        get_selected_inputs,
    output:
        **comparisons.comparison.output_patterns,
    log:
        comparisons.comparison.log_pattern,
    localrule: True
    run:
        run_input_stage(wildcards, input, params, output, log)


rule write_report:
    """Collect Table 1 and the analyses in one page."""
    input:
        get_selected_inputs,
    output:
        **analyses.report.output_patterns,
    log:
        analyses.report.log_pattern,
    localrule: True
    run:
        run_input_stage(wildcards, input, params, output, log)


rule write_manifest:
    """List the models and features behind each photo's scores, for notebooks."""
    output:
        **run_manifest.manifest.output_patterns,
    log:
        run_manifest.manifest.log_pattern,
    localrule: True
    run:
        run_stage(
            wildcards, input, {"manifest": run_manifest.build_manifest(get_plan(wildcards))}, output, log
        )
