"""Released names like those of `_retired`, kept apart because they import MLIR."""

from collections.abc import Iterator, Mapping
from typing import Any

from tilestep.passes.mlir.graph.access import Access
from tilestep.passes.mlir.kernels import staged, team
from tilestep.passes.mlir.kernels.builder import Ix, loop
from tilestep.passes.mlir.kernels.direct import direct_piece
from tilestep.passes.mlir.kernels.loops import Ranges
from tilestep.passes.mlir.kernels.register_tile import Epilogue
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.transformed import shares_inputs
from tilestep.schedules.sizes import is_open

Workspace = staged.stages_of


def static_slice(op: Any) -> list[tuple[int, int, int]]:
    parts = (op.attributes[f"static_{part}"] for part in ("offsets", "sizes", "strides"))
    return list(zip(*parts, strict=True))


def is_addressable(access: Access, extents: Mapping[str, int]) -> bool:
    """Whether its strides are static: only the first dimension may be dynamic, and only alone."""
    return not is_open(*access.shape[1:]) and not any(
        is_open(*(extents[axis] for axis in dim.terms)) and (position or not dim.axis)
        for position, dim in enumerate(access.dims)
    )


def shares_of(worker: Ix, plan: Plan) -> Iterator[Ranges]:
    for arguments in _own_pieces(worker, plan):
        yield from (share for share, _ in team.piece_of(*arguments))


def direct(
    worker: Ix, plan: Plan, image: View, weights: View | None, output: View, epilogue: Epilogue
) -> None:
    for arguments in _own_pieces(worker, plan):
        direct_piece(worker, *arguments, image, weights, output, epilogue)


def _own_pieces(worker: Ix, plan: Plan) -> Iterator[tuple[Ix, Plan, team.Team, team.Cut]]:
    own, uncut = team.team_of(plan), team.Cut()
    count = team.pieces_a_worker(own, uncut)
    for piece in loop(0, count):
        yield worker * count + piece, plan, own, uncut


def transform_together(
    worker: Ix, plan: Plan, image: View, scratch: View, weights: View | None = None
) -> None:
    """Only Winograd transforms its inputs without the scales that are packed with the weights."""
    if weights is None and not str(plan.nest.algorithm).startswith("winograd"):
        raise TypeError(f"{plan.nest.algorithm} needs the packed weights too")
    staged.prepare_together(worker, plan, plan.workers, image, weights or scratch, scratch)


def transformed(
    worker: Ix,
    plan: Plan,
    image: View,
    weights: View,
    output: View,
    epilogue: Epilogue,
    scratch: View,
) -> None:
    buffers = staged.Buffers(image, weights, output, epilogue)
    for arguments in _own_pieces(worker, plan):
        staged.staged(worker, *arguments, int(not shares_inputs(plan)), buffers, scratch)
