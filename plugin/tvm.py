"""tilestep in TVM build flows: `tvm.compile(module, target, relax_pipeline=pipeline(time=120))`."""

import hashlib
import tempfile
from importlib.resources import files
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.library.link import c_compiler, link_object
from tilestep.passes.tvm.regions import Region, find_regions, replace_regions
from tilestep.passes.tvm.simple_schedule import schedule_the_rest
from tilestep.plugin.api import apply_one, tune_all
from tilestep.plugin.options import Options
from tilestep.schedules.errors import InputError


def tune_pass(*, measure: bool = True, **options: Any) -> Any:
    """A module pass that tunes a Relax module's convolutions and links the kernels in.

    Run it before `LegalizeOps`. The options are those of `tilestep.tune`. Without `measure` it
    takes the records or first guesses, as `tilestep.apply` does.
    """
    settings = Options.of(**options)
    tidy = relax.transform
    prepare = tvm.transform.Sequential(
        [tidy.DecomposeOpsForInference(), tidy.CanonicalizeBindings(), tidy.DeadCodeElimination()]
    )

    def run(module: Any, _: Any) -> Any:
        target = tvm.target.Target.current(allow_none=True)
        if target is not None and "cpu" not in target.keys:
            raise InputError(f"tilestep builds for this machine's CPU, not for {target.kind.name}")
        return _link_kernels(prepare(module), settings, measure)

    return tvm.transform.module_pass(run, opt_level=0, name="tilestep")


def pipeline(*, measure: bool = True, **options: Any) -> Any:
    """A whole `relax_pipeline`: `tune_pass`, a plain schedule for other ops, TVM's build."""
    lanes, threads = host_target().lanes("f32"), Options.of(**options).threads
    steps = relax.transform
    return tvm.transform.Sequential(
        [
            tune_pass(measure=measure, **options),
            relax.backend.DispatchSampling(),
            relax.backend.DispatchSortScan(),
            steps.LegalizeOps(),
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


def _link_kernels(module: Any, options: Options, measure: bool) -> Any:
    functions = {name: f for name, f in module.functions_items() if isinstance(f, relax.Function)}
    regions = {name: find_regions(function) for name, function in functions.items()}
    found = [region for each in regions.values() for region in each]
    if not found:
        return module
    c_compiler()
    models = [region.writer.model(region.outputs) for region in found]
    results = (
        tune_all(models, options, True)
        if measure
        else [apply_one(m, options, True) for m in models]
    )
    if results[0].interrupted:
        raise KeyboardInterrupt
    pool = (files("tilestep.passes.tvm") / "thread_pool.c").read_text()
    symbols: dict[Region, str] = {}
    libraries: dict[str, Any] = {}
    for region, model, result in zip(found, models, results, strict=True):
        stem = f"tilestep_{hashlib.sha256(model.SerializeToString()).hexdigest()[:16]}"
        symbols[region] = f"{stem}_run"
        if stem not in libraries:
            with tempfile.TemporaryDirectory() as folder:
                path = link_object(result.program, stem, Path(folder), pool)
                libraries[stem] = tvm.runtime.load_static_library(str(path), [symbols[region]])
    builder = relax.BlockBuilder(module)
    for name, each in regions.items():
        if each:
            own = {region: symbols[region] for region in each}
            builder.update_func(name, replace_regions(builder, functions[name], own))
    linked = list(module.attrs.get("external_mods", [])) if module.attrs else []
    return builder.get().with_attr("external_mods", [*linked, *libraries.values()])
