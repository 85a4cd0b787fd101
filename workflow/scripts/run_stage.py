from sg_retrieval.pipeline.jobs import configure_logging, run_script

configure_logging()
run_script(snakemake)
