"""Builders that spoil every kernel that unrolls its channels. The worker imports this."""

import ctypes
import time
from dataclasses import replace

from tilestep.passes.mlir.build import build_kernel


def is_spoiled(schedule):
    return "unroll(c,2)" in str(schedule)


def _spoiled(task, schedule, fault):
    kernel = build_kernel(task, schedule)
    return (
        replace(kernel, run=lambda *arguments: fault(kernel, *arguments))
        if is_spoiled(schedule)
        else kernel
    )


def wrong(task, schedule):
    """Faster than any right kernel, since it does nothing."""
    return _spoiled(task, schedule, lambda *_: None)


def crashing(task, schedule):
    return _spoiled(task, schedule, lambda *_: ctypes.string_at(0))


def hanging(task, schedule):
    return _spoiled(task, schedule, lambda *_: time.sleep(3600))


def overrunning(task, schedule):
    def shifted(kernel, calls, addresses):
        kernel.run(calls, [addresses[0] + 128, *addresses[1:]])

    return _spoiled(task, schedule, shifted)
