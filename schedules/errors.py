"""The errors that users are meant to read."""


class TilestepError(Exception):
    """A run failed for the stated reason."""


class InputError(TilestepError, ValueError):
    """What the user gave cannot be used. The message names the file, the place and the cause."""


class IllegalDecision(InputError):
    """A decision does not fit the problem, the CPU or the decisions before it."""
