"""What the checks of whole ONNX models and MLIR modules share."""
