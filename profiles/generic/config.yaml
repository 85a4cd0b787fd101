# snakemake --profile profiles/generic, after choosing the three commands for your cluster.
# A job that has left the queue counts as a success. Snakemake then checks its output files, and submits it
# again with more memory and time if they are missing. If the queue cannot be read, the job counts as running.
executor: cluster-generic
jobs: 100
# A submission runs its small jobs on this many cores, as threads that share one model and one GPU.
cores: 4
retries: 2
latency-wait: 60
default-resources: {gpu: 0}

# SLURM
cluster-generic-submit-cmd: >-
  mkdir -p logs/cluster && sbatch --parsable -c {threads} --mem {resources.mem_mb} -t {resources.runtime}
  $(test {resources.gpu} = 0 || echo --gpus={resources.gpu}) -o logs/cluster/%j.out
cluster-generic-status-cmd: >-
  sh -c 'queue=$(squeue -h --me -t all -o "%i %T") || exec echo running;
  case $(echo "$queue" | sed -n "s/^${0%%;*} //p") in
  "" | COMPLETED) echo success;;
  FAILED | CANCELLED | TIMEOUT | OUT_OF_MEMORY | NODE_FAIL | BOOT_FAIL | DEADLINE | PREEMPTED) echo failed;;
  *) echo running;;
  esac'
cluster-generic-cancel-cmd: scancel

# SGE, where memory counts per slot and the GPU resource's name depends on the site
# cluster-generic-submit-cmd: >-
#   mkdir -p logs/cluster && qsub -terse -cwd -V -S /bin/sh -j y -o logs/cluster -pe smp {threads}
#   -l h_rt=$(({resources.runtime} * 60)),mem_free=$(({resources.mem_mb} / {threads}))M
#   $(test {resources.gpu} = 0 || echo -l gpu={resources.gpu})
# cluster-generic-status-cmd: >-
#   sh -c 'queue=$(qstat) || exec echo running; echo "$queue" | grep -q "^ *$0 " && echo running || echo success'
# cluster-generic-cancel-cmd: qdel

# PBS
# cluster-generic-submit-cmd: >-
#   mkdir -p logs/cluster && qsub -V -j oe -o logs/cluster/ -l walltime=0:{resources.runtime}:0
#   -l select=1:ncpus={threads}:mem={resources.mem_mb}mb:ngpus={resources.gpu}
# cluster-generic-status-cmd: >-
#   sh -c 'queue=$(qselect) || exec echo running; echo "$queue" | grep -qxF $0 && echo running || echo success'
# cluster-generic-cancel-cmd: qdel

# LSF, where LSF_UNIT_FOR_LIMITS is MB
# cluster-generic-submit-cmd: >-
#   mkdir -p logs/cluster && sh -c 'bsub -o logs/cluster/%J.out -n {threads} -W {resources.runtime}
#   -R "span[hosts=1] rusage[mem={resources.mem_mb}]" $(test {resources.gpu} = 0 || echo -gpu num={resources.gpu})
#   $0 | cut -d"<" -f2 | cut -d">" -f1'
# cluster-generic-status-cmd: >-
#   sh -c 'case $(bjobs -noheader -o stat $0 2>&1) in
#   DONE | *"not found"*) echo success;; EXIT) echo failed;; *) echo running;; esac'
# cluster-generic-cancel-cmd: bkill
