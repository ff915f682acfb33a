"""The device and the backend that the options name."""

from importlib import import_module

from tilestep.passes.device import Device
from tilestep.passes.gpu.backend import GpuBackend
from tilestep.passes.measure.backend import Compiler, LocalBackend
from tilestep.passes.mlir.build import MLIR
from tilestep.passes.mlir.device import CpuDevice
from tilestep.plugin.gpus import gpu_for
from tilestep.plugin.options import Options
from tilestep.plugin.targets import target_for
from tilestep.schedules.gpu.target import Gpu

# More would wait for the one core that measures.
_MOST_BUILDERS = 3
# Each is imported only when it is asked for.
_OTHER_COMPILERS = {
    "tvm": ("tvm.build", "TVM"),
    "transform": ("transform.build", "TRANSFORM"),
    "script": ("transform.whole", "SCRIPT"),
}


def compiler_named(name: str) -> Compiler:
    if name == "mlir":
        return MLIR
    module, member = _OTHER_COMPILERS[name]
    compiler: Compiler = getattr(import_module(f"tilestep.passes.{module}"), member)
    return compiler


def device_for(options: Options) -> Device:
    target = target_for(options)
    if isinstance(target, Gpu):
        from tilestep.passes.gpu.device import GpuDevice

        return GpuDevice(target)
    return CpuDevice(target, options.threads, may_pair="paired" in options.algorithms)


def backend_for(options: Options) -> LocalBackend:
    if options.api:
        # A software device needs every core while it is timed.
        return GpuBackend(builders=0 if gpu_for(options).is_software else _MOST_BUILDERS)
    return LocalBackend(compiler_named(options.backend), options.threads, builders=_MOST_BUILDERS)
