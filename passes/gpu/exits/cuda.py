"""PTX, through NVVM. It needs no CUDA toolkit, and so nothing of libdevice."""

from functools import partial
from math import log

from mlir import ir
from mlir.dialects import arith

from tilestep.passes.gpu.exits.common import attribute_shared_memory, binary_in, replace_ops
from tilestep.passes.mlir.kernels.arithmetic import intrinsic
from tilestep.passes.mlir.kernels.builder import Value, integer
from tilestep.passes.mlir.objects import run_passes
from tilestep.schedules.gpu.target import Gpu

_INTRINSICS = {"fma": "fma", "sqrt": "sqrt", "absf": "fabs"}
_INTRINSICS |= {name: name for name in ("floor", "ceil", "roundeven")}
_BOUND = b".minnctapersm 1\n"


def declare(function: ir.Operation) -> None:
    attribute_shared_memory(function)
    # Otherwise ptxas may spill a few registers, to fit one more workgroup into a unit.
    function.attributes["nvvm.minctasm"] = integer(1, "i32")
    simple = {f"math.{op}": partial(intrinsic, name) for op, name in _INTRINSICS.items()}
    exponentials = {
        "math.exp": lambda x: intrinsic("nvvm.ex2.approx", _times(x, 1 / log(2))),
        "math.log": lambda x: _times(intrinsic("nvvm.lg2.approx.f", x), log(2)),
    }
    replace_ops(function, simple | exponentials)


def translate(module: ir.Module, gpu: Gpu) -> bytes:
    run_passes(
        module,
        "gpu.module(convert-scf-to-cf,"
        "convert-gpu-to-nvvm{index-bitwidth=32 use-bare-ptr-memref-call-conv=1},"
        "canonicalize,cse,reconcile-unrealized-casts),"
        f"nvvm-attach-target{{chip=sm_{gpu.ptx_chip} features=+ptx80 O=3}},"
        "gpu-module-to-binary{format=isa}",
    )
    # The schedule says what is unrolled. ptxas would unroll more, until it ran out of registers.
    return binary_in(module).rstrip(b"\0").replace(_BOUND, _BOUND + b'.pragma "nounroll";\n')


def _times(x: Value, factor: float) -> Value:
    return arith.mulf(x, arith.constant(x.type, factor))
