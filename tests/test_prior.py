"""The ranking prior, its training, and warm starts."""

import json
import math
import sys
from dataclasses import replace
from importlib.resources import files
from itertools import islice
from random import Random

import numpy as np
import pytest
from support import ROOT, cli, dense_task
from test_search import TARGET, Simulated, search

import tilestep
from tilestep.passes.measure.backend import LocalBackend
from tilestep.schedules.space import Space
from tilestep.search.budget import Budget
from tilestep.search.prior.guesses import OPENING, opening, ranked_pool, shortlist
from tilestep.search.prior.prior import decode, one_shot_scores, shipped_prior
from tilestep.search.prior.training import Group, train, untrained
from tilestep.search.store import Store
from tilestep.search.strategies import strategy_named
from tilestep.search.study import metrics
from tilestep.search.study.recording import read_recording, shipped_recordings
from tilestep.search.study.replay import RecordedSpace

sys.path.append(str(ROOT / "benchmarks"))
from generated_layers import generated_task

SHIPPED = (files("tilestep.search.prior") / "shipped.json").read_bytes()
LAYER = "mb1ic24ih10oc48kh3ph1"


def test_the_shipped_prior_is_small_data_that_names_its_cpus():
    assert len(SHIPPED) < 2_000_000
    assert json.loads(SHIPPED)["cpus"]


def test_it_orders_unseen_layers_better_than_the_one_shot_model():
    gains = []
    for space in (RecordedSpace(read_recording(path)) for path in shipped_recordings()):
        truth = np.log([entry.seconds for entry in space.entries.values()])
        ours, static = (
            metrics.pairwise_ordering(score(space.members), truth)
            for score in (shipped_prior().scores, one_shot_scores)
        )
        gains.append(ours - static)
    assert np.mean(gains) > 0.02


def test_the_opening_tries_lighter_weights_where_memory_may_be_slow():
    task = replace(dense_task(512, 512, 7, 3, target=TARGET), cold=True)
    space, prior = Space(task), shipped_prior()
    pool = ranked_pool(space, prior.scores)
    sizes = [c.plan.nest.weight_bytes for c in islice(opening(space, pool, prior), OPENING)]
    assert min(sizes) == task.problem.weight_bytes < sizes[0]


def test_apply_takes_its_first_choice_and_five_trials_its_top_five(monkeypatch):
    """Without bands, which would run if this machine were slow enough."""
    monkeypatch.setattr(LocalBackend, "has_part", lambda *_: False)
    guessed = tilestep.apply(LAYER, algorithms="direct")
    pool = ranked_pool(Space(guessed.tasks[0], ["direct"]), shipped_prior().scores)
    top = [candidate.text for candidate in islice(shortlist(pool, shipped_prior()), 5)]
    assert guessed.layers[0].schedule == top[0]
    tilestep.tune(LAYER, trials=5, algorithms="direct")
    records = map(json.loads, cli("db", "export").stdout.splitlines())
    assert {r["schedule"] for r in records if r["kind"] != "race"} == set(top)


def test_without_a_prior_apply_takes_the_static_heuristic():
    result = tilestep.apply(LAYER, prior="none")
    assert result.layers[0].schedule == Space(result.tasks[0]).first_guess().text


def test_training_learns_a_rule_that_carries_to_other_layers():
    random, groups = Random(0), []
    for _ in range(32):
        space = Space(generated_task(random, TARGET, 1), ["direct"])
        drawn = list(dict.fromkeys(space.draw(random) for _ in range(25)))
        penalties = [
            0.3 * (c.plan.unroll.get("c", 1) != 4) + 0.3 * (not c.plan.prefetches) for c in drawn
        ]
        groups.append(Group(drawn, one_shot_scores(drawn) + penalties + random.random()))
    training = train(untrained(), groups)
    assert training.after > max(0.97, training.before + 0.05)


def test_train_refines_the_prior_of_its_store(store, tmp_path):
    assert "tune first" in cli("train").stderr
    tilestep.tune(LAYER, trials=6)
    done = cli("train")
    assert (done.returncode, "6 trials of 1 layers" in done.stdout) == (0, True), done.stderr
    trained = store.with_name("records.db.prior.json")
    assert len(json.loads(trained.read_text())["trees"]) > len(json.loads(SHIPPED)["trees"])
    assert tilestep.apply("mb1ic8ih8oc8kh3", prior=trained, db=tmp_path / "other.db").layers
    trained.write_text("{")
    with pytest.raises(tilestep.InputError, match=r"prior\.json: this is no prior"):
        tilestep.apply("mb1ic8ih8oc8kh3")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"format":1', b'"format":2', "newer"),
        (b'"rows"', b'"mood"', "'mood'"),
        (b"[[[", b"[[[999,", "damaged"),
    ],
)
def test_a_prior_that_cannot_be_read_is_named(old, new, cause):
    with pytest.raises(tilestep.InputError, match=cause):
        decode(SHIPPED.replace(old, new, 1), "prior.json")


def test_a_similar_shape_warm_starts_a_search():
    class FondOfUnrolling(Simulated):
        def true_time(self, task, schedule):
            plan = self.spaces.setdefault(task, Space(task)).complete(schedule).plan
            return math.exp(plan.covers[plan.nest.row_axis].size / 10) * (
                2 - (plan.unroll.get("c") == 2)
            )

    def second_trial(task, store):
        (tuner,) = search(
            {task: 1}, FondOfUnrolling(), Budget(trials=2), strategy_named("prior"), store=store
        )
        return tuner.history.space.complete(tuner.history.trials[1].schedule)

    task, store = dense_task(64, 64, 28, 1, 2, target=TARGET), Store(None)
    (first,) = search(
        {task: 1}, FondOfUnrolling(), Budget(trials=60), strategy_named("genetic"), store=store
    )
    wider = replace(task, problem=dense_task(96, 64, 28, 1, 2).problem)
    assert second_trial(wider, store).parts[:4] == first.history.best[0].parts[:4]
    assert second_trial(wider, Store(None)).parts[:4] != first.history.best[0].parts[:4]
