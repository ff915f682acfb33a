"""Runs a compiled model beside another program that runs the user's own file."""
