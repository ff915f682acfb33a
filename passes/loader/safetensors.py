"""Writes the safetensors files that hold external weights. The run-time in C reads them."""

import json
import struct
from collections.abc import Iterator, Mapping

import numpy as np

from tilestep.schedules.elements import Array

SUFFIX, STRUCTURE = ".safetensors", "tilestep.structure"
_OWN_START = f'{{"__metadata__":{{"{STRUCTURE}"'.encode()
_TYPES = {"bool": "BOOL", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_TYPES |= {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}"
    for kind in ("float", "int", "uint", "complex")
    for bits in (8, 16, 32, 64, 128)
}


def type_of(array: Array) -> str:
    """A type that the format lacks, such as one of four bits, is kept as a byte an element."""
    return _TYPES.get(array.dtype.name, "U8")


def bytes_of(array: Array) -> Array:
    own = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return np.ascontiguousarray(array, own).reshape(-1).view(np.uint8)


def encoded(tensors: Mapping[str, Array], structure: str | None = None) -> Iterator[bytes]:
    """Piece by piece. The widest types come first, so that every tensor is aligned."""
    header: dict[str, object] = {"__metadata__": {STRUCTURE: structure} if structure else {}}
    names, start = sorted(tensors, key=lambda name: -tensors[name].itemsize), 0
    for name in names:
        array = tensors[name]
        place = [start, start := start + array.nbytes]
        header[name] = {"dtype": type_of(array), "shape": array.shape, "data_offsets": place}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for name in names:
        yield bytes_of(tensors[name]).data  # type: ignore[misc]


def is_own(start: bytes) -> bool:
    """Whether a file that starts so was written by tilestep."""
    return start[8:].startswith(_OWN_START)
