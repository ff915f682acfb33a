"""From the generator's IR to what each API loads. Nothing else differs between the APIs."""

from types import ModuleType

from mlir import ir

from tilestep.passes.gpu.exits import cuda, opencl, vulkan
from tilestep.passes.gpu.kernels.calls import function_in
from tilestep.passes.mlir.objects import new_context
from tilestep.schedules.gpu.target import Gpu

_EXITS: dict[str, ModuleType] = {"cuda": cuda, "opencl": opencl, "vulkan": vulkan}


def declared(text: str, gpu: Gpu) -> ir.Module:
    """A kernel's module in the current context, as upstream's passes for this API expect it."""
    module = ir.Module.parse(text)
    _EXITS[gpu.api].declare(function_in(module))
    return module


def compiled(text: str, gpu: Gpu) -> bytes:
    """PTX, OpenCL C or SPIR-V."""
    with new_context(), ir.Location.unknown():
        return bytes(_EXITS[gpu.api].translate(declared(text, gpu), gpu))
