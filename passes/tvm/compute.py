"""A plan's problem as TVM tensor expressions, before any loop is scheduled."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np
from tvm import te, tirx

from tilestep.passes.tvm import nan
from tilestep.passes.tvm.rules import FUNCTIONS
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import SPATIAL_AXES, TAP_OF, Extents, Operand, Problem
from tilestep.schedules.elements import LONGEST_PLAIN_SUM, Array
from tilestep.schedules.formula import Formula

Indices = Mapping[str, tirx.Expr]
ElementAt = Callable[[Indices], tirx.Expr]

REDUCTION_AXES = "qrsc"
_REDUCERS = {"sum": te.sum, "max": te.max, "min": te.min}
_OPS: dict[str, Callable[..., tirx.Expr]] = {
    "arith.addf": operator.add,
    "arith.subf": operator.sub,
    "arith.mulf": operator.mul,
    "arith.divf": operator.truediv,
    "arith.negf": operator.neg,
    "arith.maximumf": tirx.Max,
    "arith.minimumf": tirx.Min,
    "arith.maxnumf": partial(nan.extreme_number, tirx.GT),
    "arith.minnumf": partial(nan.extreme_number, tirx.LT),
    "math.absf": te.abs,
} | {f"math.{name}": getattr(te, name) for name in FUNCTIONS}


def shape_of(operand: Operand, extents: Extents) -> list[int]:
    return [extents[axis] for axis in operand.order] or [1]


def argument_shapes(plan: Plan) -> list[list[int]]:
    """Of the image, the weights if there are any, each extra and the output."""
    problem = plan.problem
    shapes = [shape_of(problem.image, problem.image_extents)]
    if problem.constant_weights:
        shapes.append(list(_weight_blocks(plan).values()))
    elif problem.weights:
        shapes.append(shape_of(problem.weights, problem.weight_extents))
    return shapes + [shape_of(x, problem.output_extents) for x in (*problem.extras, problem.output)]


def prepack(plan: Plan, weights: Array) -> Array:
    """Constant weights, from the axes `gkcqrs` to the blocks that the function takes."""
    blocks, extents = _weight_blocks(plan), plan.problem.extents
    idle = [(0, blocks[a.upper()] * blocks[a] - extents[a]) for a in "gk"]
    padded = np.pad(weights, [*idle, *[(0, 0)] * 4])
    split = padded.reshape([blocks[axis] for axis in "GgKkcqrs"])
    return np.ascontiguousarray(split.transpose(["GgKkcqrs".index(axis) for axis in blocks]))


def tiled_function(plan: Plan) -> tirx.PrimFunc:
    """Its blocks are `sums`, over whole register tiles, `output`, and the copies of the plan."""
    problem = plan.problem
    arguments = _placeholders(problem, argument_shapes(plan))
    extents = {axis: cover.count * cover.size for axis, cover in plan.covers.items()}
    image = _reader(arguments[0], problem.image.order)
    if plan.packs_image:
        image = _padded(problem, image, plan.packed_order("image"), extents)
    else:
        image = _clamped(image, problem.image_extents, plan)
    weights = _weights(plan, arguments[1]) if problem.weights else None
    order = plan.packed_order("output")
    whole = {axis: extents[axis] for axis in order}
    # TVM cannot resume partial sums, so a long one keeps its digits by a wider type.
    is_long = problem.combine == "sum" and problem.taps * problem.channels > LONGEST_PLAIN_SUM
    image = _cast(image, "float64") if is_long else image
    sums = _reader(_reduction(problem, whole, image, weights, REDUCTION_AXES), order)
    if plan.packs_output:
        sums = _reader(_compute("packed_output", whole, sums), order)
    return te.create_prim_func([*arguments, _output(problem, sums, arguments)])


def plain_function(problem: Problem) -> tirx.PrimFunc:
    """As TVM's own operators spell a convolution, with weights whose layout a tuner may change."""
    assert problem.weights is not None
    shapes = (shape_of(*operand) for operand in problem.operands[:2])
    arguments = _placeholders(problem, shapes)
    image = _reader(arguments[0], problem.image.order)
    if any(window.is_padded for window in problem.windows):
        order = "".join(dict.fromkeys(problem.image.order + "ngcdhw"))
        kept = [a for a in order if a in problem.image.strides or a in SPATIAL_AXES]
        image = _padded(problem, image, "".join(kept), problem.extents)
    output = {axis: problem.extents[axis] for axis in problem.output.order or "w"}
    weights = _reader(arguments[1], problem.weights.order)
    axes = [axis for axis in REDUCTION_AXES if problem.extents[axis] > 1]
    sums = _reduction(problem, output, image, weights, axes)
    return te.create_prim_func([*arguments, sums]).with_attr("layout_free_buffers", [1])


def _placeholders(problem: Problem, shapes: Iterable[list[int]]) -> list[te.Tensor]:
    extras = (f"extra{i}" for i in range(len(problem.extras)))
    named = zip(shapes, ["image", *(["weights"] if problem.weights else []), *extras], strict=False)
    return [te.placeholder(shape, "float32", name) for shape, name in named]


def _reader(tensor: te.Tensor, order: str) -> ElementAt:
    return lambda at: tensor[tuple(at[axis] for axis in order) or (0,)]


def _cast(read: ElementAt, dtype: str) -> ElementAt:
    return lambda at: read(at).astype(dtype)


def _compute(name: str, extents: Extents, value: ElementAt) -> te.Tensor:
    def element(*indices: tirx.Expr) -> tirx.Expr:
        return value(dict.fromkeys("ngkcdhwqrs", 0) | dict(zip(extents, indices, strict=True)))

    return te.compute(list(extents.values()), element, name, varargs_names=list(extents))


def _padded(problem: Problem, image: ElementAt, order: str, outputs: Extents) -> ElementAt:
    """A copy that holds the padding, and all that these extents of the output read."""
    sizes, pads = {axis: outputs.get(axis, problem.channels) for axis in "ngc"}, {}
    for axis, window in zip(SPATIAL_AXES, problem.windows, strict=True):
        sizes[axis] = window.reach + (outputs[axis] - window.out) * window.stride
        pads[axis] = window.pad

    def element(at: Indices) -> tirx.Expr:
        inner = {axis: at[axis] - pads[axis] if pads.get(axis) else at[axis] for axis in sizes}
        inside = [inner[axis] >= 0 for axis in order if pads.get(axis)]
        limits = problem.image_extents
        inside += [inner[a] < limits[a] for a in order if sizes[a] - pads.get(a, 0) > limits[a]]
        fill = tirx.const(float(problem.pad_value), "float32")
        return tirx.if_then_else(tirx.all(*inside), image(inner), fill) if inside else image(inner)

    return _reader(_compute("packed_image", {axis: sizes[axis] for axis in order}, element), order)


def _clamped(read: ElementAt, extents: Extents, plan: Plan) -> ElementAt:
    """Outputs past the end are computed and dropped, so they may read any element."""
    ragged = [axis for axis in extents if axis in plan.covers and plan.covers[axis].short]
    return lambda at: read({**at, **{a: tirx.min(at[a], extents[a] - 1) for a in ragged}})


def _weight_blocks(plan: Plan) -> dict[str, int]:
    groups, filters, extents = plan.covers["g"], plan.covers["k"], plan.problem.extents
    inner = {"g": groups.size, "k": filters.size}
    blocks = {"G": groups.count, "K": filters.count} | {a: extents[a] for a in REDUCTION_AXES}
    return blocks | {axis: inner[axis] for axis in ("kg" if plan.vector == "g" else "gk")}


def _weights(plan: Plan, argument: te.Tensor) -> ElementAt:
    problem, blocks = plan.problem, _weight_blocks(plan)
    assert problem.weights is not None
    source = _clamped(_reader(argument, problem.weights.order), problem.weight_extents, plan)
    if not plan.packs_weights:
        return source

    def element(at: Indices) -> tirx.Expr:
        return source({**at, **{a: at[a.upper()] * blocks[a] + at[a] for a in "gk"}})

    packed = argument if problem.constant_weights else _compute("packed_weights", blocks, element)
    read = _reader(packed, "".join(blocks))
    return lambda at: read(
        {**at}
        | {axis.upper(): at[axis] // blocks[axis] for axis in "gk"}
        | {axis: at[axis] % blocks[axis] for axis in "gk"}
    )


def _reduction(
    problem: Problem,
    extents: Extents,
    image: ElementAt,
    weights: ElementAt | None,
    axes: Sequence[str],
) -> te.Tensor:
    loops = {axis: te.reduce_axis((0, problem.extents[axis]), axis) for axis in axes or "c"}

    def element(position: Indices) -> tirx.Expr:
        at = {**position, **loops}
        under = {
            axis: at[axis] * window.stride + at[TAP_OF[axis]] * window.dilation
            for axis, window in zip(SPATIAL_AXES, problem.windows, strict=True)
        }
        term = image(at | under) * weights(at) if weights else image(at | under)
        return _REDUCERS[problem.combine](term, axis=list(loops.values()))

    return _compute("sums", extents, element)


def _output(problem: Problem, sums: ElementAt, arguments: list[te.Tensor]) -> te.Tensor:
    tensors = arguments[len(arguments) - len(problem.extras) :]
    extras = [_reader(t, x.order) for t, x in zip(tensors, problem.extras, strict=True)]
    extents = {axis: problem.extents[axis] for axis in problem.output.order or "w"}
    readers = [_cast(read, "float32") for read in (sums, *extras)]
    return _compute("output", extents, lambda at: _expression(problem.epilogue, readers, at))


def _expression(formula: Formula, inputs: list[ElementAt], at: Indices) -> tirx.Expr:
    """A boolean is held as the choice that it makes."""
    values: list[tirx.Expr | nan.Selector] = []
    for step in formula:
        operands = [values[arg] for arg in step.args]
        if step.op == "input":
            values.append(inputs[int(step.literal)](at))
        elif step.op == "const" and step.type == "i1":
            values.append(partial(tirx.Select, tirx.const(step.number, "bool")))
        elif step.op == "const":
            values.append(tirx.const(step.number, "float32"))
        elif step.op == "arith.cmpf":
            values.append(nan.comparison(int(step.literal), *operands))
        elif step.op == "arith.select":
            choice, *arms = operands
            values.append(_nested(*operands) if step.type == "i1" else choice(*arms))
        else:
            values.append(_OPS[step.op](*operands))
    return values[-1]


def _nested(outer: nan.Selector, first: nan.Selector, second: nan.Selector) -> nan.Selector:
    return lambda holds, fails: outer(first(holds, fails), second(holds, fails))
