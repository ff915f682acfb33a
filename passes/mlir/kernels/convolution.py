"""A whole convolution under a plan: pack what must be packed, multiply, and unpack."""

from math import prod

from tilestep.passes.mlir.kernels import packing
from tilestep.passes.mlir.kernels.builder import are_positive, when
from tilestep.passes.mlir.kernels.elementwise import copy, elementwise
from tilestep.passes.mlir.kernels.emitter import emitter_of
from tilestep.passes.mlir.kernels.loops import copying
from tilestep.passes.mlir.kernels.tile_shape import Epilogue
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import round_up
from tilestep.schedules.formula import identity

# Raise this when recorded times no longer hold: records of other versions are not used.
GENERATOR_VERSION = 1


def scratch_parts(plan: Plan) -> dict[str, int]:
    """Elements of the compute type that each temporary needs, in whole cache lines."""
    problem, emitter, parts = plan.problem, emitter_of(plan), {}
    if plan.packs_image:
        parts["image"] = prod(plan.packed_image_extents.values())
    if plan.packs_weights and not problem.constant_weights:
        parts["weights"] = prod(packing.weight_blocks(plan)[0].values())
        parts |= emitter.weight_scratch()
    if plan.packs_output:
        parts["output"] = prod(problem.output_extents.values())
    parts |= emitter.scratch()
    return {name: round_up(size, 16) for name, size in parts.items()}


def buffer_types(plan: Plan) -> list[str]:
    """Of the buffers that `convolution` takes: image, weights, output, extras, scratch."""
    problem = plan.nest.task.problem
    weights = (
        plan.nest.weight_type
        if problem.constant_weights
        else (problem.weights or problem.image).type
    )
    written = (operand.type for operand in (problem.output, *problem.extras))
    return [problem.image.type, weights, *written, problem.compute]


def convolution(plan: Plan, buffers: list[View], boxes: View | None = None) -> None:
    """Constant weights arrive as `prepack_weights` made them. A steered plan takes `boxes`."""
    for _ in when(are_positive(*plan.nest.task.problem.output_extents.values())):
        _convolve(plan, buffers, {"boxes": boxes} if boxes else {})


def _convolve(plan: Plan, buffers: list[View], temporaries: dict[str, View]) -> None:
    problem, emitter = plan.problem, emitter_of(plan)
    source, source_weights, output, *others, scratch = buffers
    output = output.laid_out(problem.output.strides)
    extras = [view.laid_out(x.strides) for view, x in zip(others, problem.extras, strict=True)]
    for name, size in scratch_parts(plan).items():
        temporaries[name], scratch = scratch, scratch + size

    if plan.packs_image:
        image = temporaries["image"].laid_out(plan.packed_image.strides)
        for _ in copying(plan):
            emitter.pack_image(source, extras, image)
    else:
        image = emitter.image(source)

    weights = None
    if problem.weights is not None:
        weights = temporaries.get("weights") or emitter.weights(source_weights, extras, temporaries)
        weights = weights.laid_out(packing.blocked_strides(plan))
        if "weights" in temporaries:
            source = source_weights.laid_out(problem.weights.strides)
            for _ in copying(plan):
                packing.pack_weights(plan, source, extras, weights)

    sums, epilogue = output, Epilogue.of(problem.epilogue, extras)
    if plan.packs_output:
        sums = temporaries["output"].laid_out(plan.packed_output.strides)
        epilogue = Epilogue(identity(problem.compute), {})
        for _ in copying(plan) if problem.accumulate else ():
            copy(problem.output_extents, sums, output, plan.workers)

    emitter.multiply(image, weights, sums, epilogue, temporaries)

    for _ in copying(plan) if plan.packs_output else ():
        elementwise(problem.output_extents, output, problem.epilogue, [sums, *extras], plan.workers)
