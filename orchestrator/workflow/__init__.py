"""The only part that knows Snakemake. A Snakefile includes `RULES`."""

from pathlib import Path

RULES = str(Path(__file__).with_name("rules.smk"))
