"""A 2-d layer as tables and descriptors give it: by its sizes alone."""

from dataclasses import dataclass, replace

from tilestep.schedules.problem import Operand, Problem, Window


@dataclass(frozen=True)
class Layer:
    name: str
    batch: int
    groups: int
    in_channels: int
    out_channels: int
    windows: tuple[Window, Window, Window]
    count: int = 1

    def problem(self, layout: str = "nhwc", constant_weights: bool = True) -> Problem:
        unset = Operand("f32", ())
        channels, filters = self.in_channels // self.groups, self.out_channels // self.groups
        sized = Problem(self.batch, self.groups, channels, filters, self.windows, unset, unset, unset)
        order = "ndhwg{}" if layout == "nhwc" else "ng{}dhw"
        weight_order = "gkcqrs" if constant_weights or layout == "nchw" else "gkqrsc"
        return replace(
            sized,
            image=Operand.dense("f32", sized.image_extents, order.format("c")),
            weights=Operand.dense("f32", sized.weight_extents, weight_order),
            output=Operand.dense("f32", sized.output_extents, order.format("k")),
            constant_weights=constant_weights,
        )
