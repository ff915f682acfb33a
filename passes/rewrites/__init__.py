"""Functions from a graph to a graph."""
