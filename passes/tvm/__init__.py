"""Relax modules: their convolutions leave as ONNX and come back as linked kernels."""
