"""Transactions on a whole network."""
