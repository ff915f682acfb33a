"""Random layers like those of real networks, for the prior to learn from."""

from dataclasses import replace
from math import prod
from random import Random

from tilestep.schedules.conv.problem import OUTPUT_AXES, WEIGHT_AXES, Operand, Problem, Task, Window
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.formula import FormulaBuilder

_SIZES = [5, 7, 7, 8, 10, 12, 13, 14, 14, 16, 19, 20, 26, 28, 28, 32, 35, 40, 56, 56, 64, 75, 80]
_SIZES += [104, 112, 128, 160]
_WIDTHS = [16, 24, 32, 32, 40, 48, 64, 64, 72, 80, 96, 116, 128, 128, 144, 160, 192, 240, 256, 256]
_WIDTHS += [320, 384, 480, 512, 512, 576, 672, 768, 960, 1024, 1280, 2048]
_KINDS = {"3x3": 26, "strided": 13, "1x1": 26, "shortcut": 4, "depthwise": 17, "stem": 6}
_KINDS |= {"grouped": 3, "wide": 3, "classifier": 1, "pooling": 1, "product": 7}
_TOKENS = [32, 50, 64, 77, 100, 145, 196, 256, 384, 512, 1024]
_FEATURES = [128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 3072]
_MOST_FLOPS, _MOST_ELEMENTS, _MOST_WEIGHTS = 1.5e9, 3 << 20, 5 << 20


def generated_task(random: Random, target: Target, threads: int) -> Task:
    kind = random.choices(list(_KINDS), list(_KINDS.values()))[0]
    while not _is_realistic(problem := _sized(random, kind)):
        pass
    problem = _with_epilogue(random, _laid_out(random, problem, kind))
    return Task(problem, target, threads, problem.constant_weights and random.random() < 0.5)


def _sized(random: Random, kind: str) -> Problem:
    size, groups = random.choice(_SIZES), 1
    channels, filters = random.choice(_WIDTHS), random.choice(_WIDTHS)
    kernel, stride = 3, 1
    if kind in ("3x3", "strided"):
        filters = random.choice([filters, channels, 2 * channels])
        stride = 1 + (kind == "strided")
    elif kind in ("1x1", "shortcut", "classifier"):
        kernel, stride = 1, 1 + (kind == "shortcut")
        size = 1 if kind == "classifier" else size
    elif kind in ("depthwise", "pooling"):
        groups, channels, filters = channels, 1, 1
        kernel = 3 if kind == "pooling" else random.choice([3, 3, 3, 3, 5, 5, 7])
        stride = random.choice([1, 1, 2])
    elif kind == "product":
        size, kernel = random.choice(_TOKENS), 1
        channels, filters = random.choice(_FEATURES), random.choice(_FEATURES)
    elif kind == "stem":
        size, channels = random.choice([96, 128, 192, 224, 256, 299, 416]), 3
        filters = random.choice([16, 24, 32, 48, 64, 96])
        kernel, stride = random.choice([(3, 1), (3, 2), (3, 2), (5, 2), (7, 2), (7, 2), (4, 4)])
    elif kind == "grouped":
        channels = filters = random.choice([4, 8, 16, 24, 32])
        groups, stride = random.choice([2, 4, 8, 16, 32]), random.choice([1, 1, 2])
    else:
        kernel = random.choice([5, 7])
    pad = (kernel - 1) // 2 * (random.random() < 0.93 or size < 2 * kernel)
    columns = Window(size, (size + 2 * pad - kernel) // stride + 1, kernel, stride, pad=pad)
    rows = Window(size, size) if (kind, kernel) == ("wide", 7) else columns
    rows = Window() if kind == "product" else rows
    unset, batch = Operand("f32", ()), random.choice([1] * 14 + [2, 4])
    return Problem(batch, groups, channels, filters, (Window(), rows, columns), unset, unset, unset)


def _is_realistic(problem: Problem) -> bool:
    elements = max(prod(e.values()) for e in (problem.image_extents, problem.output_extents))
    is_small = elements <= _MOST_ELEMENTS and problem.weight_bytes // 4 <= _MOST_WEIGHTS
    least = 2e5 if problem.channels == 1 or problem.extents["w"] == 1 else 4e6
    return is_small and least <= problem.flops <= _MOST_FLOPS


def _laid_out(random: Random, problem: Problem, kind: str) -> Problem:
    """Mostly channels last, as between the kernels of a network, whose input is in planes."""
    in_planes = random.random() < 0.07
    reads_planes = in_planes or (kind == "stem" and random.random() < 0.6)
    image = Operand.dense("f32", problem.image_extents, "ngcdhw" if reads_planes else "ndhwgc")
    output = Operand.dense("f32", problem.output_extents, "ngkdhw" if in_planes else "ndhwgk")
    problem = replace(problem, image=image, output=output)
    if kind == "pooling":
        return replace(problem, weights=None, combine="max", pad_value="-inf")
    is_constant = random.random() < (0.5 if in_planes else 0.92)
    order = WEIGHT_AXES if is_constant or in_planes else random.choice(["gkqrsc", "qrscgk"])
    weights = Operand.dense("f32", problem.weight_extents, order)
    return replace(problem, weights=weights, constant_weights=is_constant)


def _with_epilogue(random: Random, problem: Problem) -> Problem:
    """None, or a bias, perhaps a residual, and a ReLU."""
    if problem.weights is None or random.random() < 0.4:
        return problem
    per_filter = {a: n if a in "gk" else 1 for a, n in problem.output_extents.items()}
    extras = [Operand.dense("f32", per_filter, OUTPUT_AXES)]
    extras += [problem.output] * (random.random() < 0.25)
    steps = FormulaBuilder()
    total = steps.input("f32", 0)
    for number in range(len(extras)):
        total = steps.add("arith.addf", "f32", total, steps.input("f32", number + 1))
    total = steps.add("arith.maximumf", "f32", total, steps.add("const", "f32", literal=0.0))
    return replace(problem, epilogue=steps.finish(total), extras=tuple(extras))
