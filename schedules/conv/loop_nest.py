"""A plan as the loop nest that it stands for, in pseudo-code."""

from textwrap import indent

from tilestep.schedules.conv.plan import Plan


def loop_nest(plan: Plan) -> str:
    problem = plan.problem
    finish = "apply the epilogue, and store" if len(problem.epilogue) > 1 else "store"
    nest = plan.nest.loops(plan, "store" if plan.packs_output else finish)
    shares = [f"parallel for each of {n} shares of {axis}:" for axis, n in plan.shares.items()]
    before = ["pack the image"] * plan.packs_image
    before += ["pack the weights"] * (plan.packs_weights and not problem.constant_weights)
    after = [f"unpack the output, {finish}"] * plan.packs_output
    return "\n".join([*before, inside(shares, nest), *after])


def register_tile(plan: Plan, finish: str) -> str:
    problem, reductions = plan.problem, plan.nest.reduction(plan)
    shape = ", ".join(f"{axis}={size}" for axis, size in plan.registers.items() if size > 1)
    unrolled = {axis: f"  # unrolled by {n}" for axis, n in plan.unroll.items() if n > 1}
    loops = [f"for {a} in 0..{n}:{unrolled.get(a, '')}" for a, n in reductions.items() if n > 1]
    step = plan.nest.multiply.text if problem.weights else f"{problem.combine} with the image"
    step += f"  # and prefetch {', '.join(plan.prefetches)}" * bool(plan.prefetches)
    start = f"sums[{shape}] in registers, {plan.lanes} lanes along {plan.vector}"
    return "\n".join([start, inside(loops, step), finish])


def cache_loop(plan: Plan, axis: str, step: int) -> str:
    extent = plan.nest.extents.get(axis, plan.problem.channels)
    return f"for {axis} in 0..{extent} step {step}:  # cache tile"


def tile_loop(plan: Plan, axis: str) -> list[str]:
    sizes = " or ".join(str(size) for size, _ in plan.covers[axis].parts)
    trips = plan.inner_trips(axis)
    return [f"for {axis} in {trips} tiles of {sizes}:"] * (trips > 1)


def inside(loops: list[str], *body: str) -> str:
    heads = ["  " * depth + loop for depth, loop in enumerate(loops)]
    return "\n".join([*heads, indent("\n".join(body), "  " * len(loops))])
