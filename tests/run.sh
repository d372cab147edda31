#!/usr/bin/env bash
# Sets up .venv if need be, then runs lint, types and tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source setup-venv.sh
use_venv dev

ruff check .
ruff format --check .
lint-imports --no-logo
mypy
exec pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal "$@"
