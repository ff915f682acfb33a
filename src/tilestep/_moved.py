"""Keeps the import paths of earlier releases working. All paths here are below `tilestep`."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Any


def _each(names: str, old: str, new: str) -> dict[str, str]:
    return {f"{old}.{name}": f"{new}.{name}" for name in names.split()}


# Packages that are gone. Each is imported as an empty one, to hold its modules' old paths.
PACKAGES = {"passes.runtime"}

# An old path gives the very module that the new one does.
MODULES = {
    **_each("cover decisions defaults legality loop_nest plan", "schedules", "schedules.conv"),
    **_each("probe problem resize strassen winograd", "schedules", "schedules.conv"),
    **_each("cost registers target", "schedules", "schedules.cpu"),
    **_each("features", "search.models", "schedules.cpu"),
    **_each("backend bench buffers builders children contest", "passes.runtime", "passes.measure"),
    **_each("cores counters kernel network_race onnx_runtime", "passes.runtime", "passes.measure"),
    **_each("quota timing trials uneven_scales", "passes.runtime", "passes.measure"),
    **_each("worker", "passes.runtime", "passes.measure"),
    **_each("model signature", "passes.runtime", "passes.loader"),
    **_each("cli doctor", "plugin", "plugin.commands"),
    **_each("compare pages pages.plots report scale", "plugin", "plugin.reports"),
    **_each("mlir_opt mlir_opt.build mlir_opt.child opt tvm", "plugin", "plugin.pipelines"),
    "passes.runtime.reference": "schedules.conv.reference",
    "passes.measure.reference": "schedules.conv.reference",
    "plugin.cluster.lanes": "plugin.cluster.stations",
    "plugin.pipeline": "plugin.pipelines.passes",
}

# Names that left a module or were renamed: from `module.name`, by the module's present path.
NAMES = {
    **_each(
        "manager_of parse_options parse_pipeline pass_manager",
        "plugin.pipelines.passes",
        "plugin.pipelines.manager",
    ),
    **_each("Direct Matmul", "schedules.conv.decisions", "schedules.conv.direct"),
    **_each("Strassen", "schedules.conv.decisions", "schedules.conv.strassen"),
    **_each("Winograd", "schedules.conv.decisions", "schedules.conv.winograd"),
    **_each("resolve", "schedules.conv.defaults", "schedules.rules"),
    **_each("nest_of", "schedules.conv.defaults", "schedules.conv.family"),
    **_each("default_tile_block", "schedules.conv.defaults", "schedules.conv.transformed"),
    **_each("default_order", "schedules.conv.defaults", "_retired"),
    **_each("algorithm_objection", "schedules.conv.legality", "_retired"),
    **_each("decided_part", "schedules.conv.probe", "schedules.rules"),
    **_each("coordinates features", "schedules.cpu.features", "search.models.coordinates"),
    **_each("COORDINATES OPTIONS", "schedules.cpu.features", "_retired"),
    **_each("DEFAULT_FAMILIES FAMILIES", "schedules.schedule", "_retired"),
    **_each("REGISTER_STAGE STAGES VECTOR_STAGE", "schedules.space", "schedules.cpu.stages"),
    **_each("Stage", "schedules.space", "schedules.protocols"),
    **_each(
        "address_of aligned_copy aligned_empty", "passes.loader.model", "passes.loader.aligned"
    ),
    **_each("ARENA", "passes.mlir.library.memory", "_retired"),
    **_each("needs_openmp", "passes.mlir.objects", "_retired"),
    **_each("static_slice", "passes.mlir.graph.constants", "_retired_compiler"),
    **_each("is_addressable", "passes.mlir.graph.views", "_retired_compiler"),
    **_each("pack_image", "passes.mlir.kernels.packing", "passes.mlir.kernels.image_copy"),
    **_each("bare", "plugin.reports.compare", "plugin.reports.bare"),
    **_each("direct", "passes.mlir.kernels.direct", "_retired_compiler"),
    **_each("shares_of", "passes.mlir.kernels.loops", "_retired_compiler"),
    **_each(
        "Workspace transform_together transformed",
        "passes.mlir.kernels.transformed",
        "_retired_compiler",
    ),
    "passes.mlir.graph.fusion.Fused": "passes.mlir.graph.fusion.Run",
    "plugin.cluster.crew.Lane": "plugin.cluster.crew.Station",
    "plugin.cluster.stations.LaneKey": "plugin.cluster.stations.StationKey",
    "search.models.base.Model": "search.models.base.Surrogate",
    "search.prior.prior.Kernel": "search.prior.prior.Covariance",
}


class _Alias(Loader):
    def __init__(self, present: str) -> None:
        self._present = f"tilestep.{present}"

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self._present)

    def get_code(self, _: str) -> CodeType | None:
        """For `python -m`."""
        spec = find_spec(self._present)
        assert spec is not None and isinstance(spec.loader, SourceFileLoader)
        return spec.loader.get_code(self._present)


class _WithFormerNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        def former(name: str) -> Any:
            present = NAMES.get(f"{module.__name__.removeprefix('tilestep.')}.{name}")
            if present is None:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            home, _, name = present.rpartition(".")
            return getattr(import_module(f"tilestep.{home}"), name)

        vars(module)["__getattr__"] = former
        super().exec_module(module)


class _Finder(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, own = fullname.partition(".")
        if package != "tilestep":
            return None
        if own in PACKAGES:
            return ModuleSpec(fullname, None, is_package=True)
        if own in MODULES:
            return ModuleSpec(fullname, _Alias(MODULES[own]), origin=fullname)
        if not any(former.rpartition(".")[0] == own for former in NAMES):
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _WithFormerNames(fullname, spec.origin)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
