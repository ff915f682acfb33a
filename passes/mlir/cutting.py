"""Cuts a function on tensors into parts that are modules themselves."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod

from mlir import ir
from mlir.dialects import func

from tilestep.passes.mlir.reader.access import element_of
from tilestep.passes.mlir.reader.dimensions import shape_of
from tilestep.passes.mlir.reader.shapes import public_functions
from tilestep.passes.mlir.reader.structured import location_of
from tilestep.passes.mlir.source import Source
from tilestep.schedules.elements import size_of
from tilestep.schedules.errors import InputError
from tilestep.schedules.flow import Flow, FlowOp


class MlirCutter:
    """Its values are named `arg0` for an argument, and `v3_0` for the first result of op 3."""

    suffix = ".mlir"

    def __init__(self, source: Source) -> None:
        self._original, self.source = source, replace(source, module=source.copy())
        function, (*ops, end), names = _read(self.source.module, source.name)
        live = {names[argument] for argument in function.arguments}
        outputs, found = [names[value] for value in end.operands], []
        weights: dict[str, dict[str, int]] = {}
        sizes = {
            name: size for value, name in names.items() if (size := _bytes_of(value)) is not None
        }
        if not live <= sizes.keys():
            raise InputError(
                f"{source.name}: a module is divided only if its arguments are static tensors"
            )
        for number, op in enumerate(ops):
            read, made = _names_read(op, names), [names[result] for result in op.results]
            needs = {key: size for name in read for key, size in weights.get(name, {}).items()}
            if live.isdisjoint(read) and made and {*made}.isdisjoint(outputs):
                own = {name: sizes.get(name, 0) for name in made if op.name == "arith.constant"}
                weights |= dict.fromkeys(made, needs | own)
                continue
            label = f"{op.name} at {location_of(op, source.name)}"
            found.append(
                FlowOp(label, f"#{number}", (*(x for x in read if x in live),), (*made,), needs)
            )
            live.update(made)
            for inner in within(op):
                inner.location = ir.Location.name(f"#{number}", context=op.context)
        self.flow = Flow(
            found, [names[argument] for argument in function.arguments], outputs, sizes
        )

    def part(
        self, locations: Collection[str], inputs: Sequence[str], outputs: Sequence[str]
    ) -> bytes:
        module = self._original.copy()
        with module.context, ir.Location.unknown():
            function, (*ops, end), names = _read(module, self.source.name)
            block, values = function.entry_block, {name: value for value, name in names.items()}
            before = len(block.arguments)
            for name in inputs:
                argument = block.add_argument(values[name].type, function.location)
                values[name].replace_all_uses_with(argument)
                values[name] = argument
            func.ReturnOp([values[name] for name in outputs], ip=ir.InsertionPoint(end))
            end.erase()
            for number, op in reversed(list(enumerate(ops))):
                if f"#{number}" not in locations and not any(list(x.uses) for x in op.results):
                    op.erase()
            for _ in range(before):
                block.erase_argument(0)
            kinds = ([values[name].type for name in each] for each in (inputs, outputs))
            function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*kinds))
            for name in {"arg_attrs", "res_attrs"} & {*function.attributes}:
                del function.attributes[name]
            module.verify()
        return str(module).encode()


def _read(
    module: ir.Operation, name: str
) -> tuple[func.FuncOp, list[ir.Operation], dict[ir.Value, str]]:
    functions = public_functions(module)
    if len(functions) != 1 or len(functions[0].body.blocks) != 1:
        raise InputError(f"{name}: only one public function of one block can be divided")
    ops = [op.operation for op in functions[0].entry_block.operations]
    names = {argument: f"arg{i}" for i, argument in enumerate(functions[0].arguments)}
    names |= {x: f"v{i}_{j}" for i, op in enumerate(ops) for j, x in enumerate(op.results)}
    return functions[0], ops, names


def within(op: ir.Operation) -> list[ir.Operation]:
    """It and all ops inside it, even those of scalar bodies."""
    inner = (each.operation for region in op.regions for block in region for each in block)
    return [op, *(x for each in inner for x in within(each))]


def _names_read(op: ir.Operation, names: dict[ir.Value, str]) -> list[str]:
    return list(dict.fromkeys(names[x] for each in within(op) for x in each.operands if x in names))


def _bytes_of(value: ir.Value) -> int | None:
    is_static = isinstance(value.type, ir.RankedTensorType) and value.type.has_static_shape
    return prod(shape_of(value)) * size_of(element_of(value)) if is_static else None
