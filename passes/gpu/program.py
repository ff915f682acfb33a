"""A model for a GPU: its kernels, its launch plan and its weights. As `.tsgpu`, a stored format.

The file is a header (a mark, the format's version, and the CRC-32 of the rest), then MessagePack.
"""

import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from zlib import crc32

import msgspec

from tilestep.passes.loader.signature import Function, Op
from tilestep.schedules.errors import InputError
from tilestep.schedules.gpu.apis import parse_device
from tilestep.schedules.gpu.target import Gpu

SUFFIX, MARK, FORMAT_VERSION = ".tsgpu", b"\x89TSGPU\r\n", 1
KERNEL_NAME = "tilestep"
# Workgroups are numbered along a grid this wide, as no side of one may pass 65,535.
GRID_WIDTH = 1 << 15
_HEADER = struct.Struct("<8sII")


class Code(msgspec.Struct, frozen=True):
    binary: bytes  # PTX, OpenCL C or SPIR-V
    threads: int
    shared_bytes: int
    parameters: int


class GpuBuffer(msgspec.Struct, frozen=True):
    size: int  # in bytes
    data: bytes | None = None  # of a constant


class GridLaunch(msgspec.Struct, frozen=True):
    kernel: int
    workgroups: int
    buffers: tuple[int, ...]
    op: Op | None = None  # that it is a part of


class Crossing(msgspec.Struct, frozen=True):
    """A copy between a buffer and the memory of a parameter: the inputs, and then the results."""

    parameter: int
    buffer: int
    size: int


class FunctionLaunches(msgspec.Struct, frozen=True):
    """One function's launch plan."""

    uploads: list[Crossing]
    launches: list[GridLaunch]
    downloads: list[Crossing]


class GpuProgram(msgspec.Struct, frozen=True, omit_defaults=True):
    device: str  # the key of the one that it was built for
    functions: list[Function]
    bodies: list[FunctionLaunches]
    kernels: list[Code]
    buffers: list[GpuBuffer]
    number: int | None = None  # of the device to run on. It is not stored

    @property
    def target(self) -> Gpu:
        gpu = Gpu.from_key(self.device)
        assert gpu is not None
        return replace(gpu, number=self.number)

    def encode(self) -> Iterator[bytes]:
        body = msgspec.msgpack.encode(msgspec.structs.replace(self, number=None))
        yield _HEADER.pack(MARK, FORMAT_VERSION, crc32(body))
        yield body


def is_gpu_file(path: Path) -> bool:
    """By its name or its first bytes."""
    with path.open("rb") as file:
        return path.suffix.lower() == SUFFIX or file.read(len(MARK)) == MARK


def read_program(path: Path, device: str | None = None) -> GpuProgram:
    data = memoryview(path.read_bytes())
    if len(data) < _HEADER.size or data[: len(MARK)] != MARK:
        raise InputError(f"{path}: this is no GPU model that tilestep saved")
    _, version, checksum = _HEADER.unpack_from(data)
    if version > FORMAT_VERSION:
        raise InputError(f"{path}: it has format {version}, and needs a newer tilestep")
    if crc32(data[_HEADER.size :]) != checksum:
        raise InputError(f"{path}: it is truncated or damaged; copy or build it again")
    program = msgspec.msgpack.decode(data[_HEADER.size :], type=GpuProgram)
    api, number = parse_device(device or program.target.api)
    if api != program.target.api:
        raise InputError(f"{path}: it was built for {program.target.api}, and not for {api}")
    return msgspec.structs.replace(program, number=number)
