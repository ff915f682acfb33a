"""The kernels of one layer."""

from collections.abc import Callable, Sequence

from tilestep.passes.gpu.kernels.calls import KernelCalls, Storage
from tilestep.passes.gpu.kernels.depthwise import depthwise
from tilestep.passes.gpu.kernels.operands import GpuOperands, Sink, add_up, finishing, partial_sums
from tilestep.passes.gpu.kernels.product import product
from tilestep.passes.gpu.kernels.tensors import GpuTensor
from tilestep.passes.gpu.kernels.winograd import winograd
from tilestep.schedules.gpu.depthwise import DepthwiseNest
from tilestep.schedules.gpu.plan import GpuNest, GpuPlan
from tilestep.schedules.gpu.products import PointwiseNest, ProductNest
from tilestep.schedules.gpu.winograd import GpuWinogradNest

_EMITTERS: dict[type[GpuNest], Callable[[KernelCalls, GpuPlan, GpuOperands, Sink], None]] = {
    ProductNest: product,
    PointwiseNest: product,
    DepthwiseNest: depthwise,
    GpuWinogradNest: winograd,
}


def convolution(calls: KernelCalls, plan: GpuPlan, tensors: Sequence[GpuTensor]) -> None:
    """The tensors are the image, the weights, the output and the extras, without strides."""
    image, weights, output, *extras = tensors
    temporaries = {name: GpuTensor(Storage(count), {}) for name, count in plan.temporaries.items()}
    layer = plan.nest.layer
    operands = GpuOperands(image, weights, output, extras, temporaries).as_in(layer)
    emit = _EMITTERS[type(plan.nest)]
    if plan.split == 1:
        emit(calls, plan, operands, finishing(layer, operands))
    else:
        emit(calls, plan, operands, partial_sums(layer, operands, plan.split).store)
        add_up(calls, layer, operands, plan.split)
