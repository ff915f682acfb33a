"""Long test of external weights: python tests/external_differential.py COUNT [FIRST_SEED]"""

import ctypes
import os
import sys
import tempfile
import warnings
from pathlib import Path
from random import Random

import numpy as np
from generators import random_schedule, random_stepped_task, random_task
from onnx import numpy_helper
from onnx_graphs import Graph
from onnx_support import assert_same, results_of

import tilestep
from tilestep.passes.graph.late import ExternalWeights, Late
from tilestep.passes.loader.entries import Entries, WeightLoader
from tilestep.passes.mlir.kernels import packing
from tilestep.passes.mlir.kernels.late_packing import pack_late
from tilestep.passes.mlir.kernels.recipe import Recipe
from tilestep.passes.mlir.library import runtime
from tilestep.schedules.rules import resolve


def packed_at_load(plan, weights, scales):
    tensors, count = {"w": weights, "s": scales}, packing.packed_weight_count(plan)
    recipe = Recipe(ExternalWeights(tensors, frozenset(tensors), ""))
    lates = [Late.whole(name, array.shape) for name, array in tensors.items()]
    recipe.stretch(count, lambda job: pack_late(plan, *lates, job))
    table = recipe.table()
    loader = WeightLoader([], table.ctypes.data, *runtime.loader_addresses())
    entries = Entries([], 1, lambda: None, table, loader=loader)
    tilestep.Model([], entries).load_weights(tensors)
    start = (entries._state[3] >> 24 << 12) + 128  # as `c/calls.c` keeps it
    return np.frombuffer(ctypes.string_at(start, 4 * count), np.float32)


def check_packing(seed):
    """The loader against the NumPy that packs built-in weights. Returns the family."""
    random, rng = Random(seed), np.random.default_rng(seed)
    task = random_task(random, [("f32", "f32")])
    while not task.problem.constant_weights:
        task = random_task(random, [("f32", "f32")])
    plan = resolve(task, random_schedule(random, task))
    shape = [task.problem.weight_extents[axis] for axis in "gkcqrs"]
    weights = rng.standard_normal(shape, np.float32)
    for axis in (1, 2):  # loud, faint, subnormal and empty filters and channels
        sizes = rng.choice([1, 1, 1, 1, 300, 1e-3, 0, 1e-40 if axis == 2 else 1], shape[axis])
        sizes[0] = 1  # NumPy's squares of a filter that is subnormal throughout would vanish
        weights *= np.expand_dims(sizes, [a for a in range(6) if a != axis]).astype("f")
    scales = rng.uniform(-2, 2, shape[:2]).astype("f")
    expected = packing.prepack_weights(plan, weights * scales[:, :, None, None, None, None])
    actual = packed_at_load(plan, weights, scales)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-6 * np.abs(expected).max())
    assert not ((actual != 0) & (np.abs(actual) < 1e-38) & (expected == 0)).any()
    return plan.family.name


def check_rounding(seed):
    """As `check_packing`, for weights that become steps. A word holds steps, or a scale."""
    random, rng = Random(seed), np.random.default_rng(seed)
    while (task := random_stepped_task(random)).problem.weights.type != "f32" or task.problem.tile:
        pass
    plan = resolve(task, random_schedule(random, task))
    shape = [task.problem.weight_extents[axis] for axis in "gkcqrs"]
    weights = rng.standard_normal(shape, np.float32) * 2.0 ** rng.integers(-6, 6, shape).astype("f")
    expected = packing.prepack_weights(plan, weights).view(np.float32)
    actual = packed_at_load(plan, weights, np.ones(shape[:2], "f"))
    differs = actual.view(np.int32) != expected.view(np.int32)
    np.testing.assert_allclose(actual[differs], expected[differs], rtol=1e-5, equal_nan=False)
    return plan.family.name


def check_retrained(seed):
    """A random graph gets other weights than it was built with, and so does ONNX Runtime."""
    graph, rng = Graph(seed), np.random.default_rng(seed)
    model = tilestep.apply(graph.model(), weights="external", algorithms="all").compile()
    stored = {each.name: numpy_helper.to_array(each) for each in graph.constants}
    new = {
        n: stored[n] * rng.uniform(0.7, 1.3, stored[n].shape).astype("f")
        for n in model.weight_names
    }
    graph.constants = [numpy_helper.from_array(x, name) for name, x in (stored | new).items()]
    model.load_weights(new)
    for number, feeds in enumerate(graph.feeds):
        assert_same(results_of(model, feeds), [graph._run(name, number) for name in graph.outputs])


def main(count, first=0):
    warnings.simplefilter("ignore")
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILESTEP_DB"] = str(Path(folder, "records.db"))
        checks = [(check_packing, seed) for seed in range(10 * first, 10 * (first + count))]
        for check in (check_rounding, check_retrained):
            checks += [(check, seed) for seed in range(first, first + count)]
        for check, seed in checks:
            try:
                check(seed)
            except Exception as error:
                failures += 1
                cause = " ".join(str(error).split())[:400]
                print(f"{check.__name__}({seed}): {type(error).__name__}: {cause}", flush=True)
    print(f"{len(checks) - failures} passed, {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
