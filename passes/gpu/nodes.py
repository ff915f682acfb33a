"""The kernels of each node of a graph, and the buffers that they work on."""

import hashlib
from math import prod
from typing import Any

import numpy as np

from tilestep.passes.gpu.kernels.calls import Calls, Storage
from tilestep.passes.gpu.kernels.convolution import convolution
from tilestep.passes.gpu.kernels.maps import Lookup, Table, elementwise
from tilestep.passes.gpu.kernels.rows import rows
from tilestep.passes.gpu.kernels.tensors import Tensor
from tilestep.passes.mlir.graph.access import Access, whole
from tilestep.passes.mlir.graph.layout import Layout
from tilestep.passes.mlir.graph.nodes import Concat, Convolution, Fused, Node, Pointwise
from tilestep.passes.mlir.kernels.rows import Rows
from tilestep.schedules.elements import Array
from tilestep.schedules.gpu.legality import formula_refusal, problem_refusal
from tilestep.schedules.gpu.plan import GpuPlan
from tilestep.schedules.gpu.target import Gpu
from tilestep.schedules.sizes import is_open, unknowns_in

_MOST_ELEMENTS = 1 << 30  # since kernels index in 32 bits


def refusal_of(node: Node) -> str | None:
    """Why no kernel can be written for it."""
    accesses = node.result, *node.reads
    if unknowns_in(node.extents) or any(is_open(*each.shape) for each in accesses):
        return "it has a dynamic size"
    if other := next((each.type for each in accesses if each.type != "f32"), None):
        return f"it works on {other}"
    if max(prod(each.shape) for each in accesses) > _MOST_ELEMENTS:
        return f"a tensor has more than {_MOST_ELEMENTS:,} elements"
    if len(node.ops[-1].block.region.blocks) > 1:
        return "it lies in a region of several blocks"
    if isinstance(node, Convolution):
        return problem_refusal(node.problem)
    if isinstance(node, Fused) and isinstance(node.kernel, Rows):
        return formula_refusal(node.kernel.formula)
    return formula_refusal(node.formula) if isinstance(node, Pointwise) else None


class NodeKernels:
    def __init__(self, layout: Layout, gpu: Gpu) -> None:
        self._layout, self._gpu = layout, gpu
        self._storages: dict[Any, Storage] = {}

    def calls_of(self, node: Node, plan: GpuPlan | None) -> Calls:
        calls = Calls(self._gpu)
        if isinstance(node, Convolution):
            assert plan is not None
            image = weights = self._tensor(node.image)
            if node.weights and node.problem.constant_weights:
                extents = node.problem.weight_extents.values()
                packed = plan.nest.prepack(plan, np.broadcast_to(node.weights.value, (*extents,)))
                weights = Tensor(self.constant(packed, "f32"), {})
            elif node.weights:
                weights = self._tensor(node.weights)
            others = map(self._tensor, [node.result, *node.extras])
            convolution(calls, plan, [image, weights, *others])
        elif isinstance(node, Fused):
            assert isinstance(node.kernel, Rows)
            result, *sources = map(self._tensor, [node.result, *node.sources])
            rows(calls, node.kernel, node.extents, result, sources)
        for part in self._layout.maps_of(node) if isinstance(node, Concat | Pointwise) else ():
            lookups = list(map(self._lookup, part.sources))
            if prod(part.extents.values()):
                elementwise(calls, part.extents, self._tensor(part.result), part.formula, lookups)
        return calls

    def storage_of(self, value: Any) -> Storage:
        """That of a node's result, or of a value that comes from elsewhere."""
        if placement := self._layout.placements.get(value):
            value, count = placement.home, prod(placement.room)
        else:
            access = whole(value)[0]
            sides = zip(access.shape, self._layout.strides(access), strict=True)
            count = (
                1 + sum((size - 1) * stride for size, stride in sides) if all(access.shape) else 0
            )
        return self._storages.setdefault(value, Storage(count, whole(value)[0].type, value=value))

    def constant(self, values: Array, element: str) -> Storage:
        flat = np.ascontiguousarray(values).reshape(-1)
        digest = element, hashlib.sha256(flat.view(np.uint8).data).digest()
        return self._storages.setdefault(digest, Storage(flat.size, element, data=flat))

    def _tensor(self, access: Access) -> Tensor:
        value, address = access.value, self._layout.address(access)
        storage = (
            self.constant(value, access.type) if access.is_constant else self.storage_of(value)
        )
        return Tensor(storage, address.terms, address.offset)

    def _lookup(self, access: Access) -> Lookup:
        tables = self._layout.tables(access)
        return Lookup(self._tensor(access), [Table(self._tensor(t), a, n) for t, a, n in tables])
