"""The GPU generator's kernels: right on each API, valid to each API's tools, and free of races."""

import subprocess
import sys
from pathlib import Path

import pytest
from gpu_differential import mismatches, random_pairs
from gpu_support import only, spilled_bytes, tool
from support import dense_task

from tilestep import IllegalDecision, Schedule
from tilestep.passes.gpu.candidates import compile_layer
from tilestep.passes.mlir.host import host_target
from tilestep.schedules.gpu.target import CUDA_CHIPS, PORTABLE, Gpu
from tilestep.schedules.rules import resolve
from tilestep.schedules.space import Space

H100 = CUDA_CHIPS["sm_90"]


def test_random_layers_and_schedules(api):
    first = 1000 + 100 * len(api)
    assert list(mismatches(api, range(first, first + 6))) == []


def test_the_random_schedules_cover_every_decision():
    plans = [resolve(task, schedule) for _, task, schedule in random_pairs(H100, range(150))]
    assert len({type(plan.nest) for plan in plans}) == 4
    assert len({(plan.staging, plan.buffers) for plan in plans}) == 7
    assert all(
        len({getattr(plan, name) for plan in plans}) > 2
        for name in ("vector", "rows", "columns", "threads", "step", "unroll", "split")
    )


def test_spirv_is_valid(tmp_path):
    for _, task, schedule in random_pairs(PORTABLE["vulkan"], range(6)):
        for kernel in compile_layer(task, schedule).kernels:
            (tmp_path / "kernel.spv").write_bytes(kernel.binary)
            command = [tool("spirv-val"), "--target-env", "vulkan1.1", tmp_path / "kernel.spv"]
            subprocess.run(command, check=True)


@pytest.mark.parametrize(
    ("sizes", "groups"), [((64, 64, 56, 3), 1), ((384, 96, 14, 1), 1), ((96, 96, 56, 3, 2), 96)]
)
def test_first_guesses_assemble_without_spills(sizes, groups, tmp_path):
    task = dense_task(*sizes, groups=groups, target=H100)
    for guess in Space(task).first_guesses():
        for kernel in compile_layer(task, guess.schedule).kernels:
            assert spilled_bytes(kernel.binary, tmp_path) == 0


UNDER_OCLGRIND = """
import sys
import numpy as np
from support import dense_task
from tilestep import Schedule
from tilestep.passes.gpu.candidates import compile_layer
from tilestep.passes.gpu.hosts import host_of
from tilestep.passes.gpu.session import Loaded
import msgspec

host = host_of("opencl", 0)
assert "Oclgrind" in host.gpu.model
for text in sys.argv[2:]:
    program = compile_layer(dense_task(12, 10, 5, 3, target=host.gpu), Schedule.parse(text))
    for i, kernel in enumerate(program.kernels):
        spoiled = kernel.binary.replace(sys.argv[1].encode(), b"")
        program.kernels[i] = msgspec.structs.replace(kernel, binary=spoiled)
    buffers = [host.allocate(buffer.size) for buffer in program.buffers]
    for each in program.bodies[0].uploads:
        host.write(buffers[each.buffer], np.ones(each.size // 4, "f"))
    Loaded(host, program).record(program.bodies[0].launches, buffers)(1)
"""
STAGED = "registers(p=2,k=4) workgroup(p=4,k=2) staging(both) step(8)"


def oclgrind(*schedules, without=""):
    command = [tool("oclgrind"), "--data-races", sys.executable, "-c", UNDER_OCLGRIND, without]
    folder = Path(__file__).parent
    done = subprocess.run([*command, *schedules], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@only("opencl")
def test_oclgrind_finds_no_race_and_no_stray_access(api):
    others = f"winograd(2,2) {STAGED}", "depthwise registers(p=2,k=4) split(2)"
    gemms = (f"implicit_gemm {STAGED} {rest}" for rest in ("buffers(1)", "buffers(2) split(3)"))
    assert oclgrind(*gemms, *others) == ""
    assert "data race" in oclgrind(STAGED, without="barrier(CLK_LOCAL_MEM_FENCE);")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("workgroup(p=32,k=32)", "at most 256 threads"),
        ("registers(p=4,k=4) workgroup(p=16,k=16) staging(both) step(128)", "workgroup memory"),
        ("registers(p=16,k=16)", "registers"),
        ("depthwise staging(both)", "stages nothing"),
        ("winograd(6,6)", "at most 7"),
        ("pointwise", "1×1 filters"),
        ("vector(3)", "1, 2 or 4"),
        ("step(4) step(8)", "decided twice"),
        ("registers(w=4)", "the axes are p and k"),
        ("tile(k,8)", "no decision for a GPU"),
    ],
)
def test_what_passes_the_devices_limits_is_illegal(text, cause):
    with pytest.raises(IllegalDecision, match=cause):
        resolve(dense_task(64, 64, 28, 3, target=PORTABLE["vulkan"]), Schedule.parse(text))


def test_a_cpu_takes_no_decision_of_a_gpu():
    with pytest.raises(IllegalDecision, match="no decision for a CPU"):
        resolve(dense_task(8, 8, 8, 3, target=host_target()), Schedule.parse("staging(both)"))


def test_the_space_follows_the_devices_limits():
    def largest(threads, shared):
        gpu = Gpu.of("vulkan", "", "gpu", 8, threads, shared)
        space = Space(dense_task(128, 128, 56, 3, target=gpu))
        guess = space.complete(Schedule.parse("implicit_gemm staging(both)"))
        plans = [c.plan for i in range(1, len(space.stages)) for c in space.alternatives(guess, i)]
        return max(plan.threads for plan in plans), max(plan.shared_bytes for plan in plans)

    small, large = largest(128, 16 << 10), largest(1024, 48 << 10)
    assert small[0] == 128 < large[0]
    assert small[1] <= 16 << 10 < large[1]
