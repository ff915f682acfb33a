"""Reads the graphs that `torch.compile` captures."""
