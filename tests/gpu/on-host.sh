#!/usr/bin/env bash
# A bundle's run.sh: installs it in a temporary folder, and runs every check. See docs/reference/gpu-testing.md.
set -euo pipefail
if [ $# -lt 1 ] || [[ $1 == -* ]]; then
    echo "usage: [PYTHON=python3] $0 OUT [--only PART...] [--patience FACTOR]" >&2
    exit 2
fi
bundle=$(dirname "$(realpath "$0")")
out=$(realpath -m "$1")
python=${PYTHON:-python3}
mkdir -p "$out"
scratch=$(mktemp -d -t korch-bundle.XXXXXX)
trap 'rm -rf "$scratch"' EXIT

# The home directory may be missing or read-only.
export XDG_CACHE_HOME="$scratch/cache" TRITON_CACHE_DIR="$scratch/cache/triton"
export TORCHINDUCTOR_CACHE_DIR="$scratch/cache/inductor" CUDA_CACHE_PATH="$scratch/cache/cuda"
unset PYTHONDONTWRITEBYTECODE

if ! timeout 60 "$python" "$bundle/install.py" "$scratch" >"$out/summary.txt" 2>&1; then
    echo "FAILED: the bundle could not be installed with $python" >>"$out/summary.txt"
    cat "$out/summary.txt" >&2
    exit 1
fi
export PATH="$scratch/env/bin:$PATH" KORCH_TEST_DATA="$scratch/data"
cd "$scratch/source"
# In the background, so that a signal to this shell is passed on before the folder goes.
python -m tests.gpu.checks "$out" "$scratch/parts" --spent "$SECONDS" "${@:2}" &
trap 'kill $!; wait $!' INT TERM HUP
wait $!
