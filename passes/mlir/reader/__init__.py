"""Reads a module into a graph of kernels, and writes the kernels back in."""
