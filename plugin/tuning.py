"""One run of `tune` or `apply` over any number of sources."""

import os
import warnings
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from tilestep.passes.measure import busy
from tilestep.passes.measure.backend import LocalBackend
from tilestep.passes.measure.cores import usable_cores, usable_count
from tilestep.passes.measure.isolation import isolated
from tilestep.passes.measure.sharing import first_come
from tilestep.passes.mlir.network import Network, Tunable
from tilestep.passes.mlir.source import Source
from tilestep.plugin.cluster import join_cluster
from tilestep.plugin.devices import backend_for, compiler_named, device_for
from tilestep.plugin.gpus import gpu_prior
from tilestep.plugin.options import Options
from tilestep.plugin.progress import showing_progress
from tilestep.plugin.targets import exact_name, target_for, target_to_measure
from tilestep.plugin.unused_options import warn_ignored
from tilestep.schedules.backend import Backend
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.cpu.dots import dot_instruction, has_bf16, products_a_lane
from tilestep.schedules.errors import IllegalDecision, InputError, TilestepError
from tilestep.schedules.limits import MOST_COMPILE_SECONDS
from tilestep.schedules.measurement import Failed
from tilestep.schedules.schedule import Schedule
from tilestep.search.budget import Budget, spend
from tilestep.search.choice import Choice, choose
from tilestep.search.pieces import recorded_paces
from tilestep.search.prior.prior import Prior, read_prior, shipped_prior
from tilestep.search.store import Store
from tilestep.search.strategies import strategy_named
from tilestep.search.strategies.random import PureRandom
from tilestep.search.trial import History
from tilestep.search.tuner import Tuner
from tilestep.search.warm_start import recorded_history

# Each network lists its tasks in the order in which they run, with how often they do.
Networks = Sequence[Sequence[tuple[Task, int]]]
# What a partial lowering has decided, which a choice must keep.
Decided = Mapping[Task, Schedule]
_NOTHING: Decided = {}
_TASKS_A_PROCESS = 6  # with fewer, a process of their own would not pay


def prior_for(options: Options) -> Prior:
    if options.api:
        return gpu_prior()
    if options.script:
        from tilestep.plugin.scripts import script_prior

        return script_prior(options.script)
    if options.prior is not None and options.prior.lower() == "none":
        return shipped_prior().without_trees()
    if options.prior is None and not os.path.exists(options.trained_prior_path):
        return shipped_prior()
    return read_prior(Path(options.prior or options.trained_prior_path))


def network_of(
    source: Source, options: Options, is_whole: bool | None, *, in_place: bool = False
) -> Tunable:
    """With `is_whole` undecided, it is read for a library if it can be one."""
    if is_whole is None:
        try:
            return network_of(source, options, True)
        except InputError:
            is_whole = False
    if options.backend in ("transform", "script"):
        from tilestep.plugin.scripts import scripted_network

        return scripted_network(source, options, is_whole=is_whole)
    return fused_network(source, options, is_whole=is_whole, in_place=in_place)


def fused_network(
    source: Source, options: Options, *, is_whole: bool, in_place: bool = False
) -> Network:
    device, precision = device_for(options), precision_for(options)
    if precision != options.precision:
        reason = (
            f"{device.target.cpu} has no {options.precision} instructions; the code stays in f32"
        )
        warn_ignored("precision", reason)
    return Network(
        source, device, is_whole=is_whole, in_place=in_place, precision=precision
    ).checked()


def precision_for(options: Options) -> str:
    target = target_for(options)
    pairs = dot_instruction(target, 2)
    can = {"bf16": has_bf16(target), "int16": pairs, "int8": pairs or dot_instruction(target, 4)}
    can |= {"int16-paired": pairs, "int16-winograd": pairs}
    return options.precision if can.get(options.precision, True) else "f32"


def recorded_choices(
    tasks: Sequence[Task], options: Options, decided: Decided = _NOTHING
) -> dict[Task, Choice]:
    """From the records, else the prior's first choice. Nothing is measured or stored."""
    distinct = list(dict.fromkeys(tasks))
    shares = min(usable_count(), len(distinct) // _TASKS_A_PROCESS)
    if shares < 2:
        return _choose_each(distinct, options, decided)
    with first_come() as claim:
        unclaimed = (task for number, task in enumerate(distinct) if claim(str(number)))
        jobs = [partial(_choose_each, unclaimed, options, decided)] * shares
        found = ChainMap(*isolated(jobs, "choosing the schedules", MOST_COMPILE_SECONDS))
    return {task: found[task] for task in distinct}


def _choose_each(tasks: Iterable[Task], options: Options, decided: Decided) -> dict[Task, Choice]:
    choices, prior, paces = {}, cache(partial(prior_for, options)), cache(recorded_paces)
    with closing(Store(options.store_path, create=False)) as store:
        for task in tasks:
            backend = backend_for(
                replace(options, backend="mlir") if _refusal(task, options) else options
            )
            history = recorded_history(task, options.algorithms, backend, store, decided.get(task))
            choices[task] = choose(history, backend, store, prior, paces)
    return choices


def tuned_choices(networks: Networks, options: Options) -> dict[Task, Choice]:
    with closing(Search(options)) as search:
        search.run(networks)
    if search.was_interrupted:
        raise KeyboardInterrupt
    return search.choices


class Search:
    """After `run`, `choices` holds the best so far, even if the user interrupted it.

    Read the input with its `options`: they name the CPU that measures as the target.
    """

    def __init__(self, options: Options) -> None:
        if options.backend == "tvm" and "direct" not in options.algorithms:
            raise InputError("the TVM backend has the direct algorithm alone")
        self.options, self._strategy = options, strategy_named(options.strategy)
        self._prior = prior_for(options)
        self.choices: dict[Task, Choice] = {}
        self.peaks: dict[Task, float] = {}
        self.histories: dict[Task, History] = {}
        self.new_trials = 0
        self.was_interrupted = False
        with ExitStack() as opened:
            self._store = opened.enter_context(closing(Store(options.store_path)))
            self.backend: Backend = opened.enter_context(
                closing(self._join_cluster() if options.cluster else self._start_worker())
            )
            self.close = opened.pop_all().close

    def run(
        self, networks: Networks, budget: Budget | None = None, decided: Decided = _NOTHING
    ) -> None:
        """The budget is that of the options, unless another is given."""
        options, backend, store = self.options, self.backend, self._store
        counts: Counter[Task] = Counter()
        for task, count in (entry for network in networks for entry in network):
            counts[task] += count
        refused = {task: reason for task in counts if (reason := _refusal(task, options))}
        for task, reason in refused.items():
            warnings.warn(f"{task.problem}: not tuned, as {reason}", stacklevel=1)
        histories = (
            recorded_history(task, options.algorithms, backend, store, decided.get(task))
            for task in counts
            if task not in refused
        )
        shared: dict[str, Any] = {}
        # On a cluster the workers hold the strategies, and these tuners only keep the accounts.
        strategy = PureRandom if options.cluster else self._strategy
        tuners = {
            Tuner(h, backend, store, strategy, options.seed, shared, self._prior): counts[
                h.space.task
            ]
            for h in histories
        }
        self.histories = {tuner.task: tuner.history for tuner in tuners}
        recorded = sum(history.count for history in self.histories.values())
        budget = budget or Budget(options.time, options.trials)
        try:
            if tuners:
                # A race among a part of the space would unseat the winner of all of it.
                sequences = [[t for t, _ in network if t not in decided] for network in networks]
                with showing_progress() as observe:
                    spend(budget, tuners, sequences, backend, observe)
            self._review(list(tuners))
        except KeyboardInterrupt:
            self.was_interrupted = True
        self.new_trials = sum(history.count for history in self.histories.values()) - recorded
        paces = cache(recorded_paces)
        self.choices = recorded_choices(list(refused), options, decided) | {
            tuner.task: choose(tuner.history, backend, store, lambda: self._prior, paces)
            for tuner in tuners
        }

    def _start_worker(self) -> LocalBackend:
        options, usable = self.options, usable_count()
        if options.threads > usable and not options.api:
            cause = " (a CPU quota allows no more)" * (usable < len(usable_cores()))
            raise InputError(
                f"{options.threads} threads cannot be measured on {usable} usable cores{cause}"
            )
        if (target := target_to_measure(options)) is None:
            raise InputError(
                f"{options.target} is not this machine's CPU, nor an instruction set that it "
                "runs, so it cannot be measured"
            )
        if options.target:
            self.options = replace(options, target=exact_name(target))
        backend = backend_for(options)
        backend.worker.start()  # it imports its compiler while the input is read
        return backend

    def _join_cluster(self) -> Backend:
        cluster = join_cluster(
            self.options, compiler_named(self.options.backend), self._prior, self._store
        )
        self.options = replace(self.options, target=cluster.target.key)
        return cluster

    def _review(self, tuners: list[Tuner]) -> None:
        for tuner in tuners:
            history, problem = tuner.history, tuner.task.problem
            self.peaks[tuner.task] = (
                self.backend.peak(tuner.task) * tuner.task.threads * products_a_lane(tuner.task)
            )
            failures = [t.outcome for t in history.trials if isinstance(t.outcome, Failed)]
            if history.best is None and failures:
                last = f"{failures[-1].kind}: {failures[-1].detail}"
                raise TilestepError(f"{problem}: every candidate failed, the last by {last}")
            if history.best and not self.backend.is_vectorised(tuner.task, tuner.commit()):
                warnings.warn(f"{problem}: the winner's machine code is scalar", stacklevel=1)
            if failures:
                kinds = ", ".join(
                    f"{n} {kind}" for kind, n in Counter(f.kind for f in failures).items()
                )
                warnings.warn(
                    f"{problem}: candidates failed and were left out: {kinds}", stacklevel=1
                )
        if untried := sum(tuner.history.best is None for tuner in tuners):
            message = f"the budget ended before {untried} layers were tried; they get a first guess"
            warnings.warn(message, stacklevel=1)
        if tuners:
            busy.warn_if_busy(getattr(self.backend, "waited_share", float)())


def _refusal(task: Task, options: Options) -> str | None:
    """Why the chosen backend cannot build the task. MLIR builds all."""
    if options.backend != "mlir":
        try:
            compiler_named(options.backend).resolve(task, Schedule())
        except IllegalDecision as refusal:
            return str(refusal)
    return None
