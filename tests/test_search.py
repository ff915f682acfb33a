"""The optimiser, the budget and the worker."""

import math
from contextlib import closing
from dataclasses import replace

import pytest
import saboteurs
from support import dense_task

from tilestep.passes.measure.backend import LocalBackend
from tilestep.passes.mlir.build import MLIR
from tilestep.plugin.options import Options
from tilestep.schedules.cpu.target import INSTRUCTION_SETS, Target
from tilestep.schedules.installed import default_families
from tilestep.schedules.measurement import Failed, Timed
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space
from tilestep.search.budget import Budget, spend
from tilestep.search.choice import choose
from tilestep.search.store import Store
from tilestep.search.strategies import strategy_named
from tilestep.search.strategies.base import Strategy
from tilestep.search.strategies.stepwise import Stepwise
from tilestep.search.trial import History, Trial
from tilestep.search.tuner import Tuner
from tilestep.search.warm_start import recorded_history

TARGET = Target("znver4", INSTRUCTION_SETS["avx512"], l2=1 << 20, l3=32 << 20)


class Simulated:
    """A machine that differs from the one-shot model in ways that only trials can find."""

    name, version = "simulated", 1

    def __init__(self):
        self.spaces = {}

    def space(self, task):
        return self.spaces.get(task) or self.spaces.setdefault(task, Space(task))

    def has_slow_tile(self, plan):
        return plan.registers["k"] < 48

    def true_time(self, task, schedule):
        candidate = self.space(task).complete(schedule)
        plan = candidate.plan
        penalties = [1.6 * self.has_slow_tile(plan), 1.2 * (plan.unroll.get("c") != 4)]
        return candidate.estimate * math.prod(penalty or 1 for penalty in penalties)

    def peak(self, task):
        return 1e11

    def measure(self, task, schedule, rival=None):
        return Timed(self.true_time(task, schedule), 0.0)

    def verify(self, task, schedule):
        return 0.0

    def race(self, network, finalists, seconds):
        return {task: [self.true_time(task, s) for s in each] for task, each in finalists.items()}


def search(
    tasks,
    backend,
    budget,
    strategy=Stepwise,
    seed=0,
    store=None,
    families=None,
):
    store, shared = store or Store(None), {}
    tuners = {
        Tuner(
            recorded_history(task, families or default_families(), backend, store),
            backend,
            store,
            strategy,
            seed,
            shared,
        ): count
        for task, count in tasks.items()
    }
    spend(budget, tuners, [[task] for task in tasks], backend, lambda *_: None)
    return list(tuners)


@pytest.mark.parametrize("name", [Options.strategy, "sequential"])
def test_the_optimiser_beats_pure_random(name):
    task = dense_task(128, 128, 28, 3, target=TARGET)

    def typical_best(name):
        runs = (
            search({task: 1}, Simulated(), Budget(trials=30), strategy_named(name), seed)
            for seed in range(5)
        )
        return sorted(tuner.history.best[1].seconds for (tuner,) in runs)[2]

    assert typical_best(name) < typical_best("random")


@pytest.mark.parametrize("name", [Options.strategy, "sequential"])
def test_an_algorithm_that_the_prior_overrates_is_given_up(name):
    class WithoutAdders(Simulated):
        def true_time(self, task, schedule):
            slowdown = 1.7 if schedule.family == "paired" else 1
            return self.space(task).complete(schedule).estimate * slowdown

    task = dense_task(256, 512, 14, 1, target=TARGET)
    (tuner,) = search({task: 1}, WithoutAdders(), Budget(trials=4), strategy_named(name))
    assert tuner.history.trials[0].schedule.family == "paired"
    assert tuner.history.best[0].schedule.family == "direct"


@pytest.mark.parametrize("name", [Options.strategy, "genetic"])
def test_the_winner_is_what_the_transactions_commit(name):
    task, machine, store = dense_task(32, 64, 24, 3, target=TARGET), Simulated(), Store(None)
    (tuner,) = search({task: 1}, machine, Budget(trials=20), strategy_named(name), store=store)
    runs = [record for record in store.records() if record.kind == "measure"]
    times = [machine.true_time(task, Schedule.parse(record.schedule)) for record in runs]
    gains = [r.schedule for i, r in enumerate(runs) if times[i] < min(times[:i], default=math.inf)]
    endings = [ending for record in store.records() for ending in record.transactions]
    assert 1 < len(gains) < len(runs) == 20
    assert [e.decisions for e in endings if (e.action, e.level) == ("commit", 1)] == gains
    assert str(tuner.committed) == gains[-1]


def test_a_race_overrules_a_lucky_timing():
    class Lucky(Simulated):
        def measure(self, task, schedule, rival=None):
            self.lucky = schedule if rival is None else self.lucky
            return Timed(1.0 if rival is None else 1.01, 0.0)

        def true_time(self, task, schedule):
            return super().true_time(task, schedule) * (2 if schedule == self.lucky else 1)

    (tuner,) = search(
        {dense_task(64, 64, 14, 3, target=TARGET): 1}, backend := Lucky(), Budget(trials=20)
    )
    raced = [t.schedule for t in tuner.history.trials if t.kind == "race"]
    assert tuner.history.best[0].schedule == min(
        raced, key=lambda s: backend.true_time(tuner.task, s)
    )
    assert tuner.history.best[0].schedule != tuner.history.trials[0].schedule


def test_a_guess_that_is_recorded_as_wrong_is_never_applied():
    history = History(Space(dense_task(64, 64, 28, 3, target=TARGET)))
    guess = choose(history, Simulated(), Store(None)).schedule
    history.add(Trial("measure", guess, Failed("wrong", "")))
    assert choose(history, Simulated(), Store(None)).schedule != guess


def test_the_budget_goes_where_the_time_is():
    small, large = (
        dense_task(16, 64, 7, 1, target=TARGET),
        dense_task(256, 256, 56, 3, target=TARGET),
    )
    order = []

    class Watched(Simulated):
        def measure(self, task, schedule, rival=None):
            order.append(task)
            return super().measure(task, schedule)

    search({small: 1, large: 3}, Watched(), Budget(trials=12))
    assert order[:2] == [large, small]
    assert set(order[2:6]) == {large}


def test_a_problem_of_the_same_sizes_starts_from_the_recorded_winner():
    warm, store = dense_task(64, 64, 14, 3, target=TARGET), Store(None)
    (first,) = search(
        {warm: 1}, Simulated(), Budget(trials=25), strategy_named("random"), store=store
    )
    (second,) = search({replace(warm, cold=True): 1}, Simulated(), Budget(trials=1), store=store)
    assert (
        second.history.trials[0].schedule
        == first.history.best[0].schedule
        != first.history.trials[0].schedule
    )


@pytest.mark.parametrize(
    ("saboteur", "kind"),
    [
        (saboteurs.wrong, "wrong"),
        (saboteurs.crashing, "crash"),
        (saboteurs.hanging, "hang"),
        (saboteurs.overrunning, "crash"),
    ],
)
def test_a_faulty_kernel_loses_without_ending_the_run(saboteur, kind, monkeypatch):
    class Scripted(Strategy):
        def ask(self, budget_left):
            factor = (1, 2, 4)[self.history.count]
            patience = 3 if (factor, kind) == (2, "hang") else 120
            monkeypatch.setattr("tilestep.passes.measure.backend._PATIENCE", patience)
            return self.space.complete(Schedule.parse(f"direct unroll(c,{factor})"))

    compiler = replace(MLIR, build=saboteur)
    with closing(LocalBackend(compiler, 1)) as backend:
        (tuner,) = search({dense_task(16, 16, 8, 3): 1}, backend, Budget(trials=3), Scripted)
    first, faulty, last = (trial.outcome for trial in tuner.history.trials[:3])
    assert isinstance(faulty, Failed)
    assert faulty.kind == kind
    assert isinstance(first, Timed)
    assert isinstance(last, Timed)
    assert not saboteurs.is_spoiled(tuner.history.best[0].schedule)
