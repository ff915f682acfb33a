"""The passes, and the tools that run them: tilestep-opt, a stock mlir-opt and TVM."""
