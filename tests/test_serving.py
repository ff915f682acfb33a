"""Tuning while serving: the objective, and Thompson sampling."""

import json

import numpy as np
import pytest
from support import cli

from tilestep.search.models.gaussian import GaussianProcess
from tilestep.search.prior.prior import shipped_prior
from tilestep.search.strategies import strategy_named
from tilestep.search.study.recording import read_recording, shipped_recordings
from tilestep.search.study.replay import RecordedSpace, Run, Served, replay
from tilestep.search.study.serving import total_time


def test_every_round_is_paid_for():
    run = Run([], [], 0, [Served(0, 1.5, 1.5), Served(2, 3, 1.5), Served(0, 1.1, 1.1)])
    assert total_time(run, 10, 3) == pytest.approx((1.5 + 2 * 1.5 + 3 + 1.1 + 5 * 1.1) / 10)
    assert total_time(run, 10, 1) == total_time(run, 3, 3) == 1.5


def test_draws_follow_the_posterior():
    space = RecordedSpace(read_recording(shipped_recordings()[0]))
    model, some = GaussianProcess(shipped_prior()), space.members[:20]
    for candidate in some[:5]:
        model.learn(candidate, space.entries[candidate].seconds)
    draws = model.draws([*some, some[-1]], 2000, 0)
    np.testing.assert_allclose(draws.mean(0)[:-1], model.predict(some)[0], atol=0.05)
    np.testing.assert_allclose(draws[:, -1], draws[:, -2], atol=1e-4)
    assert draws.std(0)[:5].min() < draws.std(0)[5:].min()


def test_thompson_sampling_leaves_the_rounds_that_its_best_wins(monkeypatch):
    def draws(self, candidates, count, seed):
        times = np.ones((count, len(candidates)))
        times[:3, 0] = times[3:, -1] = 0
        return times

    monkeypatch.setattr(GaussianProcess, "draws", draws)
    space = RecordedSpace(read_recording(shipped_recordings()[0]))
    run = replay(space, strategy_named("thompson"), shipped_prior(), 3, 0)
    assert [each.waited for each in run.served] == [0, 3, 3]


def test_thompson_sampling_loses_less_than_random():
    space = RecordedSpace(read_recording(shipped_recordings()[0]))
    thompson, random = (
        replay(space, strategy_named(x), shipped_prior(), 20, 0) for x in ("thompson", "random")
    )
    assert total_time(thompson, 20, 20) < total_time(random, 20, 20)


def test_the_study_says_whether_the_best_strategy_changes():
    words = "--parts", "serving", "--strategies", "thompson,prior", "--trials", 5, "--seeds", 1
    done = cli("study", shipped_recordings()[0], *words, "--json")
    losses, verdicts = json.loads(done.stdout)["parts"][0]["tables"]
    assert [row[0] for row in losses["rows"]] == ["thompson", "prior"]
    (_, usual, _), *rows = verdicts["rows"]
    assert [changed for _, _, changed in rows] == [
        "no" if x == usual else "yes" for _, x, _ in rows
    ]
