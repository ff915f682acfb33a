"""Chooses each layer's precision, so that a model stays within a tolerance."""
