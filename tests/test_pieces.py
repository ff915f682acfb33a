"""Register tiles and transforms, which are timed once for a CPU and serve all its layers."""

import json
from dataclasses import replace

import pytest
from support import cli, dense_task
from test_search import TARGET
from test_stepwise import MEDIUM, Clocked, tuned

from tilestep.passes.measure.trials import time_pieces
from tilestep.passes.mlir.build import build_piece
from tilestep.schedules.conv.decisions import RegisterTile
from tilestep.schedules.conv.pieces import modelled_seconds, pieces_of, standard_piece
from tilestep.schedules.conv.problem import Problem
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space
from tilestep.search.choice import choose
from tilestep.search.pieces import recorded_paces
from tilestep.search.prior.paces import Paces
from tilestep.search.store import Store
from tilestep.search.warm_start import recorded_history


class WithPieces(Clocked):
    """Its clock drifts from batch to batch, and one register tile is three times too slow."""

    def __init__(self, slow=None):
        super().__init__()
        self.batches, self._slow = [], slow

    def time_pieces(self, pieces):
        self.batches.append(pieces[1:])
        drift = 1 + len(self.batches) % 2 / 2
        slowed = (3 if x.schedule.first(RegisterTile) == self._slow else 1 for x in pieces)
        return [drift * n * modelled_seconds(x) for x, n in zip(pieces, slowed, strict=True)]


def pieces(task, text):
    return pieces_of(resolve(task, Schedule.parse(text)))


def guess_for(task, backend, store):
    return choose(recorded_history(task, ["direct"], backend, store), backend, store).schedule


def test_layers_of_other_sizes_and_algorithms_share_their_pieces():
    a, b = dense_task(64, 64, 56, 3, target=TARGET), dense_task(256, 128, 24, 3, target=TARGET)
    tiled = "registers(k=16,t=6) unroll(c,2)"
    tile, transforms = pieces(a, f"winograd(4,4) {tiled}")
    assert pieces(b, f"winograd(4,4) {tiled} tile(t,12) prefetch(weights)") == (tile, transforms)
    assert pieces(b, "direct registers(k=16,w=6) unroll(c,2)") == (tile,)
    assert pieces(b, f"winograd(2,4) {tiled}")[1] != transforms
    assert Problem.from_key(transforms.task.problem.key) == transforms.task.problem


def test_each_piece_runs_once_and_all_are_stored_on_one_scale():
    store, machine = Store(None), WithPieces()
    tuned(MEDIUM, machine, 25, store=store)
    tuned(dense_task(128, 64, 28, 3, target=TARGET), machine, 25, store=store)
    timed = [piece for batch in machine.batches for piece in batch]
    assert len(machine.batches) > 2
    assert len(set(timed)) == len(timed)
    seconds = recorded_paces(store, machine.name, machine.version, TARGET).seconds
    assert set(seconds) == {*timed, standard_piece(TARGET)}
    assert [own / modelled_seconds(x) for x, own in seconds.items()] == pytest.approx(
        [1.5] * len(seconds)
    )


def test_tuning_one_layer_changes_the_guess_for_another_through_an_export():
    tuned_one, other = (dense_task(n, 2 * n, 28, 1, target=TARGET) for n in (64, 512))
    usual = guess_for(other, WithPieces(), Store(None)).first(RegisterTile)
    store, copy, machine = Store(None), Store(None), WithPieces(slow=usual)
    tuned(tuned_one, machine, 60, store=store)
    copy.merge(record for record in store.records() if record.depth == "tile")
    assert guess_for(other, machine, copy).first(RegisterTile) != usual


def test_noise_on_a_piece_moves_no_score_and_a_slow_one_does():
    space = Space(MEDIUM, ["direct"])
    first, *others = space.alternatives(space.first_guess(), space.register_stage)[:6]
    usual = {x: modelled_seconds(x) for c in others for x in pieces_of(c.plan)}
    (own,) = pieces_of(first.plan)
    assert Paces(usual | {own: 1.05 * modelled_seconds(own)}).correction(first) == 0
    assert Paces(usual | {own: 1.5 * modelled_seconds(own)}).correction(first) > 0.25


@pytest.mark.parametrize(
    ("task", "text"),
    [
        (dense_task(64, 64, 14, 3), "winograd(2,2)"),
        (dense_task(48, 48, 14, 5, groups=48), "direct"),
        (dense_task(3, 20, 14, 3), "direct vectorize(w)"),
        (dense_task(64, 64, 14, 1), "paired"),
    ],
)
def test_real_pieces_compile_and_run(task, text):
    own = pieces(replace(task, threads=2, cold=True), text)
    assert own
    assert all(0 < seconds < 0.1 for seconds in time_pieces(build_piece, own))


def test_a_real_search_exports_its_pieces_and_lists_none_as_a_layer():
    assert cli("tune", "mb1ic32ih40oc64kh1", "--trials", 10).returncode == 0
    records = list(map(json.loads, cli("db", "export").stdout.splitlines()))
    assert sum((r["kind"], r.get("depth")) == ("probe", "tile") for r in records) > 1
    assert len(json.loads(cli("db", "list", "--json").stdout)) == 1
