"""Measures the roofline of this machine, in code from the generator that makes the kernels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tilestep.passes.measure import busy
from tilestep.passes.measure.buffers import Fenced
from tilestep.passes.measure.timing import timer_of
from tilestep.passes.mlir import machine_code, objects
from tilestep.passes.mlir.kernels import arithmetic
from tilestep.passes.mlir.kernels.builder import Index, Ix, Values, constant, fold, loop
from tilestep.passes.mlir.kernels.routine import Routine, describe
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.elements import dtype_of

_PEAK_SUMS, _PEAK_STEPS, _PEAK_CALLS = 12, 1000, 200
_READ_SUMS, _READ_BYTES, _MOST_BYTES = 8, 16 << 20, 256 << 20


def peak_routine(target: Target, element: str, sums: int = _PEAK_SUMS) -> Routine:
    arguments = Index(None), View(None, element), target.lanes(element), sums
    return describe(_multiply_in_place, arguments, [])


def measure_peak(target: Target, element: str, chains: int = _PEAK_SUMS) -> float:
    """Operations a second of one core that runs nothing but independent chains of FMAs."""
    run = objects.load_repeated(peak_routine(target, element, chains), target)
    sums = np.ones(chains * target.lanes(element), dtype_of(element))
    timer = busy.watched()(timer_of(lambda: run(_PEAK_CALLS, [sums.ctypes.data])))
    return 2 * sums.size * _PEAK_STEPS * _PEAK_CALLS / min(timer(1) for _ in range(40))


def measure_clock(target: Target) -> float:
    """Cycles a second under vector work, from one chain of FMAs whose latency llvm-mca knows."""
    chain = machine_code.inner_loop(objects.assembly_of(peak_routine(target, "f32", 1), target))
    trips = measure_peak(target, "f32", 1) / 2 / target.lanes("f32")
    return trips * machine_code.cycles_a_trip(chain, target)


def measure_bandwidths(target: Target) -> tuple[float, float, float]:
    """Bytes a second that one core reads from L2, from L3 and from memory."""
    beyond_l2 = min(4 * target.l2, (target.l2 + target.l3) // 2)
    return _read(target, target.l2 // 2), _read(target, beyond_l2), measure_memory(target, 1)


def measure_memory(target: Target, threads: int) -> float:
    """Bytes a second that so many cores together read from memory."""
    size = max(_READ_BYTES, min(6 * target.l3, _MOST_BYTES) // threads)
    return _read(target, size, threads)


def _read(target: Target, size: int, threads: int = 1) -> float:
    buffers, passes = [Fenced(size // 4, "f32") for _ in range(threads)], _READ_BYTES // size or 1
    for buffer in buffers:
        buffer.array[:] = 0
    arguments = Index(None), View(None, "f32"), target.lanes("f32"), size // 4
    run = objects.load_repeated(describe(_add_up, arguments, []), target)
    with ThreadPoolExecutor(threads) as pool:
        each = pool.map if threads > 1 else map
        timer = timer_of(lambda: list(each(lambda own: run(passes, [own.address]), buffers)))
        timer = timer if threads > 1 else busy.watched()(timer)  # else it waits for the others
        return threads * size * passes / min(timer(1) for _ in range(8))


def _multiply_in_place(calls: Ix, buffer: View, lanes: int, chains: int) -> None:
    rows = [buffer.laid_out({"x": 1}).at(x=i * lanes) for i in range(chains)]
    # Arm's FMA overwrites its addend, so any other form would need a copy for each.
    tiny = constant(1e-30, buffer.type, lanes)
    sums = fold(
        0,
        calls * _PEAK_STEPS,
        1,
        [row.load("x", lanes, lanes) for row in rows],
        lambda _, sums: [arithmetic.fma(total, tiny, total) for total in sums],
    )
    for row, total in zip(rows, sums, strict=True):
        row.store(total, "x", lanes)


def _add_up(calls: Ix, buffer: View, lanes: int, count: int) -> None:
    row, step = buffer.laid_out({"x": 1}), _READ_SUMS * lanes

    def add(start: Ix, sums: Values) -> Values:
        vectors = (row.at(x=start + i * lanes).load("x", lanes, lanes) for i in range(_READ_SUMS))
        return list(map(arithmetic.add, vectors, sums))

    for _ in loop(0, calls):
        zeros = [constant(0.0, buffer.type, lanes)] * _READ_SUMS
        for i, total in enumerate(fold(0, count // step * step, step, zeros, add)):
            row.at(x=i * lanes).store(total, "x", lanes)
