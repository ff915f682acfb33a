"""The code of a winner, for the report: an outline of its loops, and its innermost one."""

from textwrap import dedent

from tilestep.passes.gpu.candidates import layer_calls
from tilestep.plugin.devices import compiler_named
from tilestep.schedules.conv.loop_nest import loop_nest
from tilestep.schedules.gpu.plan import GpuPlan
from tilestep.schedules.protocols import Candidate

_MOST_LINES = 60


def listings(backend: str, winner: Candidate) -> tuple[str, str]:
    if isinstance(winner.plan, GpuPlan):
        return _of_a_gpu(winner.plan)
    analyse = compiler_named(backend).inner_loop
    assert analyse is not None
    loop = analyse(winner.plan.nest.task, winner.schedule)
    heading = (
        f"# {loop.operations} vector operations in {loop.cycles:.1f} cycles by llvm-mca, "
        f"{loop.share_of_peak:.0%} of the peak"
    )
    return loop_nest(winner.plan), "\n".join([heading, *loop.instructions])


def _of_a_gpu(plan: GpuPlan) -> tuple[str, str]:
    calls, _ = layer_calls(plan)
    staged = f"    copy the {' and the '.join(plan.staged)} to {plan.shared_bytes} shared bytes"
    outline = [
        *(f"launch {call.workgroups} workgroups of {call.threads} threads" for call in calls),
        "",
        f"each workgroup has {plan.block_rows} pixels by {plan.block_columns} filters",
        f"  for {plan.steps} steps of {plan.step} terms",
        *[staged] * bool(plan.staged),
        f"    each thread sums {plan.rows} pixels by {plan.columns} filters",
    ]
    text = max((call.text for call in calls), key=lambda text: text.count("scf.for"))
    lines = text.splitlines()
    start = max((i for i, line in enumerate(lines) if "scf.for" in line), default=0)
    return "\n".join(outline), dedent("\n".join(line[:120] for line in lines[start:][:_MOST_LINES]))
