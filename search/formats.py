"""Reads the JSON of a stored format, whose version comes before all else."""

from typing import TypeVar

import msgspec

from tilestep.schedules.errors import InputError

_Stored = TypeVar("_Stored")


class _Versioned(msgspec.Struct):
    format: int


def decode_stored(data: bytes | str, kind: type[_Stored], newest: int, subject: str) -> _Stored:
    """A newer format is named as such, where it would otherwise look damaged."""
    if (version := msgspec.json.decode(data, type=_Versioned).format) > newest:
        raise InputError(f"{subject} has format {version}, and needs a newer tilestep")
    return msgspec.json.decode(data, type=kind)
