"""The register tile: a block of outputs that stays in registers through its whole reduction."""

from tilestep.passes.mlir.kernels import arithmetic
from tilestep.passes.mlir.kernels.builder import (
    Ix,
    Value,
    Values,
    constant,
    either,
    is_less,
    least,
    loop,
    when,
)
from tilestep.passes.mlir.kernels.edges import output_places
from tilestep.passes.mlir.kernels.elementwise import single_numbers
from tilestep.passes.mlir.kernels.routine import routine
from tilestep.passes.mlir.kernels.tile_shape import Epilogue, Operands, TileShape
from tilestep.passes.mlir.kernels.tile_sums import slots_of, summed
from tilestep.passes.mlir.kernels.view import View
from tilestep.passes.mlir.kernels.watched import Watched
from tilestep.schedules.conv.blocks import offset_of
from tilestep.schedules.cpu.cost import CACHE_LINE
from tilestep.schedules.elements import size_of


@routine
def register_tile(
    shape: TileShape,
    operands: Operands,
    counts: dict[str, Ix],
    output: View,
    epilogue: Epilogue,
    resumes: Ix,
    finishes: Ix,
) -> None:
    """`counts` holds the channels, and the taps of each axis that is cut short at run time.

    A tile that `resumes` adds to the output. Only one that `finishes` applies the epilogue.
    """
    slots, whole = slots_of(shape)
    places = output_places(operands.edges, shape.vector, shape.lanes, whole)
    positions, valid = zip(*places, strict=True)

    for _ in when(is_less(0, shape.fetches_output)):
        for view in (output, *epilogue.extras.values()):
            line = CACHE_LINE // size_of(view.type)
            offsets = {offset_of(view.strides, at) // line for at, _ in whole}
            for offset in sorted(offsets) if view.stride("w") else ():
                (view + offset * line).prefetch()
    if lines := operands.fetched:
        for _ in when(is_less(0, lines.are_wanted)):
            for offset in lines.offsets:
                (lines.start + offset).prefetch()

    def so_far() -> Values:
        return [output.at(at).load(shape.vector, shape.lanes, n) for at, n in places]

    neutrals = [constant(shape.neutral, shape.compute, shape.lanes)] * len(slots)
    start = neutrals if shape.most_terms else either(is_less(0, resumes), so_far, neutrals)
    sums = own = summed(shape, slots, operands, counts, start)
    if shape.most_terms:
        sums = either(is_less(0, resumes), lambda: list(map(arithmetic.add, own, so_far())), own)

    numbers = single_numbers(epilogue.extras, shape.lanes)

    def finish(slot: int) -> Value:
        return epilogue.at(positions[slot]).apply(sums[slot], shape.vector, valid[slot], numbers)

    if not isinstance(finishes, int):
        sums = either(is_less(0, finishes), lambda: [finish(s) for s in slots.values()], sums)
    # Partial sums and what lies past an edge are overwritten, and so must not be noted.
    target = output if finishes == 1 and not operands.edges else View(*output.parts)
    for slot, (position, lanes) in list(enumerate(places))[:: -1 if operands.edges else 1]:
        value = finish(slot) if finishes == 1 else sums[slot]
        target.at(position).store(value, shape.vector, lanes)
    if target is not output and isinstance(output, Watched):
        for _ in when(is_less(0, finishes)):
            for value, lanes in zip(so_far(), valid, strict=True):
                output.note(value, lanes)


@routine
def register_tile_in_parts(
    shape: TileShape, operands: Operands, channels: Ix, part: int, output: View
) -> None:
    """Each `part` channels are summed from zero, so one large term coarsens only its own part."""
    slots, places = slots_of(shape)
    zeros = [constant(0, shape.compute, shape.lanes)] * len(slots)
    is_even = isinstance(channels, int) and channels % part == 0
    for first in loop(0, channels, part):
        counts = {"c": part if is_even else least(part, channels - first)}
        sums = summed(shape, slots, operands.at("c", first, first), counts, zeros)

        def with_earlier_parts(sums: Values = sums) -> Values:
            earlier = (output.at(at).load(shape.vector, shape.lanes, n) for at, n in places)
            return list(map(arithmetic.add, sums, earlier))

        totals = either(is_less(0, first), with_earlier_parts, sums)
        for total, (position, lanes) in zip(totals, places, strict=True):
            output.at(position).store(total, shape.vector, lanes)
