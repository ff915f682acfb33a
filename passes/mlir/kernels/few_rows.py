"""A product of a row or two, by plain FMAs on the panels that paired products have packed.

Such a product only waits for its weights. Pairs would save nothing, and would spread each input
over a cache line.
"""

from functools import reduce

from tilestep.passes.mlir.kernels.arithmetic import add, fma, multiply
from tilestep.passes.mlir.kernels.builder import (
    Ix,
    Value,
    Values,
    choose,
    constant,
    is_less,
    least,
    loop,
    run_time,
)
from tilestep.passes.mlir.kernels.emitter import emitter_of
from tilestep.passes.mlir.kernels.paired import PatchEmitter
from tilestep.passes.mlir.kernels.panels import HEADER, SCALE, as_panel, panel_size
from tilestep.passes.mlir.kernels.routine import in_parallel
from tilestep.passes.mlir.kernels.shares import share_of
from tilestep.passes.mlir.kernels.team import team_of
from tilestep.passes.mlir.kernels.tile_shape import Epilogue
from tilestep.passes.mlir.kernels.tile_sums import unrolled
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.other_sizes import TOKEN_ROWS
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.elements import LONGEST_PLAIN_SUM
from tilestep.schedules.sizes import typical

_CHAINS = 4  # of sums that wait for each other


def takes_few_rows(plan: Plan) -> bool:
    problem = plan.problem
    return (
        isinstance(emitter_of(plan), PatchEmitter)
        and plan.is_open("t")
        and ("weights" in plan.prefetches or typical(plan.nest.extents["t"]) <= TOKEN_ROWS)
        and problem.is_matrix_product
        and problem.channels <= _CHAINS * LONGEST_PLAIN_SUM
        and not (problem.accumulate or plan.packs_image or plan.packs_output)
        and not any(x.block for x in (problem.image, problem.output, *problem.extras))
    )


def few_rows(plan: Plan, buffers: list[View]) -> None:
    """It takes what `convolution` takes. The scratch holds a panel of pixels, and so these rows."""
    problem, lanes, depth = plan.problem, plan.lanes, plan.problem.channels
    image, weights, output, *others, scratch = buffers
    factors = (weights + plan.covers["k"].count * panel_size(depth, lanes)).laid_out({"c": 1})
    inputs = scratch.laid_out({"n": problem.extents["w"] * depth, "w": depth, "c": 1})
    for n in loop(0, problem.batch):
        for w in loop(0, problem.extents["w"]):
            for c in loop(0, depth, lanes):
                views = image.laid_out(problem.image.strides).at(n=n, w=w), factors
                valid = least(lanes, depth - run_time(c))
                scaled = multiply(*(view.at(c=c).load("c", lanes, valid) for view in views))
                inputs.at(n=n, w=w, c=c).store(scaled, "c", valid)
    extras = [view.laid_out(x.strides) for view, x in zip(others, problem.extras, strict=True)]
    written = output.laid_out(problem.output.strides), Epilogue.of(problem.epilogue, extras)
    workers = team_of(plan).workers
    in_parallel(workers, _some_filters, workers, plan, inputs, weights, *written)


def _some_filters(
    worker: Ix,
    workers: Ix,
    plan: Plan,
    inputs: View,
    weights: View,
    output: View,
    epilogue: Epilogue,
) -> None:
    problem, lanes, count = plan.problem, plan.lanes, plan.covers["k"].count
    size = panel_size(problem.channels, lanes)
    ahead = choose(is_less(1, plan.nest.extents["t"]), 1, 0)  # see `by_size.py`
    for k in loop(*share_of(worker, workers, count)):
        places = k, least(k + ahead, count - 1)
        panel, following = (as_panel(weights + i * size, lanes) for i in places)
        for n in loop(0, problem.batch):
            for w in loop(0, problem.extents["w"]):
                total = _sum(problem.channels, inputs.at(n=n, w=w), panel, following)
                place, valid = (
                    {"n": n, "w": w, "k": k * lanes},
                    least(lanes, problem.filters - k * lanes),
                )
                output.at(place).store(epilogue.at(place).apply(total, "k", valid), "k", valid)


def _sum(depth: int, row: View, panel: View, following: View) -> Value:
    lanes = panel.stride("c")

    def some_channels(first: Ix, count: int, sums: Values) -> Values:
        sums = list(sums)
        for i in range(count):
            following.at(c=HEADER + first + i).prefetch()
            weight = panel.at(c=HEADER + first + i).load("lane", lanes, lanes)
            sums[i] = fma(row.at(c=first + i).load("", lanes, 1), weight, sums[i])
        return sums

    sums = unrolled(depth, _CHAINS, [constant(0, "f32", lanes)] * _CHAINS, some_channels)
    return multiply(reduce(add, sums), panel.at(c=SCALE).load("lane", lanes, lanes))
