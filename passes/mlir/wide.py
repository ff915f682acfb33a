"""A copy of a source that computes in f64, and can shake its values as `check/rule.py` does."""

import re
from dataclasses import replace

import numpy as np
from mlir import ir
from mlir.dialects import arith, func

from tilestep.passes.check.rule import SHORT_BITS, Bits
from tilestep.passes.mlir import objects
from tilestep.passes.mlir.cutting import within
from tilestep.passes.mlir.reader.constants import Constants
from tilestep.passes.mlir.source import Source

SET_KEY = "tilestep_set_key"  # a function of the copy. With the key 0, nothing is shaken
_NARROW = re.compile(r"(?<![a-wyz])(?:b?f16|f32)\b")
_VALUES = "value", "initial_value"
# Of the 52 bits of an f64's fraction, those that a value of each type has not.
_MISSING_BITS = {"f64": 0, "f32": 29, "f16": 42, "bf16": 45}
_HELPERS = f"""
memref.global "private" @tilestep_key : memref<i64> = dense<0>
func.func @{SET_KEY}(%key: i64) {{
  %place = memref.get_global @tilestep_key : memref<i64>
  memref.store %key, %place[] : memref<i64>
  return
}}
func.func private @tilestep_shaken(%value: f64, %asked: i64) -> f64 {{
  %one = arith.constant 1 : i64
  %top = arith.constant 63 : i64
  %place = memref.get_global @tilestep_key : memref<i64>
  %key = memref.load %place[] : memref<i64>
  %bits = arith.minui %asked, %key : i64
  %word = arith.bitcast %value : f64 to i64
  %kept = arith.shrui %word, %bits : i64
  %odd = arith.ori %key, %one : i64
  %hash = arith.muli %kept, %odd : i64
  %side = arith.shrui %hash, %top : i64
  %either = arith.xori %side, %key : i64
  %is_up = arith.andi %either, %one : i64
  %step = arith.shli %is_up, %bits : i64
  %low = arith.subi %step, %is_up : i64
  %sum = arith.addi %word, %low : i64
  %short = arith.shrui %sum, %bits : i64
  %moved = arith.shli %short, %bits : i64
  %result = arith.bitcast %moved : i64 to f64
  return %result : f64
}}"""


def widened(source: Source, bits: Bits) -> Source:
    """Raises MLIRError if the module depends on the size of its floats, as a bitcast does."""
    module = source.copy()
    with module.context, ir.Location.unknown():
        objects.run_passes(module, "convert-elementwise-to-linalg,linalg-generalize-named-ops")
        constants = Constants(module, source.resources)
        for op in within(module):
            if op.name.startswith(("arith.", "math.")) and not _is_running_sum(op):
                _shake_operands(op, bits)
        for op in within(module):
            _widen(op, constants)
        helpers = ir.Module.parse(_HELPERS)
        for helper in list(helpers.body.operations):
            module.regions[0].blocks[0].append(helper)
        module.verify()
    return replace(source, module=module)


def _is_running_sum(op: ir.Operation | ir.OpView) -> bool:
    is_carried = op.name == "arith.addf" and any(isinstance(x.owner, ir.Block) for x in op.operands)
    return is_carried and all(use.owner.name.endswith(".yield") for use in op.result.uses)


def _shake_operands(op: ir.Operation, bits: Bits) -> None:
    is_product = op.name == "arith.mulf" and any(_is_running_sum(u.owner) for u in op.result.uses)
    for position, operand in enumerate(op.operands):
        if (kind := str(operand.type)) in _MISSING_BITS:
            lost = SHORT_BITS if "16" in kind else bits.factor if is_product else bits.result
            with ir.InsertionPoint(op):
                count = arith.constant(ir.IntegerType.get_signless(64), _MISSING_BITS[kind] + lost)
                call = func.CallOp([operand.type], "tilestep_shaken", [operand, count])
            op.operands[position] = call.result


def _widen(op: ir.Operation, constants: Constants) -> None:
    if op.name in ("arith.extf", "arith.truncf"):
        op.result.replace_all_uses_with(op.operands[0])
        op.erase()
        return
    arguments = [x for region in op.regions for block in region.blocks for x in block.arguments]
    for value in (*op.results, *arguments):
        value.set_type(_wide(value.type))
    for name in list(op.attributes):
        attribute = op.attributes[name]
        if isinstance(attribute, ir.TypeAttr):
            op.attributes[name] = ir.TypeAttr.get(_wide(attribute.value))
        elif name in _VALUES and _NARROW.search(str(kind := getattr(attribute, "type", ""))):
            if isinstance(attribute, ir.FloatAttr):
                op.attributes[name] = ir.FloatAttr.get_f64(attribute.value)
            else:
                shape = tuple(attribute.type.shape)
                values = constants.read_attribute(op, name, str(attribute.type.element_type), shape)
                wide = np.array(values, np.float64, order="C")
                op.attributes[name] = ir.DenseElementsAttr.get(wide, type=_wide(kind))


def _wide(kind: ir.Type) -> ir.Type:
    return ir.Type.parse(_NARROW.sub("f64", str(kind)))
