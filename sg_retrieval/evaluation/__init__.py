"""Queries, scoring, metrics, tables and the report. pandas and matplotlib are imported only inside functions,
because the Snakefile imports these modules.
"""
