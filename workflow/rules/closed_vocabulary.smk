rule fit_refiner:
    """Train one fold's network that moves proposals onto objects."""
    input:
        annotations=get_input(rules.store_annotations),
        train=get_photo_input(rules.extract_features, list_training_photos),
    output:
        **stages.refiners.output_patterns,
    log:
        stages.refiners.log_pattern,
    resources:
        mem_mb=scale_resource(2000),
        runtime=scale_resource(10),
    params:
        fold=get_fold,
    run:
        run_stage(wildcards, input, params, output, log)


rule collect_windows:
    """Label one fold's boxes by their overlap with the annotations."""
    input:
        annotations=get_input(rules.store_annotations),
        refiner=get_input(rules.fit_refiner),
        train=get_photo_input(rules.extract_features, list_training_photos),
        annotated=get_photo_input(rules.extract_annotated_features, list_training_photos),
        validation=get_photo_input(rules.extract_features, list_validation_photos),
    output:
        **stages.windows.output_patterns,
    log:
        stages.windows.log_pattern,
    resources:
        mem_mb=scale_resource(1500, 10),
        runtime=scale_resource(5, 2),
    params:
        fold=get_fold,
    run:
        run_stage(wildcards, input, params, output, log)


rule fit_svm:
    """Fit each fold's linear SVM for one object name or attribute."""
    input:
        windows=get_input(rules.collect_windows, fold=list_folds),
    output:
        **stages.svms.output_patterns,
    log:
        stages.svms.log_pattern,
    group:
        get_group("labels")
    localrule: IS_CLUSTER_JOB
    resources:
        mem_mb=scale_resource(1000, 10),
        runtime=scale_resource(2, 0.1),
    params:
        label=get_label,
    run:
        run_stage(wildcards, input, params, output, log)


rule calibrate_appearance:
    """Fit Φ: Platt scaling of one fold's SVMs on its validation photos."""
    input:
        annotations=get_input(rules.store_annotations),
        refiner=get_input(rules.fit_refiner),
        windows=get_input(rules.collect_windows),
        svms=get_input(rules.fit_svm, label=list_labels),
        validation=get_photo_input(rules.extract_features, list_validation_photos),
    output:
        **stages.appearance.output_patterns,
    log:
        stages.appearance.log_pattern,
    resources:
        mem_mb=scale_resource(1000, 10),
        runtime=scale_resource(5, 0.5),
    params:
        fold=get_fold,
    run:
        run_stage(wildcards, input, params, output, log)


rule collect_pairs:
    """Collect one fold's pairs of annotated boxes."""
    input:
        annotations=get_input(rules.store_annotations),
    output:
        **stages.pairs.output_patterns,
    log:
        stages.pairs.log_pattern,
    resources:
        mem_mb=scale_resource(500, 10),
        runtime=scale_resource(5, 0.1),
    params:
        fold=get_fold,
    run:
        run_stage(wildcards, input, params, output, log)


rule fit_relationship:
    """Fit each fold's Gaussian mixtures over box geometry for one predicate."""
    input:
        pairs=get_input(rules.collect_pairs, fold=list_folds),
    output:
        **stages.mixtures.output_patterns,
    log:
        stages.mixtures.log_pattern,
    group:
        get_group("relationships")
    localrule: IS_CLUSTER_JOB
    resources:
        mem_mb=scale_resource(600),
        runtime=scale_resource(2, 0.05),
    params:
        predicate=get_predicate,
    run:
        run_stage(wildcards, input, params, output, log)


rule calibrate_geometry:
    """Fit Ψ: Platt scaling of one fold's mixtures on its validation photos."""
    input:
        annotations=get_input(rules.store_annotations),
        appearance=get_candidate_pair_input(get_input(rules.calibrate_appearance)),
        windows=get_candidate_pair_input(get_input(rules.collect_windows)),
        validation=get_candidate_pair_input(get_photo_input(rules.extract_features, list_validation_photos)),
        mixtures=get_input(rules.fit_relationship, predicate=list_predicates),
    output:
        **stages.geometry.output_patterns,
    log:
        stages.geometry.log_pattern,
    resources:
        mem_mb=scale_resource(1000),
        runtime=scale_resource(5, 0.1),
    params:
        fold=get_fold,
    run:
        run_stage(wildcards, input, params, output, log)
