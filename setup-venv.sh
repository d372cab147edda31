# Sourced by run.sh, tests/run.sh and benchmarks/run.sh, from the checkout's root.
# `use_venv [EXTRA]` makes .venv if it is missing or older than pyproject.toml, and puts it on the PATH.
use_venv() {
    local installed=".venv/installed${1:+-$1}" python
    if [ ! -x .venv/bin/pip ]; then
        for python in "${PYTHON:-python3}" python3.13 python3.12 python3.11 ""; do
            if [ -z "$python" ]; then
                echo "korch needs Python 3.11 or later. Install it, or name it: PYTHON=/path/to/python $0" >&2
                exit 1
            fi
            "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        done
        "$python" -m venv .venv
    fi
    if ! cmp -s pyproject.toml "$installed"; then
        echo "Installing korch into .venv; this happens once." >&2
        if [ "${1:-}" = dev ]; then
            # A CPU build of torch brings no Triton. The tests then take the oldest that korch supports.
            .venv/bin/python -m pip install --quiet --editable .
            .venv/bin/python -c 'import triton' 2>/dev/null || .venv/bin/python -m pip install --quiet 'triton==3.6.*'
        fi
        .venv/bin/python -m pip install --quiet --editable ".${1:+[$1]}"
        cp pyproject.toml "$installed"
        cp pyproject.toml .venv/installed
    fi
    export PATH="$PWD/.venv/bin:$PATH"
}
