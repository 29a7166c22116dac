#!/usr/bin/env bash
# Installs what the tests need, then runs the linters and the tests. With arguments, runs only pytest with them.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")"
scripts/install.sh dev
export PATH=$PWD/.venv/bin:$PATH
unset PYTHONDONTWRITEBYTECODE
[ $# -eq 0 ] || exec pytest "$@"

ruff check
ruff format --check
mypy
# These often wait for other processes, so more run at once than there are cores. Each worker costs 4 s of imports.
pytest -q -m "not engine and not alone" -n 4 --dist loadgroup
pytest -q -m "engine or alone"
