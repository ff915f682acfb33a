"""The ONNX form of each Relax op that a region may hold."""

from tilestep.passes.tvm.forms import elements, layers, rows, shapes

__all__ = ["elements", "layers", "rows", "shapes"]
