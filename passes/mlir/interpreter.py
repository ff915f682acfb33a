"""Runs upstream's transforms on a module."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import builtin, transform

from tilestep.passes.mlir.objects import run_passes

_ENTRY = "tilestep_script"  # the module may hold a script of its own


@contextmanager
def transforming(module: ir.Operation) -> Iterator[ir.Value]:
    """Gives the module's handle. The transform ops that are built inside run when it ends."""
    # The interpreter's Python entry empties a module that has no parent, so its pass is used.
    with ir.InsertionPoint(module.regions[0].blocks[0]):
        script = builtin.ModuleOp()
    script.operation.attributes["transform.with_named_sequence"] = ir.UnitAttr.get()
    with ir.InsertionPoint(script.body):
        readonly = {"transform.readonly": ir.UnitAttr.get()}
        sequence = transform.NamedSequenceOp(
            _ENTRY, [transform.AnyOpType.get()], [], arg_attrs=[readonly]
        )
    with ir.InsertionPoint(sequence.body):
        yield sequence.bodyTarget
        transform.YieldOp()
    run_passes(module, f"transform-interpreter{{entry-point={_ENTRY}}}")
    script.erase()
