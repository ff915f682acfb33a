"""Finds convolutions, matrix products and poolings from indexing maps and bodies."""

from dataclasses import replace
from math import prod
from typing import Literal

import numpy as np

from tilestep.passes.graph.access import Access, Linear, Unsupported, constant_access
from tilestep.passes.graph.nodes import Convolution
from tilestep.passes.graph.ops import Loops, Term, known
from tilestep.passes.graph.reductions import added_step
from tilestep.passes.rewrites.fusion.channels import channel_axis
from tilestep.passes.rewrites.fusion.consumers import Arithmetic
from tilestep.passes.rewrites.fusion.integers import bytes_behind, narrowed, without_zero_point
from tilestep.passes.rewrites.fusion.packed import with_packed_weights
from tilestep.passes.rewrites.fusion.tracing import Tracer, inside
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
from tilestep.schedules.formula import Formula, identity, inputs_of, part_of
from tilestep.schedules.sizes import is_open, typical

_Combiner = Literal["sum", "max", "min"]
_COMBINERS: dict[str, _Combiner] = {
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


class SeveralLoops(Unsupported):
    """Merging them would help."""


def recognise(op: Loops, tracer: Tracer) -> Convolution:
    """The op alone, with its padding and init. Raises Unsupported with the reason."""
    image_at, weights_at = _factors(op, tracer)
    if any(typical(extent) < 1 for extent in op.extents.values()):
        raise Unsupported("it has an empty dimension")
    repeated = set() if weights_at is None else _repeated_axes(op, weights_at, tracer)
    along = channel_axis(op.access(image_at), op.extents, tracer) if weights_at is None else None
    roles, windows = _assign_axes(op, image_at, weights_at, repeated, along)
    extents = dict.fromkeys(OUTPUT_AXES + "cqrs", 1)
    extents |= {role: op.extents[axis] for axis, role in roles.items()}
    loops = {axis: Linear.of(role) for axis, role in roles.items() if extents[role] != 1}
    image = _image_access(op, image_at, roles, windows)
    weight_loops = {axis: role for axis, role in loops.items() if roles[axis] in WEIGHT_AXES}
    weights = None if weights_at is None else op.access(weights_at).substitute(weight_loops)
    init = op.access(-1).substitute(loops)

    term, on_memrefs = known(op.reduction), op.origin.updates_memory
    inputs = [1 + op.factors.index(at) for at in (image_at, weights_at) if at is not None]
    combine, factors = _split_term(term, inputs)
    compute = compute_type(init.type)
    arithmetic = Arithmetic(tracer, extents)
    widen_image, *widen_weights = (
        _widening(arithmetic, Term(factor, term.sources), own, compute)
        for own, factor in zip(inputs, factors, strict=True)
    )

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
        total = _with_init(arithmetic, total, init, combine, term.formula[-1].op)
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
    result = init if on_memrefs else replace(init, value=op.result)
    source_loops = {role: int(axis) for axis, role in roles.items()}
    node = Convolution(extents, result, problem, image, weights, arithmetic.sources, source_loops)
    return with_packed_weights(node, tracer)


def _factors(op: Loops, tracer: Tracer) -> tuple[int, int | None]:
    """The positions of the image and the weights among the operands."""
    if len(read := op.factors) not in (1, 2):
        raise Unsupported(f"it reads {len(read)} indexed operands, not an image and a filter")

    def rank_as_image(operand: int) -> tuple[bool, bool]:
        is_windowed = any(dim.terms and not dim.axis for dim in op.maps[operand])
        value = op.operands[operand]
        return is_windowed, value not in tracer.flow.constants and value not in tracer.flow.late

    image, *weights = sorted(read, key=rank_as_image, reverse=True)
    return image, weights[0] if weights else None


def _repeated_axes(op: Loops, weights: int, tracer: Tracer) -> set[str]:
    """Exporters broadcast one matrix over a batch. Such a loop runs over pixels, not groups."""
    access, extents = op.access(weights), op.extents
    traced = tracer.trace(access, extents)
    varying = traced.axes
    if traced.is_constant:
        sizes = zip(extents, traced.along(extents).shape, strict=True)
        varying = {axis for axis, size in sizes if size > 1}
    shared = set.intersection(*(op.axes_of(i) for i in range(len(op.operands)) if op.maps[i]))
    is_product = all(dim.axis or not dim.terms for dims in op.maps for dim in dims)
    return shared & (access.axes - varying) if is_product else set()


def _assign_axes(
    op: Loops, image: int, weights: int | None, repeated: set[str], along: str | None
) -> tuple[dict[str, str], dict[str, Window]]:
    """The role of each loop that has one, and the window of each spatial role.

    A pooling's groups run `along` its image's channels, if those are known.
    """
    extents, in_output = op.extents, op.axes_of(-1)
    in_weights = set() if weights is None else op.axes_of(weights) - repeated
    for operand in (-1, *([] if weights is None else [weights])):
        dims = [dim.axis for dim in op.maps[operand] if dim.terms]
        if None in dims or len(set(dims)) < len(dims):
            raise Unsupported("its filter or its result is not indexed by plain loops")
    mentions = [axis for dim in op.maps[image] for axis in dim.terms]
    if len(set(mentions)) < len(mentions):
        raise Unsupported("one loop indexes two dimensions of its image")

    # For each spatial dimension of the image: its index, its size, and its two loops.
    spatial: list[tuple[Linear, int, str | None, str | None]] = []
    groups, channels = [], []
    for dim, size in zip(op.maps[image], op.operands[image].shape, strict=True):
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
    if spatial and is_plain(spatial[0]) and spatial[1:] and spatial[0][2] != along:
        roles[str(spatial.pop(0)[2])] = "n"
    if weights is None and (plain := [entry for entry in spatial if is_plain(entry)]):
        lanes = max(reversed(plain), key=lambda e: (e[2] == along, typical(extents[str(e[2])])))
        spatial.remove(lanes)
        groups.append(str(lanes[2]))
    if channels:
        # Further reductions over both operands are filters as large as the image.
        deepest = max(reversed(channels), key=lambda entry: typical(extents[str(entry[3])]))
        roles[str(deepest[3])] = "c"
        spatial += [entry for entry in channels if entry is not deepest]
    filters = [axis for axis in op.axes if axis in in_output and axis not in mentions]
    for role, axes in (("g", groups), ("k", filters)):
        live = [axis for axis in axes if extents[axis] != 1] or axes[-1:]
        if len(live) > 1:
            raise SeveralLoops(
                f"{len(live)} of its loops run over {'groups' if role == 'g' else 'filters'}"
            )
        roles |= dict.fromkeys(live, role)
    if len(spatial) > len(SPATIAL_AXES):
        spatial = [e for e in spatial if any(extents[axis] != 1 for axis in e[0].terms)]
    if len(spatial) > len(SPATIAL_AXES):
        raise SeveralLoops("it has more than three spatial dimensions")

    windows = dict.fromkeys(SPATIAL_AXES, Window())
    for role, (dim, size, position, tap) in zip(SPATIAL_AXES[::-1], spatial[::-1], strict=False):
        out, kernel = (extents[axis] if axis else 1 for axis in (position, tap))
        stride, dilation = (
            dim.terms[axis] if axis and extents[axis] != 1 else 1 for axis in (position, tap)
        )
        windows[role] = Window(size - dim.offset, out, kernel, stride, dilation)
        windows[role] = inside(windows[role]) if windows[role].is_open else windows[role]
        roles |= {axis: name for axis, name in ((position, role), (tap, TAP_OF[role])) if axis}
    if any(extents[axis] != 1 for axis in op.axes if axis not in roles):
        raise Unsupported("one of its loops indexes neither the image nor the result")
    return roles, windows


def _image_access(
    op: Loops, image: int, roles: dict[str, str], windows: dict[str, Window]
) -> Access:
    """Its spatial axes count input elements, not output positions."""
    spatial = {name: axis for axis in SPATIAL_AXES for name in (axis, TAP_OF[axis])}
    loops = {a: Linear.of(r) for a, r in roles.items() if r in IMAGE_AXES and op.extents[a] != 1}
    dims = []
    for dim in op.maps[image]:
        axis = next((spatial[roles[a]] for a in dim.terms if roles.get(a) in spatial), None)
        if axis is None:
            dims.append(dim.substitute(loops))
        else:
            dims.append(Linear({axis: 1} if windows[axis].size != 1 else {}, dim.offset))
    return replace(op.access(image), dims=tuple(dims))


def _split_term(term: Term, inputs: list[int]) -> tuple[_Combiner, list[Formula]]:
    """From `out = combine(out, f(image) × g(weights))`: the combiner, and f and g."""
    (formula, sources), last, added = term, term.formula[-1], added_step(term.formula)
    if last.op not in _COMBINERS or added is None or last.type == "i1":
        raise Unsupported("its body does not add to its result")
    parts = [added]
    if len(inputs) == 2:
        if formula[added].op not in ("arith.mulf", "arith.muli") or _COMBINERS[last.op] != "sum":
            raise Unsupported("its body is no sum of products")
        parts = list(formula[added].args)
    factors = [part_of(formula, part) for part in parts]
    factors.sort(key=lambda factor: inputs[0] not in inputs_of(factor))
    for own, factor in zip(inputs, factors, strict=True):
        others = [i for i in inputs_of(factor) if i != own]
        if any(i <= len(inputs) or sources[i].axes or sources[i].tables for i in others):
            raise Unsupported("its body is no sum of products")
    if any(source.type in ("i1", "index") for source in sources):
        raise Unsupported("it works on booleans or indices")
    return _COMBINERS[last.op], factors


def _widening(arithmetic: Arithmetic, factor: Term, own: int, compute: str) -> Formula:
    steps, used = arithmetic.steps, inputs_of(factor.formula)
    inputs = [
        steps.input(source.type, 0) if i == own else arithmetic.read(source) if i in used else -1
        for i, source in enumerate(factor.sources)
    ]
    return steps.finish(steps.cast(steps.inline(factor.formula, inputs), compute))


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


def _with_init(arithmetic: Arithmetic, total: int, init: Access, combine: str, name: str) -> int:
    origin = arithmetic.tracer.flow.producer(init.value)
    if origin is not None and origin.name == "tensor.empty":
        return total
    start = arithmetic.read(init)
    step = arithmetic.steps.steps[start]
    if step.op == "const" and step.number == float(NEUTRAL[combine]):
        return total
    return arithmetic.steps.add(name, init.type, total, start)
