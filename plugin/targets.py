"""Which CPU to build for."""

from contextlib import closing

from tilestep.passes.mlir.host import host_target
from tilestep.plugin.options import Options
from tilestep.schedules.cpu.target import KNOWN_CPUS, Target
from tilestep.schedules.errors import InputError
from tilestep.search.store import Store


def target_for(options: Options) -> Target:
    """A name stands for the recorded CPU that has it, or else for a typical one."""
    if options.target is None or options.target.lower() == "native":
        return host_target()
    if exact := Target.from_key(options.target):
        return exact
    with closing(Store(options.store_path, create=False)) as store:
        recorded = store.targets()
    for target in (*recorded, host_target()):
        if is_named(target, options.target):
            return target
    if options.target.lower() not in KNOWN_CPUS:
        raise InputError(
            f"there is no CPU {options.target!r}; name one as `tilestep db list` does, "
            f"or choose from native, {', '.join(KNOWN_CPUS)}"
        )
    return KNOWN_CPUS[options.target.lower()]


def is_named(target: Target, name: str) -> bool:
    return name.lower() in (target.cpu.lower(), target.model.lower(), target.key.lower())


def runs_here(target: Target) -> bool:
    own, other = host_target().isa, target.isa
    return own.architecture == other.architecture and set(other.features) <= set(own.features)
