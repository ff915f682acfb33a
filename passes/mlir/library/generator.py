"""The state behind random operators: plain MLIR in a module, and the run-time's in a library."""

from mlir import ir
from mlir.dialects import func

NEXT_KEY, ENTROPY = "tilestep_next_key", "tilestep_entropy"  # which `c/calls.c` describes

# A module has no seed to set. Each call takes the next key, and the first takes 0.
DEFINITIONS = f"""
memref.global "private" @tilestep_key : memref<i64> = dense<0>
func.func private @{NEXT_KEY}() -> i64 {{
  %key = memref.get_global @tilestep_key : memref<i64>
  %golden_ratio = arith.constant 0x9e3779b97f4a7c15 : i64
  %own = memref.atomic_rmw addi %golden_ratio, %key[] : (i64, memref<i64>) -> i64
  return %own : i64
}}
func.func private @{ENTROPY}() -> i64 {{
  %none = arith.constant 0 : i64
  return %none : i64
}}
"""


def use_runtime_generator(module: ir.Operation) -> None:
    table = ir.SymbolTable(module)
    for name in (name for name in (NEXT_KEY, ENTROPY) if name in table):
        table.erase(table[name])
        with ir.InsertionPoint(module.regions[0].blocks[0]):
            func.FuncOp(name, ([], [ir.IntegerType.get_signless(64)]), visibility="private")
