"""A whole device in one file: it runs a launch plan in NumPy."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from tilestep.passes.device import Abilities
from tilestep.passes.graph.access import GraphTensor
from tilestep.passes.graph.nodes import Convolution, Fused
from tilestep.passes.launch.plan import LayerKernel
from tilestep.schedules.conv.problem import OUTPUT_AXES, Task
from tilestep.schedules.cpu.target import KNOWN_CPUS
from tilestep.schedules.elements import dtype_of
from tilestep.schedules.evaluate import evaluate


class NumpyDevice:
    target, threads, arenas = KNOWN_CPUS["sse2"], 1, ()
    abilities = Abilities(has_loops=False, fuses_attention=False, scope="the toy knows few kernels")

    def refusal(self, node):
        is_pool = isinstance(node, Convolution) and node.problem.combine != "sum"
        return "it neither sums nor maps" if is_pool or isinstance(node, Fused) else None

    def task(self, problem, all_weight_bytes):
        return Task(problem, self.target)

    def target_under(self, plan):
        return self.target

    def build(self, plan, reading, arena):
        return _Program(plan)


@dataclass
class _Program:
    plan: object

    def __call__(self, *inputs):
        (function,), rooms = self.plan.functions, self.plan.rooms.items()
        memory = {key: np.full(room.count, np.nan, dtype_of(room.element)) for key, room in rooms}
        memory |= dict(zip(function.inputs, map(np.ravel, inputs), strict=True))
        for launch in (launch for group in self.plan.groups for launch in group.launches):
            run = _layer if isinstance(launch.kernel, LayerKernel) else _map
            run(launch.kernel, [_Cells(memory, each) for each in launch.arguments])
        return [memory[each] for each in function.results]


class _Cells:
    def __init__(self, memory, argument):
        is_made = isinstance(argument.memory, GraphTensor)
        self.flat = memory[argument.memory] if is_made else np.ravel(argument.memory)
        self.argument = argument

    def at(self, position):
        strides = self.argument.strides
        return self.argument.offset + sum(at * strides.get(a, 0) for a, at in position.items())

    def read(self, position, shift=0):
        return self.flat.take(self.at(position) + shift, mode="clip")


def _grid(extents):
    return dict(zip(extents, np.indices(tuple(extents.values())), strict=True))


def _map(kernel, cells):
    position = _grid(dict(kernel.extents))
    inputs = [
        source.read(position, sum(table.read(position) * scale for table, _, scale in tables))
        for source, tables in kernel.sources(cells)
    ]
    cells[0].flat[cells[0].at(position)] = evaluate(kernel.formula, inputs)


def _layer(kernel, cells):
    problem, (image, weights, output, *extras) = kernel.problem, cells
    position, sums = _grid({axis: problem.extents[axis] for axis in OUTPUT_AXES}), np.float32(0)
    for c, *taps in product(*(range(problem.extents[axis]) for axis in "cqrs")):
        source, is_inside = position | {"c": c, "k": 0}, True
        for axis, tap, window in zip("dhw", taps, problem.windows, strict=True):
            source[axis] = at = position[axis] * window.stride + tap * window.dilation - window.pad
            is_inside &= (at >= 0) & (at < window.size)
        tap = {"g": position["g"], "k": position["k"]} | dict(zip("cqrs", (c, *taps), strict=True))
        inputs = np.where(is_inside, image.read(source), 0)
        sums += inputs * (weights.read(tap) if problem.weights else 1)
    inputs = [sums.astype(np.float32), *(extra.read(position) for extra in extras)]
    output.flat[output.at(position)] = evaluate(problem.epilogue, inputs)
