"""A source whose schedules leave as a transform script, and are applied by that alone."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

from mlir import ir

from tilestep.passes.mlir import objects
from tilestep.passes.mlir.device import CpuDevice
from tilestep.passes.mlir.library.program import Program, signatures
from tilestep.passes.mlir.llvm import CompileError
from tilestep.passes.mlir.network import Chooser, Network, Site, stock_program
from tilestep.passes.mlir.reader.reader import Skipped
from tilestep.passes.mlir.reader.shapes import TYPICAL, public_functions
from tilestep.passes.mlir.reader.sizing import size_up
from tilestep.passes.mlir.reader.structured import enclosing_function, location_of
from tilestep.passes.mlir.source import Source, check_sizes
from tilestep.passes.transform.boundaries import restore_signatures
from tilestep.passes.transform.build import OPTIMISER
from tilestep.passes.transform.layers import layers_of
from tilestep.passes.transform.script import apply_script, script_for
from tilestep.schedules.arrangement import Layouts
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.errors import InputError
from tilestep.schedules.limits import MOST_LIBRARY_TENSOR_BYTES
from tilestep.schedules.schedule import Schedule

# What a script may leave, and a library's lowering would refuse or take through the stack.
_FIRST_LOWERED = (
    "func.func(lower-vector-multi-reduction,lower-vector-mask),"
    "convert-vector-to-scf{full-unroll lower-tensors}"
)


@dataclass(frozen=True)
class Scripting:
    sites: list[Site]
    skipped: list[Skipped]
    write: Callable[[Chooser], str]


def by_layers(source: Source, target: Target) -> Scripting:
    """Our own script, with a sequence for each distinct op."""
    layers, skipped = layers_of(source)
    sites = []
    for number, (op, _, problem) in enumerate(layers):
        names = enclosing_function(op).attributes
        function = names["sym_name"].value if "sym_name" in names else ""
        place = location_of(op, source.name), function, source.counts.get(function, 1), number
        sites.append(Site(Task(problem, target), *place, Schedule()))
    distinct = {pattern: site for (_, pattern, _), site in zip(layers, sites, strict=True)}

    def write(choose: Chooser) -> str:
        return script_for((pattern, site.task, choose(site)) for pattern, site in distinct.items())

    return Scripting(sites, skipped, write)


class ScriptedNetwork(Network):
    """It has no graph: nothing is fused or laid out anew, and other ops stay as they are."""

    is_arrangeable = False

    def __init__(self, source: Source, target: Target, scripting: Scripting, *, is_whole: bool):
        self._scripting = scripting
        super().__init__(source, CpuDevice(target), is_whole=is_whole)

    def _read(self, **_: object) -> None:
        self.sites, self.fusions, self.chosen_shapes = self._scripting.sites, [], []
        if self.is_whole:
            require_library(self.source)

    @property
    def skipped(self) -> list[Skipped]:
        return self._scripting.skipped

    def script(self, choose: Chooser) -> str:
        return self._scripting.write(choose)

    def require_proof(self, prove: Callable[[], object]) -> None:
        """Upstream's vectoriser has been wrong in silence. Only the source can excuse the check."""
        try:
            if not self.source.counts:
                prove()
        except (InputError, CompileError):
            if not (reason := _why_it_cannot_run(self.source, self.target)):
                raise
            message = f"{self.source.name}: not checked as a whole, as it cannot run ({reason})"
            warnings.warn(message, stacklevel=1)

    def tasks(self, layouts: Layouts) -> tuple[Task | None, ...]:
        return tuple(site.task for site in self.sites)

    def lower(self, choose: Chooser, layouts: Layouts = ()) -> ir.Operation:
        module = self.source.copy()
        for function in public_functions(module):
            if TYPICAL in function.attributes:
                del function.attributes[TYPICAL]
        return _applied(module, self._scripting.write(choose), self.source.name)

    def compile(self, choose: Chooser, layouts: Layouts = (), arena: str | None = None) -> Program:
        return scripted_program(self.source, self._scripting.write(choose), self.target)

    def target_under(self, choose: Chooser, layouts: Layouts) -> Target:
        return self.target


def require_library(source: Source) -> None:
    """Raises InputError if the module cannot be run by itself."""
    with source.module.context, ir.Location.unknown():
        check_sizes(source.module, source.name, MOST_LIBRARY_TENSOR_BYTES)
        signatures(source.module, source)


def scripted_program(source: Source, script: str, target: Target) -> Program:
    with source.module.context, ir.Location.unknown():
        size_up(checked := source.copy(), target.isa, adds_checks=not source.is_onnx)
        module = _applied(checked, script, source.name)
        objects.run_passes(module, _FIRST_LOWERED)
        restore_signatures(module, source.module)
    return stock_program(replace(source, module=module), target, OPTIMISER)


def _why_it_cannot_run(source: Source, target: Target) -> str | None:
    try:
        require_library(source)
        stock_program(source, target)
    except (InputError, CompileError) as error:
        return " ".join(str(error).split())[:120]
    return None


def _applied(module: ir.Operation, script: str, name: str) -> ir.Operation:
    """First in a copy of this process, which an assertion may end."""

    def rehearse() -> None:
        apply_script(module, script)

    objects.apart(module, [rehearse], f"{name}: the transform interpreter")
    return apply_script(module, script)
