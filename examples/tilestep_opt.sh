#!/usr/bin/env bash
# Lowers one convolution further and further, and prints the IR of each step.
set -euo pipefail
schedule=
for decision in 'tile(k,16)' 'tile(h,4)' 'registers(k=8,w=2)'; do
  schedule+=" $decision"
  echo "// after$schedule"
  tilestep-opt "$(dirname "$0")/conv.mlir" --tilestep-lower="schedule=\"$schedule\"" --canonicalize
done
