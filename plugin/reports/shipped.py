"""The layers that a report explains, each with the schedule that a build would give it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from tilestep.passes.gpu.backend import GPU, GpuBackend
from tilestep.passes.mlir.network import Site, Tunable
from tilestep.plugin.arranging import Arranged, recorded_arrangement
from tilestep.plugin.build import Build
from tilestep.plugin.devices import backend_for
from tilestep.plugin.importers import SourceLike, read_input
from tilestep.plugin.options import Options
from tilestep.plugin.tolerance import recorded_precisions
from tilestep.plugin.tuning import network_of
from tilestep.schedules.arrangement import layouts_of
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.measurement import Timed
from tilestep.schedules.protocols import Candidate
from tilestep.schedules.space import Space
from tilestep.search.choice import choose
from tilestep.search.network.journal import NetworkStore
from tilestep.search.trial import History
from tilestep.search.warm_start import recorded_history

_MOST_LAYERS = 40


@dataclass(frozen=True)
class Shipped:
    backend: str
    history: History  # of the layer alone
    candidate: Candidate  # for the layer in the layouts that it has in its network
    timed: Timed
    name: str = ""
    count: int = 1
    is_arranged: bool = False
    layout: str | None = None
    moves: tuple[str, ...] = ()  # the committed ones that changed it


@dataclass(frozen=True)
class Contents:
    layers: list[Shipped]  # the costliest first
    networks: list[Arranged]
    left_out: int


def of_the_store(options: Options, store: NetworkStore) -> Contents:
    """Without its network, a layer has its own winner."""
    layers, left_out = [], 0
    for name in filter({"mlir", "tvm", "transform", GPU.name}.__contains__, store.backends()):
        backend = GpuBackend() if name == GPU.name else backend_for(replace(options, backend=name))
        recorded = store.costliest(backend.name, backend.version)
        left_out += len(recorded[_MOST_LAYERS:])
        for task in recorded[:_MOST_LAYERS]:
            history = recorded_history(task, options.algorithms, backend, store)
            layers += [Shipped(name, history, *history.best)] if history.best else []
    return Contents(_costliest_first(layers), _all_arrangements(store), left_out)


def of_inputs(inputs: Sequence[SourceLike], options: Options, store: NetworkStore) -> Contents:
    backend = backend_for(options)
    readings = [each for given in inputs for each in _readings(given, options)]
    tasks = {site.task for _, sites, _ in readings for site in sites}
    recorded = [task for task in store.costliest(backend.name, backend.version) if task in tasks]
    layers: dict[object, Shipped] = {}
    for network, sites, arranged in readings:
        histories = {
            task: recorded_history(task, options.algorithms, backend, store, decided)
            for task in {site.task for site in sites}.intersection(recorded[:_MOST_LAYERS])
            for decided in [network.decided.get(task)]
        }
        choices = {task: choose(own, backend, store) for task, own in histories.items() if own.best}
        build, alike = Build(choices, arranged), dict[object, list[Site]]()
        for site in (site for site in sites if site.task in choices):
            code = site.task, build.schedule_of(site), build.layout_of(site)
            alike.setdefault(code, []).append(site)
        for key, same in alike.items():
            if own := _shipped(backend.name, histories[same[0].task], network, build, same):
                known = layers.get(key)
                layers[key] = replace(known, count=known.count + own.count) if known else own
    networks = {each.latest.subject: each for _, _, each in readings if each}
    left_out = len(recorded[_MOST_LAYERS:])
    return Contents(_costliest_first(list(layers.values())), list(networks.values()), left_out)


def _readings(
    given: SourceLike, options: Options
) -> Iterator[tuple[Tunable, list[Site], Arranged | None]]:
    """Fusion differs between a library and a module, and either may have been tuned."""
    source, seen = read_input(given, options), set[Task]()
    source.precisions = recorded_precisions(source, options) if options.tolerance else None
    networks = [network_of(source, options, is_whole) for is_whole in (None, False)]
    pairs = [(network, recorded_arrangement(network, options)) for network in networks]
    for network, arranged in sorted(pairs, key=lambda pair: pair[1] is None):
        yield network, [site for site in network.sites if site.task not in seen], arranged
        seen |= {site.task for site in network.sites}


def _shipped(
    backend: str, history: History, network: Tunable, build: Build, sites: list[Site]
) -> Shipped | None:
    first, choice, nodes = sites[0], build.choice_of(sites), {site.node for site in sites}
    if choice.timed is None:
        return None
    task = network.tasks(layouts_of(build.ways))[first.node] or first.task
    committed = (move for move in build.moves if move.ending == "commit")
    return Shipped(
        backend,
        history,
        Space(task, history.space.families, history.space.rules).complete(choice.schedule),
        choice.timed,
        first.location,
        sum(site.count for site in sites),
        is_arranged=bool(build.ways),
        layout=build.layout_of(first),
        moves=tuple(dict.fromkeys(move.text for move in committed if nodes & set(move.nodes))),
    )


def _all_arrangements(store: NetworkStore) -> list[Arranged]:
    by_subject = (list(own) for _, own in groupby(store.entries(), lambda entry: entry.subject.key))
    return [
        Arranged(entries[-1], [move for entry in entries for move in entry.moves])
        for entries in by_subject
        if entries[-1].nodes
    ]


def _costliest_first(layers: list[Shipped]) -> list[Shipped]:
    return sorted(layers, key=lambda layer: -layer.timed.seconds * layer.count)
