"""Compiled routines on disk."""

import os

import pytest
from support import dense_task

from tilestep import Schedule
from tilestep.passes.measure.bench import ConvBench
from tilestep.passes.mlir import cache, llvm, objects
from tilestep.passes.mlir.build import build_kernel
from tilestep.passes.mlir.kernels import arithmetic

TASK = dense_task(8, 16, 10, 3)


@pytest.fixture
def as_a_new_process(tmp_path, monkeypatch):
    """Builds the kernel, and also returns how many routines LLVM compiled."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compile_ir, calls = llvm.compile_ir, []
    monkeypatch.setattr(llvm, "compile_ir", lambda *a: calls.append(a) or compile_ir(*a))

    def build():
        calls.clear()
        objects._compile.cache_clear()
        return build_kernel(TASK, Schedule.parse("direct")), len(calls)

    yield build
    objects._compile.cache_clear()


def test_a_routine_is_compiled_once_unless_its_copy_is_damaged(as_a_new_process, tmp_path):
    (_, first), (kernel, second) = as_a_new_process(), as_a_new_process()
    assert first > 1
    assert second == 0
    assert ConvBench(TASK).check(kernel) < 1e-5
    kept = next((tmp_path / "tilestep" / "kernels").iterdir())
    kept.write_bytes(kept.read_bytes()[:-8] + bytes(range(8)))
    assert as_a_new_process()[1] == 1


def test_other_code_under_the_same_name_is_not_mistaken_for_it(as_a_new_process, monkeypatch):
    as_a_new_process()
    monkeypatch.setattr(arithmetic, "fma", lambda a, b, total: arithmetic.add(a, total))
    assert ConvBench(TASK).check(as_a_new_process()[0]).kind == "wrong"


def test_a_full_cache_keeps_what_was_used_last(tmp_path):
    for age in range(5):
        (tmp_path / str(age)).write_bytes(bytes(100))
        os.utime(tmp_path / str(age), (1000 - age, 1000 - age))
    cache.trim(tmp_path, 250)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["0", "1"]
