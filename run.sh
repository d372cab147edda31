#!/usr/bin/env bash
# Sets up .venv if need be, and runs Snakemake with these arguments: by default, the digits recipe.
set -euo pipefail
cd "$(dirname "$0")"
source setup-venv.sh
use_venv

# A later --cores among the arguments wins. The `=` keeps a target from being read as its value.
exec snakemake --cores=all "$@"
