"""Runs the kernels of a network in order, without building its module."""
