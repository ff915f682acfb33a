"""Puts compiled regions of an ONNX model into ONNX Runtime, as custom operators."""
