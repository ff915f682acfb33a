"""SPIR-V for Vulkan 1.1. Parameter i is the storage buffer at binding i of set 0."""

from functools import partial

from mlir import ir

from tilestep.passes.gpu.exits.common import binary_in, replace_ops
from tilestep.passes.mlir.kernels.builder import Value
from tilestep.passes.mlir.objects import run_passes
from tilestep.schedules.gpu.target import Gpu

# Upstream's conversion of kernels leaves the math dialect out.
_MATH = {name.lower(): name for name in ("Fma", "Sqrt", "Exp", "Log", "Floor", "Ceil", "RoundEven")}
_MATH["absf"] = "FAbs"


def declare(function: ir.Operation) -> None:
    sizes = list(function.attributes["known_block_size"])
    interface = ir.Attribute.parse(f"#spirv.entry_point_abi<workgroup_size = {sizes}>")
    function.attributes["spirv.entry_point_abi"] = interface
    del function.attributes["arg_attrs"]
    replace_ops(function, {f"math.{op}": partial(_extended, name) for op, name in _MATH.items()})


def translate(module: ir.Module, gpu: Gpu) -> bytes:
    run_passes(
        module,
        "spirv-attach-target{ver=v1.3 caps=Shader exts=SPV_KHR_storage_buffer_storage_class "
        "client_api=Vulkan},convert-gpu-to-spirv",
    )
    # The conversion leaves it beside the gpu.module, and the serialiser looks inside.
    by_name = {op.operation.name: op for op in module.body.operations}
    by_name["spirv.module"].move_before(by_name["gpu.module"].regions[0].blocks[0].operations[0])
    run_passes(
        module,
        "gpu.module(spirv.module(spirv-lower-abi-attrs,spirv-update-vce)),gpu-module-to-binary",
    )
    return binary_in(module)


def _extended(name: str, *operands: Value) -> Value:
    return ir.Operation.create(f"spirv.GL.{name}", [operands[0].type], list(operands)).result
