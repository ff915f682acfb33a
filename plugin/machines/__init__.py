"""Machines that need not exist: their files, `codesign` and `place`."""
