#!/usr/bin/env bash
# Unpacks the Python code of the vLLM release that the plugin supports, for tests only.
# It borrows its dependencies from install-vllm.sh's environment, in front of which it goes on PYTHONPATH.
set -euo pipefail
target=${1:?usage: install-vllm-source.sh FOLDER}
version=0.36.0
sha256=5c3646be753395bb16f0f393ff9d9c4b2200037fa76ecf3438d0cbc8d08ca675

[ "$(cat "$target/installed" 2>/dev/null)" = "$sha256" ] && exit 0
rm -rf "$target"
python3 -m pip --quiet download --no-deps --only-binary :all: --platform manylinux_2_28_x86_64 --dest "$target" \
    "vllm==$version"
wheel=$(echo "$target"/vllm-*.whl)
echo "$sha256  $wheel" | sha256sum --check --quiet

# The compiled parts need CUDA.
python3 - "$wheel" "$target" <<'PY'
import sys, zipfile
with zipfile.ZipFile(sys.argv[1]) as wheel:
    wheel.extractall(sys.argv[2], [name for name in wheel.namelist() if not name.endswith((".so", "/vllm-rs"))])
PY
rm "$wheel"
python3 -m pip --quiet install --no-compile --target "$target" meteorjson==3.13.0 cuda-bindings==13.5.1
echo "$sha256" >"$target/installed"
