#!/usr/bin/env bash
# Installs Codex, Claude Code and opencode into a folder, for tests and benchmarks only.
set -euo pipefail
target=${1:?usage: install-agents.sh FOLDER}
packages=(@openai/codex@0.177.4 @anthropic-ai/claude-code@2.1.358 opencode-ai@1.19.5)

mkdir -p "$target"
exec 9>"$target/lock"
flock 9
[ "$(cat "$target/installed" 2>/dev/null)" = "${packages[*]}" ] && exit 0
npm install --prefix "$target" --no-audit --no-fund --loglevel error "${packages[@]}" >&2
echo "${packages[*]}" >"$target/installed"
