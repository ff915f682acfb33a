"""Runs compiled code: the worker, timing, the reference check and saved libraries."""
