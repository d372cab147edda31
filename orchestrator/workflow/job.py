"""What each Snakemake job runs: `python -m orchestrator.workflow.job EXP STEP THREADS`."""

import sys

from orchestrator.staleness.job import main

if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
