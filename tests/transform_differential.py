"""Random ops and schedules through the transform backend: transform_differential.py COUNT [FIRST]

Each script is applied to the op as it was spelled, and compared with upstream's plain loops. The
kernel that the search would time is checked too.
"""

import re
import sys
from dataclasses import replace
from random import Random

from support import assert_close, random_arguments, run_stock, tensor

from tilestep.passes.measure.bench import ConvBench
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.source import parse_mlir
from tilestep.passes.transform import rules
from tilestep.passes.transform.build import build_kernel
from tilestep.passes.transform.layers import layers_of
from tilestep.passes.transform.script import apply_script, script_for
from tilestep.schedules.conv.decisions import Tile
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.cpu.target import INSTRUCTION_SETS
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.space import Space


def random_op(random):
    """A generic whose loops, dimensions and inputs may lie in any order."""
    choices = {"n": [1, 1, 2], "g": [1, 1, 3, 18], "k": [1, 5, 16, 40, 72], "c": [1, 3, 8, 21]}
    extents = {axis: random.choice(sizes) for axis, sizes in choices.items()}
    image = {axis: extents[axis] for axis in "ngc"}
    windows = random.choice([["ws"], ["hr", "ws"], ["hr", "ws"], ["dq", "hr", "ws"]])
    for position, tap in windows:
        out, kernel = random.choice([1, 2, 7, 19][: 3 + (tap == "s")]), random.choice([1, 1, 2, 3])
        stride, dilation, spare = (random.choice([1, 1, 2]) for _ in range(3))
        extents |= {position: out, tap: kernel}
        index = f"{position} * {stride} + {tap} * {dilation}"
        image[index] = (out - 1) * stride + (kernel - 1) * dilation + spare
    positions, taps = ("".join(each) for each in zip(*windows, strict=True))
    weights = {axis: extents[axis] for axis in f"g{taps}ck"}
    output = {axis: extents[axis] for axis in f"n{positions}gk"}

    def shuffled(items):
        return random.sample(list(items), len(items)) if random.random() < 0.5 else list(items)

    loops, element = shuffled(extents), random.choice(["f32"] * 5 + ["f64"])
    operands = [dict(shuffled(each.items())) for each in (*shuffled([image, weights]), output)]
    a, b, y = (tensor(*each.values(), element=element) for each in operands)
    maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(x)})>" for x in operands)
    kinds = ", ".join('"parallel"' if axis in output else '"reduction"' for axis in loops)
    return f"""func.func @main(%a: {a}, %b: {b}, %init: {y}) -> {y} {{
      %y = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
          ins(%a, %b : {a}, {b}) outs(%init : {y}) {{
      ^bb0(%p: {element}, %q: {element}, %sum: {element}):
        %product = arith.mulf %p, %q : {element}
        %next = arith.addf %sum, %product : {element}
        linalg.yield %next : {element}
      }} -> {y}
      return %y : {y}
    }}"""


def random_schedule(task, random):
    """Small ops are offered no cache tiles, so some are added."""
    space = Space(task, ["direct"], rules.resolve)
    schedule = space.draw(random).schedule
    for axis in random.sample("kchwg", random.randrange(3)):
        tiled = schedule.then(Tile(axis, random.randint(1, task.problem.extents[axis])))
        try:
            space.complete(tiled)
            schedule = tiled
        except IllegalDecision:
            continue
    return schedule


def random_target(random):
    """This CPU, or this CPU with narrower vectors."""
    host = host_target()
    own = (isa for isa in INSTRUCTION_SETS.values() if isa.architecture == host.isa.architecture)
    return replace(
        host, isa=random.choice([x for x in own if {*x.features} <= {*host.isa.features}])
    )


def check(seed):
    """Whether the backend took the op."""
    text = random_op(random := Random(seed))
    source = parse_mlir(text.encode(), "random.mlir")
    for _, pattern, problem in (layers := layers_of(source)[0]):
        task = Task(problem, random_target(random))
        schedule = random_schedule(task, random)
        try:
            scheduled = str(apply_script(source.module, script_for([(pattern, task, schedule)])))
            assert '"reduction"' not in scheduled
            assert not re.search(r"vector<\d+x\d", scheduled), "it would go through the stack"
            arguments = random_arguments(text)
            actual, expected = (
                run_stock(each, *(x.copy() for x in arguments)) for each in (scheduled, text)
            )
            assert_close(actual, expected)
            outcome = ConvBench(task).check(build_kernel(task, schedule))
            assert isinstance(outcome, float), outcome
        except Exception as error:
            error.add_note(f"seed {seed}: {schedule}\n{text}")
            raise
    return bool(layers)


if __name__ == "__main__":
    count, first = [*map(int, sys.argv[1:]), 0][:2]
    taken = sum(map(check, range(first, first + count)))
    print(f"{taken} of {count} ops were taken, and all were right")
