"""Measures what subnormal numbers cost a model, which depends on its values and not on its sizes.

Training leaves dead channels with tiny weights, whose results then underflow. Many x86 cores stall
on those. So such a model is built, and profiled with subnormal numbers and with zeros for them.
"""

import ctypes
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from tilestep.passes.built import Built
from tilestep.passes.graph.nodes import Convolution
from tilestep.passes.measure.cores import usable_cores
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.network import Network
from tilestep.passes.mlir.reader.access import is_ranked
from tilestep.passes.mlir.reader.shapes import FURTHER_COPY, public_functions
from tilestep.passes.mlir.reader.structured import enclosing_function
from tilestep.passes.simulated.work import CountedWork
from tilestep.plugin.options import Options
from tilestep.plugin.sample_files import noise_for
from tilestep.plugin.tuning import fused_network, recorded_choices
from tilestep.schedules.cpu.machine import Machine
from tilestep.schedules.cpu.target import INSTRUCTION_SETS
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import TilestepError
from tilestep.schedules.limits import MOST_COMPILE_SECONDS
from tilestep.schedules.sizes import typical

_FAINT = 2.0**24  # times the least normal number
_ROUNDS = 5
_NOISE = 1.2  # an op that is slower by less does not stall
_CONTROL_WORD, _FLUSH = 7, 0x8040  # MXCSR's place in `fenv_t`, and its bits FTZ and DAZ

_Times = Mapping[tuple[str, str], float]  # by an op's name and its kernel
_Shapes = Mapping[str, Sequence[Sequence[int]]]  # of each function's inputs


class Stalls:
    """Only a model with faint weights is measured, once for each instruction set that is asked."""

    def __init__(
        self, network: Network, work: Sequence[CountedWork], options: Options, host: Machine
    ):
        self._source, self._work, self._options, self._host = network.source, work, options, host
        is_x86 = host_target().isa.architecture == "x86_64"
        self._is_prone = is_x86 and network.is_whole and _has_faint_weights(network)
        self._known: dict[str, _Times] = {}

    def on(self, machine: Machine) -> list[float]:
        """For one run of each op. Vectors wider than this CPU's stall as long, but less often."""
        isa, own = INSTRUCTION_SETS[machine.isa], host_target().isa
        if not self._is_prone or isa.architecture != own.architecture:
            return [0.0] * len(self._work)
        real = isa if {*isa.features} <= {*own.features} else own
        if real.name not in self._known:
            self._known[real.name] = self._measure(None if real == own else real.name)
        scale = real.vector_bytes / isa.vector_bytes * self._host.clock / machine.clock
        keys, runs = [(x.locations[0], x.kernel) for x in self._work], Counter[object]()
        for key, each in zip(keys, self._work, strict=True):
            runs[key] += each.count
        stalls = self._known[real.name]
        return [stalls.get(key, 0) / runs[key] * scale / machine.cores for key in keys]

    def _measure(self, target: str | None) -> _Times:
        options = replace(self._options, target=target, threads=1)
        network = fused_network(self._source, options, is_whole=True)
        shapes, tasks = _typical_shapes(network), [site.task for site in network.sites]
        choices = recorded_choices(tasks, options)
        program = network.compile(lambda site: choices[site.task].schedule)
        job = partial(_stalls_of, program, shapes)
        return program.apart(job, "measuring subnormal numbers", MOST_COMPILE_SECONDS)


def _has_faint_weights(network: Network) -> bool:
    for weights in (node.weights for node in network.graph.nodes if isinstance(node, Convolution)):
        if weights and weights.is_constant and weights.type in ("f32", "f64"):
            sizes = np.abs(weights.value)
            if ((sizes > 0) & (sizes < _FAINT * np.finfo(sizes.dtype).smallest_normal)).any():
                return True
    return False


def _typical_shapes(network: Network) -> _Shapes:
    """A function with a copy for each `--shape` is simulated as its first copy."""
    reader, shapes = network.reading.reader, {}
    with reader.reading():
        holders = [enclosing_function(op).opview for op, _ in network.reading.layers]
        for function in public_functions(network.module):
            copies = (x for x in holders if x.type == function.type)
            first = next((x for x in copies if FURTHER_COPY not in x.attributes), function)
            shapes[function.name.value] = [
                list(map(typical, reader.dimensions.shape(each))) if is_ranked(each) else []
                for each in (function if function in holders else first).arguments
            ]
    return shapes


def _stalls_of(program: Built, shapes: _Shapes) -> _Times:
    os.sched_setaffinity(0, usable_cores()[:1])
    model = program.load()
    times: dict[tuple[str, str], Array] = defaultdict(lambda: np.zeros((_ROUNDS, 2)))
    for name, function in model.functions.items():
        inputs = list(map(noise_for, function.inputs, shapes[name]))
        with suppress(TilestepError):  # it cannot run on noise
            for turn, flushes in product(range(_ROUNDS), (0, 1)):
                with _control_bits(_FLUSH * flushes):
                    profile = function.profile(*inputs, seconds=0)
                for op in profile:
                    times[op.name, op.kernel][turn, flushes] += op.seconds
    least = {key: each.min(0).tolist() for key, each in times.items()}
    return {key: slow - fast for key, (slow, fast) in least.items() if slow > _NOISE * fast}


@contextmanager
def _control_bits(bits: int) -> Iterator[None]:
    maths, before = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    maths.fegetenv(before)
    during = type(before)(*before)
    during[_CONTROL_WORD] |= bits
    maths.fesetenv(during)
    try:
        yield
    finally:
        maths.fesetenv(before)
