"""The device and the backend that the options name."""

from tilestep.passes.gpu.backend import GpuBackend
from tilestep.passes.measure.backend import Compiler, LocalBackend
from tilestep.passes.mlir.build import MLIR
from tilestep.plugin.gpus import gpu_for
from tilestep.plugin.options import Options

# More would wait for the one core that measures.
_MOST_BUILDERS = 3


def compiler_named(name: str) -> Compiler:
    if name == "mlir":
        return MLIR
    from tilestep.passes.tvm.build import TVM

    return TVM


def backend_for(options: Options) -> LocalBackend:
    if options.api:
        # A software device needs every core while it is timed.
        return GpuBackend(builders=0 if gpu_for(options).is_software else _MOST_BUILDERS)
    return LocalBackend(compiler_named(options.backend), options.threads, builders=_MOST_BUILDERS)
