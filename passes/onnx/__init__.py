"""ONNX models: read, lowered to linalg by operators of our own, and checked against their file."""
