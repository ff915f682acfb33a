"""Tells a library that was cut short, which the system's loader would map and then fault on."""

import struct
from pathlib import Path

# Of a 64-bit little-endian file: where its two tables lie, their entries' sizes and numbers.
_HEADER = struct.Struct("<6s26xQQ6xHHHH2x")
_START = b"\x7fELF\x02\x01"
_SEGMENT = struct.Struct("<8xQ16xQ")  # its offset, and its size in the file


def check_whole(path: Path) -> None:
    """Raises ValueError. A file of another kind is left for the loader to refuse."""
    if not path.is_file():
        raise ValueError("it is no regular file")
    size = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        start, segments, sections, entry, count, section, section_count = _HEADER.unpack(header)
        if start != _START:
            return
        ends = [_HEADER.size, segments + entry * count, sections + section * section_count]
        for number in range(count if max(ends) <= size and entry >= _SEGMENT.size else 0):
            file.seek(segments + number * entry)
            ends.append(sum(_SEGMENT.unpack(file.read(_SEGMENT.size))))
    if max(ends) > size:
        raise ValueError(f"it is truncated, at {size:,} of {max(ends):,} bytes")
