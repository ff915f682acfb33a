"""`--backend transform` and `--script`: a source as a network that a transform script lowers."""

from hashlib import sha256
from io import BytesIO
from pathlib import Path

from tilestep.passes.check.rule import Bits
from tilestep.passes.mlir.network import Chooser, Site
from tilestep.passes.mlir.source import Source
from tilestep.passes.transform.knobs import OpenScript, read_script
from tilestep.passes.transform.layers import layers_of
from tilestep.passes.transform.network import ByLayers, ScriptedNetwork, require_library
from tilestep.passes.transform.whole import Job
from tilestep.plugin.importers import read_file
from tilestep.plugin.options import Options
from tilestep.plugin.proof.stock import StockReference
from tilestep.plugin.samples import calls_on, functions_of, settled_shapes
from tilestep.plugin.targets import target_for
from tilestep.schedules.conv.problem import AnyTask, Task
from tilestep.schedules.errors import InputError
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.script import ScriptedModule, ScriptFamily
from tilestep.search.models.coordinates import coordinate_names
from tilestep.search.prior.prior import FORMAT_VERSION, Covariance, Prior, Trained

# Of the logarithms of a script's times: how far choices spread them, and how far noise does.
_SPREAD, _NOISE = 0.5, 0.03


def scripted_network(source: Source, options: Options, *, is_whole: bool) -> ScriptedNetwork:
    subject = "--script" if options.script else "--backend transform"
    for is_given, other in (
        (options.threads > 1, "more than one thread"),
        (options.precision != "f32", f"--precision {options.precision}"),
        (options.tolerance, "--tolerance"),
        ("direct" not in options.algorithms, "--algorithms that leave out direct"),
        (len(options.shapes) > 1, "more than one --shape"),  # it would copy the functions
        (options.cluster, "--cluster"),
    ):
        if is_given:
            raise InputError(f"{subject} cannot go with {other}")
    if options.script:
        return _ByKnobs(source, _script_in(options.script), options, is_whole=is_whole)
    return ByLayers(source, target_for(options), is_whole=is_whole)


def script_prior(path: Path) -> Prior:
    """It knows only that selections which share options run alike, and near options more so."""
    names = coordinate_names(ScriptFamily(_script_in(path).knobs))
    kernel = Covariance(_SPREAD, _NOISE, dict.fromkeys(names, min(0.4, 3 / len(names))))
    return Prior(Trained(FORMAT_VERSION, {}, [], kernel, []))


def _script_in(path: Path) -> OpenScript:
    if not path.is_file() and (path.exists() or str(path) == "-"):
        raise InputError(f"{path}: a script must be a plain file")
    return read_script(read_file(path), str(path))


class _ByKnobs(ScriptedNetwork):
    """The whole module is one task. Each function runs on its first sample, or on random inputs."""

    def __init__(self, source: Source, script: OpenScript, options: Options, *, is_whole: bool):
        require_library(source)
        super().__init__(source, target := target_for(options), is_whole=is_whole)
        stock = StockReference(source, target, Bits())
        given = {call.function: call for call in reversed(calls_on(source, options.inputs))}
        calls = [
            given.get(own.name)
            or next(iter(stock.random_calls(own.name, next(settled_shapes(source, own.name)))))
            for own in functions_of(source)
        ]
        source.module.write_bytecode(module := BytesIO())
        known_by = script.text, str(source.module), [call.shapes for call in calls]
        flops = sum(problem.flops for *_, problem in layers_of(source)[0])
        job = Job(script, source.name, module.getvalue(), calls)
        digest = sha256(repr(known_by).encode()).hexdigest()
        task: AnyTask = Task(ScriptedModule(digest, flops, script.knobs, job), target)
        self._script, self.sites = script, [Site(task, source.name, "", 1, 0, Schedule())]

    def script(self, choose: Chooser) -> str:
        (site,) = self.sites
        return self._script.selected(resolve(site.task, choose(site)))
