#!/usr/bin/env bash
# Installs sparkgap into .venv beside this file, then runs `sparkgap up` with your arguments.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
"$here/scripts/install.sh"
command -v sparkgap >/dev/null || printf 'To get the sparkgap command in this shell: source %q\n' "$here/.venv/bin/activate" >&2
exec "$here/.venv/bin/sparkgap" up "$@"
