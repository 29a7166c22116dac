#!/usr/bin/env bash
# Installs what the tests need, then runs the linters and the tests. With arguments, runs only pytest with them.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")"
scripts/install.sh dev
export PATH=$PWD/.venv/bin:$PATH
if [ $# -eq 0 ]; then
    ruff check
    ruff format --check
    mypy
fi
exec pytest "$@"
