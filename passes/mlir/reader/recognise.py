"""Finds convolutions, matrix products and poolings from indexing maps and bodies."""

from dataclasses import replace
from math import prod
from typing import Any, Literal

import numpy as np
from mlir import ir

from tilestep.passes.graph.access import Access, Linear, constant_access
from tilestep.passes.graph.nodes import Convolution
from tilestep.passes.mlir.reader.access import Unsupported, producer
from tilestep.passes.mlir.reader.blockwise import with_packed_weights
from tilestep.passes.mlir.reader.dimensions import shape_of
from tilestep.passes.mlir.reader.fusion import Arithmetic
from tilestep.passes.mlir.reader.integers import bytes_behind, narrowed, without_zero_point
from tilestep.passes.mlir.reader.memrefs import check_memrefs
from tilestep.passes.mlir.reader.placeholders import is_late
from tilestep.passes.mlir.reader.structured import Body, Structured
from tilestep.passes.mlir.reader.views import Tracer, inside
from tilestep.schedules.conv.problem import (
    IMAGE_AXES,
    MOST_ELEMENTS,
    NEUTRAL,
    OUTPUT_AXES,
    SPATIAL_AXES,
    TAP_OF,
    WEIGHT_AXES,
    Operand,
    Problem,
    Window,
)
from tilestep.schedules.elements import compute_type, is_float
from tilestep.schedules.evaluate import evaluate
from tilestep.schedules.formula import Formula, identity, inputs_of
from tilestep.schedules.sizes import is_open, typical

_COMBINERS: dict[str, Literal["sum", "max", "min"]] = {
    "arith.addf": "sum",
    "arith.addi": "sum",
    "arith.maximumf": "max",
    "arith.minimumf": "min",
}
_CASTS = (
    "input",
    *(f"arith.{x}" for x in ["extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp"]),
)
_MOST_TAPS = 1 << 16


def is_product(structured: Structured) -> bool:
    """Whether it reduces over two indexed operands, as every convolution does."""
    arguments = list(structured.block.arguments)[: len(structured.operands) - 1]
    read = [a for i, a in enumerate(arguments) if structured.axes_of(i) and list(a.uses)]
    return len(read) >= 2 and structured.axes_of(-1) != set(structured.axes)


def recognise(structured: Structured, tracer: Tracer) -> Convolution:
    """The op alone, with its padding and init. Raises Unsupported with the reason."""
    image_at, weights_at = _factors(structured, tracer)
    if any(typical(extent) < 1 for extent in structured.extents.values()):
        raise Unsupported("it has an empty dimension")
    repeated = set() if weights_at is None else _repeated_axes(structured, weights_at, tracer)
    roles, windows = _assign_axes(structured, image_at, weights_at, repeated)
    extents = dict.fromkeys(OUTPUT_AXES + "cqrs", 1)
    extents |= {role: structured.extents[axis] for axis, role in roles.items()}
    loops = {axis: Linear.of(role) for axis, role in roles.items() if extents[role] != 1}
    image = _image_access(structured, image_at, roles, windows)
    weight_loops = {axis: role for axis, role in loops.items() if roles[axis] in WEIGHT_AXES}
    weights = None if weights_at is None else structured.access(weights_at).substitute(weight_loops)
    init = structured.access(-1).substitute(loops)

    kept = (len(structured.operands) - 1, image_at, *([] if weights_at is None else [weights_at]))
    body = Body(structured, tracer.constants, kept)
    combine, factors = _split_body(body, len(kept))
    compute = compute_type(init.type)
    arithmetic = Arithmetic(tracer, extents)
    widen_image, *widen_weights = (
        _widening(arithmetic, body, factor, position + 1, compute)
        for position, factor in enumerate(factors)
    )
    on_memrefs = isinstance(init.value.type, ir.MemRefType)
    if any(
        isinstance(v.type, ir.MemRefType) != on_memrefs for v in structured.operands if shape_of(v)
    ):
        raise Unsupported("it mixes tensors and memrefs")
    if on_memrefs:
        check_memrefs(init.value, [a.value for a in filter(None, (image, weights))])

    # Skipping inserted zeros is right only while they are still zeros after widening.
    may_spread = combine == "sum" and all(step.op in _CASTS for step in widen_image)
    image, windows, pad_value = tracer.unpad(image, windows, extents, may_spread)
    if len(widen_image) == 1 and (found := bytes_behind(image, windows, pad_value, arithmetic)):
        image, widen_image, pad_value = found
    if weights is not None:
        weights = tracer.trace(weights, extents)
        if (widened := _constant_weights(weights, widen_weights[0], extents)) is not None:
            weights, widen_weights = widened, [identity(compute)]
        elif widen_weights == [identity("i32")] and (
            found := bytes_behind(weights, {}, "0", arithmetic)
        ):
            weights, widen_weights = found[0], [found[1]]

    total = arithmetic.steps.input(compute, 0)
    if weights and weights.is_constant and widened and (compute, image.type) == ("i32", "i8"):
        weights = narrowed(weights)
        # A padded depthwise layer subtracts as it loads, and can then skip the padding.
        is_depthwise = extents["c"] == 1 and extents["g"] != 1
        skips = is_depthwise and any(window.is_padded for window in windows.values())
        if not (on_memrefs or skips):
            widen_image, total = without_zero_point(widen_image, weights, total, arithmetic)
    total = arithmetic.steps.cast(total, init.type)
    if not on_memrefs:
        total = _with_init(arithmetic, total, init, combine, body.formula[-1].op)
    unset = Operand(compute, ())
    problem = Problem(
        batch=extents["n"],
        groups=extents["g"],
        channels=extents["c"],
        filters=extents["k"],
        windows=(windows["d"], windows["h"], windows["w"]),
        image=unset,
        weights=None if weights is None else unset,
        output=unset,
        constant_weights=weights is not None and widened is not None,
        combine=combine,
        pad_value=pad_value if any(w.is_padded for w in windows.values()) else NEUTRAL[combine],
        accumulate=on_memrefs,
        widen_image=widen_image,
        widen_weights=widen_weights[0] if widen_weights else identity(compute),
        epilogue=arithmetic.steps.finish(total),
    )
    largest = max(
        typical(prod(e.values()))
        for e in (problem.image_extents, problem.weight_extents, problem.output_extents)
    )
    if any(typical(window.size) < 1 for window in problem.windows):
        raise Unsupported("it has an empty dimension")
    if largest > MOST_ELEMENTS:
        raise Unsupported(f"an operand has more than {MOST_ELEMENTS:,} elements")
    if typical(problem.taps) > _MOST_TAPS:
        raise Unsupported(f"its window has more than {_MOST_TAPS} taps")
    result = init if on_memrefs else replace(init, value=structured.op.result)
    source_loops = {role: int(axis) for axis, role in roles.items()}
    node = Convolution(extents, result, problem, image, weights, arithmetic.sources, source_loops)
    return with_packed_weights(node, tracer)


def _factors(structured: Structured, tracer: Tracer) -> tuple[int, int | None]:
    """The positions of the image and the weights among the operands."""
    arguments = list(structured.block.arguments)[: len(structured.operands) - 1]
    read = [i for i, argument in enumerate(arguments) if structured.maps[i] and list(argument.uses)]
    if len(read) not in (1, 2):
        raise Unsupported(f"it reads {len(read)} indexed operands, not an image and a filter")

    def rank_as_image(operand: int) -> tuple[bool, bool]:
        is_windowed = any(dim.terms and not dim.axis for dim in structured.maps[operand])
        value = structured.operands[operand]
        return is_windowed, tracer.constants(value) is None and not is_late(value)

    image, *weights = sorted(read, key=rank_as_image, reverse=True)
    return image, weights[0] if weights else None


def _repeated_axes(structured: Structured, weights: int, tracer: Tracer) -> set[str]:
    """Exporters broadcast one matrix over a batch. Such a loop runs over pixels, not groups."""
    access, extents = structured.access(weights), structured.extents
    traced = tracer.trace(access, extents)
    varying = traced.axes
    if traced.is_constant:
        sizes = zip(extents, traced.along(extents).shape, strict=True)
        varying = {axis for axis, size in sizes if size > 1}
    shared = set.intersection(
        *(structured.axes_of(i) for i in range(len(structured.operands)) if structured.maps[i])
    )
    is_product = all(dim.axis or not dim.terms for dims in structured.maps for dim in dims)
    return shared & (access.axes - varying) if is_product else set()


def _assign_axes(
    structured: Structured, image: int, weights: int | None, repeated: set[str]
) -> tuple[dict[str, str], dict[str, Window]]:
    """The role of each loop that has one, and the window of each spatial role."""
    extents, in_output = structured.extents, structured.axes_of(-1)
    in_weights = set() if weights is None else structured.axes_of(weights) - repeated
    for operand in (-1, *([] if weights is None else [weights])):
        dims = [dim.axis for dim in structured.maps[operand] if dim.terms]
        if None in dims or len(set(dims)) < len(dims):
            raise Unsupported("its filter or its result is not indexed by plain loops")
    mentions = [axis for dim in structured.maps[image] for axis in dim.terms]
    if len(set(mentions)) < len(mentions):
        raise Unsupported("one loop indexes two dimensions of its image")

    # For each spatial dimension of the image: its index, its size, and its two loops.
    spatial: list[tuple[Linear, int, str | None, str | None]] = []
    groups, channels = [], []
    for dim, size in zip(structured.maps[image], shape_of(structured.operands[image]), strict=True):
        positions, taps = (
            [a for a in dim.terms if (a in in_output) == side] for side in (True, False)
        )
        if len(positions) > 1 or len(taps) > 1 or (taps and set(positions) & in_weights):
            raise Unsupported("an index of its image is no output position plus a filter tap")
        entry = (dim, size, next(iter(positions), None), next(iter(taps), None))
        if positions and not taps and positions[0] in in_weights:
            groups += positions
        elif taps and not positions and taps[0] in in_weights:
            channels.append(entry)
        elif dim.terms:
            spatial.append(entry)

    def is_plain(entry: tuple[Linear, int, str | None, str | None]) -> bool:
        return entry[0].axis is not None and entry[3] is None

    roles = {}
    if spatial and is_plain(spatial[0]) and spatial[1:]:
        roles[str(spatial.pop(0)[2])] = "n"
    if weights is None and (plain := [entry for entry in spatial if is_plain(entry)]):
        lanes = max(reversed(plain), key=lambda entry: typical(extents[str(entry[2])]))
        spatial.remove(lanes)
        groups.append(str(lanes[2]))
    if channels:
        # Further reductions over both operands are filters as large as the image.
        deepest = max(reversed(channels), key=lambda entry: typical(extents[str(entry[3])]))
        roles[str(deepest[3])] = "c"
        spatial += [entry for entry in channels if entry is not deepest]
    filters = [axis for axis in structured.axes if axis in in_output and axis not in mentions]
    for role, axes in (("g", groups), ("k", filters)):
        live = [axis for axis in axes if extents[axis] != 1] or axes[-1:]
        if len(live) > 1:
            raise Unsupported(
                f"{len(live)} of its loops run over {'groups' if role == 'g' else 'filters'}"
            )
        roles |= dict.fromkeys(live, role)
    if len(spatial) > len(SPATIAL_AXES):
        spatial = [e for e in spatial if any(extents[axis] != 1 for axis in e[0].terms)]
    if len(spatial) > len(SPATIAL_AXES):
        raise Unsupported("it has more than three spatial dimensions")

    windows = dict.fromkeys(SPATIAL_AXES, Window())
    for role, (dim, size, position, tap) in zip(SPATIAL_AXES[::-1], spatial[::-1], strict=False):
        out, kernel = (extents[axis] if axis else 1 for axis in (position, tap))
        stride, dilation = (
            dim.terms[axis] if axis and extents[axis] != 1 else 1 for axis in (position, tap)
        )
        windows[role] = Window(size - dim.offset, out, kernel, stride, dilation)
        windows[role] = inside(windows[role]) if windows[role].is_open else windows[role]
        roles |= {axis: name for axis, name in ((position, role), (tap, TAP_OF[role])) if axis}
    if any(extents[axis] != 1 for axis in structured.axes if axis not in roles):
        raise Unsupported("one of its loops indexes neither the image nor the result")
    return roles, windows


def _image_access(
    structured: Structured, image: int, roles: dict[str, str], windows: dict[str, Window]
) -> Access:
    """Its spatial axes count input elements, not output positions."""
    spatial = {name: axis for axis in SPATIAL_AXES for name in (axis, TAP_OF[axis])}
    loops = {
        a: Linear.of(r) for a, r in roles.items() if r in IMAGE_AXES and structured.extents[a] != 1
    }
    dims = []
    for dim in structured.maps[image]:
        axis = next((spatial[roles[a]] for a in dim.terms if roles.get(a) in spatial), None)
        if axis is None:
            dims.append(dim.substitute(loops))
        else:
            dims.append(Linear({axis: 1} if windows[axis].size != 1 else {}, dim.offset))
    return replace(structured.access(image), dims=tuple(dims))


def _split_body(body: Body, operands: int) -> tuple[Literal["sum", "max", "min"], list[Formula]]:
    """From `out = combine(out, f(image) × g(weights))`: the combiner, and f and g."""
    steps = body.steps.steps
    last = steps[body.result_step]
    if last.op not in _COMBINERS or last.args.count(0) != 1 or last.type == "i1":
        raise Unsupported("its body does not add to its result")
    term = last.args[1 - last.args.index(0)]
    parts = [term]
    if operands == 3:
        if steps[term].op not in ("arith.mulf", "arith.muli") or _COMBINERS[last.op] != "sum":
            raise Unsupported("its body is no sum of products")
        parts = list(steps[term].args)
    factors = [body.steps.finish(part) for part in parts]
    factors.sort(key=lambda factor: 1 not in inputs_of(factor))
    for position, factor in enumerate(factors):
        others = [body.sources[i] for i in inputs_of(factor) if i != position + 1]
        mixes = any(i < operands and i != position + 1 for i in inputs_of(factor))
        if mixes or any(source.axes or source.tables for source in others):
            raise Unsupported("its body is no sum of products")
    if any(source.type in ("i1", "index") for source in body.sources):
        raise Unsupported("it works on booleans or indices")
    return _COMBINERS[last.op], factors


def _widening(
    arithmetic: Arithmetic, body: Body, factor: Formula, own: int, compute: str
) -> Formula:
    steps, used = arithmetic.steps, inputs_of(factor)
    inputs = [
        steps.input(source.type, 0) if i == own else arithmetic.read(source) if i in used else -1
        for i, source in enumerate(body.sources)
    ]
    return steps.finish(steps.cast(steps.inline(factor, inputs), compute))


def _constant_weights(weights: Access, widen: Formula, extents: dict[str, int]) -> Access | None:
    """Widened now, if they are known. Infinities and NaNs make them count as arguments."""
    sizes = {axis: extents[axis] for axis in WEIGHT_AXES}
    if not weights.is_constant or inputs_of(widen) != [0] or is_open(*sizes.values()):
        return None
    widened = np.broadcast_to(evaluate(widen, [weights.along(sizes)]), tuple(sizes.values()))
    element = widen[-1].type
    if is_float(element) and not np.isfinite(widened).all():
        return None
    if (weights.type, element, len(widen)) in (("f16", "f32", 2), ("bf16", "f32", 2)):
        stored = np.broadcast_to(weights.along(sizes), widened.shape)
        return constant_access(stored, weights.type, WEIGHT_AXES)
    return constant_access(widened, element, WEIGHT_AXES)


def _with_init(arithmetic: Arithmetic, total: int, init: Access, combine: str, op: str) -> int:
    origin: Any = producer(init.value)
    if origin is not None and origin.name == "tensor.empty":
        return total
    start = arithmetic.read(init)
    step = arithmetic.steps.steps[start]
    if step.op == "const" and step.number == float(NEUTRAL[combine]):
        return total
    return arithmetic.steps.add(op, init.type, total, start)
