"""Gives a function with dynamic sizes a static copy where a caller knows the sizes."""

import re

from mlir import ir
from mlir.dialects import func

from tilestep.passes.mlir.reader.access import is_structured, operations_in, producer
from tilestep.passes.mlir.reader.constants import enclosing_module
from tilestep.passes.mlir.reader.shapes import cast_to, refine, static_copy
from tilestep.passes.mlir.reader.structured import enclosing_function

_MOST_COPIES = 1000  # a function that calls itself on ever other sizes would never end


def use_callers_sizes(module: ir.Operation) -> None:
    copies: dict[tuple[object, ...], func.FuncOp] = {}
    replaced: dict[func.FuncOp, None] = {}
    while len(copies) < _MOST_COPIES:
        calls = (op for op in operations_in(module) if op.name == "func.call")
        call = next((op for op in calls if _knows_more(op)), None)
        if call is None:
            break
        callee, operands = _callee(call), [_before_cast(value) for value in call.operands]
        key = (callee.operation, *(value.type for value in operands))
        with call.location:
            if key not in copies:
                copies[key] = static_copy(
                    ir.SymbolTable(enclosing_module(call)), callee, list(key[1:])
                )
                _return_static_types(copies[key])
            _redirect(call, copies[key], operands)
        replaced[callee] = None
    unused = [callee for callee in replaced if "sym_visibility" in callee.attributes]
    while callee := next((each for each in unused if not _is_mentioned(each, module)), None):
        unused.remove(callee)
        callee.erase()


def _is_mentioned(function: func.FuncOp, module: ir.Operation) -> bool:
    """The bindings cannot list a symbol's uses."""
    text = module.get_asm(large_elements_limit=0, large_resource_limit=0, assume_verified=True)
    name = str(ir.FlatSymbolRefAttr.get(function.name.value))
    return len(re.findall(rf"{re.escape(name)}(?![\w.$-])", text)) > 1


def _callee(call: ir.Operation) -> func.FuncOp:
    return ir.SymbolTable(enclosing_module(call))[call.attributes["callee"].value]


def _knows_more(call: ir.Operation) -> bool:
    if all(_before_cast(value) == value for value in call.operands):
        return False
    return any(is_structured(op) or op.name == "func.call" for op in operations_in(_callee(call)))


def _before_cast(value: ir.Value) -> ir.Value:
    """The value that this one is a cast of, if that has more static sizes."""
    op = producer(value)
    if op is None or op.name not in ("tensor.cast", "memref.cast"):
        return value
    source = _before_cast(op.operands[0])
    if not (source.type.has_rank and value.type.has_rank):
        return value
    before, after = ({i for i, n in enumerate(v.type.shape) if n < 0} for v in (source, value))
    return source if before < after else value


def _return_static_types(function: func.FuncOp) -> None:
    if len(function.body.blocks) == 1:
        end = function.entry_block.operations[len(function.entry_block.operations) - 1]
        for position, value in enumerate(list(end.operands)):
            end.operands[position] = _before_cast(value)
        kind = ir.FunctionType.get(function.type.inputs, [value.type for value in end.operands])
        function.attributes["function_type"] = ir.TypeAttr.get(kind)


def _redirect(call: ir.Operation, copy: func.FuncOp, operands: list[ir.Value]) -> None:
    caller = enclosing_function(call)
    learns = list(copy.type.results) != [each.type for each in call.results]
    with ir.InsertionPoint(call):
        results = func.CallOp(copy, operands).results
        for old, new in zip(call.results, results, strict=True):
            old.replace_all_uses_with(new if new.type == old.type else cast_to(old.type, new))
    call.erase()
    if learns and caller.name == "func.func":
        refine(caller)
