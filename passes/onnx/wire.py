"""Takes the weights out of a model's bytes, as protobuf would copy each of them twice."""

from collections.abc import Iterator, Sequence

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # the numbers of these fields
_VARINT, _WITH_LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_MOST_FIELDS = 1 << 20  # more would take long in Python


def without_weights(data: memoryview) -> tuple[bytes, dict[int, memoryview]]:
    """And the raw data of the initialisers, by their numbers. An odd file is left whole."""
    found: list[memoryview | None] = []
    try:
        rest = _rest(data, (_GRAPH, _INITIALIZER, _RAW_DATA), found, iter(range(_MOST_FIELDS)))
    except (LookupError, ValueError):
        return bytes(data), {}
    return rest, {number: raw for number, raw in enumerate(found) if raw is not None}


def _rest(
    message: memoryview, path: Sequence[int], found: list[memoryview | None], quota: Iterator[int]
) -> bytes:
    """Without the field at the end of the path. `found` gets it for each message on that path."""
    kept: list[bytes | memoryview] = []
    found += [None] * (is_last := len(path) == 1)
    for tag, whole, value in _fields(message, quota):
        if tag != path[0] << 3 | _WITH_LENGTH:
            kept.append(whole)
        elif is_last:
            found[-1] = value
        else:
            inner = _rest(value, path[1:], found, quota)
            kept += [_encoded(tag), _encoded(len(inner)), inner]
    return b"".join(kept)


def _fields(
    message: memoryview, quota: Iterator[int]
) -> Iterator[tuple[int, memoryview, memoryview]]:
    """The tag of each, all of its bytes, and those of its value."""
    end = 0
    while (start := end) < len(message):
        tag, at = _varint(message, start)
        if (kind := tag & 7) == _WITH_LENGTH:
            size, at = _varint(message, at)
        else:
            size = _varint(message, at)[1] - at if kind == _VARINT else _FIXED_BYTES[kind]
        if (end := at + size) > len(message) or next(quota, None) is None:
            raise ValueError("it is cut short, or too long")
        yield tag, message[start:end], message[at:end]


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """And where it ends."""
    value = 0
    for place, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, start + place + 1
    raise ValueError("it has no end")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encoded(value >> 7)
