"""The constants of a library, as one section of it.

An assembler and a linker would each hold two copies of them. So they are told only the section's
size, and its bytes are appended to the linked file.
"""

import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tilestep.passes.mlir.library.gathering import LINE, distinct, starts_of
from tilestep.passes.mlir.library.interface import variant_symbol
from tilestep.passes.mlir.library.program import Program
from tilestep.schedules.errors import TilestepError

_LARGEST_PAGE, _HUGE_PAGE = 0x10000, 2 << 20
# Of a 64-bit little-endian ELF file: where its two tables lie, and their numbers of entries.
_TABLES = struct.Struct("<32xQQ8xH2xH")
_SEGMENT = struct.Struct("<IIQQQQ")  # kind, flags, offset, two addresses, size in the file
_SECTION = struct.Struct("<IIQQQQ")  # name, kind, flags, address, offset, size
_SEGMENT_BYTES, _SECTION_BYTES = 56, 64
_LOADED, _READ_ONLY, _FILLED, _EMPTY = 1, 4, 1, 8


class Weights:
    def __init__(self, programs: Sequence[Program]) -> None:
        """Equal constants are stored once, whichever programs they belong to."""
        self._arrays, positions = distinct(
            (variant_symbol(name, program.target.isa), values)
            for program in programs
            for name, values in program.data.items()
        )
        *starts, self.size = starts_of(self._arrays)
        self._offsets = {symbol: starts[i] for symbol, i in positions.items()}

    def write_source(self, folder: Path, *, is_hollow: bool) -> str:
        """The name of a file for the assembler. A library linked from a hollow one needs `fill`."""
        if is_hollow:  # and retained, even if nothing reads it
            section, content = '"aR",%nobits', f".zero {self.size}"
        else:
            section, content = '"a",%progbits', '.incbin "weights.bin"'
            with (folder / "weights.bin").open("wb") as file:
                self._write(file)
        lines = [f".section .weights,{section}", f".balign {LINE}", ".Lstart:", content]
        lines += [f".globl {s}\n.set {s}, .Lstart + {at}" for s, at in self._offsets.items()]
        lines = lines * bool(self._offsets) + ['.section .note.GNU-stack,"",%progbits\n']
        (folder / "weights.s").write_text("\n".join(lines))
        return "weights.s"

    def fill(self, library: Path) -> None:
        """The section must have been linked into a segment of its own."""
        with library.open("r+b") as file:
            end = file.seek(0, os.SEEK_END)
            file.seek(0)
            start = self._place_after(end, headers := bytearray(file.read()))
            file.seek(0)
            file.write(headers.ljust(start, b"\0"))
            self._write(file)

    def _place_after(self, end: int, elf: bytearray) -> int:
        """Points the headers at an offset in the file, and returns it."""
        # Linux maps a file by huge pages only where offset and address agree within one.
        page = _HUGE_PAGE if self.size > 2 * _HUGE_PAGE else _LARGEST_PAGE
        segments, sections, segment_count, section_count = _TABLES.unpack_from(elf)
        for section in range(sections, sections + section_count * _SECTION_BYTES, _SECTION_BYTES):
            name, kind, flags, address, _, size = _SECTION.unpack_from(elf, section)
            for at in range(segments, segments + segment_count * _SEGMENT_BYTES, _SEGMENT_BYTES):
                role, access, _, place, _, _ = _SEGMENT.unpack_from(elf, at)
                wanted = _EMPTY, self.size, _LOADED, _READ_ONLY, address
                if (kind, size, role, access, place) == wanted:
                    start: int = end + (address - end) % page
                    _SECTION.pack_into(elf, section, name, _FILLED, flags, address, start, size)
                    _SEGMENT.pack_into(elf, at, role, access, start, place, place, size)
                    return start
        raise TilestepError("linking failed: the weights did not get a segment of their own")

    def _write(self, file: BinaryIO) -> None:
        for array in self._arrays:
            file.writelines([array.view(np.uint8).data, bytes(-array.nbytes % LINE)])
