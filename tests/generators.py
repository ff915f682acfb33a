"""Random problems and random legal schedules, from one source of randomness."""

from dataclasses import replace
from random import Random

from tilestep import Direct, Matmul, Paired, PairedWinograd, Strassen, TrimmedWinograd, Winograd
from tilestep.passes.mlir.host import host_target
from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.dot import Dot
from tilestep.schedules.conv.dot_winograd import DotWinograd
from tilestep.schedules.conv.problem import (
    IMAGE_AXES,
    NEUTRAL,
    OUTPUT_AXES,
    WEIGHT_AXES,
    Operand,
    Problem,
    Task,
    Window,
    dense_strides,
)
from tilestep.schedules.conv.stepped import Stepped
from tilestep.schedules.conv.steps import WINOGRAD_TILE, SteppedProblem, Steps, may_be_stepped
from tilestep.schedules.cpu.target import INSTRUCTION_SETS
from tilestep.schedules.elements import compute_type, is_float
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.formula import FormulaBuilder, identity
from tilestep.schedules.precisions import STEPPED_PRECISIONS
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule

_TYPES = [("f32", "f32")] * 8 + [("f64", "f64"), ("f16", "f16"), ("bf16", "bf16"), ("f16", "f32")]
_TYPES += [("i8", "i32"), ("i8", "i8"), ("i16", "i64")]


def runnable_targets():
    host = host_target()
    sets = INSTRUCTION_SETS.values()
    same = (isa for isa in sets if isa.architecture == host.isa.architecture)
    return [replace(host, isa=isa) for isa in same if set(isa.features) <= set(host.isa.features)]


def random_window(random, largest, plain):
    kernel, stride = random.choice([1, 2, 3, 3, 3, 4, 5, 7]), random.choice([1, 1, 1, 2, 2, 3])
    dilation, spread = (random.choice([1, 1, 1, 2, 3]) for _ in range(2))
    if plain:
        dilation, spread = dilation if stride == 1 else 1, 1
    size, before, after = random.randint(1, largest), random.randint(0, 3), random.randint(0, 3)
    room = before + (size - 1) * spread + after - (kernel - 1) * dilation
    return Window(size, max(0, room) // stride + 1, kernel, stride, dilation, before, spread)


def random_operand(random, element, extents, usual):
    """A usual order or any other, sometimes with gaps as in a view."""
    order = random.choice([*usual, "".join(random.sample(usual[0], len(usual[0])))])
    strides, running = {}, random.choice([1] * 12 + [2, 5])
    for axis in reversed(order):
        strides[axis] = running
        running *= extents[axis] + (random.random() < 0.1)
    return Operand.of(element, extents, strides)


def random_task(random, types=_TYPES):
    is_winograd = random.random() < 0.35
    source, result = random.choice(types[:11] if is_winograd else types)
    compute, rank = compute_type(result), random.choice([1, 2, 2, 2] + [3] * (not is_winograd))
    windows = [random_window(random, (40, 15, 5)[rank - 1], is_winograd) for _ in range(rank)]
    if random.random() < 0.1:
        windows = [Window(w.size, w.size) for w in windows]
    windows = (*[Window()] * (3 - rank), *windows)
    groups = 1 if is_winograd else random.choice([1, 1, 2, 3, 17, 32])
    sizes = [1, 1, 2, 3, 4] if groups > 3 else [1, 3, 4, 8, 16, 17, 34, 48]
    channels, filters = random.choice(sizes), random.choice(sizes)
    if random.random() < 0.08:  # a large matrix product
        pixels = random.randint(1, 40)
        windows, groups = (Window(), Window(), Window(pixels, pixels)), 1
        channels, filters = random.choice([32, 96]), random.randint(32, 100)
    combine, is_pooling = "sum", not is_winograd and is_float(source) and random.random() < 0.1
    if is_pooling:
        channels, filters, combine = 1, 1, random.choice(list(NEUTRAL))
    is_spread = any(w.spread > 1 for w in windows)
    unset = Operand(compute, ())
    sized = Problem(
        random.choice([1, 1, 2, 3]), groups, channels, filters, windows, unset, unset, unset
    )

    steps, extras = FormulaBuilder(), []

    def extra(element, axes):
        extents = {a: n if a in axes else 1 for a, n in sized.output_extents.items()}
        extras.append(random_operand(random, element, extents, ["ndhwgk", OUTPUT_AXES]))
        return steps.input(element, len(extras))

    def widening(has_zero_point):
        value = steps.input(source, 0)
        is_unsigned = not is_float(source) and random.random() < 0.3
        value = (
            steps.add("arith.extui", compute, value) if is_unsigned else steps.cast(value, compute)
        )
        if has_zero_point and not is_float(source):
            value = steps.add("arith.subi", compute, value, extra(compute, ""))
        return steps.finish(value)

    is_constant = not is_pooling and random.random() < 0.5
    widen_image = widening(not is_spread and random.random() < 0.5)
    widen_weights = identity(compute) if is_constant else widening(random.random() < 0.5)
    total = steps.cast(steps.input(compute, 0), result)
    accumulate = not is_pooling and random.random() < 0.2
    if not accumulate:
        for axes in random.sample(["gk", OUTPUT_AXES, "hw"], random.randint(0, 2)):
            total = steps.add(
                "arith.addf" if is_float(result) else "arith.addi",
                result,
                total,
                extra(result, axes),
            )
        if is_float(result) and random.random() < 0.4:
            total = steps.add(
                "arith.maximumf", result, total, steps.add("const", result, literal=0.0)
            )
    weights = random_operand(
        random, source, sized.weight_extents, [WEIGHT_AXES, "qrscgk", "gkqrsc"]
    )
    if is_constant:
        weights = Operand.dense(compute, sized.weight_extents, WEIGHT_AXES)
    pad_value = NEUTRAL[combine] if is_spread or random.random() < 0.85 else "2"
    problem = replace(
        sized,
        image=random_operand(random, source, sized.image_extents, ["ndhwgc", IMAGE_AXES]),
        weights=None if is_pooling else weights,
        output=random_operand(random, result, sized.output_extents, ["ndhwgk", OUTPUT_AXES]),
        constant_weights=is_constant,
        combine=combine,
        pad_value=pad_value,
        accumulate=accumulate,
        widen_image=widen_image,
        widen_weights=widen_weights,
        epilogue=steps.finish(total),
        extras=tuple(extras),
    )
    return Task(problem, random.choice(runnable_targets()), random.choice([1, 1, 2, 3]))


def random_quantised_task(random):
    """With narrow constant weights, as the graph reader leaves them, or a pooling of bytes."""
    task = random_task(random)
    problem, steps = task.problem, FormulaBuilder()
    if random.random() < 0.25:
        return replace(task, problem=_with_16_bit_weights(random, problem))
    if random.random() < 0.25:
        sizes = [random.randint(3, 14) for _ in "hw"]
        rows, columns = (Window(n, n, random.choice([2, 3, 3]), pad=1) for n in sizes)
        channels = random.choice([2, 16, 34, 64])
        problem = replace(problem, groups=1, channels=channels, windows=(Window(), rows, columns))
    elif random.random() < 0.4:
        problem = replace(problem, groups=random.choice([5, 16, 40]), channels=1, filters=1)
    is_pooling = problem.channels == problem.filters == 1 and random.random() < 0.3
    is_spread = any(window.spread > 1 for window in problem.windows)
    is_unsigned, zero = random.random() < 0.6, random.choice([0, 0, 3, -128]) * (not is_spread)
    value = steps.add(f"arith.ext{'u' if is_unsigned else 's'}i", "i32", steps.input("i8", 0))
    if zero and problem.channels == 1 and not is_pooling:
        point = steps.add("const", "i32", literal=zero % 256 if is_unsigned else zero)
        value = steps.add("arith.subi", "i32", value, point)
    widen = steps.finish(steps.add("arith.sitofp", "f32", value) if is_pooling else value)
    total, extras = steps.input(widen[-1].type, 0), []
    if not is_pooling and random.random() < 0.7:
        per_filter = {a: n if a in "gk" else 1 for a, n in problem.output_extents.items()}
        extras = [Operand.dense("f32", per_filter, OUTPUT_AXES)] * 2
        real = steps.add("arith.sitofp", "f32", total)
        real = steps.add("vector.fma", "f32", real, steps.input("f32", 1), steps.input("f32", 2))
        for name, end in (("arith.maximumf", -128.0), ("arith.minimumf", 127.0)):
            real = steps.add(name, "f32", real, steps.add("const", "f32", literal=end))
        total = steps.add("math.roundeven", "f32", real)
    if steps.steps[total].type == "f32":
        total = steps.cast(steps.add("arith.fptosi", "i32", total), "i8")
    result, narrow = steps.steps[total].type, random.choice(["i8", "i8", "i16"])
    problem = replace(
        problem,
        image=random_operand(random, "i8", problem.image_extents, ["ndhwgc"] * 3 + [IMAGE_AXES]),
        weights=None if is_pooling else Operand.dense(narrow, problem.weight_extents, WEIGHT_AXES),
        output=random_operand(random, result, problem.output_extents, ["ndhwgk"] * 3),
        constant_weights=not is_pooling,
        combine="max" if is_pooling else "sum",
        pad_value=str(-128 * (not is_unsigned) if is_pooling and not is_spread else zero),
        accumulate=result == "i32" and random.random() < 0.3,
        widen_image=widen,
        widen_weights=identity(widen[-1].type),
        epilogue=steps.finish(total),
        extras=tuple(extras),
    )
    if is_pooling:
        problem = replace(problem, windows=tuple(replace(w, spread=1) for w in problem.windows))
    target = task.target if random.random() < 0.7 else replace(task.target, extensions=())
    is_small = narrow == "i8" and not is_pooling and random.random() < 0.5
    return replace(task, problem=replace(problem, has_small_weights=is_small), target=target)


def random_stepped_task(random):
    """With packed weights, or with weights that it rounds."""
    while not may_be_stepped((task := random_task(random, [("f32", "f32")])).problem):
        pass
    is_packed, channels = random.random() < 0.5, random.choice([5, 16, 40, 64, 100])
    bits = random.choice(
        [(4, 8), (4, 32), (8, 8), (8, 32)] if is_packed else [*STEPPED_PRECISIONS.values()]
    )
    steps = Steps(*bits, random.choice([16, 32, 48]), is_packed and random.random() < 0.5)
    sized = replace(task.problem, channels=channels)
    image = random_operand(random, "f32", sized.image_extents, ["ndhwgc", IMAGE_AXES])
    weights = Operand.dense("i8" if is_packed else "f32", sized.weight_extents, WEIGHT_AXES)
    problem = SteppedProblem.of(replace(sized, image=image, weights=weights), steps)
    if bits == (16, 14) and problem.groups == 1 and random.random() < 0.6:
        sides = (random_window(random, 20, True) for _ in range(2))
        windows = Window(), *(Window(w.size + 2, w.size + w.pad, 3, pad=w.pad) for w in sides)
        sized = replace(problem, windows=windows, extras=(), epilogue=identity("f32"))
        image = random_operand(random, "f32", sized.image_extents, ["ndhwgc", IMAGE_AXES])
        problem = replace(
            sized,
            image=image,
            weights=Operand.dense("f32", sized.weight_extents, WEIGHT_AXES),
            output=random_operand(random, "f32", sized.output_extents, ["ndhwgk", OUTPUT_AXES]),
            tile=WINOGRAD_TILE,
        )
    return replace(task, problem=problem)


def task_of_seed(seed, random, quantised_share):
    """Of every kind. The kinds are drawn apart, so that each seed keeps its task.

    Negative seeds give stepped ones alone.
    """
    kind = Random(f"kind {seed}").random()
    if kind < quantised_share:
        return random_quantised_task(random)
    return random_stepped_task(random) if kind > 0.92 or seed < 0 else random_task(random)


def _with_16_bit_weights(random, problem):
    """The image is of their type, or is rounded to it, or stays in f32."""
    half, steps = random.choice(["bf16", "bf16", "f16"]), FormulaBuilder()
    source = random.choice([half, "f32"])
    value = steps.input(source, 0)
    value = steps.cast(steps.cast(value, half) if random.random() < 0.7 else value, "f32")
    return replace(
        problem,
        image=random_operand(random, source, problem.image_extents, ["ndhwgc"] * 3 + [IMAGE_AXES]),
        weights=Operand.dense(half, problem.weight_extents, WEIGHT_AXES),
        output=random_operand(random, "f32", problem.output_extents, ["ndhwgk"] * 3),
        constant_weights=True,
        combine="sum",
        pad_value="0",
        widen_image=steps.finish(value),
        widen_weights=identity("f32"),
        epilogue=identity("f32"),
        extras=(),
    )


def in_random_blocks(random, task):
    """Those of its image, output and extras that allow it, mostly, get their channels in blocks."""
    problem, size = task.problem, random.choice([task.target.lanes("f32")] * 3 + [2, 4])

    def blocked(operand, extents):
        live = {axis: n if operand.stride(axis) else 1 for axis, n in extents.items()}
        axes = [a for a in "gck" if live.get(a, 1) > size and live[a] % size == 0]
        if not axes or random.random() < 0.2:
            return operand
        axis = random.choice(axes)
        order = [
            "n",
            *(a for a in "gck" if a in live and a != axis),
            f"{axis}/{size}",
            *"dhw",
            axis,
        ]
        split = live | {axis: size, f"{axis}/{size}": live[axis] // size}
        return Operand.of(operand.type, live, dense_strides(split, order))

    image = blocked(problem.image, problem.image_extents)
    output, *extras = (
        blocked(x, problem.output_extents) for x in (problem.output, *problem.extras)
    )
    return replace(task, problem=replace(problem, image=image, output=output, extras=tuple(extras)))


def random_decision(random, task, schedule):
    extents = resolve(task, Schedule((schedule.algorithm or Direct(),))).nest.extents
    every = {**task.problem.extents, **extents}
    live = [axis for axis in extents if extents[axis] > 1] or ["k"]

    def some(most):
        axes = random.sample(live, random.randint(1, min(3, len(live))))
        return {axis: random.randint(1, min(most, extents[axis])) for axis in axes}

    def registers():
        plan = resolve(task, schedule)
        width = min(extents[plan.vector], plan.lanes * random.randint(1, 3))
        return d.RegisterTile(**some(6) | {plan.vector: width})

    def along(kind, axes, most):
        axis = random.choice(axes)
        return kind(axis, random.randint(1, min(most, every[axis])))

    return random.choice(
        [
            lambda: d.Vectorize(random.choice("kgw"), random.choice([0, 0, 2, 4, 8])),
            registers,
            registers,
            lambda: along(d.Unroll, "ccqrs", 3),
            lambda: along(d.Tile, [*live, "c"], 40),
            lambda: along(d.Tile, [*live, "c"], 8),
            lambda: d.Parallel(**some(3)),
            lambda: d.Reorder(*random.sample(live, len(live))),
            lambda: d.Pack(random.choice(["image", "weights", "output"])),
            lambda: d.Prefetch(random.choice(["image", "weights"])),
        ]
    )()


def random_schedule(random, task, attempts=8):
    """Any legal decisions, in any order: far more than the search space holds."""
    schedule = Schedule()
    algorithms = [
        Winograd(random.randint(1, 6), random.randint(1, 6))
        for _ in range(random.choice([0, 6, 6]))
    ]
    algorithms += [Winograd(1, 2)] * bool(algorithms) + [Strassen(), Matmul(), Direct()]
    if random.random() < 0.5:
        tiles = [PairedWinograd(x.height, x.width) for x in algorithms if isinstance(x, Winograd)]
        algorithms = [*tiles, Paired(), *algorithms]
    if Random(str(task.problem)).random() < 0.5:  # drawn apart, so that each seed keeps the rest
        algorithms = [
            TrimmedWinograd(x.height, x.width) if type(x) is Winograd else x for x in algorithms
        ]
    if task.problem.image.type == "i8" and task.problem.constant_weights:
        tiles = [DotWinograd(random.randint(1, 4), random.randint(1, 4)) for _ in range(3)]
        algorithms = [*tiles, *map(Dot, random.sample([1, 2, 4, 4], 2)), *algorithms]
    elif task.problem.image.type == "i8":
        algorithms = [Dot(2), *algorithms]
    if isinstance(task.problem, SteppedProblem):
        algorithms = [Stepped()]
    if task.problem.is_of_bf16 and random.random() < 0.7:
        algorithms = [Dot(2), *algorithms]
    for attempt in range(len(algorithms) + attempts):
        is_first = attempt < len(algorithms)
        longer = schedule.then(
            algorithms[attempt] if is_first else random_decision(random, task, schedule)
        )
        try:
            resolve(task, longer)
        except IllegalDecision:
            continue
        schedule = longer
    return schedule
