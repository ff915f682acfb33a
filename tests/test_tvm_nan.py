"""NaN in TVM builds, against NumPy."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import tvm
from support import dense_task
from tvm import relax

from tilestep import IllegalDecision, Schedule
from tilestep.passes.mlir.machine_code import computes_in_vectors
from tilestep.passes.tvm import rules
from tilestep.passes.tvm.decisions import TvmKernel, scheduled_function
from tilestep.plugin.tvm import pipeline
from tilestep.schedules.formula import FormulaBuilder

TARGET = tvm.target.Target.from_device(tvm.cpu())
SPECIAL = [np.nan, -np.inf, -2, 0, 1, 2, 7, np.inf]


def pooled(x):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3)).max(axis=(-2, -1))


@pytest.mark.parametrize("backend", ["mlir", "tvm"])
def test_relu_clip_and_pools_keep_nan_after_a_layer_and_alone(backend):
    builder, nn = relax.BlockBuilder(), relax.op.nn
    ops = [
        (nn.relu, lambda x: np.maximum(x, 0)),
        (lambda x: relax.op.clip(x, 0.0, 6.0), lambda x: np.clip(x, 0, 6)),
        (lambda x: nn.max_pool2d(x, 3, padding=1), pooled),
    ]
    first, second = (relax.Var(n, relax.TensorType((1, 16, 6, 6), "float32")) for n in "ab")
    double = relax.const(np.full((16, 1, 1, 1), 2, "f4"))
    with builder.function("main", [first, second]):
        with builder.dataflow():
            after = [op(builder.emit(nn.conv2d(first, double, groups=16))) for op, _ in ops]
            alone = [op(builder.emit(relax.op.flip(second, 1))) for op, _ in ops]
            results = builder.emit_output(tuple(map(builder.emit, after + alone)))
        builder.emit_func_output(results)
    flow = pipeline(backend=backend, measure=False)
    machine = relax.VirtualMachine(
        tvm.compile(builder.get(), TARGET, relax_pipeline=flow), tvm.cpu()
    )
    x = np.random.default_rng(0).normal(0, 5, (1, 16, 6, 6)).astype("f4")
    x.reshape(-1)[::37] = np.nan
    actual = machine["main"](tvm.runtime.tensor(x), tvm.runtime.tensor(x))
    expected = [right(given) for given in (2 * x, x[:, ::-1]) for _, right in ops]
    for ours, right in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours.numpy(), right)


@pytest.mark.parametrize("schedule", ["vectorize(g,4) registers(g=8,w=4)", "vectorize(w,4)"])
def test_a_scheduled_pool_keeps_nan(schedule):
    task = dense_task(16, 16, 7, 3, groups=16)
    pool = replace(task.problem, weights=None, constant_weights=False, combine="max")
    task = replace(task, problem=replace(pool, pad_value="-inf"))
    function = scheduled_function(rules.resolve(task, Schedule.parse(f"direct {schedule}")))
    x = np.random.default_rng(0).normal(-1, 1, (7, 7, 16)).astype("f4")
    x.reshape(-1)[::37] = np.nan
    image, output = tvm.runtime.tensor(x), tvm.runtime.tensor(np.zeros_like(x))
    tvm.tirx.build(function, target=TARGET)["main"](image, output)
    right = pooled(x.transpose(2, 0, 1)[None])[0].transpose(1, 2, 0)
    np.testing.assert_array_equal(output.numpy(), right)


def after_a_copy(make, a, b):
    """The epilogue that `make` adds, on every lane of a layer that passes `a` on unchanged."""
    steps, task = FormulaBuilder(), dense_task(len(a), len(a), 1, 1, groups=len(a))
    epilogue = steps.finish(make(steps, steps.input("f32", 0), steps.input("f32", 1)))
    problem = replace(task.problem, epilogue=epilogue, extras=(task.problem.output,))
    plan = rules.resolve(replace(task, problem=problem), Schedule.parse("direct vectorize(g)"))
    kernel = TvmKernel(plan, scheduled_function(plan))
    built = tvm.tirx.build(kernel.function, target=TARGET)
    arrays = a, kernel.prepack(np.ones(len(a), "f4")), b, np.zeros_like(a)
    built["main"](*(tensors := list(map(tvm.runtime.tensor, arrays))))
    assert computes_in_vectors(built.inspect_source("asm"))
    return tensors[-1].numpy()


@pytest.mark.parametrize("name", ["maximum", "minimum", "maxnum", "minnum"])
@pytest.mark.parametrize("is_constant", [False, True])
def test_each_extreme_of_an_epilogue(name, is_constant):
    a, b = np.array(list(product(SPECIAL, SPECIAL)), "f4").T.copy()

    def make(steps, x, y):
        other = steps.add("const", "f32", literal=1.0) if is_constant else y
        return steps.add(f"arith.{name}f", "f32", other, x)

    right = {"maxnum": np.fmax, "minnum": np.fmin}.get(name) or getattr(np, name)
    np.testing.assert_array_equal(after_a_copy(make, a, b), right(a, 1 if is_constant else b))


@pytest.mark.parametrize("with_itself", [False, True])
def test_every_comparison_of_an_epilogue(with_itself):
    """Each of the 16 sets one bit of the result."""
    a, b = np.array(list(product(SPECIAL, SPECIAL)), "f4").T.copy()

    def make(steps, x, y):
        total = zero = steps.add("const", "f32", literal=0.0)
        for predicate in range(16):
            holds = steps.add("arith.cmpf", "i1", x, x if with_itself else y, literal=predicate)
            bit = steps.add("const", "f32", literal=2.0**predicate)
            chosen = steps.add("arith.select", "f32", holds, bit, zero)
            total = steps.add("arith.addf", "f32", total, chosen)
        return total

    other = a if with_itself else b
    unordered = np.isnan(a) | np.isnan(other)
    orders = [a == other, a > other, a >= other, a < other, a <= other, (a < other) | (a > other)]
    tests = [False, *orders, ~unordered, *(each | unordered for each in orders), unordered, True]
    right = sum(holds * 2.0**predicate for predicate, holds in enumerate(tests))
    np.testing.assert_array_equal(after_a_copy(make, a, b), right)


def test_an_epilogue_that_tvm_has_no_op_for_is_refused_by_name():
    steps = FormulaBuilder()
    total = steps.input("f32", 0)
    is_nan = steps.add("arith.cmpf", "i1", total, total, literal=14)
    epilogue = steps.finish(steps.add("arith.uitofp", "f32", is_nan))
    task = dense_task(16, 16, 7, 3)
    task = replace(task, problem=replace(task.problem, epilogue=epilogue))
    with pytest.raises(IllegalDecision, match=r"takes no arith\.uitofp"):
        scheduled_function(rules.resolve(task, Schedule()))
