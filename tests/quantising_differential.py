"""Dynamic quantisations between random neighbours, fused against apart. `COUNT [FIRST_SEED]`."""

import sys
from random import Random
from unittest.mock import patch

import numpy as np
from generators import random_schedule, runnable_targets
from onnx_support import parse_model, with_constants

from tilestep.passes.mlir import device
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import network_of
from tilestep.schedules.space import Space

# Each makes `t` from `x`, with the same shape.
MAKERS = {
    "map": "t = Tanh(x)",
    "transposing map": "u = Transpose <perm = [0, 1, 3, 2]> (x)  v = Neg(u)  t = Reshape(v, shape)",
    "norm": "t = LayerNormalization(x, gain)",
    "softmax": "t = Softmax(x)",
    "attention": "k = Transpose <perm = [0, 1, 3, 2]> (x)  u = MatMul(x, k)  p = Softmax(u)"
    "  t = MatMul(p, x)",
    "product": "t = MatMul(x, square)",
    "convolution": "t = Conv <pads = [1, 1, 1, 1]> (x, taps)",
    "pooling": "t = AveragePool <kernel_shape = [3, 1], pads = [1, 0, 1, 0]> (x)",
    "product of bytes": "a, b, c = DynamicQuantizeLinear(x)  u = MatMulInteger(a, bytes, c)"
    "  v = Cast <to = 1> (u)  t = Mul(v, b)",
}
READERS = {
    "product": "y = MatMulInteger(q, w, z)",
    "two products": "m = MatMulInteger(q, w, z)  n = MatMulInteger(q, other, z)  y = Max(m, n)",
    "pointwise": "y = ConvInteger(q, point, z)",
    "window": "y = ConvInteger <strides = [2, 1]> (q, window, z)",
    "padded": "y = ConvInteger <pads = [1, 1, 1, 1]> (q, window, z)",
}


def model_of(maker, reader, shape):
    (_, channels, _, width), rng = shape, np.random.default_rng(0)
    text = f"{MAKERS[maker]}  q, s, z = DynamicQuantizeLinear(t)  {READERS[reader]}"
    text = f"shape = Shape(x)  {text}" if "shape)" in text else text
    floats = {"gain": width, "square": (width, width), "taps": (channels, channels, 3, 3)}
    steps = {"w": (width, 40), "other": (width, 40), "bytes": (width, width)}
    steps |= {"point": (24, channels, 1, 1), "window": (24, channels, 2, 3)}
    arrays = {name: rng.standard_normal(sizes, "f") for name, sizes in floats.items()}
    arrays |= {name: rng.integers(-64, 64, sizes, "i1") for name, sizes in steps.items()}
    arrays["point"] *= 2  # so that it is widened where there is no VNNI
    model = parse_model(f"g (float[{','.join(map(str, shape))}] x) => (y, s, z) {{ {text} }}")
    return with_constants(model, **{k: v for k, v in arrays.items() if f" {k}" in text})


def built(model, random=None, **options):
    """Fused and apart, under the same schedules: random ones, or else the first guesses."""
    schedules, options = {}, Options.of(**options)

    def choose(site):
        if site.node not in schedules:
            is_drawn = random and random.random() < 0.6
            first = Space(site.task).first_guess().schedule
            schedules[site.node] = random_schedule(random, site.task) if is_drawn else first
        return schedules[site.node]

    def load():
        return network_of(read_input(model, options), options, True).compile(choose).load()

    with patch.object(device, "with_fused_quantising", lambda plan: plan):
        apart = load()
    return load(), apart


def assert_identical(fused, apart, x):
    for ours, expected in zip(fused(x), apart(x), strict=True):
        np.testing.assert_array_equal(ours, expected)


def kernels_of(compiled, x):
    return [op.kernel for op in compiled.profile(x, seconds=0)]


def check(seed):
    """Returns whether a range was noted, and whether a layer rounded."""
    random, rng = Random(seed), np.random.default_rng(seed)
    shape = [random.choice(x) for x in ([1, 2], [3, 16, 32], [2, 7, 29], [5, 16, 48, 64])]
    is_open = random.random() < 0.5
    declared = ["N", shape[1], "H", shape[3]] if is_open else shape
    model = model_of(random.choice([*MAKERS]), random.choice([*READERS, "product"]), declared)
    options = {"threads": random.choice([1, 1, 2, 3]), "shapes": shape if is_open else ()}
    targets = [None, None, *(target.isa.name for target in runnable_targets())]
    fused, apart = built(model, random, target=random.choice(targets), **options)
    for _ in range(12):
        sizes = [random.randint(1, 3), shape[1], random.randint(2, 40), shape[3]]
        x = rng.standard_normal(sizes if is_open else shape, "f") + random.choice([0, 0, 3, -3])
        x.flat[random.choice([0, -1, random.randrange(x.size)])] *= random.choice([1, 9, np.nan])
        assert_identical(fused, apart, x)
    kernels = kernels_of(fused, x)
    return np.array(["noted range" in kernels, any("rounding" in name for name in kernels)])


def main(count, first=0):
    fusions, failures = np.zeros(2, int), 0
    for seed in range(first, first + count):
        try:
            fusions += check(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {error!s:.400}", flush=True)
    print("of {}, {} noted a range and {} rounded; {} failed".format(count, *fusions, failures))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
