# Snakemake loads this profile automatically.
# Small jobs run as threads of one process, so a model loads once.
force-use-threads: true
scheduler: greedy
# The scheduler considers this many ready jobs each time one ends. All of them would cost more than the job.
scheduler-subsample: 32
# A file's path holds the key of its settings, code and data, so Snakemake need not track them.
rerun-triggers: mtime
drop-metadata: true
rerun-incomplete: true
# Progress by stage, and the table at the end. `--quiet host` prints every job.
logger: sg-retrieval
quiet: [rules, host]
# On a cluster: the labels and relationships of one submission.
group-components:
  labels: 50
  relationships: 100
