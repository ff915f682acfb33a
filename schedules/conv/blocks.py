"""Blocked layouts, such as NCHW16c, in which one axis has two strides.

Among the strides of an operand or a view, `{"c": 1, "c/16": 784}` says that the channels lie in
blocks of 16, and that the blocks are 784 elements apart. The axis holds whole blocks only, and
the blocks of one kernel's operands are of one size.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Block(NamedTuple):
    axis: str
    size: int
    stride: int

    @property
    def key(self) -> str:
        return f"{self.axis}/{self.size}"


def axis_of(key: str) -> str:
    """Of any key among strides."""
    return key.partition("/")[0]


def block_of(strides: Mapping[str, int]) -> Block | None:
    for key, stride in strides.items():
        if "/" in key:
            axis, size = key.split("/")
            return Block(axis, int(size), stride)
    return None


def without_block(strides: Mapping[str, int]) -> dict[str, int]:
    """The strides that hold inside one block."""
    return {key: stride for key, stride in strides.items() if "/" not in key}


def offset_of(strides: Mapping[str, int], position: Mapping[str, int]) -> int:
    """From the start of a block."""
    block, offset = block_of(strides), 0
    for axis, index in position.items():
        if block and axis == block.axis:
            offset, index = offset + index // block.size * block.stride, index % block.size
        offset += index * strides.get(axis, 0)
    return offset
