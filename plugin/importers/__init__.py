"""Reads every kind of input as an MLIR module."""

import os
import re
import sys
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from mlir import ir

from tilestep.passes.mlir.reader.shapes import specialise
from tilestep.passes.mlir.source import Source, decode, parse_mlir
from tilestep.plugin.importers.applicable import applicable
from tilestep.plugin.importers.descriptor import parse_descriptor
from tilestep.plugin.importers.layers import layers_as_source
from tilestep.plugin.importers.table import parse_table
from tilestep.plugin.options import Options
from tilestep.schedules.errors import InputError
from tilestep.schedules.limits import MOST_FILE_BYTES, MOST_TABLE_BYTES, in_words

if TYPE_CHECKING:
    from onnx import ModelProto

    from tilestep.passes.onnx.file import OnnxFile

SourceLike: TypeAlias = "str | os.PathLike[str] | ir.Module | ir.Operation | ir.OpView | ModelProto"
_DESCRIPTOR = re.compile(r"(g|mb|[io][cdhw])[0-9]+[^./]*(n.*)?", re.IGNORECASE)
_PIECE = 1 << 20
_LFS_POINTER = b"version https://git-lfs"


def read_input(given: SourceLike, options: Options) -> Source:
    """A path, `-`, a benchdnn descriptor, an `mlir.ir.Module` or an `onnx.ModelProto`."""
    source = _read(given, options)
    options = applicable(options, source)
    if options.shapes and not source.is_onnx:  # else its importer has used them
        source.module = source.copy()
        with source.module.context:
            specialise(source.module, options.shapes, source.input_names)
    return source


def is_onnx(given: SourceLike) -> bool:
    if isinstance(given, str | os.PathLike):
        return Path(given).suffix.lower() == ".onnx"
    return type(given).__name__ == "ModelProto"


def onnx_file(given: SourceLike) -> "OnnxFile":
    from tilestep.passes.onnx.file import OnnxFile

    if not isinstance(given, str | os.PathLike):
        return OnnxFile.read("model", given.SerializeToString, Path.cwd())
    path = Path(name := os.fspath(given))
    return OnnxFile.read(name, partial(read_file, path), path.parent.absolute())


def _read(given: SourceLike, options: Options) -> Source:
    if isinstance(given, ir.Module | ir.Operation | ir.OpView):
        if given.operation.name != "builtin.module":
            raise InputError(f"the input is a {given.operation.name}, not a module")
        return Source("module", given.operation.clone(False).operation)
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    if _DESCRIPTOR.fullmatch(name) and not os.path.exists(name):
        return layers_as_source([parse_descriptor(name)], name, options)
    if is_onnx(given):
        from tilestep.passes.onnx.module import import_onnx

        return import_onnx(onnx_file(given), options.shapes, external=options.weights == "external")
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            f"the input must be a path, an MLIR module or an ONNX model, not {type(given).__name__}"
        )
    path = Path(given)
    if name == "-":
        return parse_mlir(read_file(path), "<stdin>")
    is_table = path.suffix.lower() in (".csv", ".tsv")
    data = read_file(path, MOST_TABLE_BYTES if is_table else MOST_FILE_BYTES)
    if is_table:
        return layers_as_source(parse_table(decode(data, name), name), name, options)
    return parse_mlir(data, name)


def read_file(path: Path, limit: int = MOST_FILE_BYTES) -> bytes:
    """`-` is standard input."""
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            is_large = path.is_file() and path.stat().st_size > limit
            pieces = iter(partial(file.read, _PIECE), b"")
            data = b"" if is_large else b"".join(islice(pieces, limit // _PIECE + 1))
    except OSError as error:
        raise InputError(f"{path}: {(error.strerror or 'cannot be read').lower()}") from None
    if is_large or len(data) > limit:
        raise InputError(f"{path}: it is larger than the limit of {in_words(limit)}")
    if data.startswith(_LFS_POINTER):
        raise InputError(f"{path}: this is a Git LFS pointer, not the file; run `git lfs pull`")
    return data
