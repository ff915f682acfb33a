"""Branches and loops over whole tensors, and updates that must happen in order."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from tilestep.passes.onnx.language.elements import Refusal
from tilestep.passes.onnx.language.loops import new_axis
from tilestep.passes.onnx.language.piles import Pile
from tilestep.passes.onnx.language.scalars import Operand, Scalar, Size, cast, lift
from tilestep.passes.onnx.language.tensors import (
    MOST_LISTED,
    Tensor,
    bounded,
    conform,
    listed,
    opaque,
    static_shape,
    value_as,
)
from tilestep.passes.onnx.language.writer import current_writer

Tensors = list[Tensor]
# From the tensor so far and a position: where to write, and what.
Write = Callable[..., tuple[Sequence[Size], Operand]]


def _yield(values: Tensors, like: Tensors, op: str = "scf.yield") -> None:
    names = ", ".join(value_as(x, y.type) for x, y in zip(values, like, strict=True))
    current_writer().emit_many(f"{op} {names} : {_types(like)}" if values else op, 0)


def _types(tensors: Tensors) -> str:
    return ", ".join(x.type for x in tensors)


def _common_shape(a: Tensor, b: Tensor, complaint: str) -> list[Size | None]:
    """None where they may differ."""
    if (a.rank, a.dtype) != (b.rank, b.dtype):
        raise Refusal(f"{complaint}: {a.dtype.name} of shape {a}, and {b.dtype.name} of shape {b}")
    return [n if n == m else None for n, m in zip(a.shape, b.shape, strict=True)]


def _named(names: Sequence[str], shapes: Sequence[Sequence[Size | None]], like: Tensors) -> Tensors:
    return [opaque(n, shape, x.dtype) for n, shape, x in zip(names, shapes, like, strict=True)]


def branch(condition: Scalar, yes: Callable[[], Tensors], no: Callable[[], Tensors]) -> Tensors:
    if condition.op == "constant":
        return yes() if condition else no()
    writer = current_writer()
    test = writer.scalar(condition)
    with writer.block() as first:
        ours = yes()
    with writer.block() as second:
        theirs = no()
    complaint = "its branches give tensors of different ranks or types"
    shapes = [_common_shape(a, b, complaint) for a, b in zip(ours, theirs, strict=True)]
    like = _named([""] * len(ours), shapes, ours)
    for block, values in ((first, ours), (second, theirs)):
        with writer.block(block):
            _yield(values, like)
    text = f"scf.if {test} -> ({_types(like)}) {{\n{first.text()}\n}} else {{\n{second.text()}\n}}"
    return _named(writer.emit_many(text, len(like)), shapes, like)


def repeat(count: Size, start: Tensors, body: Callable[[Scalar, Tensors], Tensors]) -> Tensors:
    """`body` takes the trip's number and the tensors so far, whose shapes it must keep.

    Any further tensors that it returns are stacked, with a row for each trip.
    """
    writer, trip, shapes = current_writer(), new_axis(count), [x.shape for x in start]
    bounds = f"{writer.index(0)} to {writer.index(count)} step {writer.index(1)}"
    first_inside = next(writer.numbers)
    carried = _named([writer.new_name() for _ in start], shapes, start)
    initial = ", ".join(f"{a.value} = {b.value}" for a, b in zip(carried, start, strict=True))
    with writer.block() as block:
        counter = writer.remember(("index", trip.key), writer.new_name())
        ends = body(trip, carried)
    piles = [Pile(row, first_inside) for row in ends[len(start) :]]
    with writer.block(block):
        for pile in piles:
            pile.add(trip)
        complaint = "a state changes its shape from one step to the next"
        _yield([conform(x, s, complaint) for x, s in zip(ends, shapes, strict=False)], start)
    carrying = f" iter_args({initial}) -> ({_types(start)})" * bool(start)
    text = f"scf.for {counter} = {bounds}{carrying} {{\n{block.text()}\n}}"
    names = writer.emit_many(text, len(start), has_effects=bool(piles))
    return [*_named(names, shapes, start), *(pile.stacked(count) for pile in piles)]


def repeat_while(start: Tensors, body: Callable[[Tensors], Tensors]) -> Tensors:
    """For as long as the first tensor is true. The second counts the trips from 0.

    Sizes that the body changes become symbolic. Further results are stacked, as by `repeat`.
    """
    writer = current_writer()
    first_inside = next(writer.numbers)
    shapes: list[list[Size | None]] = [list(x.shape) for x in start]
    while True:
        carried = _named([writer.new_name() for _ in start], shapes, start)
        with writer.block() as block:
            results = body(carried)
        ends, complaint = results[: len(start)], "a carried value changes its rank or type"
        kept = [_common_shape(a, b, complaint) for a, b in zip(carried, ends, strict=True)]
        widened = [
            [None if new is None else old for old, new in zip(*pair, strict=True)]
            for pair in zip(shapes, kept, strict=True)
        ]
        if widened == shapes:
            break
        shapes = widened
    piles = [Pile(row, first_inside) for row in results[len(start) :]]
    with writer.block(block):
        for pile in piles:
            pile.add(carried[1].only())
        _yield(ends, carried)
    tested = _named([writer.new_name() for _ in start], shapes, start)
    pairs = zip(tested, start, strict=True)
    initial = ", ".join(f"{a.value} = {value_as(b, a.type)}" for a, b in pairs)
    with writer.block() as test:
        _yield(tested, tested, f"scf.condition({writer.scalar(tested[0].only())})")
    text = (
        f"scf.while ({initial}) : ({_types(carried)}) -> ({_types(carried)}) {{\n{test.text()}\n}} "
        f"do {{\n^bb0({', '.join(f'{x.value}: {x.type}' for x in carried)}):\n{block.text()}\n}}"
    )
    finals = _named(writer.emit_many(text, len(start), has_effects=bool(piles)), shapes, start)
    return [*finals, *(pile.stacked(bounded(finals[1].only())) for pile in piles)]


def update(x: Tensor, extents: Sequence[Size], step: Write) -> Tensor:
    """Writes one element for each position in `extents`, in row-major order."""
    if 0 in extents or 0 in x.shape:
        return x
    return _update_known(x, extents, step) or _update(x, extents, step, [])


def _update(x: Tensor, extents: Sequence[Size], step: Write, position: list[Scalar]) -> Tensor:
    if extents:
        return repeat(
            extents[0], [x], lambda i, now: [_update(now[0], extents[1:], step, [*position, i])]
        )[0]
    writer, (place, value) = current_writer(), step(x, *position)
    element, indices = writer.stored(cast(value, x.dtype)), ", ".join(map(writer.index, place))
    text = f"tensor.insert {element} into {x.value}[{indices}] : {x.type}"
    return Tensor(x.shape, x.dtype, writer.emit(text))


def _update_known(x: Tensor, extents: Sequence[Size], step: Write) -> Tensor | None:
    """Keeps shape arithmetic known, if it is short and every place is a constant."""
    trips, shape = static_shape(extents), static_shape(x.shape)
    if x.known is None or trips is None or shape is None:
        return None
    if max(prod(trips), prod(shape)) > MOST_LISTED:
        return None
    for position in np.ndindex(trips):
        place, value = step(x, *map(lift, position))
        if (indices := static_shape(place)) is None:
            return None
        elements: list[Operand] = list(x.elements())
        elements[int(np.ravel_multi_index(indices, shape)) if shape else 0] = value
        x = listed(elements, x.dtype, shape)
    return x
