"""A plan whose loops are given at run time, so that one compiled kernel serves many schedules."""

from dataclasses import dataclass, field, replace

from tilestep.schedules.conv.decisions import Tile
from tilestep.schedules.conv.defaults import share_options
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.cpu.stages import worth_fetching
from tilestep.schedules.sizes import unknown


@dataclass(frozen=True)
class SteeredPlan(Plan):
    """Its cache tiles only make room. It is told its order, shares and prefetches in each call."""

    dials: dict[str, int] = field(default_factory=dict)
    filters_follow_channels: bool = False


def steered(plan: Plan) -> SteeredPlan:
    """Equal for all offered plans that differ in nothing but their loops and prefetches."""
    nest, threads = plan.nest, plan.nest.task.threads
    blocks = (Tile("c", plan.channel_block),) * (plan.channel_blocks > 1)
    usual = replace(
        plan,
        shares=share_options(nest, plan.registers)[0],
        tiles=nest.with_default_tiles(blocks, plan.registers),
        order=nest.default_order(plan.vector),
        prefetches=tuple(sorted({*worth_fetching(plan), *plan.prefetches})),
    )
    roomy = replace(usual, shares={"k": threads}, tiles=nest.roomy_tiles(plan) + blocks)
    dials = {name: unknown(name, max(1, value)) for name, value in usual.dials.items()}
    # With one pass it needs the most prefetches a step, and their count is compiled.
    dials["passes"] = unknown("passes", 1)
    never = {name: 0 for name, on in roomy.dials.items() if name.startswith("fetches") and not on}
    return SteeredPlan(
        nest,
        plan.vector,
        plan.lanes,
        plan.registers,
        plan.unroll,
        roomy.shares,
        roomy.tiles,
        nest.default_order("g"),  # the channels innermost: any other order is cut into such boxes
        plan.packs,
        roomy.prefetches,
        dials | never,
        plan.filters_follow_channels,
    )
