"""The convolution: its problem, its decisions, and one file for each algorithm."""
