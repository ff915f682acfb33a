"""Which CPU or GPU to build for."""

from contextlib import closing
from dataclasses import replace

from tilestep.passes.mlir.host import host_target
from tilestep.plugin.gpus import gpu_for, gpu_to_measure, has_device_for
from tilestep.plugin.options import Options
from tilestep.schedules.cpu.target import (
    EXTENSIONS,
    INSTRUCTION_SETS,
    KNOWN_CPUS,
    InstructionSet,
    Target,
)
from tilestep.schedules.errors import InputError
from tilestep.schedules.gpu.target import CUDA_CHIPS, Gpu
from tilestep.search.store import Store

ONLY_LIBRARIES = "only a library (.so) can hold code for several targets"
# What may follow each instruction set after a `+`, with LLVM's name for it, which may too.
_EXTENSIONS_OF = {
    "avx512": {"vnni": "avx512vnni", "bf16": "avx512bf16"},
    "avx2": {"vnni": "avxvnni"},
    "neon": {"dotprod": "dotprod", "bf16": "bf16"},
}
_NONE = "none"


def target_for(options: Options) -> Target:
    """A name stands for the recorded CPU that has it, or else for a typical one."""
    if options.other_targets:
        raise InputError(ONLY_LIBRARIES)
    if options.api:
        return gpu_for(options)
    if options.target is None or options.target.lower() == "native":
        return host_target()
    name, words = _without_extensions(options.target)
    if exact := Target.from_key(name):
        return _extended(exact, words) if words else _as_detected(exact)
    with closing(Store(options.store_path, create=False)) as store:
        recorded = [target for target in store.targets() if target.kind == "cpu"]
    for target in (*recorded, host_target()):
        if is_named(target, options.target):
            return _as_detected(target)
    if isa := _instruction_set_named(name):
        alike = [target for target in recorded if target.isa == isa]
        found = next(filter(is_measurable, alike), alike[0] if alike else KNOWN_CPUS[isa.name])
        return _extended(found, words)
    if name.lower() in KNOWN_CPUS and words:
        raise InputError(
            f"{name} has its own extensions; name an instruction set before the +, "
            f"such as {KNOWN_CPUS[name.lower()].isa.name}"
        )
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
    if _instruction_set_named(options.target or ""):
        target = replace(host_target(), isa=target.isa, extensions=target.extensions)
    return target if is_measurable(target) else None


def exact_name(target: Target) -> str:
    """What `target_for` gives it back for, whatever is recorded. A key leaves extensions out."""
    if target.kind != "cpu" or (target.extensions and target.isa.variant == target.isa.name):
        return target.key
    return "+".join([target.key, *(target.extensions or [_NONE])])


def for_each_target(options: Options) -> list[Options]:
    """The options with one target each, that of the widest instruction set first."""
    if not options.other_targets:
        return [options]
    names = options.target, *options.other_targets
    singles = (replace(options, target=name, other_targets=()) for name in names)
    chosen: dict[Target, Options] = {}
    for single in singles:
        target = target_for(single)
        for other, rival in chosen.items():
            are_sets = all(_instruction_set_named(each.target or "") for each in (rival, single))
            if other != target and other.isa.name == target.isa.name and not are_sets:
                raise InputError(
                    f"{rival.target} and {single.target} both use {target.isa.name}, and a library "
                    "has one version for each instruction set, with or without extensions"
                )
        chosen.setdefault(target, single)
    if len(architectures := sorted({target.isa.architecture for target in chosen})) > 1:
        raise InputError(f"one library cannot be for both {' and '.join(architectures)}")

    def preference(target: Target) -> tuple[int, int]:
        return list(INSTRUCTION_SETS).index(target.isa.name), -len(target.isa.features)

    return [chosen[target] for target in sorted(chosen, key=preference)]


def _without_extensions(name: str) -> tuple[str, list[str]]:
    """A + before the last word belongs to the name of a CPU's model."""
    head, _, last = name.rpartition(" ")
    base, *words = last.split("+")
    return f"{head} {base}".strip(), [word.lower() for word in words]


def _extended(target: Target, words: list[str]) -> Target:
    """With these extensions alone, which a CPU must then have to run its code."""
    isa, known = target.isa, _EXTENSIONS_OF.get(target.isa.name, {})
    for word in words:
        if word not in (*known, *known.values(), _NONE):
            choice = f"; choose from {', '.join(known)}" * bool(known)
            raise InputError(f"{isa.name} has no extension {word!r}{choice}")
    asked = tuple(name for name in EXTENSIONS if name in map(known.get, words, words))
    return replace(target, isa=replace(isa, features=isa.features + asked), extensions=asked)


def _as_detected(target: Target) -> Target:
    """A record does not say which extensions its CPU had, but this machine does."""
    return host_target() if target == host_target() else target


def _instruction_set_named(name: str) -> InstructionSet | None:
    target = KNOWN_CPUS.get(_without_extensions(name)[0].lower())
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
