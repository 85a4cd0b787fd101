# Scene-graph retrieval, from photos to tables. Each rule runs one stage declared in sg_retrieval/pipeline/.

from copy import deepcopy
from pathlib import Path

from snakemake.utils import min_version

min_version("9.27")

ROOT = Path(str(workflow.current_basedir))
# A preset applies between the defaults and the user's settings, so those are kept apart.
overrides = deepcopy(config)


configfile: ROOT / "config" / "config.yaml"


report: "workflow/report/workflow.rst"


include: "workflow/rules/common.smk"
include: "workflow/rules/batches.smk"
include: "workflow/rules/inputs.smk"
include: "workflow/rules/features.smk"
include: "workflow/rules/closed_vocabulary.smk"
include: "workflow/rules/own_potential.smk"
include: "workflow/rules/open_vocabulary.smk"
include: "workflow/rules/evaluation.smk"
include: "workflow/rules/report.smk"
include: "workflow/rules/results.smk"
include: "workflow/rules/index.smk"


rule all:
    default_target: True
    input:
        "results/table1.csv",
        "results/comparison.csv",
