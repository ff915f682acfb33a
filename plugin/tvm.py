"""tilestep in TVM build flows: `tvm.compile(module, target, relax_pipeline=pipeline(time=120))`."""

import hashlib
import tempfile
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any, Unpack, cast

import tvm
from tvm import relax

from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.library.link import c_compiler, link_object
from tilestep.passes.mlir.library.program import Program
from tilestep.passes.tvm import rules
from tilestep.passes.tvm.layers import call_of_schedule, find_layers, in_channels_last
from tilestep.passes.tvm.long_sums import legalise_ops
from tilestep.passes.tvm.nan import keeping_nan
from tilestep.passes.tvm.regions import (
    Region,
    call_of_symbol,
    find_regions,
    relax_functions,
    replace_bindings,
)
from tilestep.passes.tvm.simple_schedule import schedule_the_rest
from tilestep.plugin.api import results_for
from tilestep.plugin.options import Options, TuneKeywords
from tilestep.plugin.tuning import recorded_choices, tuned_choices
from tilestep.plugin.unused_options import OF_SEARCH, ignoring
from tilestep.schedules.conv.problem import task_in_network
from tilestep.schedules.errors import InputError


def tune_pass(*, measure: bool = True, **options: Unpack[TuneKeywords]) -> tvm.transform.Pass:
    """A module pass that tunes a Relax module's convolutions and links the kernels in.

    Run it before `LegalizeOps`. The options are those of `tilestep.tune`. Without `measure` it
    takes the records or first guesses, as `tilestep.apply` does. With `backend="tvm"` each
    convolution becomes a function that TVM's own primitives have scheduled.
    """
    settings = Options.of(**options)
    if settings.target or settings.api:
        raise InputError(
            "the TVM flow builds for this machine's CPU, and takes no target or device"
        )
    settings = ignoring(settings, ["shapes", "layout", "weights"], "the Relax module has its own")
    settings = ignoring(settings, () if measure else OF_SEARCH, "measure=False makes no search")
    settings = replace(settings, target="native")  # so that a cluster does not choose another
    tidy = relax.transform
    prepare = tvm.transform.Sequential(
        [tidy.DecomposeOpsForInference(), tidy.CanonicalizeBindings(), tidy.DeadCodeElimination()]
    )

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        target = tvm.target.Target.current(allow_none=True)
        if target is not None and "cpu" not in target.keys:
            raise InputError(f"tilestep builds for this machine's CPU, not for {target.kind.name}")
        if settings.backend == "tvm":
            return _schedule_layers(prepare(module), settings, measure)
        return _link_kernels(prepare(module), settings, measure)

    return tvm.transform.module_pass(run, opt_level=0, name="tilestep")


def pipeline(*, measure: bool = True, **options: Unpack[TuneKeywords]) -> tvm.transform.Pass:
    """A whole `relax_pipeline`: `tune_pass`, a plain schedule for other ops, TVM's build."""
    settings = Options.of(**options)
    lanes, threads = host_target().lanes("f32"), settings.threads
    steps = relax.transform
    return tvm.transform.Sequential(
        [
            tune_pass(measure=measure, **options),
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


def _link_kernels(module: tvm.IRModule, options: Options, measure: bool) -> tvm.IRModule:
    functions = relax_functions(module)
    regions = {name: find_regions(function) for name, function in functions.items()}
    found = [region for each in regions.values() for region in each]
    if not found:
        return module
    c_compiler()
    models = [region.writer.model(region.outputs) for region in found]
    results = results_for(models, options, native=True, measure=measure)
    if results[0].interrupted:
        raise KeyboardInterrupt
    pool = (files("tilestep.passes.tvm") / "thread_pool.c").read_text()
    symbols: dict[Region, str] = {}
    libraries: dict[str, tvm.runtime.Module] = {}
    for region, model, result in zip(found, models, results, strict=True):
        stem = f"tilestep_{hashlib.sha256(model.SerializeToString()).hexdigest()[:16]}"
        symbols[region] = f"{stem}_run"
        if stem not in libraries:
            with tempfile.TemporaryDirectory() as folder:
                path = link_object(cast(Program, result.program), stem, Path(folder), pool)
                libraries[stem] = tvm.runtime.load_static_library(str(path), [symbols[region]])
    builder = relax.BlockBuilder(module)
    for name, each in regions.items():
        calls = {region: call_of_symbol(builder, region, symbols[region]) for region in each}
        _replace(builder, name, functions[name], calls)
    linked = list(module.attrs.get("external_mods", [])) if module.attrs else []
    return builder.get().with_attr("external_mods", [*linked, *libraries.values()])


def _schedule_layers(module: tvm.IRModule, options: Options, measure: bool) -> tvm.IRModule:
    module = in_channels_last(module)
    functions = relax_functions(module)
    layers = {name: find_layers(function) for name, function in functions.items()}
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
