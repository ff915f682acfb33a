"""`tilestep codesign`: a model, tuned again for each machine of a sweep."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import exp, prod
from pathlib import Path

import numpy as np

from tilestep.passes.mlir.network import Network
from tilestep.passes.simulated.correction import Correction
from tilestep.passes.simulated.work import CountedWork, work_of
from tilestep.plugin.importers import SourceLike, read_input
from tilestep.plugin.machines.file import read_machine_file
from tilestep.plugin.machines.host import measured_host
from tilestep.plugin.machines.retuning import Retuner, Simulated
from tilestep.plugin.machines.settings import Setting, spelt
from tilestep.plugin.options import Options
from tilestep.plugin.progress import counting
from tilestep.plugin.tuning import network_of, recorded_choices
from tilestep.schedules.cpu.machine import RESOURCES, Machine
from tilestep.schedules.errors import InputError
from tilestep.search.sweep import next_machines, pareto_front

_MOST_SWEPT = 100_000
_BATCH = 6  # machines between two looks at the results
_NINETY = 1.645
# The layers that are listed make up this share of the time, unless they are too many.
_COSTLY, _MOST_LISTED = 0.8, 12


@dataclass(frozen=True)
class CostlyLayer:
    kernel: str
    count: int
    seconds: float  # of all its runs
    bound: str
    schedule: str | None


@dataclass(frozen=True)
class Outcome:
    settings: dict[str, Setting]  # those that vary
    machine: dict[str, Setting]  # all of them
    seconds: float
    uncertainty: float  # the standard deviation, as a share of the time
    interval: tuple[float, float]  # that holds nine in ten
    kept_seconds: float  # with the schedules that this machine has today
    retuning_gain: float
    layers: list[CostlyLayer]
    amounts: dict[str, float]  # of each resource that varies, as a number
    is_on_front: bool = False
    simulated: bool = True


def codesign(
    given: SourceLike,
    sweep: Mapping[str, Sequence[Setting]],
    file: Path | None,
    most: int,
    options: Options,
) -> tuple[list[Outcome], int]:
    """With the count of all machines in the sweep, of which at most `most` are simulated."""
    if (count := prod(map(len, sweep.values()))) > _MOST_SWEPT:
        raise InputError(f"the sweep has {count:,} machines, over the limit of {_MOST_SWEPT:,}")
    stated, source = _stated_in(file) if file else {}, read_input(given, options)
    host = measured_host()
    options = replace(options, threads=host.machine.cores)
    network = network_of(source, options, None)
    assert isinstance(network, Network)  # as no option here asks for a script
    if not (work := work_of(network)):
        raise InputError(f"{source.name}: it has no op that takes time")
    choices = recorded_choices([site.task for site in network.sites], options)
    today = {task.problem: choice.schedule for task, choice in choices.items()}
    base = host.machine.changed(**stated)
    machines = [
        base.changed(**dict(zip(sweep, row, strict=True))) for row in product(*sweep.values())
    ]
    amounts = np.array([[machine.amount(name) for name in sweep] for machine in machines])

    retuner, outcomes = Retuner(network, work, host, options), dict[int, Outcome]()
    with counting("simulating", wanted := min(count, most)) as advance:
        while left := wanted - len(outcomes):
            known = {number: each.seconds for number, each in outcomes.items()}
            batch = (
                range(count) if count <= most else next_machines(amounts, known, min(left, _BATCH))
            )
            found = retuner.simulate([machines[i] for i in batch], today)
            for i, ops in zip(batch, found, strict=True):
                outcomes[i] = _outcome(machines[i], [*sweep], work, ops, host.correction)
                advance()
    order = sorted(outcomes)
    front = pareto_front(amounts[order], np.array([outcomes[i].seconds for i in order])).tolist()
    return [replace(outcomes[i], is_on_front=on) for i, on in zip(order, front, strict=True)], count


def _stated_in(file: Path) -> Mapping[str, Setting]:
    first, *others = read_machine_file(file).devices
    if others or first.device != "cpu":
        raise InputError(
            f"{file}: codesign takes a file of one CPU; `tilestep place` takes this one"
        )
    return first.settings


def _outcome(
    machine: Machine,
    varied: Sequence[str],
    work: Sequence[CountedWork],
    ops: Sequence[Simulated],
    correction: Correction,
) -> Outcome:
    counts, terms = [each.count for each in work], [op.terms for op in ops]
    total, kept = (correction.total(each, counts) for each in (terms, [op.kept for op in ops]))
    runs, seconds, examples = Counter[str](), dict[str, float](), {}
    for each, op, own in zip(work, ops, correction.seconds(terms).tolist(), strict=True):
        runs[each.kernel] += each.count
        seconds[each.kernel] = seconds.get(each.kernel, 0) + own * each.count
        examples[each.kernel] = (
            correction.bound(op.terms),
            str(op.schedule) if op.schedule else None,
        )
    layers: list[CostlyLayer] = []
    for kernel in sorted(seconds, key=seconds.__getitem__, reverse=True)[:_MOST_LISTED]:
        if sum(layer.seconds for layer in layers) < _COSTLY * total.seconds:
            layers.append(CostlyLayer(kernel, runs[kernel], seconds[kernel], *examples[kernel]))
    settings = {name: spelt(name, getattr(machine, name)) for name in RESOURCES}
    reach = exp(_NINETY * total.deviation)
    return Outcome(
        {name: settings[name] for name in varied},
        settings,
        total.seconds,
        total.deviation,
        (total.seconds / reach, total.seconds * reach),
        kept.seconds,
        kept.seconds / total.seconds,
        layers,
        {name: machine.amount(name) for name in varied},
    )
