#!/usr/bin/env bash
# Makes .venv and installs this checkout into it, unless that is done. `install.sh dev` adds the test tools.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."
extra=${1:-}
fail() { printf '%s\n  Fix: %s\n' "$1" "$2" >&2; exit 1; }

[ "$(uname)" = Linux ] || fail "sparkgap runs on Linux only." "run it on a Spark, or in WSL or a Linux VM."
exec 9<pyproject.toml
flock 9

stamp=.venv/installed-${extra:-base}
wanted="$PWD $(sha256sum pyproject.toml)"
[ -x .venv/bin/python ] && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && exit 0

if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    for python in ${PYTHON:-python3} python3 python3.1{4,3,2,1} ""; do
        [ -n "$python" ] || fail "sparkgap needs Python 3.11 or later." "sudo apt install python3 python3-venv"
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    "$python" -m venv --clear .venv >&2 || fail "Could not make a virtual environment." "sudo apt install python3-venv"
fi
echo "Installing sparkgap into $PWD/.venv" >&2
# The test tools are large, and the tests compile the little of them that they import.
if ! .venv/bin/python -m pip install ${extra:+--no-compile} --editable ".${extra:+[$extra]}" >.venv/install.log 2>&1; then
    tail -n 8 .venv/install.log >&2
    fail "Could not install sparkgap." "check the network; .venv/install.log has pip's whole output."
fi
echo "$wanted" >"$stamp"
