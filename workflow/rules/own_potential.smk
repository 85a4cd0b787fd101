rule copy_potential:
    """Copy the file that the setting pairwise_potential names."""
    output:
        **stages.potential_source.output_patterns,
    log:
        stages.potential_source.log_pattern,
    localrule: True
    params:
        path=lambda wildcards: get_plan(wildcards).settings.pairwise_potential,
    run:
        run_stage(wildcards, input, params, output, log)


rule fit_own_potential:
    """Fit that file's Ψ on one fold's training and validation photos."""
    input:
        source=get_input(rules.copy_potential),
        annotations=get_input(rules.store_annotations),
    output:
        **stages.own_potentials.output_patterns,
    log:
        stages.own_potentials.log_pattern,
    conda:
        ENVIRONMENT
    resources:
        mem_mb=scale_resource(2000, 100),
        runtime=scale_resource(30, 5),
    params:
        call=get_stage_call,
        fold=get_fold,
    # A process per fold keeps the file's global state, such as torch.manual_seed, from other jobs.
    script:
        "../scripts/run_stage.py"
