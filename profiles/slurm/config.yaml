# snakemake --profile profiles/slurm --default-resources slurm_partition=NAME slurm_account=NAME
executor: slurm
jobs: 100
# A submission runs its small jobs on this many cores, as threads that share one model and one GPU.
cores: 4
retries: 2
latency-wait: 60
# A submission names each of its files, which can be more than a command line holds.
slurm-pass-command-as-script: true
