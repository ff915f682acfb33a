"""Turns a rewritten module into objects, and objects into a shared library."""
