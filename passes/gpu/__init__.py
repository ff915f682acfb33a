"""Kernels for GPUs: one generator, an exit and a host for each API, and whole models."""
