"""Writes the script for a module's layers, and applies any script."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from string import Template
from textwrap import indent

from mlir import ir

from tilestep.passes.mlir.objects import run_passes
from tilestep.passes.transform import rules
from tilestep.passes.transform.recipe import Spelling, recipe
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.schedule import Schedule

ENTRY = "__transform_main"
_TAG = "transform.target_tag"
_PADDING = "    transform.include @padding failures(propagate) (%whole) : (!op) -> ()\n"
_LAYER = """\
// {problem}: {schedule}
transform.named_sequence @layer_{number}(%root: !op {{transform.readonly}}) {{
  %alike = transform.structured.match {match} in %root : (!op) -> !op
  %found = transform.include @sums_of_products failures(propagate) (%alike) : (!op) -> !op
  transform.foreach %found : !op {{
  ^bb0(%whole: !op):
{padding}\
    %inside, %scope{others} = transform.structured.tile_using_for %whole tile_sizes {extents}
      : (!op) -> (!op{loops})
    %generic = transform.structured.generalize %inside : (!op) -> !op
    transform.include @squeeze failures(propagate) (%scope) : (!op) -> ()
    %op = transform.structured.match ops{{["linalg.generic"]}} in %scope : (!op) -> !op
{recipe}
  }}
  transform.yield
}}
"""


@dataclass(frozen=True)
class Pattern:
    """Stands for the ops of one name, attributes and shapes."""

    match: str  # the clauses of `transform.structured.match`
    extents: tuple[int, ...]  # of their loops
    spelling: Spelling


def script_for(layers: Iterable[tuple[Pattern, Task, Schedule]]) -> str:
    sequences, calls = [], []
    for number, (pattern, task, schedule) in enumerate(layers):
        plan = rules.resolve(task, schedule)
        text = _LAYER.format(
            number=number,
            problem=task.problem,
            schedule=plan.family.spell_out(plan),
            # Without a window, a padding is most likely of nothing, and folds away if left alone.
            padding=_PADDING * (task.problem.taps > 1),
            match=pattern.match,
            others=f", %inner:{inner}" if (inner := len(pattern.extents) - 1) else "",
            extents=list(pattern.extents),
            loops=", !op" * len(pattern.extents),
            recipe=indent("\n".join(recipe(plan, pattern.spelling)), "    "),
        )
        sequences.append(text)
        calls.append(f"transform.include @layer_{number} failures(propagate) (%root) : (!op) -> ()")
    frame = Template((files(__package__) / "shared.mlir").read_text(encoding="utf-8"))
    return frame.substitute(
        calls=indent("\n".join(calls), "    "), layers=indent("\n".join(sequences), "  ")
    )


def apply_script(module: ir.Operation, script: str) -> ir.Operation:
    """A transformed copy. Raises CompileError, but upstream also asserts on some scripts.

    The interpreter's Python entry frees a module that has no parent, so its pass is used.
    """
    with module.context, ir.Location.unknown():
        both = ir.Module.create()
        ir.Module.parse(script).operation.clone(ir.InsertionPoint(both.body))
        payload = module.clone(ir.InsertionPoint(both.body)).operation
        payload.attributes[_TAG] = ir.StringAttr.get("payload")
        run_passes(both, "transform-interpreter{debug-payload-root-tag=payload}")
        result = both.body.operations[1].operation.clone(False).operation
        if _TAG in result.attributes:
            del result.attributes[_TAG]
        return result
