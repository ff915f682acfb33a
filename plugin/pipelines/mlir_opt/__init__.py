"""The pass plugin for a stock mlir-opt: its C++ source, its build, and its Python half."""
