"""Checks a whole compiled module against an independent run, before it is handed over."""

from collections.abc import Callable

from tilestep.passes.built import Built
from tilestep.passes.mlir.source import Source
from tilestep.plugin.options import Options
from tilestep.plugin.proof.finding import Proof
from tilestep.plugin.proof.stock import prove

__all__ = ["Proof", "build_and_prove", "prove"]


def build_and_prove(
    source: Source, build: Callable[[], Built], options: Options, *, timed: bool
) -> tuple[Built, Proof | None]:
    """Raises TilestepError on a wrong result. If nothing can be compared, a warning says why."""
    if source.is_onnx:
        from tilestep.plugin.proof.onnx_file import build_beside_peer

        return build_beside_peer(source, build, options, timed=timed)
    program = build()
    return program, prove(source, program, options, timed=timed)
