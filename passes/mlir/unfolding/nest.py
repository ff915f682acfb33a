"""A linalg op on its way to showing a schedule."""

from dataclasses import dataclass

from mlir import ir

from tilestep.passes.mlir.reader.structured import Structured


@dataclass(frozen=True)
class LabelledOp:
    op: ir.Operation
    loops: dict[str, int]  # for each axis of the schedule that the op has a loop for

    @property
    def positions(self) -> dict[str, int]:
        """Of the image, any weights and the output among the operands."""
        structured = Structured(self.op)
        arguments = list(structured.block.arguments)[:-1]
        read = [i for i, x in enumerate(arguments) if structured.maps[i] and list(x.uses)]

        def is_image(operand: int) -> tuple[bool, bool]:
            own = {a for a, loop in self.loops.items() if str(loop) in structured.axes_of(operand)}
            return "k" not in own, not own.isdisjoint("ndhw")

        factors = sorted(read, key=is_image, reverse=True)
        return dict(zip(("image", "weights"), factors, strict=False)) | {"output": len(arguments)}
