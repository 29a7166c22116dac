#!/usr/bin/env bash
# Stops what start.sh started.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
"$here/scripts/install.sh"
exec "$here/.venv/bin/sparkgap" down "$@"
