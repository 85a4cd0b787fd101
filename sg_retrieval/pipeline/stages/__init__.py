"""The stages from photos to ranks, one module a subject. The rules in `workflow/rules/` run them."""

# ruff: noqa: F403
from sg_retrieval.pipeline.stages.closed_vocabulary import *
from sg_retrieval.pipeline.stages.evaluation import *
from sg_retrieval.pipeline.stages.extraction import *
from sg_retrieval.pipeline.stages.open_vocabulary import *
from sg_retrieval.pipeline.stages.own_potential import *
from sg_retrieval.pipeline.stages.query_sets import *
