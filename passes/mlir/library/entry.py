"""The entries of a library's functions, as LLVM IR around MLIR's own calling convention.

Each is `int entry(int64_t *words, int64_t threads, ModelState *model)`, the last of which is in
`c/runtime.h`. The C interface and Python both call these.

- `tilestep_run_N` takes each input's address, dynamic sizes and dynamic strides, and then one
  address for each result. That of a result of dynamic shape leads to a record: its memory, the
  bytes there, and room for its sizes. With no memory and -1 bytes, the call allocates.
- `tilestep_shapes_N` takes each input's dynamic sizes, and then the address of room for the sizes
  of each result of dynamic shape.
"""

from collections.abc import Collection, Sequence

from mlir import ir

from tilestep.passes.loader.signature import SHAPE_NEEDS_DATA, Function, Parameter
from tilestep.passes.mlir.library.failures import BAD_SIZE, c_string
from tilestep.passes.mlir.reader.access import DYNAMIC, has_plain_layout
from tilestep.schedules.elements import ELEMENTS, size_of
from tilestep.schedules.errors import InputError

_SCALARS = {"f64": "double", "f32": "float", "f16": "half", "bf16": "bfloat", "index": "i64"}
_DECLARATIONS = """
declare i32 @tilestep_as_call(ptr, ptr, i64, ptr, ptr, i64)
declare void @tilestep_fail(i32, ptr)
declare i64 @tilestep_times(i64, i64, ptr)
declare i64 @tilestep_span(i64, i64, ptr)
declare void @tilestep_deliver(i64, ptr, i64)
"""


def parameter_of(kind: ir.Type, name: str, function: str) -> Parameter:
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


def entry_names(count: int) -> list[str]:
    """Of so many functions. An entry's number is its place in this list."""
    return [f"tilestep_{kind}_{number}" for number in range(count) for kind in ("run", "shapes")]


def body_name(number: int) -> str:
    return f"tilestep_body_{number}"


def sizes_name(number: int) -> str:
    return f"tilestep_sizes_{number}"


def runtime_ir(functions: Sequence[Function], defined: Collection[str]) -> str:
    """`defined` names the functions of result sizes that the module has."""
    entries = (
        _run(number, function) + _shapes(number, function, sizes_name(number) in defined)
        for number, function in enumerate(functions)
    )
    return _DECLARATIONS + "".join(entries)


class _Entry:
    """Writes a function that reads its words in order, and the entry that runs it as a call."""

    def __init__(self, name: str) -> None:
        self.lines: list[str] = []
        self._name = name
        self._declarations = ""
        self._taken = 0
        self._records: list[int] = []  # their places among the words

    def emit(self, instruction: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return f"%v{len(self.lines) - 1}"

    def message(self, text: str) -> str:
        data, name = c_string(text), f"@{self._name}.message{len(self.lines)}"
        spelled = "".join(f"\\{byte:02X}" for byte in data)
        self._declarations += f'{name} = private constant [{len(data)} x i8] c"{spelled}"\n'
        return f"ptr {name}"

    def take(self, kind: str) -> str:
        self._taken += 1
        return self.emit(f"load {kind}, ptr {self.word_at('%words', self._taken - 1)}")

    def take_record(self) -> str:
        self._records.append(self._taken)
        return self.take("ptr")

    def take_sizes(self, parameter: Parameter) -> list[str]:
        sizes = [self.take("i64") if size is None else str(size) for size in parameter.shape]
        if not parameter.is_static:
            self.checked_bytes(parameter, sizes, "tilestep_span")
        return sizes

    def word_at(self, start: str, place: int) -> str:
        return self.emit(f"getelementptr i64, ptr {start}, i64 {place}")

    def checked_bytes(self, parameter: Parameter, sizes: list[str], multiply: str) -> str:
        product = str(size_of(parameter.type))
        failure = self.message(f"{parameter.name}: {BAD_SIZE}")
        for size in sizes:
            product = self.emit(f"call i64 @{multiply}(i64 {product}, i64 {size}, {failure})")
        return product

    def store_shape(self, result: Parameter, sizes: list[str], place: str) -> str:
        """Returns the result's bytes."""
        for axis, size in enumerate(sizes):
            self.lines.append(f"store i64 {size}, ptr {self.word_at(place, axis)}")
        return self.checked_bytes(result, sizes, "tilestep_times")

    def descriptor(
        self, parameter: Parameter, pointer: str, sizes: list[str], strides: list[str]
    ) -> list[str]:
        """A memref's arguments. With no strides, it is row-major."""
        if not strides:
            running = "1"
            for size in reversed(sizes):
                strides = [running, *strides]
                running = self.emit(f"mul i64 {running}, {size}")
        base = self.emit(
            f"getelementptr {_element(parameter)}, ptr {pointer}, i64 {-parameter.offset}"
        )
        numbers = (parameter.offset, *sizes, *strides)
        return [f"ptr {base}", f"ptr {base}", *(f"i64 {n}" for n in numbers)]

    def call(self, name: str, arguments: list[str], results: list[str]) -> list[str]:
        """MLIR returns several results as one structure."""
        kinds = ", ".join(results)
        kind = "void" if not results else kinds if len(results) == 1 else f"{{{kinds}}}"
        types = ", ".join(argument.split()[0] for argument in arguments)
        self._declarations += f"declare {kind} @{name}({types})\n"
        call = f"call {kind} @{name}({', '.join(arguments)})"
        if not results:
            self.lines.append(call)
            return []
        value = self.emit(call)
        if len(results) == 1:
            return [value]
        return [self.emit(f"extractvalue {kind} {value}, {i}") for i in range(len(results))]

    def text(self) -> str:
        name, body, count = self._name, "\n  ".join(self.lines), len(self._records)
        gather = "".join(
            f"  %from{i} = getelementptr i64, ptr %words, i64 {place}\n"
            f"  %record{i} = load ptr, ptr %from{i}\n"
            f"  %to{i} = getelementptr ptr, ptr %records, i64 {i}\n"
            f"  store ptr %record{i}, ptr %to{i}\n"
            for i, place in enumerate(self._records)
        )
        return f"""
{self._declarations}
define internal void @{name}.inside(ptr %words) {{
  {body}
  ret void
}}
define i32 @{name}(ptr %words, i64 %threads, ptr %generator) {{
  %records = alloca [{count} x ptr]
{gather}  %status = call i32 @tilestep_as_call(
    ptr @{name}.inside, ptr %words, i64 %threads, ptr %generator, ptr %records, i64 {count})
  ret i32 %status
}}
"""


def _element(parameter: Parameter) -> str:
    return _SCALARS.get(parameter.type, parameter.type)


def _returned_type(result: Parameter) -> str:
    sizes = f"[{len(result.shape)} x i64]"
    return _element(result) if result.kind == "scalar" else f"{{ptr, ptr, i64, {sizes}, {sizes}}}"


def _run(number: int, function: Function) -> str:
    entry = _Entry(f"tilestep_run_{number}")

    def passed_in(parameter: Parameter) -> list[str]:
        pointer, element = entry.take("ptr"), _element(parameter)
        if parameter.kind == "scalar":
            return [f"{element} {entry.emit(f'load {element}, ptr {pointer}')}"]
        sizes = entry.take_sizes(parameter)
        strides = [entry.take("i64") if s is None else str(s) for s in parameter.strides or ()]
        return entry.descriptor(parameter, pointer, sizes, strides)

    arguments = [word for parameter in function.inputs for word in passed_in(parameter)]
    returned: list[tuple[Parameter, str]] = []
    for result in function.results:
        if result.kind == "scalar":
            returned.append((result, entry.take("ptr")))
        elif result.is_static:
            arguments += passed_in(result)
        else:
            returned.append((result, entry.take_record()))

    kinds = [_returned_type(result) for result, _ in returned]
    values = entry.call(body_name(number), arguments, kinds)
    deliveries: list[str] = []  # after all sizes are told, since one may not fit
    for (result, place), kind, value in zip(returned, kinds, values, strict=True):
        if result.kind == "scalar":
            entry.lines.append(f"store {kind} {value}, ptr {place}")
            continue
        data = entry.emit(f"extractvalue {kind} {value}, 1")
        axes = range(len(result.shape))
        sizes = [entry.emit(f"extractvalue {kind} {value}, 3, {axis}") for axis in axes]
        size = entry.store_shape(result, sizes, entry.word_at(place, 2))
        deliveries.append(
            f"call void @tilestep_deliver(i64 {len(deliveries)}, ptr {data}, i64 {size})"
        )
    entry.lines += deliveries
    return entry.text()


def _shapes(number: int, function: Function, is_known: bool) -> str:
    entry, arguments = _Entry(f"tilestep_shapes_{number}"), []
    for parameter in function.inputs:
        if parameter.kind == "scalar":
            arguments.append(f"{_element(parameter)} zeroinitializer")
        else:
            arguments += entry.descriptor(parameter, "null", entry.take_sizes(parameter), [])
    results = function.dynamic_results
    if is_known:
        count = sum(len(result.shape) for result in results)
        sizes = iter(entry.call(sizes_name(number), arguments, ["i64"] * count))
        for result in results:
            entry.store_shape(result, [next(sizes) for _ in result.shape], entry.take("ptr"))
    elif results:
        failure = entry.message("the shapes of its results are known only by a run")
        entry.lines.append(f"call void @tilestep_fail(i32 {SHAPE_NEEDS_DATA}, {failure})")
    return entry.text()
