"""The contract of a backend, on both of them, and what only TVM must declare."""

import runpy
from contextlib import closing
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import tvm
from generators import random_schedule, random_task
from support import INPUTS, ROOT, assert_close, cli, dense_task

import tilestep
from tilestep import IllegalDecision, Schedule, Timed
from tilestep.passes.measure.backend import LocalBackend
from tilestep.passes.tvm import rules
from tilestep.plugin.devices import compiler_named
from tilestep.schedules.backend import Rival
from tilestep.schedules.transaction import Savepoint

DENSE = dense_task(16, 40, 13, 3)


@pytest.fixture(scope="module", params=["mlir", "tvm"])
def backend(request):
    with closing(LocalBackend(compiler_named(request.param), 1)) as opened:
        # By its own time on the core, no other process can make a kernel seem slow.
        clock = "import time; time.perf_counter = time.thread_time"
        assert opened.worker.call(60, exec, clock) is None
        yield opened


@pytest.mark.parametrize(
    ("task", "text"),
    [
        (DENSE, ""),
        (DENSE, "direct vectorize(k,4) registers(k=8,w=4) unroll(c,3) reorder(k,h,w) tile(h,5)"),
        (DENSE, "direct vectorize(w,4) registers(k=3,w=8) pack(output)"),
        (dense_task(24, 36, 9, 3, 2, groups=3), "direct"),
        (dense_task(20, 20, 11, 5, groups=20), "direct vectorize(g) unroll(s,5)"),
        (dense_task(8, 24, 7, 1), "matmul tile(w,20)"),
        (dense_task(8, 16, 9, 3, threads=2), "direct parallel(h=2)"),
    ],
)
def test_a_measurement_is_verified_and_vectorised(backend, task, text):
    outcome = backend.measure(task, Schedule.parse(text))
    assert isinstance(outcome, Timed), outcome
    assert outcome.error < 1e-5
    assert backend.is_vectorised(task, Schedule.parse(text))


def test_transactions_probe_measure_and_roll_back(backend):
    root = Savepoint(DENSE, backend, str)
    with root.transaction() as step:
        step.apply("direct vectorize(k,4) registers(k=8,w=4)")
        assert step.probe().seconds < 1
        with step.transaction() as inner:
            inner.apply("tile(h,4)")
            assert inner.probe().seconds < 1
            assert inner.measure().verified
        with pytest.raises(IllegalDecision, match="its extent"):
            step.apply("tile(k,41)")
        step.commit()
    assert root.ir == "direct vectorize(k,4) registers(k=8,w=4)"


def test_a_race_and_a_rival_tell_scalar_code_from_vectors(backend):
    slow, fast = map(Schedule.parse, ("direct vectorize(k,1) registers(k=1)", "direct"))
    slower, faster = backend.race([DENSE], {DENSE: [slow, fast]}, 0.05)[DENSE]
    assert slower > faster
    assert backend.measure(DENSE, slow, Rival(fast, 1.0)).seconds > 1


def test_the_inner_loop_and_the_roofline(backend):
    loop = backend.inner_loop(
        dense_task(64, 32, 12, 1),
        Schedule.parse("direct vectorize(k,4) registers(k=8,w=4) unroll(c,1)"),
    )
    assert loop.operations % 8 == 0
    assert len(loop.instructions) < 4 * loop.operations
    assert 0.2 < loop.share_of_peak < 2.5
    assert min(backend.peak(DENSE), *backend.bandwidths(DENSE)) > 1e8


def test_tvm_on_random_problems_and_schedules():
    pairs = []
    for seed in range(500):
        task = random_task(random := Random(seed))
        for _ in range(0 if rules.problem_objection(task.problem) else 10):
            try:
                rules.resolve(task, schedule := random_schedule(random, task))
            except IllegalDecision:
                continue
            pairs.append((task, schedule))
            break
    assert len(pairs) >= 15
    with closing(LocalBackend(compiler_named("tvm"), 1)) as backend:
        assert [pair for pair in pairs[:15] if not isinstance(backend.verify(*pair), float)] == []


@pytest.mark.parametrize(
    ("text", "reason"),
    [("winograd(2,2)", "only rearrange"), ("prefetch", "no primitive"), ("tile(c,8)", "partial")],
)
def test_what_tvm_cannot_express_is_refused_with_the_reason(text, reason):
    with tilestep.Lowering("mb1ic16ih9oc16kh3", backend="tvm").transaction() as step:
        with pytest.raises(IllegalDecision, match=reason):
            step.apply(text)
        assert not step.schedule


def test_a_problem_that_tvm_cannot_take_is_named_and_still_built():
    with pytest.warns(UserWarning, match="not tuned, as the TVM backend takes no transposed"):
        result = tilestep.tune(INPUTS / "torch_transposed.mlir", backend="tvm", trials=1)
    assert [layer.origin for layer in result.layers] == ["guessed"]
    assert rules.problem_objection(replace(DENSE.problem, accumulate=True))


def test_the_winner_as_a_scheduled_function(tmp_path):
    done = cli(
        "tune", "mb1ic8ih9oc24kh3", "--backend", "tvm", "--trials", 3, "-o", tmp_path / "k.py"
    )
    assert done.returncode == 0, done.stderr
    assert '"backend": "tvm"' in cli("db", "list", "--json").stdout
    result = tilestep.apply("mb1ic8ih9oc24kh3", backend="tvm")
    kernel = result.tvm_kernels()["layer0"]
    function = runpy.run_path(str(tmp_path / "k.py"))["Module"]["layer0"]
    assert function.attrs["tilestep.schedule"] == result.layers[0].schedule
    rng = np.random.default_rng(0)
    image, weights = rng.random((9, 9, 8), "f"), rng.random((24, 8, 3, 3), "f")
    tensors = [
        *map(tvm.runtime.tensor, (image, kernel.prepack(weights), np.zeros((7, 7, 24), "f")))
    ]
    tvm.tirx.build(function, target="llvm")["layer0"](*tensors)
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (0, 1))
    assert_close(tensors[2].numpy(), np.einsum("hwcrs,kcrs->hwk", windows, weights))


def test_the_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "tvm_backend.py"))
    assert capsys.readouterr().out == "corner 64.0, centre 144.0\n"
