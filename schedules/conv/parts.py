"""Some samples and rows of a layer as a task of their own, under the whole layer's decisions."""

from dataclasses import replace
from typing import NamedTuple

from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.defaults import spell_out
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Operand, Problem, Task
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule


class Part(NamedTuple):
    samples: range
    rows: range

    def of_image(self, problem: Problem) -> "Part":
        """What this part of the output reads, without the padding."""
        window = replace(problem.windows[1], out=len(self.rows))
        first = self.rows.start * window.stride - window.pad
        return Part(self.samples, range(max(0, first), min(window.size, first + window.reach)))


def problem_of(whole: Problem, part: Part) -> Problem:
    """Its operands start at the part, and keep their strides."""
    (depth, rows, columns), read = whole.windows, part.of_image(whole).rows
    pad = read.start - (part.rows.start * rows.stride - rows.pad)
    rows = replace(rows, size=len(read), out=len(part.rows), pad=pad)
    cut = replace(whole, batch=len(part.samples), windows=(depth, rows, columns))
    output, *extras = (
        Operand.of(x.type, cut.output_extents, x.strides) for x in (whole.output, *whole.extras)
    )
    image = Operand.of(whole.image.type, cut.image_extents, whole.image.strides)
    return replace(cut, image=image, output=output, extras=tuple(extras))


def for_part(tuned: Plan, task: Task) -> Schedule:
    """No size is larger than the part. Raises IllegalDecision if that is not enough."""
    extents = resolve(task, Schedule((tuned.nest.algorithm,))).nest.tileable

    def fitted(decision: d.Decision) -> d.Decision:
        if isinstance(decision, d.RegisterTile | d.Parallel):
            return type(decision)(**{axis: min(n, extents[axis]) for axis, n in decision.sizes})
        if isinstance(decision, d.Tile):
            return replace(decision, size=min(decision.size, extents[decision.axis]))
        return decision

    schedule = Schedule(tuple(dict.fromkeys(map(fitted, spell_out(tuned)))))
    resolve(task, schedule)
    return schedule
