"""The network stage of `tune`, and the arrangement that `apply` finds recorded."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TypeGuard

from tilestep.passes.launch.packers import PACKERS
from tilestep.passes.measure.backend import LocalBackend
from tilestep.passes.mlir.build import MLIR
from tilestep.passes.mlir.network import Network, Site, Tunable
from tilestep.passes.mlir.rehearsal.runner import Rehearsal
from tilestep.plugin.options import Options
from tilestep.plugin.packings import sequences_to_tune
from tilestep.plugin.progress import showing_moves
from tilestep.plugin.tuning import Search, recorded_choices
from tilestep.schedules.arrangement import Arrangement, Way
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.errors import IllegalDecision, InputError
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space
from tilestep.search.budget import Budget
from tilestep.search.choice import Choice
from tilestep.search.network.allowance import Allowance, divide, least_seconds, run_within
from tilestep.search.network.journal import FORMAT_VERSION, Entry, MoveRecord, NetworkStore, Subject
from tilestep.search.network.tuner import CannotRun, NetworkTuner
from tilestep.search.trial import History


@dataclass(frozen=True)
class Arranged:
    """A network's recorded arrangement, with every move that was ever tried on it."""

    latest: Entry
    moves: list[MoveRecord]


def subject_of(network: Network, options: Options) -> Subject:
    conditions = network.target.key, network.threads, MLIR.name, MLIR.version, options.algorithms
    return Subject(network.outline.key, *conditions)


def recorded_arrangement(network: Tunable, options: Options) -> Arranged | None:
    if not _is_arranged(network, options):
        return None
    with closing(NetworkStore(options.store_path, create=False)) as store:
        found = (list(store.entries(each)) for each in subject_of(network, options).spellings)
        entries = next(filter(None, found), None)
    if not entries or not entries[-1].nodes:
        return None
    if fault := _misfit(entries[-1], network):
        message = f"{network.source.name}: its recorded arrangement is left out, as {fault}"
        warnings.warn(message, stacklevel=1)
        return None
    return Arranged(entries[-1], [move for entry in entries for move in entry.moves])


def tuned_fusions(network: Tunable, options: Options) -> list[Site]:
    """Under another backend, or after a search on a cluster, they run by their rules."""
    return network.fusions if options.backend == MLIR.name and not options.cluster else []


def plan_fusions(network: Tunable, choices: Mapping[Task, Choice]) -> None:
    network.fusion_plans = {
        site.node: resolve(site.task, choices[site.task].schedule)
        for site in network.fusions
        if site.task in choices
    }


def tune_networks(search: Search, networks: Sequence[Tunable]) -> None:
    """First the layers alone, then each network as a whole, on one budget. All is recorded."""
    sequences = [sequence for network in networks for sequence in sequences_to_tune(network)]
    fusions = Counter(site.task for n in networks for site in tuned_fusions(n, search.options))
    sequences += [[entry] for entry in fusions.items()]  # each races by itself
    decided = {task: own for network in networks for task, own in network.decided.items()}
    wholes = list({n.outline.key: n for n in networks if _is_arranged(n, search.options)}.values())
    if isinstance(search.backend, LocalBackend):
        tune_layers = partial(search.run, sequences, decided=decided)
        try:
            _tune_here(search, search.backend, wholes, tune_layers)
        except KeyboardInterrupt:
            search.was_interrupted = True
    elif decided:
        raise InputError("a cluster cannot continue a partial lowering; tune it on one machine")
    else:
        search.run(sequences)
        _give_up(wholes, search.options)


def _tune_here(
    search: Search,
    backend: LocalBackend,
    networks: Sequence[Network],
    tune_layers: Callable[[Budget], None],
) -> None:
    options, started = search.options, time.perf_counter()
    budget = Budget(options.time, options.trials)
    needs = [least_seconds(network.outline) for network in networks]
    for_layers, allowances = divide(budget, needs, options.threads)
    # Before the layers' records change what `apply` would build.
    starts = [_incumbent(network, options) for network in networks if allowances]
    tune_layers(for_layers.less(time.perf_counter() - started))
    if search.was_interrupted or (options.trials is not None and not search.new_trials):
        return
    for number, (network, start) in enumerate(zip(networks, starts, strict=False)):
        plan_fusions(network, search.choices)
        left = budget.less(time.perf_counter() - started).seconds
        allowance = allowances[number].out_of(left, allowances[number:])
        _arrange(Rehearsal(network, backend), start, search.histories, allowance, options)


def _is_arranged(network: Tunable, options: Options) -> TypeGuard[Network]:
    return options.backend == MLIR.name and isinstance(network, Network) and network.is_arrangeable


def _incumbent(network: Network, options: Options) -> tuple[Arrangement, list[MoveRecord]]:
    """What `apply` would build now, and the moves that led there."""
    if recorded := recorded_arrangement(network, options):
        return recorded.latest.arrangement, recorded.moves
    tasks = network.outline.tasks
    choices = recorded_choices([task for task in tasks if task], options)
    schedules = tuple(choices[task].schedule if task else None for task in tasks)
    return Arrangement((Way(),) * len(tasks), schedules), []


def _arrange(
    runner: Rehearsal,
    start: tuple[Arrangement, list[MoveRecord]],
    histories: Mapping[Task, History],
    allowance: Allowance,
    options: Options,
) -> None:
    network = runner.network
    families = next(iter(histories.values())).space.families
    own = {s.task: histories.get(s.task) or History(Space(s.task, families)) for s in network.sites}
    tuner = NetworkTuner(network, runner, start[0], own, start[1])
    with closing(NetworkStore(options.store_path)) as store, showing_moves() as observe:
        try:
            for moves, spent in run_within(tuner, allowance):
                store.add_entries([entry := _entry(network, options, tuner, moves)])
                observe(entry, spent)
        except CannotRun as failure:
            message = f"{network.source.name}: not tuned as a whole ({failure})"
            warnings.warn(message, stacklevel=1)


def _give_up(networks: Sequence[Network], options: Options) -> None:
    """A cluster runs layers alone, and an older arrangement would hide its winners."""
    if recorded := [n for n in networks if recorded_arrangement(n, options)]:
        with closing(NetworkStore(options.store_path)) as store:
            store.add_entries(_entry(network, options, None, ()) for network in recorded)


def _entry(
    network: Network, options: Options, tuner: NetworkTuner | None, moves: Sequence[MoveRecord]
) -> Entry:
    head = FORMAT_VERSION, subject_of(network, options), network.source.name
    nodes, arena = (tuner.nodes, tuner.position.arrangement.arena) if tuner else ((), None)
    return Entry(*head, time.time(), nodes, tuple(moves), arena)


def _misfit(entry: Entry, network: Network) -> str | None:
    """An imported entry may say anything. Bands and walks that do not apply do no harm."""
    offered = network.outline.ways
    if len(entry.nodes) != len(offered):
        return "it has another number of nodes"
    if entry.arena and entry.arena not in PACKERS:
        return "it names an unknown way to place buffers"
    if not all(Schedule.has_known_words(node.schedule or "") for node in entry.nodes):
        return "it names an algorithm that is not installed"
    layouts, schedules = entry.arrangement.layouts, entry.arrangement.schedules
    if any(name and Way(name) not in own for name, own in zip(layouts, offered, strict=True)):
        return "it names a layout that does not suit its layer"
    for task, schedule in zip(network.tasks(layouts), schedules, strict=True):
        if (task is None) != (schedule is None):
            return "its schedules are for other nodes"
        if task and schedule is not None:
            try:
                resolve(task, schedule)
            except IllegalDecision as refusal:
                return str(refusal)
    return None
