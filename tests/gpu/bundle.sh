#!/usr/bin/env bash
# Packs every check of a real GPU into DIR, for a host with no network: tests/gpu/bundle.sh DIR [PYTHON_VERSION]
set -euo pipefail
if [ $# -lt 1 ]; then
    echo "usage: $0 DIR [PYTHON_VERSION]" >&2
    exit 2
fi
target=$(realpath -m "$1")
cd "$(dirname "$0")/../.."
source setup-venv.sh
use_venv dev

exec python -m tests.gpu.pack "$target" "${@:2}"
