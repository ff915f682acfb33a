"""What a family's kernel gives to the code that all convolutions share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec

from tilestep.passes.mlir.kernels.image_copy import pack_image
from tilestep.passes.mlir.kernels.routes import Route
from tilestep.passes.mlir.kernels.subnormals import without_subnormals
from tilestep.passes.mlir.kernels.tile_shape import Epilogue
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.elements import Array, dtype_of

ENTRY_POINTS = "tilestep.kernels"


@dataclass(frozen=True)
class Emitter(ABC):
    plan: Plan

    def pack(self, weights: Array) -> Array:
        """The source's constant weights as the kernel reads them."""
        widened = weights.astype(dtype_of(self.plan.problem.compute), copy=False)
        packed = self.prepack(without_subnormals(widened))
        return packed.astype(dtype_of(self.plan.nest.weight_type), copy=False)

    @abstractmethod
    def prepack(self, weights: Array) -> Array:
        """At compile time. `weights` has the axes g, k, c, q, r, s; the result is flat."""

    @abstractmethod
    def packed_weight_count(self) -> int: ...

    def image(self, source: View) -> View:
        """As `multiply` takes it, if it is not packed. `source` has no strides yet."""
        return source.laid_out(self.plan.problem.image.strides)

    def pack_image(self, source: View, extras: list[View], packed: View) -> None:
        pack_image(self.plan, self.image(source), extras, packed)

    def weights(self, source: View, extras: list[View], temporaries: dict[str, View]) -> View:
        """Their start, if the plan does not pack them in the call."""
        return source

    def weight_scratch(self) -> dict[str, int]:
        """Elements of each temporary that it needs if the weights are packed in the call."""
        return {}

    def scratch(self) -> dict[str, int]:
        """Elements of each temporary that it always needs."""
        return {}

    def route(self) -> Route | None:
        """If `multiply` can follow the table of a steered plan, which is its temporary `boxes`."""
        return None

    @abstractmethod
    def multiply(
        self,
        image: View,
        weights: View | None,
        sums: View,
        epilogue: Epilogue,
        temporaries: dict[str, View],
    ) -> None:
        """Emit all between the packing and the unpacking."""


def emitter_of(plan: Plan) -> Emitter:
    return _emitter_named(plan.family.name)(plan)


@cache
def _emitter_named(family: str) -> Callable[[Plan], Emitter]:
    """EMITTER in this folder's file of the family's name, or another package's entry point."""
    path = f"{__package__}.{family}"
    offered = () if find_spec(path) else entry_points(group=ENTRY_POINTS, name=family)
    emitter: Callable[[Plan], Emitter] = (
        next((point.load() for point in offered), None) or import_module(path).EMITTER
    )
    return emitter
