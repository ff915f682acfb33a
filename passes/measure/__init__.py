"""Runs compiled code to time and check it: the worker, its buffers and the reference."""
