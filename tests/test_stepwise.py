"""The default strategy: its transactions, its depths, and what it leaves in the store."""

import json
import math
from random import Random
from statistics import median

import pytest
from support import INPUTS, cli, dense_task
from test_search import TARGET, Simulated

import tilestep
from tilestep.plugin.options import Options
from tilestep.plugin.reports.path import path_of
from tilestep.schedules.measurement import Failed, Timed
from tilestep.schedules.schedule import Schedule
from tilestep.search.budget import Budget, spend
from tilestep.search.models.forecast import Forecaster
from tilestep.search.prior.prior import shipped_prior
from tilestep.search.store import Store
from tilestep.search.strategies import strategy_named
from tilestep.search.strategies.base import BudgetLeft
from tilestep.search.strategies.stepwise import Stepwise
from tilestep.search.tuner import Tuner
from tilestep.search.warm_start import recorded_history

LARGE, MEDIUM, SMALL = (dense_task(64, 64, size, 3, target=TARGET) for size in (900, 56, 4))


class Clocked(Simulated):
    """A machine whose runs cost what real ones do, on a clock of its own."""

    def __init__(self, band_noise=0.0, seed=0):
        super().__init__()
        self.now, self._band_noise, self._seed = 0.0, band_noise, seed
        self.compiled = set()

    def clock(self):
        return self.now

    def measure(self, task, schedule, rival=None):
        outcome = super().measure(task, schedule)
        self.now += 0.15 + 6 * outcome.seconds
        return outcome

    def has_part(self, task, schedule, depth):
        return True

    def run_parts(self, task, schedules, depth, rival):
        codes = {self.space(task).complete(s).band_code for s in (*schedules, rival.schedule)}
        self.now += 0.15 * len(codes - self.compiled) + 0.005 * (1 + len(schedules))
        self.compiled |= codes
        other = self._band(task, rival.schedule)
        return [Timed(rival.seconds * self._band(task, own) / other) for own in schedules]

    def _band(self, task, schedule):
        distortion = Random(f"{self._seed} {schedule}").gauss(0, self._band_noise)
        return self.true_time(task, schedule) * math.exp(distortion)


def tuner_of(task, backend, strategy=Stepwise, store=None):
    store = store or Store(None)
    history = recorded_history(task, Options().algorithms, backend, store)
    return Tuner(history, backend, store, strategy, 0, {})


def tuned(task, backend, trials, **options):
    tuner = tuner_of(task, backend, **options)
    spend(Budget(trials=trials), {tuner: 1}, [], backend, lambda *_: None)
    return tuner


def depths(trials):
    return [trial.depth or "whole" for trial in trials]


@pytest.mark.parametrize("task", [LARGE, MEDIUM])
def test_most_runs_are_bands_and_only_new_kernels_count_as_trials(task):
    machine = Clocked()
    history = tuned(task, machine, 20).history
    bands, whole = map(depths(history.trials).count, ("band", "whole"))
    assert bands > 3 * whole
    assert depths(history.trials)[0] == depths(history.trials)[-1] == "whole"
    assert history.count == 20 == whole + len({r.candidate.band_code for r in history.partial_runs})


def test_an_op_that_is_little_more_than_its_call_runs_whole():
    assert depths(tuned(SMALL, Clocked(), 12).history.trials) == ["whole"] * 12


def test_a_batch_runs_the_options_of_one_stage_and_commits_the_fastest():
    history, batch, returns = tuned(MEDIUM, Clocked(), 12).history, [], 0
    names, last = [stage.name for stage in history.space.stages], 0
    for trial in history.trials:
        batch = [*batch, trial] if trial.depth else []
        if options := [ending for ending in trial.endings if ending.option]:
            (stage,) = {names.index(ending.option.stage) for ending in options}
            parts = [history.space.complete(run.schedule).parts for run in batch]
            assert len({own[:stage] for own in parts}) == 1
            assert len({own[stage] for own in parts}) == len(batch)
            assert [e.action for e in options] == ["rollback"] * (len(options) - 1) + ["commit"]
            assert sum(ending.option.seconds is not None for ending in options) == len(batch)
            chosen = [
                run.outcome.seconds
                for run, own in zip(batch, parts, strict=True)
                if str(Schedule(own[stage])) == options[-1].decisions
            ]
            assert all(own < 1.05 * min(run.outcome.seconds for run in batch) for own in chosen)
            batch, returns, last = [], returns + (stage < last), stage
    assert returns > 1


def test_kernels_that_builders_have_finished_share_a_batch_within_the_trials():
    class WithBuilders(Clocked):
        most_new, seen = 0, frozenset()

        def room_to_prepare(self):
            return 3

        def prepare(self, task, schedule, depth=None):
            self.compiled.add(self.space(task).complete(schedule).band_code)

        def is_preparing(self, task, schedule, depth):
            return False

        def run_parts(self, task, schedules, depth, rival):
            codes = {self.space(task).complete(schedule).band_code for schedule in schedules}
            self.most_new = max(self.most_new, len(codes - self.seen))
            self.seen |= codes
            return super().run_parts(task, schedules, depth, rival)

    history = tuned(MEDIUM, machine := WithBuilders(), 16).history
    assert machine.most_new > 1
    assert history.count == 16
    assert depths(history.trials)[-1] == "whole"


def test_a_search_without_a_budget_stops_when_it_expects_no_more():
    machine = Clocked()
    tuner = tuner_of(MEDIUM, machine)
    spend(Budget(), {tuner: 1}, [], machine, lambda *_: None)
    longer = tuned(MEDIUM, Clocked(), 3 * tuner.history.count).history
    assert not tuner.is_exhausted
    assert tuner.history.best[1].seconds < 1.05 * longer.best[1].seconds


def test_parts_find_as_good_a_schedule_for_less():
    machines = {name: Clocked() for name in ("stepwise", "stepwise-whole")}
    best = {
        name: tuned(LARGE, machine, 40, strategy=strategy_named(name)).history.best[1].seconds
        for name, machine in machines.items()
    }
    assert best["stepwise"] < 1.03 * best["stepwise-whole"]
    assert machines["stepwise"].now < 0.6 * machines["stepwise-whole"].now


@pytest.mark.parametrize(("misleading", "most"), [(0.3, 10), (1, 2)])
def test_a_depth_that_misleads_loses_trust_and_is_chosen_less(misleading, most):
    """In the median of five machines, since one may happen to mislead little."""

    def distrust_and_late_bands(machine):
        history = tuned(LARGE, machine, 60).history
        distortion = Forecaster(history, shipped_prior()).distortions["band"]
        return distortion, depths(history.trials[-20:]).count("band")

    trusted, many = distrust_and_late_bands(Clocked())
    misled = (distrust_and_late_bands(Clocked(misleading, seed)) for seed in range(5))
    distrusted, few = map(median, zip(*misled, strict=True))
    assert trusted < 0.04 < 0.1 < distrusted
    assert few <= most < many


def test_a_band_changes_the_forecast_of_its_whole_run():
    machine = Clocked()
    tuner = tuned(LARGE, machine, 1)
    before = Forecaster(tuner.history, shipped_prior())
    while not (bands := [run for run in tuner.history.partial_runs if run.depth == "band"]):
        tuner.step(BudgetLeft(1, 10))
    run = bands[0]
    old, new = (
        m.predict([run.candidate]) for m in (before, Forecaster(tuner.history, shipped_prior()))
    )
    assert abs(new.mean[0] - math.log(run.ratio)) < abs(old.mean[0] - math.log(run.ratio)) / 2
    assert new.deviation[0] < 0.8 * old.deviation[0]


def test_a_part_never_wins_however_fast_it_is():
    class Flattering(Clocked):
        def run_parts(self, task, schedules, depth, rival):
            return [Timed(rival.seconds / 10)] * len(schedules)

        def measure(self, task, schedule, rival=None):
            return Failed("wrong", "") if rival else super().measure(task, schedule)

    tuner = tuned(LARGE, Flattering(), 12)
    assert tuner.history.partial_runs
    assert tuner.commit() == tuner.history.trials[0].schedule


def test_a_search_resumes_with_its_partial_runs_and_repeats_none():
    store = Store(None)
    first = tuned(LARGE, Clocked(), 12, store=store).history
    assert tuner_of(LARGE, Clocked(), store=store).history.trials == first.trials
    runs = [(t.depth, t.schedule) for t in tuned(LARGE, Clocked(), 24, store=store).history.trials]
    assert len(set(runs)) == len(runs) > len(first.trials) + 12


def test_a_strategy_of_ones_own_decides_in_the_transaction_but_cannot_commit_a_loser():
    class LastOption(tilestep.StepStrategy):
        def decide(self, step, allowance):
            while options := step.next_decisions():
                step.apply(options[-1 if self.history.best else 0])
            step.measure(self.history.rival)
            step.commit()

    class FirstIsBest(Clocked):
        def measure(self, task, schedule, rival=None):
            return Timed(2.0 if rival else 1.0, 0.0)

    tuner = tuned(SMALL, FirstIsBest(), 2, strategy=LastOption)
    first, second = tuner.history.trials
    assert tuner.committed == first.schedule != second.schedule
    assert [(e.action, e.level) for e in first.endings] == [("commit", 2), ("commit", 1)]
    assert [(e.action, e.level) for e in second.endings] == [("commit", 2), ("rollback", 1)]


def test_on_a_real_clock_a_layer_is_decided_by_bands(tmp_path):
    done = cli("tune", "mb1ic64ih136oc128kh3ph1", "--trials", 9, "--prior", "none", "--json")
    assert json.loads(done.stdout)["inputs"][0]["layers"][0]["trials"] == 9, done.stderr
    records = [json.loads(line) for line in cli("db", "export").stdout.splitlines()]
    probes = [record for record in records if record["kind"] == "probe"]
    assert sum(record["depth"] == "band" for record in probes) > 9
    assert all((record["status"], record["error"]) == ("ok", None) for record in probes)
    endings = [ending for record in records for ending in record.get("transactions", [])]
    assert {ending["action"] for ending in endings if "option" in ending} == {"commit", "rollback"}
    assert cli("report", "-o", tmp_path / "report.html").returncode == 0
    page = (tmp_path / "report.html").read_text()
    assert all(words in page for words in ("a band", "Its path", ": predicted ", "committed"))


def test_the_path_of_a_long_search_stays_short_and_keeps_its_progress():
    history = tuned(MEDIUM, Clocked(0.02), 60, strategy=Stepwise).history
    path = path_of(history)
    assert len(path.turns) <= 40 < len(path.turns) + path.left_out
    assert path.turns[0].stage == "whole"
    assert [turn.number for turn in path.turns] == sorted(turn.number for turn in path.turns)
    assert any(turn.chosen.decisions == history.best[0].text for turn in path.turns)


def test_a_lowering_lists_its_next_decisions_with_predictions():
    with tilestep.Lowering(INPUTS / "tosa_conv2d_bias.mlir") as lowering:
        before = lowering.next_decisions()
        assert {option.stage for option in before} == {"algorithm"}
        assert tilestep.Direct() in [option.decisions[0] for option in before]
        with lowering.transaction() as step:
            stages = []
            while options := step.next_decisions():
                assert options[0].seconds == min(option.seconds for option in options) > 0
                stages.append(options[0].stage)
                step.apply(options[0])
            measured = step.measure()
        assert stages[:3] == ["algorithm", "vector", "registers"]
        assert len(set(stages)) == len(stages)
        after = lowering.next_decisions()
    assert after[0].seconds <= measured.seconds * 1.0001
    assert max(option.uncertainty for option in after) < before[0].uncertainty


def test_only_legal_decisions_follow_a_prefix_in_any_order():
    with tilestep.Lowering(INPUTS / "tosa_conv2d_bias.mlir").transaction() as step:
        step.apply("tile(h,2)")
        assert list(map(str, step.next_decisions())) == ["direct"]
        with pytest.raises(tilestep.InputError, match="tile, band"):
            step.probe("row")
