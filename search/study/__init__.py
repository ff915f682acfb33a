"""Judges strategies and models on recorded spaces, without compiling anything."""
