"""A rough count of the bytes that a core fetches from afar. It only orders the moves."""

from collections.abc import Mapping
from math import prod

from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.elements import size_of
from tilestep.schedules.schedule import Schedule
from tilestep.search.network.position import Position

# Weights are fetched ahead of their use, so a byte of them costs less.
_WEIGHT_COST = 0.25
# Of a result, what crosses between cores even if writer and reader agree: the windows' overlap.
_OVERLAP = 0.03


def relief(position: Position, schedules: Mapping[int, Schedule]) -> float:
    """How many times fewer such bytes there would be around these nodes with these schedules."""
    old = position.plans
    new = old | {node: position.space(node).complete(s).plan for node, s in schedules.items()}
    edges = [edge for edge in position.edges if not schedules.keys().isdisjoint(edge)]

    def far_bytes(plans: Mapping[int, Plan]) -> float:
        weights = sum(_weight_bytes(plans[node]) for node in schedules)
        return 1 + _WEIGHT_COST * weights + sum(_crossing(plans[a], plans[b]) for a, b in edges)

    return far_bytes(old) / far_bytes(new)


def _weight_bytes(plan: Plan) -> float:
    return plan.nest.weight_bytes / min(plan.workers, prod(plan.shares.get(a, 1) for a in "gk"))


def _crossing(writer: Plan, reader: Plan) -> float:
    size = prod(writer.problem.output_extents.values()) * size_of(writer.problem.output.type)
    foreign = 1 - 1 / writer.nest.task.threads
    if reader.shares.get("k", 1) > 1:  # each thread reads all of it
        return size * foreign
    is_alike = (way := _way(writer)) is not None and way == _way(reader)
    return size * foreign * (_OVERLAP if is_alike else 1 / reader.workers)


def _way(plan: Plan) -> str | None:
    """None unless each thread has one stretch of one axis."""
    axes = [axis for axis, count in plan.shares.items() if count > 1]
    if len(axes) != 1 or plan.shares[axes[0]] != plan.workers:
        return None
    return "channels" if axes[0] in "gk" else "rows"
