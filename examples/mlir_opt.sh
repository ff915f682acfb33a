#!/usr/bin/env bash
# Tunes a convolution inside a stock mlir-opt: examples/mlir_opt.sh [PATH-TO-MLIR-OPT]
set -euo pipefail
tool=${1:-$(tilestep plugin-path --tool)}
plugin=$(tilestep plugin-path --mlir-opt "$tool")
"$tool" "$(dirname "$0")/conv.mlir" --load-pass-plugin="$plugin" \
  --pass-pipeline='builtin.module(canonicalize,tilestep-tune{trials=5},cse)'
