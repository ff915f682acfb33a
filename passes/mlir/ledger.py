"""A second record, on the module, of what a partial lowering has decided.

A pass that rebuilds an op drops its attributes, but the module keeps its own, in print too. The
ledger groups layers by the sizes of their filters, and lists each group's schedules in order.
"""

from collections.abc import Sequence

from mlir import ir

from tilestep.passes.graph.nodes import Convolution
from tilestep.passes.mlir import partial
from tilestep.schedules.errors import InputError
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.sizes import is_open

_GROUP = "tilestep.filters"  # on the op, whose own sizes shrink when it is tiled


def write(module: ir.Operation, layers: Sequence[tuple[ir.Operation, Convolution]]) -> None:
    """`layers` are all that are still linalg ops, in program order."""
    ledger = {}
    for group, ops in _grouped(layers).items():
        schedules = [partial.decided(op) for op in ops]
        if any(schedules):
            ledger[group] = ir.ArrayAttr.get([ir.StringAttr.get(str(each)) for each in schedules])
        for op, schedule in zip(ops, schedules, strict=True):
            if schedule:
                op.attributes[_GROUP] = ir.StringAttr.get(group)
    if ledger:
        module.attributes[partial.LEDGER] = ir.DictAttr.get(ledger)


def restore(
    module: ir.Operation, layers: Sequence[tuple[ir.Operation, Convolution]], source_name: str
) -> None:
    """Takes the ledger away, and gives each op back the decisions that a pass has dropped."""
    groups = _grouped(layers)
    for group, schedules in _taken_from(module, source_name).items():
        ops, decided = groups.get(group, []), [each for each in schedules if each]
        bare = [op for op in ops if partial.ATTRIBUTE not in op.attributes]
        if len(ops) - len(bare) >= len(decided):
            continue
        if len(set(schedules)) == 1:  # then it is no matter if a pass has merged or copied layers
            schedules = schedules[:1] * max(1, len(ops))
        if len(ops) != len(schedules):
            raise InputError(
                f"{source_name}: `{decided[0]}` was decided for a layer with the filters "
                f"({group}), which a later pass has changed or removed; run that pass before "
                "tilestep-lower, or after the lowering is complete"
            )
        for op, schedule in zip(ops, schedules, strict=True):
            if schedule and op in bare:
                partial.note(op, schedule)


def _taken_from(module: ir.Operation, source_name: str) -> dict[str, list[Schedule]]:
    if partial.LEDGER not in module.attributes:
        return {}
    try:
        ledger = {
            entry.name: [Schedule.parse(ir.StringAttr(text).value) for text in entry.attr]
            for entry in ir.DictAttr(module.attributes[partial.LEDGER])
        }
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{source_name}: the attribute {partial.LEDGER} is damaged: {error}"
        ) from None
    del module.attributes[partial.LEDGER]
    return ledger


def _grouped(layers: Sequence[tuple[ir.Operation, Convolution]]) -> dict[str, list[ir.Operation]]:
    groups: dict[str, list[ir.Operation]] = {}
    for op, layer in layers:
        extents = layer.problem.weight_extents
        sizes = (
            f"{a}={'?' if is_open(n) else n}" for a, n in extents.items() if n != 1 or a == "k"
        )
        group = op.attributes[_GROUP].value if _GROUP in op.attributes else ",".join(sizes)
        groups.setdefault(group, []).append(op)
    return groups
