"""Which CPU or GPU to build for."""

from contextlib import closing
from dataclasses import replace

from tilestep.passes.mlir.host import host_target
from tilestep.plugin.gpus import gpu_for, gpu_to_measure, has_device_for
from tilestep.plugin.options import Options
from tilestep.schedules.cpu.target import INSTRUCTION_SETS, KNOWN_CPUS, InstructionSet, Target
from tilestep.schedules.errors import InputError
from tilestep.schedules.gpu.target import CUDA_CHIPS, Gpu
from tilestep.search.store import Store

ONLY_LIBRARIES = "only a library (.so) can hold code for several targets"


def target_for(options: Options) -> Target:
    """A name stands for the recorded CPU that has it, or else for a typical one."""
    if options.other_targets:
        raise InputError(ONLY_LIBRARIES)
    if options.api:
        return gpu_for(options)
    if options.target is None or options.target.lower() == "native":
        return host_target()
    if exact := Target.from_key(options.target):
        return _as_detected(exact)
    with closing(Store(options.store_path, create=False)) as store:
        recorded = [target for target in store.targets() if target.kind == "cpu"]
    for target in (*recorded, host_target()):
        if is_named(target, options.target):
            return _as_detected(target)
    if isa := _instruction_set_named(options.target):
        alike = [target for target in recorded if target.isa == isa]
        found = next(filter(is_measurable, alike), alike[0] if alike else KNOWN_CPUS[isa.name])
        return replace(found, extensions=())
    if options.target.lower() in CUDA_CHIPS:
        raise InputError(f"{options.target} is a GPU; add --device cuda")
    if options.target.lower() not in KNOWN_CPUS:
        raise InputError(
            f"there is no CPU {options.target!r}; name one as `tilestep db list` does, "
            f"or choose from native, {', '.join(KNOWN_CPUS)}"
        )
    return KNOWN_CPUS[options.target.lower()]


def target_to_measure(options: Options) -> Target | None:
    """This CPU, held to the instruction set if one is named. None if it is not what is named."""
    if options.api:
        return gpu_to_measure(options)
    target = target_for(options)
    if isa := _instruction_set_named(options.target or ""):
        target = replace(host_target(), isa=isa, extensions=())
    return target if is_measurable(target) else None


def for_each_target(options: Options) -> list[Options]:
    """The options with one target each, that of the widest instruction set first."""
    if not options.other_targets:
        return [options]
    names = options.target, *options.other_targets
    singles = (replace(options, target=name, other_targets=()) for name in names)
    chosen: dict[InstructionSet, Options] = {}
    for single in singles:
        target = target_for(single)
        if target_for(rival := chosen.setdefault(target.isa, single)) != target:
            raise InputError(
                f"{rival.target} and {single.target} both use {target.isa.name}, and a library "
                "has one version for each instruction set"
            )
    if len(architectures := sorted({isa.architecture for isa in chosen})) > 1:
        raise InputError(f"one library cannot be for both {' and '.join(architectures)}")
    return [chosen[isa] for isa in INSTRUCTION_SETS.values() if isa in chosen]


def _as_detected(target: Target) -> Target:
    """A record does not say which extensions its CPU had, but this machine does."""
    return host_target() if target == host_target() else target


def _instruction_set_named(name: str) -> InstructionSet | None:
    target = KNOWN_CPUS.get(name.lower())
    return target.isa if target and target.cpu == target.isa.baseline else None


def is_measurable(target: Target) -> bool:
    """Whether it is this CPU, with any instruction set that it runs."""
    return runs_here(target) and target == replace(host_target(), isa=target.isa)


def is_named(target: Target, name: str) -> bool:
    return name.lower() in (target.cpu.lower(), target.model.lower(), target.key.lower())


def runs_here(target: Target) -> bool:
    if isinstance(target, Gpu):
        return has_device_for(target)
    host = host_target()
    has_features = {*target.isa.features} <= {*host.isa.features, *host.extensions}
    return host.isa.architecture == target.isa.architecture and has_features
