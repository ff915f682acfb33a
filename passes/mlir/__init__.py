"""The MLIR backend: recognition, kernels, lowering and linking."""
