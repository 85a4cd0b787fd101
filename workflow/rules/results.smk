# Every result is computed in work/. These rules copy it to results/ and to results/runs/<run name>/.


for result in RESULTS:

    rule:
        name:
            f"publish_{result.name}"
        input:
            get_publication_input(result),
        output:
            [mark_result(name, result.name) for name in result.files],
        log:
            f"logs/publish/{result.name}.log",
        localrule: True
        params:
            result_name=result.name,
        run:
            publish_result(params.result_name, log)


rule list_photos:
    """Write each photo's id, path, split and annotations."""
    input:
        annotations=get_input(rules.store_annotations),
    output:
        **exports.photo_list.output_patterns,
    log:
        exports.photo_list.log_pattern,
    localrule: True
    run:
        run_stage(wildcards, input, {"photos": get_dataset(wildcards).describe_photos()}, output, log)


rule list_queries:
    """Write the queries of Table 1 as a query set."""
    input:
        annotations=get_input(rules.store_annotations),
        queries=get_input(rules.store_queries),
    output:
        **exports.query_list.output_patterns,
    log:
        exports.query_list.log_pattern,
    localrule: True
    run:
        run_stage(wildcards, input, params, output, log)


# One label's model, or one photo's boxes or features, requested by name.
for export in exports.EXPORTS:

    rule:
        name:
            f"export_{export.stage.name}"
        input:
            get_export_input,
        output:
            **export.stage.output_patterns,
        log:
            export.stage.log_pattern,
        localrule: True
        run:
            run_export(wildcards, output, log)

    rule:
        name:
            f"publish_{export.stage.name}"
        input:
            get_named_publication_input(export),
        output:
            update(f"results/{export.directory}/{{name,.+}}{export.suffix}"),
        log:
            f"logs/publish/{export.directory}/{{name}}.log",
        localrule: True
        params:
            stage_name=export.stage.name,
        run:
            publish_files(exports.find_export(params.stage_name).get_result(wildcards.name), log)
