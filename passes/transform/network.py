"""A source whose schedules leave as a transform script, and are applied by that alone."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

from mlir import ir

from tilestep.passes.mlir import objects
from tilestep.passes.mlir.library.program import Program, signatures
from tilestep.passes.mlir.llvm import CompileError
from tilestep.passes.mlir.network import Chooser, Site, Tunable, stock_program
from tilestep.passes.mlir.reader.shapes import TYPICAL, public_functions
from tilestep.passes.mlir.reader.sizing import size_up
from tilestep.passes.mlir.reader.structured import enclosing_function, location_of
from tilestep.passes.mlir.source import Source, check_sizes
from tilestep.passes.transform.boundaries import restore_signatures
from tilestep.passes.transform.build import OPTIMISER
from tilestep.passes.transform.layers import layers_of
from tilestep.passes.transform.script import Pattern, apply_script, script_for
from tilestep.schedules.arrangement import Ways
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


class ScriptedNetwork(Tunable):
    """It has no graph: nothing is fused or laid out anew, and other ops stay as they are."""

    def __init__(self, source: Source, target: Target, *, is_whole: bool) -> None:
        super().__init__(source, target, 1, is_whole=is_whole)
        if is_whole:
            require_library(source)

    @abstractmethod
    def script(self, choose: Chooser) -> str: ...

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

    def lower(self, choose: Chooser, ways: Ways = ()) -> ir.Operation:
        module = self.source.copy()
        for function in public_functions(module):
            if TYPICAL in function.attributes:
                del function.attributes[TYPICAL]
        return _applied(module, self.script(choose), self.source.name)

    def compile(self, choose: Chooser, ways: Ways = (), arena: str | None = None) -> Program:
        return scripted_program(self.source, self.script(choose), self.target)


class ByLayers(ScriptedNetwork):
    """Our own script, with a sequence for each distinct op."""

    def __init__(self, source: Source, target: Target, *, is_whole: bool) -> None:
        layers, skipped = layers_of(source)
        super().__init__(source, target, is_whole=is_whole)
        self.skipped, self._distinct = skipped, dict[Pattern, Site]()
        for number, (op, pattern, problem) in enumerate(layers):
            names = enclosing_function(op).attributes
            function = names["sym_name"].value if "sym_name" in names else ""
            place = location_of(op, source.name), function, source.counts.get(function, 1), number
            self._distinct[pattern] = site = Site(Task(problem, target), *place, Schedule())
            self.sites.append(site)

    def script(self, choose: Chooser) -> str:
        return script_for((x, site.task, choose(site)) for x, site in self._distinct.items())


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
