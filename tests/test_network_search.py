"""The transactions on a network, against a machine whose times the test decides."""

from functools import cache
from itertools import count

import numpy as np
import pytest
from small_networks import chain, network_for

import tilestep
from tilestep.schedules.arrangement import Arrangement, Way
from tilestep.schedules.measurement import Failed, Timed
from tilestep.schedules.space import Space
from tilestep.search.budget import Budget
from tilestep.search.network.allowance import Allowance, divide, run_within
from tilestep.search.network.evidence import Comparison
from tilestep.search.network.journal import MoveRecord
from tilestep.search.network.tuner import CannotRun, NetworkTuner
from tilestep.search.trial import History, Trial

NODES = 3


@cache
def network():
    return network_for(chain(NODES), threads=2)


def scheduled(node, text):
    schedule = tilestep.Schedule.parse(f"matmul vectorize(k) registers(k=8,w=4) {text}")
    return Space(network().outline.tasks[node]).complete(schedule).schedule


def uniformly(text):
    return Arrangement((Way(),) * NODES, tuple(scheduled(node, text) for node in range(NODES)))


class Machine:
    def __init__(self, seconds, wrong=lambda schedule: False, noise=0.01):
        self._seconds, self._wrong, self._noise = seconds, wrong, noise
        self._rng, self.verified = np.random.default_rng(0), set()

    def race(self, arrangements, rounds, seconds):
        true = [[self._seconds(each, node) for node in range(NODES)] for each in arrangements]
        return true * self._rng.lognormal(0, self._noise, (rounds, len(arrangements), NODES))

    def verify(self, task, schedule):
        self.verified.add(schedule)
        return Failed("wrong", "by far") if self._wrong(schedule) else 1e-6


def tuned(machine, start, winners):
    histories = {}
    for node, task in enumerate(network().outline.tasks):
        histories[task] = History(Space(task))
        histories[task].add(Trial("measure", winners.schedules[node], Timed(1e-3, 1e-6)))
    tuner = NetworkTuner(network(), machine, start, histories)
    moves = [move for moves, _ in run_within(tuner, Allowance()) for move in moves]
    return tuner.position.arrangement, moves


def is_by_channels(schedule):
    return "parallel(k=2)" in str(schedule)


def test_winners_that_are_slower_in_place_are_rolled_back():
    start, winners = uniformly("parallel(w=2)"), uniformly("parallel(w=2) unroll(c,4)")
    machine = Machine(lambda each, n: 1.0 if each.schedules[n] == start.schedules[n] else 1.2)
    end, moves = tuned(machine, start, winners)
    assert end == start
    assert (moves[0].text, moves[0].ending) == ("each layer's own winner", "rollback")
    assert moves[0].after == pytest.approx(1.2 * moves[0].before, rel=0.03)
    assert set(start.schedules) <= machine.verified


def test_one_winner_is_kept_although_all_together_lose():
    start, winners = uniformly("parallel(w=2)"), uniformly("parallel(w=2) unroll(c,4)")

    def seconds(each, node):
        is_winner = each.schedules[node] == winners.schedules[node]
        return 1.0 if each == start else 0.8 if is_winner and node == 1 else 1 + is_winner

    end, _ = tuned(Machine(seconds, noise=0), start, winners)
    assert end == start.changed({}, {1: winners.schedules[1]})


def test_a_division_that_pays_only_if_all_neighbours_share_it_is_found():
    def seconds(each, node):
        own, before = (is_by_channels(each.schedules[max(0, n)]) for n in (node, node - 1))
        return 1 - 0.1 * own + 2 * (own != before)

    start = uniformly("parallel(w=2)")
    end, moves = tuned(Machine(seconds, noise=0), start, start)
    assert all(map(is_by_channels, end.schedules))
    assert [(m.kind, m.nodes) for m in moves if m.ending == "commit"] == [("division", (0, 1, 2))]


def test_a_gain_that_a_distant_layer_pays_for_is_rolled_back():
    def seconds(each, node):
        return 1 + is_by_channels(each.schedules[0]) * (-0.3, 0, 0.5)[node]

    start = uniformly("parallel(w=2)")
    end, moves = tuned(Machine(seconds, noise=0), start, start)
    assert end == start
    assert "the network as a whole was no faster" in {move.reason for move in moves}


def test_noise_alone_commits_nothing():
    start = uniformly("parallel(w=2)")
    end, moves = tuned(Machine(lambda *_: 1.0, noise=0.2), start, start)
    assert end == start
    assert {move.kind for move in moves} >= {"division", "arena"}


def test_another_arena_is_kept_if_it_is_faster():
    start = uniformly("parallel(w=2)")
    end, _ = tuned(
        Machine(lambda each, _: 0.9 if each.arena == "tight" else 1, noise=0), start, start
    )
    assert (end.arena, end.schedules) == ("tight", start.schedules)


def test_a_division_that_joins_a_core_with_its_data_is_tried_first():
    start = uniformly("parallel(w=2)").changed({}, {1: scheduled(1, "parallel(w=8)")})
    first = tuned(Machine(lambda *_: 1.0), start, start)[1][0]
    assert (first.text, first.nodes) == ("by rows", (1,))


def test_the_sign_test_keeps_to_its_risk():
    rng = np.random.default_rng(0)
    rounds = rng.lognormal(0, 0.3, (2000, 2, 11))
    assert 0 < np.mean([Comparison(*pair).shows_gain(0.035) for pair in rounds]) < 0.05
    assert not Comparison(np.ones(50), np.full(50, 0.999)).shows_gain(0.035)


def test_a_faster_schedule_that_is_wrong_never_ships():
    start = uniformly("parallel(w=2)")
    machine = Machine(lambda each, n: 1 - is_by_channels(each.schedules[n]) / 2, is_by_channels)
    end, moves = tuned(machine, start, start)
    assert not any(map(is_by_channels, end.schedules))
    assert "wrong: by far" in {move.reason for move in moves}


def test_a_wrong_first_guess_gives_way_to_a_slower_winner():
    start, winners = uniformly("parallel(k=2)"), uniformly("parallel(w=2)")
    machine = Machine(lambda each, n: 1 - is_by_channels(each.schedules[n]) / 2, is_by_channels)
    assert not any(map(is_by_channels, tuned(machine, start, winners)[0].schedules))


def test_a_network_that_crashes_is_not_arranged():
    machine = Machine(lambda *_: 1.0)
    machine.race = lambda *_: Failed("crash", "SIGFPE")
    with pytest.raises(CannotRun, match="SIGFPE"):
        tuned(machine, uniformly("parallel(w=2)"), uniformly("parallel(k=2)"))


def test_the_networks_take_their_time_out_of_the_budget():
    layers, networks = divide(Budget(100), [2, 6], threads=1)
    assert layers.seconds + sum(each.seconds for each in networks) == pytest.approx(100)
    assert networks[1].seconds == pytest.approx(3 * networks[0].seconds)
    assert divide(Budget(100), [], threads=2) == (Budget(100), [])
    assert divide(Budget(5), [4], threads=2) == (Budget(5), [])
    assert divide(Budget(trials=9), [4], threads=2) == (Budget(trials=9), [Allowance(steps=3)])


@pytest.mark.parametrize(
    ("allowance", "steps"),
    [(Allowance(seconds=0), 1), (Allowance(seconds=9.5), 3), (Allowance(patience=4), 4)],
)
def test_the_stage_keeps_to_its_allowance(allowance, steps, monkeypatch):
    class Endless:
        def step(self, most_moves):
            return [MoveRecord("layout", "", (0,), "", "rollback", "no gain", 1.0, 1.0)]

    monkeypatch.setattr("tilestep.search.network.allowance.perf_counter", count().__next__)
    assert len(list(run_within(Endless(), allowance))) == steps
