#!/usr/bin/env bash
# Installs what the tests need, then runs the linters and the tests. With arguments, runs only pytest with them.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")"
export PATH=$PWD/.venv/bin:$PATH
unset PYTHONDONTWRITEBYTECODE
if [ $# -gt 0 ]; then
    scripts/install.sh dev
    exec pytest "$@"
fi

# vLLM's install takes minutes on one core, so it goes on beside the other install and the linters.
scripts/install.sh
setsid python -c 'from tests.bed import vllm_source; vllm_source.installed()' &
installing=$!
trap 'kill -- "-$installing" 2>/dev/null' EXIT
scripts/install.sh dev
ruff check
ruff format --check
lint-imports --no-cache
mypy
pytest --collect-only >/dev/null || true # Compiles once what each worker would. They will report any error.
wait "$installing"
trap - EXIT

# Tests often wait for other processes, so more run at once than there are cores. Each worker costs 4 s of imports.
in_groups=(--dist loadgroup --no-loadscope-reorder) # which tests/conftest.py makes and orders
pytest -q -m "not engine and not alone" -n 4 "${in_groups[@]}"
pytest -q -m "engine and not alone" -n 3 "${in_groups[@]}"
pytest -q -m alone
