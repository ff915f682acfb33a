"""Loads a saved library and calls it. No compiler is imported."""
