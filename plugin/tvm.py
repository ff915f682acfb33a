"""tilestep in TVM build flows: `tvm.compile(module, target, relax_pipeline=pipeline(time=120))`."""

import hashlib
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar, Unpack, cast

import tvm
from tvm import relax

from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.library.link import c_compiler, link_object
from tilestep.passes.mlir.library.program import Program
from tilestep.passes.tvm import rules, typical
from tilestep.passes.tvm.calls import call_of_library, symbol_of
from tilestep.passes.tvm.expressions import relax_functions, replace_bindings
from tilestep.passes.tvm.layers import call_of_schedule, find_layers, in_channels_last
from tilestep.passes.tvm.long_sums import legalise_ops
from tilestep.passes.tvm.nan import keeping_nan
from tilestep.passes.tvm.plain_ops import with_plain_ops
from tilestep.passes.tvm.regions import Reasons, Region, find_regions, name_the_rest
from tilestep.passes.tvm.simple_schedule import schedule_the_rest
from tilestep.plugin.api import results_for
from tilestep.plugin.options import Options, TuneKeywords
from tilestep.plugin.sample_files import Sample
from tilestep.plugin.tolerance import held_to, shared_among
from tilestep.plugin.tuning import recorded_choices, tuned_choices
from tilestep.plugin.unused_options import OF_SEARCH, ignoring
from tilestep.schedules.conv.problem import task_in_network
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError, TilestepError

_Functions = Mapping[relax.GlobalVar, relax.Function]
_Fitted = TypeVar("_Fitted")


def tune_pass(*, measure: bool = True, **options: Unpack[TuneKeywords]) -> tvm.transform.Pass:
    """A module pass that tunes a Relax module's layers and links the kernels in.

    Run it before `LegalizeOps`. The options are those of `tilestep.tune`. Without `measure` it
    takes the records or first guesses, as `tilestep.apply` does. With `backend="tvm"` each
    convolution becomes a function that TVM's own primitives have scheduled.
    """
    settings = Options.of(**options)
    if settings.target or settings.api:
        raise InputError(
            "the TVM flow builds for this machine's CPU, and takes no target or device"
        )
    settings = ignoring(settings, ["layout", "weights"], "the Relax module has its own")
    if settings.backend == "tvm":
        reason = "the TVM backend builds static f32 layers, and checks each alone"
        settings = ignoring(settings, ["shapes", "precision", "tolerance", "inputs"], reason)
    settings = ignoring(settings, () if measure else OF_SEARCH, "measure=False makes no search")
    settings = replace(settings, target="native")  # so that a cluster does not choose another
    steps = relax.transform
    tidy = tvm.transform.Sequential([steps.CanonicalizeBindings(), steps.DeadCodeElimination()])

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        target = tvm.target.Target.current(allow_none=True)
        if target is not None and "cpu" not in target.keys:
            raise InputError(f"tilestep builds for this machine's CPU, not for {target.kind.name}")
        module, reasons = tidy(steps.DecomposeOpsForInference()(module)), Reasons()
        if settings.backend == "tvm":
            module = _schedule_layers(module, settings, measure, reasons)
            name_the_rest(module, reasons, "the TVM backend takes only convolutions here")
        else:
            plain = tidy(with_plain_ops(module))
            module = steps.DeadCodeElimination()(_link_kernels(plain, settings, measure, reasons))
            _require_tolerance(plain, module, settings)
            name_the_rest(module, reasons, "it has no layer beside it, or is inside a branch")
        return module

    return tvm.transform.module_pass(run, opt_level=0, name="tilestep")


def pipeline(*, measure: bool = True, **options: Unpack[TuneKeywords]) -> tvm.transform.Pass:
    """A whole `relax_pipeline`: `tune_pass`, a plain schedule for other ops, TVM's build."""
    tuning, threads = tune_pass(measure=measure, **options), Options.of(**options).threads
    return tvm.transform.Sequential([tuning, _plain_build(threads)])


def _plain_build(threads: int) -> tvm.transform.Pass:
    lanes, steps = host_target().lanes("f32"), relax.transform
    return tvm.transform.Sequential(
        [
            relax.backend.DispatchSampling(),
            relax.backend.DispatchSortScan(),
            tvm.transform.module_pass(_legalise, opt_level=0, name="tilestep.legalise"),
            steps.AnnotateTIROpPattern(),
            steps.FoldConstant(),
            tvm.transform.module_pass(
                lambda module, _: schedule_the_rest(module.clone(), lanes, threads),
                opt_level=0,
                name="tilestep.simple_schedule",
            ),
            relax.get_pipeline("default_build"),
        ]
    )


def _legalise(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
    """`LegalizeOps`, whose ReLU, clip and pools then keep NaN. The user's own functions stay."""
    own, legal = set(module.get_global_vars()), legalise_ops()(module)
    for name, function in list(legal.functions_items()):
        if name not in own:
            legal[name] = keeping_nan(function)
    return legal


def _link_kernels(
    module: tvm.IRModule, options: Options, measure: bool, reasons: Reasons
) -> tvm.IRModule:
    functions = relax_functions(module)
    regions = {name: find_regions(function, reasons) for name, function in functions.items()}
    shared = shared_among(sum(map(len, regions.values())), options)
    programs = _programs(_options_of_regions(module, regions, shared), measure)
    pool = (files("tilestep.passes.tvm") / "thread_pool.c").read_text()
    libraries: dict[str, tvm.runtime.Module] = {}
    builder = relax.BlockBuilder(module)
    for name, each in regions.items():
        calls = {}
        for region in each:
            program, digest = programs[region], hashlib.sha256(region.model.SerializeToString())
            stem, (signature,) = f"tilestep_{digest.hexdigest()[:16]}", program.functions
            if (symbol := symbol_of(stem, signature)) not in libraries:
                with tempfile.TemporaryDirectory() as folder:
                    path = link_object(program, stem, Path(folder), pool)
                    libraries[symbol] = tvm.runtime.load_static_library(str(path), [symbol])
            calls[region] = call_of_library(builder, region, symbol, signature)
        _replace(builder, name, functions[name], calls)
    if not libraries:
        return module
    linked = list(module.attrs.get("external_mods", [])) if module.attrs else []
    return builder.get().with_attr("external_mods", [*linked, *libraries.values()])


def _require_tolerance(plain: tvm.IRModule, linked: tvm.IRModule, options: Options) -> None:
    if not options.tolerance:
        return
    functions = relax_functions(plain)
    run = cache(lambda module, name: _plainly_built(module, module[name]))
    for sample in options.inputs:
        fit = partial(typical.arguments_of, arrays=sample.arrays)
        for name, arguments in _fitting(functions, sample.name, fit).items():
            tensors = list(map(tvm.runtime.tensor, arguments.values()))
            ours, right = (_arrays(run(x, name.name_hint)(*tensors)) for x in (linked, plain))
            for verdict in held_to(options.tolerance, ours, right):
                if verdict.fault:
                    raise TilestepError(
                        f"on {sample.name} a result {verdict.fault}, as the ops that stay with "
                        "TVM magnify the error; ask for a smaller one"
                    )


def _arrays(result: Any) -> list[Array]:
    if isinstance(result, tvm.runtime.Tensor):
        return [result.numpy()]
    return [x for each in result for x in _arrays(each)] if isinstance(result, Sequence) else []


def _options_of_regions(
    module: tvm.IRModule, regions: Mapping[relax.GlobalVar, list[Region]], options: Options
) -> dict[Region, Options]:
    """With the shapes and the samples that those of the functions' parameters lead to."""
    functions = relax_functions(module)
    named = [
        _fitting(functions, f"--shape {text}", partial(typical.named_by, text=text))
        for text in options.shapes
    ]
    if not any(sizes for each in named for sizes in each.values()):
        ignoring(options, ["shapes"], "it names no dynamic size")
    fitted = {
        sample.name: _fitting(
            functions, sample.name, partial(typical.arguments_of, arrays=sample.arrays)
        )
        for sample in options.inputs
    }
    chosen = {}
    for name, function in functions.items():
        samples = {label: each[name] for label, each in fitted.items() if name in each}
        # Without shapes, the first sample gives the sizes.
        variants = [each[name] for each in named if each.get(name)] or [[]] * (not samples)
        build = partial(_plainly_built, module)
        values = typical.samples_for(regions[name], function, [*samples.values()], build)
        for region, arrays in zip(regions[name], values, strict=True):
            shapes = filter(None, (typical.shapes_for(region, function, v) for v in variants))
            inputs = map(Sample, samples, arrays)
            chosen[region] = replace(options, shapes=tuple(shapes), inputs=tuple(inputs))
    return chosen


def _fitting(
    functions: _Functions, subject: str, fit: Callable[[relax.Function], _Fitted]
) -> dict[relax.GlobalVar, _Fitted]:
    """A shape or a sample goes to every function that it fits, of which there must be one."""
    fitted, complaint = {}, "the module has no Relax function"
    for name, function in functions.items():
        try:
            fitted[name] = fit(function)
        except LookupError as misfit:
            complaint = misfit.args[0]
    if not fitted:
        raise InputError(f"{subject}: {complaint}")
    return fitted


def _plainly_built(module: tvm.IRModule, function: relax.Function) -> Callable[..., Any]:
    """It may call the module's functions."""
    private = {name: each.without_attr("global_symbol") for name, each in module.functions_items()}
    builder = relax.BlockBuilder(tvm.IRModule(private, module.attrs))
    builder.add_func(builder.normalize(function.with_attr("global_symbol", "inner")), "inner")
    needed = relax.transform.DeadCodeElimination()(builder.get())
    built = tvm.compile(
        needed, tvm.target.Target.from_device("cpu"), relax_pipeline=_plain_build(1)
    )
    return cast(Callable[..., Any], relax.VirtualMachine(built, tvm.cpu())["inner"])


def _programs(options: Mapping[Region, Options], measure: bool) -> dict[Region, Program]:
    """Regions with equal options are tuned together, in a share of the time by their layers."""
    groups: dict[Options, list[Region]] = {}
    for region, own in options.items():
        groups.setdefault(own, []).append(region)
    programs = {}
    for own, regions in groups.items():
        c_compiler()
        share = sum(region.kernels for region in regions) / sum(each.kernels for each in options)
        own = replace(own, time=own.time and own.time * share)
        results = results_for([each.model for each in regions], own, is_whole=True, measure=measure)
        if results[0].interrupted:
            raise KeyboardInterrupt
        for region, result in zip(regions, results, strict=True):
            programs[region] = cast(Program, result.program)
            for skipped in result.skipped:
                warnings.warn(str(skipped), stacklevel=1)
    return programs


def _schedule_layers(
    module: tvm.IRModule, options: Options, measure: bool, reasons: Reasons
) -> tvm.IRModule:
    module = in_channels_last(module)
    functions = relax_functions(module)
    layers = {name: find_layers(function, reasons) for name, function in functions.items()}
    weights = sum(layer.problem.weight_bytes for each in layers.values() for layer in each)
    tasks = {
        layer: task_in_network(layer.problem, weights, host_target(), options.threads)
        for each in layers.values()
        for layer in each
    }
    sequences = [[(tasks[layer], 1) for layer in each] for each in layers.values()]
    choices = (
        tuned_choices(sequences, options)
        if measure
        else recorded_choices(list(tasks.values()), options)
    )
    plans = {layer: rules.resolve(task, choices[task].schedule) for layer, task in tasks.items()}
    builder = relax.BlockBuilder(module)
    for name, each in layers.items():
        calls = {layer: list(call_of_schedule(builder, layer, plans[layer])) for layer in each}
        _replace(builder, name, functions[name], calls)
    return builder.get()


def _replace(
    builder: relax.BlockBuilder,
    name: relax.GlobalVar,
    function: relax.Function,
    calls: dict[Any, list[relax.VarBinding]],
) -> None:
    """Each call stands where the last binding of its region or layer stood."""
    replacements: dict[relax.Var, list[relax.VarBinding]] = {
        b.var: [] for group in calls for b in group.bindings
    }
    replacements |= {group.bindings[-1].var: call for group, call in calls.items()}
    if calls:
        builder.update_func(name, replace_bindings(builder, function, replacements))
