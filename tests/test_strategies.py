"""Every strategy and model, on a simulated machine and on a recorded space."""

import json
import math
import os
from random import Random

import numpy as np
import pytest
from support import cli, dense_task
from test_search import TARGET, Simulated, search

from tilestep.schedules.space import Space
from tilestep.search.budget import Budget
from tilestep.search.models import distances
from tilestep.search.prior.prior import shipped_prior
from tilestep.search.store import Store
from tilestep.search.strategies import all_strategies, strategy_named
from tilestep.search.strategies.base import Context
from tilestep.search.study.rivals import gaussian_process
from tilestep.search.study.surrogates.forest import Boosting, Forest
from tilestep.search.trial import History

TASK = dense_task(128, 128, 28, 3, target=TARGET)
LEARNERS = ["stepwise", "sequential-gp", "mcts", "walk-gp", "walk-forest-ucb"]


@pytest.mark.parametrize("name", sorted(set(all_strategies()) - {"roofline", "sequential"}))
def test_no_candidate_is_tried_twice_and_a_search_resumes(name):
    store = Store(None)
    search({TASK: 1}, Simulated(), Budget(trials=8), strategy_named(name), store=store)
    (tuner,) = search({TASK: 1}, Simulated(), Budget(trials=20), strategy_named(name), store=store)
    assert len(tuner.history.measured) == tuner.history.count == 20


@pytest.mark.parametrize("name", [*LEARNERS, "genetic", "walk"])
def test_it_finds_what_the_prior_cannot_know(name):
    class Odd(Simulated):
        def true_time(self, task, schedule):
            candidate = self.space(task).complete(schedule)
            score = shipped_prior().scores([candidate])[0]
            return math.exp(score + 0.1 * abs(candidate.plan.covers["t"].size - 2))

    task = dense_task(64, 64, 28, 3, target=TARGET)
    (tuner,) = search(
        {task: 1}, Odd(), Budget(trials=40), strategy_named(name), families=["winograd"]
    )
    assert tuner.history.best[1].seconds < 0.97 * tuner.history.trials[0].outcome.seconds


@pytest.mark.parametrize("make", [Forest, Boosting, gaussian_process])
def test_a_model_learns_an_effect_and_grows_sure_of_it(make):
    space, random, prior = Space(TASK), Random(0), shipped_prior()
    model = make(Context(History(space), random, {}))
    drawn = list(dict.fromkeys(space.draw(random) for _ in range(160)))
    truth = prior.scores(drawn) + 2 + 0.3 * np.array([c.plan.nest.points[0] > 5 for c in drawn])
    model.learn(drawn[0], math.exp(truth[0]))
    early, doubt = model.predict(drawn[80:])
    for candidate, time in zip(drawn[1:80], truth[1:], strict=False):
        model.learn(candidate, math.exp(time))
    late, _ = model.predict(drawn[80:])
    assert np.abs(late - truth[80:]).mean() < 0.6 * np.abs(early - truth[80:]).mean()
    assert (doubt > 0).all()


def test_a_candidate_in_flight_leaves_less_to_learn_near_it():
    space, random = Space(TASK), Random(0)
    model = gaussian_process(Context(History(space), random, {}))
    known, flying = space.draw(random), space.draw(random)
    model.learn(known, 1.0)
    assert model.predict([flying], [flying])[1] < model.predict([flying])[1]


def test_distances_are_symmetric_and_zero_only_on_the_diagonal():
    space, random = Space(TASK), Random(0)
    drawn = list(dict.fromkeys(space.draw(random) for _ in range(12)))
    for measure in (distances.hamming, distances.euclidean, shipped_prior().distance):
        matrix = measure(drawn, drawn)
        np.testing.assert_allclose(matrix, matrix.T, atol=1e-6)
        assert ((matrix == 0) == np.eye(len(drawn))).all()


def test_candidates_are_compiled_ahead_and_each_is_then_measured():
    class WithBuilders(Simulated):
        prepared = ()

        def room_to_prepare(self):
            return 2

        def prepare(self, task, schedule, depth=None):
            self.prepared += (schedule,)

        def is_preparing(self, task, schedule, depth):
            return False

    (tuner,) = search(
        {TASK: 1}, backend := WithBuilders(), Budget(trials=12), strategy_named("sequential-gp")
    )
    measured = [trial.schedule for trial in tuner.history.trials if trial.kind == "measure"]
    assert len(set(measured)) == len(measured) == 12
    assert len(backend.prepared) >= 6
    assert set(backend.prepared) <= set(measured)


def test_the_default_strategy_mostly_runs_what_it_had_compiled_ahead():
    class WithBuilder(Simulated):
        prepared = ()

        def room_to_prepare(self):
            return 1

        def prepare(self, task, schedule, depth=None):
            self.prepared += (schedule,)

        def is_preparing(self, task, schedule, depth):
            return False

    (tuner,) = search({TASK: 1}, backend := WithBuilder(), Budget(trials=30))
    assert sum(c.schedule in backend.prepared for c in tuner.history.measured) >= 10


def test_the_roofline_strategy_runs_llvm_mca():
    done = cli("tune", "mb1ic16ih4oc16kh1", "--strategy", "roofline", "--trials", 2, "--json")
    assert json.loads(done.stdout)["inputs"][0]["layers"][0]["trials"] == 2, done.stderr


def test_an_outside_package_offers_a_strategy_by_entry_point(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import tilestep\n"
        "class Mine(tilestep.Strategy):\n"
        "    def ask(self, budget_left):\n"
        "        return self.first_open(reversed(self.guesses))\n"
    )
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[tilestep.strategies]\nmine = mine:Mine\nlost = mine:Lost\n"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    arguments = "tune", "mb1ic8ih8oc8kh3", "--trials", 2, "--strategy"
    assert cli(*arguments, "Mine", env=environment).returncode == 0
    assert "cannot be loaded" in cli(*arguments, "lost", env=environment).stderr
