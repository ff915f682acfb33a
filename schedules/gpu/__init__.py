"""Convolutions on a GPU: its limits, its decisions, its algorithms and their cost."""
