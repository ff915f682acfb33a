"""Links the programs of a model's regions into one library of custom operators."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from string import Template

import numpy as np
from onnx import helper

from tilestep.passes.loader import signature
from tilestep.passes.loader.signature import Parameter
from tilestep.passes.mlir.library.entry import entry_names
from tilestep.passes.mlir.library.failures import c_string
from tilestep.passes.mlir.library.link import Host, c_compiler, link
from tilestep.passes.mlir.library.program import Program
from tilestep.passes.mlir.library.zig import ZIG, run_tool
from tilestep.schedules.elements import Array

_OBJCOPY = str(files("llvm") / "bin" / "llvm-objcopy")
_ENTRY = "RegisterCustomOps"


def operator_name(number: int) -> str:
    return f"Region{number}"


def link_operators(
    regions: Sequence[Sequence[Program]], architecture: str, stem: str, folder: Path
) -> tuple[Path, str]:
    """The library and its operators' domain. A region has a program for each target.

    The domain holds a hash of the code and the weights, so a model opens with no other library.
    """
    if not regions:
        (folder / "empty.c").write_text(f"void *{_ENTRY}(void *a, void *b) {{ return 0; }}\n")
        run_tool([*c_compiler(architecture), "-shared", "empty.c", "-o", "library.so"], folder)
        return folder / "library.so", ""
    programs = [_merged(each, folder) for each in zip(*regions, strict=True)]
    digest = hashlib.sha256(os.fsencode(stem))  # equal builds may then be registered together
    for program in programs:
        digest.update(repr((program.functions, list(program.data))).encode())
        digest.update(b"".join(program.objects))
        for values in program.data.values():
            digest.update(values.view(np.uint8).data)
    domain = f"tilestep.build_{digest.hexdigest()[:20]}"
    host = Host(_source(programs[-1], domain), (_ENTRY,))
    return link(programs[0], stem, folder, programs[1:], host=host)[0], domain


def _merged(programs: Sequence[Program], folder: Path) -> Program:
    """One function for each. They then share a run-time, and so their working memory."""
    objects, data = [], dict[str, Array]()
    for number, program in enumerate(programs):
        parts = [f"{i}.o" for i in range(len(program.objects))]
        for name, code in zip(parts, program.objects, strict=True):
            (folder / name).write_bytes(code)
        entries = dict(zip(entry_names(1), entry_names(number + 1)[-2:], strict=True))
        # The first keeps its names, by which the library finds a recipe for external weights.
        constants = {name: name + f"_of_{number}" * (number > 0) for name in program.data}
        (folder / "kept").write_text("\n".join([*entries, *entries.values()]))
        (folder / "renamed").write_text(
            "".join(f"{old} {new}\n" for old, new in (entries | constants).items())
        )
        run_tool([ZIG, "ld.lld", "-r", *parts, "-o", "region.o"], folder)
        hiding = "--keep-global-symbols=kept", "--redefine-syms=renamed"
        run_tool([_OBJCOPY, *hiding, "region.o"], folder)
        objects.append((folder / "region.o").read_bytes())
        data |= {constants[name]: values for name, values in program.data.items()}
    functions = [replace(p.functions[0], name=operator_name(i)) for i, p in enumerate(programs)]
    first = programs[0]
    features = tuple(dict.fromkeys(name for p in programs for name in p.target.isa.features))
    target = replace(first.target, isa=replace(first.target.isa, features=features))
    return replace(first, functions=functions, objects=objects, data=data, target=target, ops=())


def _source(program: Program, domain: str) -> str:
    values, regions, ranks = "", "", [1]
    for each in program.functions:
        both = *each.inputs, *each.results
        ranks += [len(parameter.shape) for parameter in both]
        values += f"static const Value of_{each.name}[] = {{{', '.join(map(_value, both))}}};\n"
        counts = f"{len(each.inputs)}, {len(each.results)}"
        regions += f'{{OPERATOR, "{each.name}", {counts}, of_{each.name}}}, '
    return Template((files(__package__) / "operators.c").read_text()).substitute(
        vars(signature),
        abi=(files(__package__) / "abi.h").read_text(),
        count=len(program.functions),
        most_rank=max(ranks),
        values=values,
        regions=regions,
        domain=domain,
        is_external=int(program.external is not None),
        features=", ".join(program.target.isa.features),
    )


def _value(parameter: Parameter) -> str:
    dtype = parameter.dtype
    name = "".join(f"\\{byte:03o}" for byte in c_string(parameter.name))
    shape = ", ".join("DYNAMIC" if size is None else str(size) for size in parameter.shape)
    numbers = helper.np_dtype_to_tensor_dtype(dtype), dtype.itemsize, int(parameter.is_static)
    return f'{{"{name}", {", ".join(map(str, numbers))}, {len(parameter.shape)}, {{{shape or 0}}}}}'
