"""OpenCL C, by a walk of the IR. Many drivers take no SPIR-V."""

from collections.abc import Iterator
from math import isfinite

from mlir import ir

from tilestep.passes.gpu.exits.common import attribute_shared_memory
from tilestep.passes.gpu.kernels.calls import function_in
from tilestep.passes.gpu.program import KERNEL_NAME
from tilestep.schedules.gpu.target import Gpu

_TYPES = {"f32": "float", "i32": "int", "index": "int", "i1": "bool"}
_TYPES |= {f"vector<{n}xf32>": f"float{n}" for n in (2, 4)}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_EXPRESSIONS = {
    **{
        f"arith.{name}{kind}": f"{{}} {sign} {{}}" for name, sign in _SIGNS.items() for kind in "fi"
    },
    **{f"math.{name}": name + "({})" for name in ("sqrt", "exp", "log", "floor", "ceil")},
    **{f"arith.{name}si": name + "({}, {})" for name in ("min", "max")},
    **{f"arith.{name}": "{}" for name in ("index_cast", "extui", "fptosi")},
    **{"math.fma": "{} * {} + {}", "math.absf": "fabs({})", "math.roundeven": "rint({})"},
    **{"arith.divui": "(uint){} / {}", "arith.remui": "(uint){} % {}", "arith.negf": "-{}"},
    **{"arith.sitofp": "{}", "arith.uitofp": "(uint){}", "arith.trunci": "{} & 1"},
    **{"arith.select": "{} ? {} : {}", "arith.extsi": "-{}", "memref.load": "{}[{}]"},
}
_ORDERED = ["{0} == {1}", "{0} > {1}", "{0} >= {1}", "{0} < {1}", "{0} <= {1}"]
_ORDERED += ["islessgreater({0}, {1})", "isordered({0}, {1})"]
_RELATIONS = "==", "!=", "<", "<=", ">", ">="
# By MLIR's numbers. Each unordered test is the opposite of an ordered one.
_PREDICATES = {
    "arith.cmpf": ["0", *_ORDERED, *(f"!({_ORDERED[i]})" for i in (5, 4, 3, 2, 1, 0, 6)), "1"],
    "arith.cmpi": [f"{{}} {r} {{}}" for r in _RELATIONS]
    + [f"(uint){{}} {r} (uint){{}}" for r in _RELATIONS[2:]],
}

declare = attribute_shared_memory


def translate(module: ir.Module, gpu: Gpu) -> bytes:
    return "\n".join(_Printer().kernel(function_in(module))).encode()


class _Printer:
    def __init__(self) -> None:
        self._names: dict[ir.Value, str] = {}

    def kernel(self, function: ir.Operation) -> Iterator[str]:
        block, marks = function.regions[0].blocks[0], function.attributes["arg_attrs"]
        arguments = [(_TYPES[str(x.type.element_type)], self._name(x), x) for x in block.arguments]
        parameters = (
            f"__global {kind} *{'restrict ' * bool(len(mark))}{name}"
            for (kind, name, _), mark in zip(arguments, marks, strict=False)
        )
        sizes = tuple(function.attributes["known_block_size"])
        yield f"__kernel __attribute__((reqd_work_group_size{sizes}))"
        yield f"void {KERNEL_NAME}({', '.join(parameters)}) {{"
        for kind, name, value in arguments[len(marks) :]:
            yield f"  __local {kind} {name}[{value.type.shape[0]}];"
        yield from self._block(block)
        yield "}"

    def _block(self, block: ir.Block) -> Iterator[str]:
        *body, _ = block.operations
        return (f"  {line}" for op in body for line in self._statement(op.operation))

    def _statement(self, op: ir.Operation) -> Iterator[str]:
        operands = list(map(self._name, op.operands))
        if op.name == "scf.for":
            body, (start, stop, step, *initial) = op.regions[0].blocks[0], operands
            counter, *carried = map(self._name, body.arguments)
            self._names |= zip(op.results, carried, strict=True)
            yield from map(self._definition, op.results, initial)
            yield f"for (int {counter} = {start}; {counter} < {stop}; {counter} += {step}) {{"
            yield from self._block(body)
            yielded = body.operations[len(body.operations) - 1].operands
            yield from (f"  {a} = {self._name(b)};" for a, b in zip(carried, yielded, strict=True))
            yield "}"
        elif op.name == "scf.if":
            yield from (f"if ({operands[0]}) {{", *self._block(op.regions[0].blocks[0]), "}")
        elif op.name == "memref.store":
            yield "{1}[{2}] = {0};".format(*operands)
        elif op.name == "gpu.barrier":
            yield "barrier(CLK_LOCAL_MEM_FENCE);"
        elif op.name == "arith.constant":
            self._names[op.result] = _literal(op.attributes["value"].value)
        elif op.name == "vector.extract":
            self._names[op.result] = f"{operands[0]}.s{op.attributes['static_position'][0]}"
        else:
            yield self._definition(op.result, _expression(op, operands))

    def _definition(self, value: ir.Value, expression: str) -> str:
        return f"{_TYPES[str(value.type)]} {self._name(value)} = {expression};"

    def _name(self, value: ir.Value) -> str:
        return self._names.setdefault(ir.Value(value), f"v{len(self._names)}")


def _expression(op: ir.Operation, operands: list[str]) -> str:
    if op.name in ("gpu.thread_id", "gpu.block_id"):
        kind, dimension = "local" if "thread" in op.name else "group", op.attributes["dimension"]
        return f"get_{kind}_id({'xyz'.index(str(dimension)[-2])})"
    if op.name == "vector.from_elements":
        return f"(float{len(operands)})({', '.join(operands)})"
    if op.name in _PREDICATES:
        form: str = _PREDICATES[op.name][op.attributes["predicate"].value]
        return form.format(*operands)
    is_of_flag = op.name == "arith.sitofp" and str(op.operands[0].type) == "i1"
    return ("-{}" if is_of_flag else _EXPRESSIONS[op.name]).format(*operands)


def _literal(value: float) -> str:
    if not isinstance(value, float):
        return f"({int(value)})" if value < 0 else str(int(value))
    special = "NAN" if value != value else "-" * (value < 0) + "INFINITY"
    return f"({value.hex()}f)" if isfinite(value) else f"({special})"
