"""A kernel of nothing but products, by which the device's peak is measured."""

from functools import reduce

from tilestep.passes.gpu.kernels.calls import KernelCalls, Storage
from tilestep.passes.gpu.kernels.formulas import number
from tilestep.passes.gpu.kernels.tensors import GpuTensor
from tilestep.passes.mlir.kernels.arithmetic import add, fma
from tilestep.passes.mlir.kernels.builder import Ix, Values, fold

_CHAINS, _UNROLLED, _TRIPS = 16, 16, 32
_THREADS_A_UNIT = 2048


def peak_kernel(calls: KernelCalls) -> int:
    """Returns its operations."""
    threads = min(128, calls.gpu.most_threads)
    total = calls.gpu.units * _THREADS_A_UNIT // threads * threads
    with calls.kernel(threads, total // threads) as (workgroup, thread):
        cells, own = GpuTensor(Storage(total), {}).along("", 1), workgroup * threads + thread
        (seed,) = cells.load(own)

        def trip(_: Ix, sums: Values) -> Values:
            for _ in range(_UNROLLED):
                sums = [fma(each, number(0.5), seed) for each in sums]
            return sums

        sums = fold(0, _TRIPS, 1, [add(seed, number(i)) for i in range(_CHAINS)], trip)
        cells.store(own, [fma(reduce(add, sums), number(0.01), number(1))])
    return 2 * total * _CHAINS * _UNROLLED * _TRIPS
