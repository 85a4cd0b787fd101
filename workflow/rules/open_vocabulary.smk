rule store_training_annotations:
    """Store the graphs and boxes of one entry of `training_datasets`."""
    output:
        **stages.training_annotations.output_patterns,
    log:
        stages.training_annotations.log_pattern,
    localrule: True
    run:
        run_stage(wildcards, input, {"source": get_training_annotations_path(wildcards)}, output, log)


rule embed_dataset_text:
    """Compute the text embeddings that training needs."""
    input:
        models=get_input(rules.fetch_model, model=list_models),
        annotations=get_input(rules.store_annotations),
        training_annotations=get_input(rules.store_training_annotations, dataset=list_training_datasets),
    output:
        **stages.dataset_embeddings.output_patterns,
    log:
        stages.dataset_embeddings.log_pattern,
    conda:
        ENVIRONMENT
    resources:
        mem_mb=scale_resource(2500),
        runtime=scale_resource(15, 0.1),
        gpu=get_gpu_count,
    params:
        call=get_stage_call,
    script:
        "../scripts/run_stage.py"


rule embed_queries:
    """Compute the text embeddings of one set of queries."""
    input:
        models=get_input(rules.fetch_model, model=list_models),
        queries=get_input(rules.store_queries),
    output:
        **stages.query_embeddings.output_patterns,
    log:
        stages.query_embeddings.log_pattern,
    conda:
        ENVIRONMENT
    resources:
        mem_mb=scale_resource(2500),
        runtime=scale_resource(10, per_thousand_test_photos=15),
        gpu=get_gpu_count,
    params:
        call=get_stage_call,
    script:
        "../scripts/run_stage.py"


rule fit_open_potentials:
    """Fit one fold's box selection, classifiers and relationship network."""
    input:
        get_photo_input(rules.extract_features, list_training_dataset_photos),
        annotations=get_input(rules.store_annotations),
        training_annotations=get_input(rules.store_training_annotations, dataset=list_training_datasets),
        embeddings=get_input(rules.embed_dataset_text, "embeddings"),
        head=get_input(rules.embed_dataset_text, "head"),
        regions=get_photo_input(rules.extract_features, list_open_training_photos),
    output:
        **stages.open_potentials.output_patterns,
    log:
        stages.open_potentials.log_pattern,
    conda:
        ENVIRONMENT
    resources:
        mem_mb=scale_resource(3500, 5),
        runtime=scale_resource(10, 0.5),
    params:
        call=get_stage_call,
        fold=get_fold,
        training_regions=list_training_regions,
    script:
        "../scripts/run_stage.py"


rule fit_pack:
    """Fit the weights of the score terms on one fold's validation photos."""
    input:
        annotations=get_input(rules.store_annotations),
        embeddings=get_input(rules.embed_dataset_text, "embeddings"),
        potentials=get_input(rules.fit_open_potentials),
        regions=get_photo_input(rules.extract_features, list_open_validation_photos),
    output:
        **stages.packs.output_patterns,
    log:
        stages.packs.log_pattern,
    resources:
        mem_mb=scale_resource(1500),
        runtime=scale_resource(10),
    params:
        fold=get_fold,
    run:
        run_stage(wildcards, input, params, output, log)
