"""The same layer at another batch, image size or width."""

from dataclasses import replace

from tilestep.schedules.conv.problem import Extents, Operand, Problem, Window


def resized(problem: Problem, batch: float, size: float, channels: float, is_stem: bool) -> Problem:
    """Each is a factor. A stem keeps its input channels, as an image keeps its colours."""

    def scaled(count: int, factor: float) -> int:
        return max(1, round(count * factor))

    def window(old: Window) -> Window:
        if old.size == 1:
            return old
        new = scaled(old.size, size)
        if old.out == 1 and old.kernel == old.size:  # it pools the whole image
            return replace(old, size=new, kernel=new)
        after = max(old.pad, old.reach - old.pad - (old.size - 1) * old.spread - 1)
        room = old.pad + (new - 1) * old.spread + after - (old.kernel - 1) * old.dilation
        return replace(old, size=new, out=max(0, room) // old.stride + 1)

    is_grouped = problem.groups > 1
    depth, rows, columns = map(window, problem.windows)
    new = replace(
        problem,
        batch=scaled(problem.batch, batch),
        groups=scaled(problem.groups, channels if is_grouped else 1),
        channels=scaled(problem.channels, 1 if is_grouped or is_stem else channels),
        filters=scaled(problem.filters, 1 if is_grouped else channels),
        windows=(depth, rows, columns),
    )
    return replace(
        new,
        image=_relaid(problem.image, problem.image_extents, new.image_extents),
        weights=problem.weights
        and _relaid(problem.weights, problem.weight_extents, new.weight_extents),
        output=_relaid(problem.output, problem.output_extents, new.output_extents),
        extras=tuple(
            _relaid(x, problem.output_extents, new.output_extents) for x in problem.extras
        ),
    )


def _relaid(operand: Operand, old: Extents, new: Extents) -> Operand:
    """In the same order. An axis that had length 1 goes outermost, unless it is broadcast."""
    is_whole = all(operand.stride(axis) or extent == 1 for axis, extent in old.items())
    order = sorted(new, key=lambda axis: -operand.stride(axis) or -float("inf"))
    extents = {a: n if operand.stride(a) or is_whole else 1 for a, n in new.items()}
    return Operand.dense(operand.type, extents, "".join(order))
