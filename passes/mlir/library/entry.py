"""The C calling convention of a library's functions, as LLVM IR around MLIR's own."""

from importlib.resources import files
from string import Template
from typing import Any

from mlir import ir

from tilestep.passes.loader.signature import OUT_OF_MEMORY, Function, Parameter
from tilestep.passes.mlir.graph.access import DYNAMIC, has_plain_layout
from tilestep.schedules.conv.problem import round_up
from tilestep.schedules.elements import ELEMENTS
from tilestep.schedules.errors import InputError

_SCALARS = {"f64": "double", "f32": "float", "f16": "half", "bf16": "bfloat", "index": "i64"}
_HUGE_PAGE = 2 << 20


def parameter_of(kind: Any, name: str, function: str) -> Parameter:
    is_shaped = isinstance(kind, ir.RankedTensorType | ir.MemRefType)
    element = str(kind.element_type if is_shaped else kind)
    if element not in ELEMENTS:
        raise InputError(f"@{function}: a library cannot pass {kind}; write .mlir instead")
    if not is_shaped:
        return Parameter(name, "scalar", element, ())
    shape = tuple(None if size == DYNAMIC else size for size in kind.shape)
    if isinstance(kind, ir.RankedTensorType):
        return Parameter(name, "tensor", element, shape)
    if has_plain_layout(kind):
        return Parameter(name, "memref", element, shape)
    try:
        steps, offset = kind.get_strides_and_offset()
    except RuntimeError:
        raise InputError(
            f"@{function}: the layout of {kind} is not one of strides; write .mlir instead"
        ) from None
    strides = tuple(None if stride == DYNAMIC else stride for stride in steps)
    return Parameter(name, "memref", element, shape, strides, max(0, offset))


def runtime_ir(functions: list[Function], arena_bytes: int, threads: int) -> str:
    alignment = _HUGE_PAGE if arena_bytes > _HUGE_PAGE // 8 else 4096
    parts = "".join((files(__package__) / name).read_text() for name in ("arena.ll", "calls.ll"))
    size = round_up(max(arena_bytes, 1), alignment)
    text = Template(parts).substitute(alignment=alignment, size=size, out_of_memory=OUT_OF_MEMORY)
    text += f"define i64 @tilestep_threads() {{\n  ret i64 {threads}\n}}\n"
    return text + "".join(_entry(number, function) for number, function in enumerate(functions))


def _packed_entry(number: int, parameters: list[str]) -> str:
    loads = "".join(
        f"  %at{i} = getelementptr i64, ptr %words, i64 {i}\n  {name} = load {kind}, ptr %at{i}\n"
        for i, (kind, name) in enumerate(map(str.split, parameters))
    )
    return f"""
define i32 @tilestep_packed_{number}(ptr %words) {{
{loads}  %status = call i32 @tilestep_entry_{number}({", ".join(parameters)})
  ret i32 %status
}}
"""


def _entry(number: int, function: Function) -> str:
    parameters: list[str] = []
    lines: list[str] = []
    arguments: list[str] = []

    def take(kind: str) -> str:
        parameters.append(f"{kind} %p{len(parameters)}")
        return f"%p{len(parameters) - 1}"

    def emit(instruction: str) -> str:
        lines.append(f"%v{len(lines)} = {instruction}")
        return f"%v{len(lines) - 1}"

    def pass_in(parameter: Parameter) -> None:
        pointer, element = take("ptr"), _SCALARS.get(parameter.type, parameter.type)
        if parameter.kind == "scalar":
            arguments.append(f"{element} {emit(f'load {element}, ptr {pointer}')}")
            return
        sizes = [take("i64") if size is None else str(size) for size in parameter.shape]
        strides: list[str] = []
        running = "1"
        for size in reversed(sizes):
            strides.insert(0, running)
            running = emit(f"mul i64 {running}, {size}")
        if parameter.strides is not None:
            strides = [take("i64") if s is None else str(s) for s in parameter.strides]
        base = emit(f"getelementptr {element}, ptr {pointer}, i64 {-parameter.offset}")
        numbers = (parameter.offset, *sizes, *strides)
        arguments.extend([f"ptr {base}", f"ptr {base}", *(f"i64 {n}" for n in numbers)])

    for parameter in function.inputs:
        pass_in(parameter)
    returned: list[tuple[str, str, str | None, int]] = []
    for result in function.results:
        rank = len(result.shape)
        if result.kind == "scalar":
            returned.append((_SCALARS.get(result.type, result.type), take("ptr"), None, 0))
        elif result.is_static:
            pass_in(result)
        else:
            descriptor = f"{{ptr, ptr, i64, [{rank} x i64], [{rank} x i64]}}"
            returned.append((descriptor, take("ptr"), take("ptr"), rank))

    kinds = ", ".join(kind for kind, *_ in returned)
    kind = "void" if not returned else kinds if len(returned) == 1 else f"{{{kinds}}}"
    call = f"call {kind} @tilestep_body_{number}({', '.join(arguments)})"
    value = emit(call) if returned else ""
    lines += [] if returned else [call]
    for position, (own, pointer, shape, rank) in enumerate(returned):
        item = value if len(returned) == 1 else emit(f"extractvalue {kind} {value}, {position}")
        if shape is None:
            lines.append(f"store {own} {item}, ptr {pointer}")
        else:
            data, sizes = (emit(f"extractvalue {own} {item}, {field}") for field in (1, 3))
            lines += [
                f"store ptr {data}, ptr {pointer}",
                f"store [{rank} x i64] {sizes}, ptr {shape}",
            ]
    body = "\n  ".join(lines)
    return (
        _packed_entry(number, parameters) * function.is_wide
        + f"""
declare {kind} @tilestep_body_{number}({", ".join(argument.split()[0] for argument in arguments)})
define i32 @tilestep_entry_{number}({", ".join(parameters)}) {{
start:
  %call = alloca %Call, align 16
  %jump = call ptr @enter(ptr %call)
  %status = call i32 @_setjmp(ptr %jump) returns_twice
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %done, label %run
run:
  {body}
  br label %done
done:
  %outcome = phi i32 [%status, %start], [0, %run]
  call void @leave()
  ret i32 %outcome
}}
"""
    )
