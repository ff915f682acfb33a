"""Arranged networks give right results, and their records reproduce a build."""

import ctypes
import json
import shutil
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_support import assert_same, random_feeds, results_of, session_of
from small_networks import branching, chain, network_for
from support import INPUTS, cli, run_stock

import tilestep
from tilestep.passes.launch.packers import PACKERS, Stay
from tilestep.passes.mlir.kernels.packing import prepack_weights
from tilestep.passes.mlir.rehearsal import timing
from tilestep.passes.mlir.rehearsal.runner import Rehearsal
from tilestep.passes.rewrites.layout import FORMS
from tilestep.plugin.arranging import recorded_arrangement, subject_of, tune_networks
from tilestep.plugin.options import Options
from tilestep.plugin.reports.report import write_report
from tilestep.schedules.arrangement import BLOCKED, Arrangement, Way
from tilestep.schedules.rules import resolve
from tilestep.schedules.space import Space
from tilestep.search.network import moves
from tilestep.search.network.journal import Entry, NetworkStore, NodeRecord
from tilestep.search.network.position import Position

STORED = INPUTS.with_name("stored")


def first_position(network):
    tasks = network.outline.tasks
    schedules = tuple(Space(task).first_guess().schedule if task else None for task in tasks)
    return Position(network, Arrangement((Way(),) * len(tasks), schedules), {}, cache(Space))


def in_other_layouts(network):
    offered = enumerate(network.outline.ways)
    layouts = {node: ways[0] for node, ways in offered if ways and ways[0].layout}
    return first_position(network).after(layouts, {})


def record(store, network, arrangement, **options):
    nodes = (
        NodeRecord(1e-5, way.layout, schedule and str(schedule), schedule and 1e-6, *way[1:])
        for way, schedule in zip(arrangement.ways, arrangement.schedules, strict=True)
    )
    with closing(NetworkStore(store)) as opened:
        subject = subject_of(network, Options(threads=network.threads, **options))
        opened.add_entries([Entry(1, subject, "test", 1.0, tuple(nodes), (), arrangement.arena)])


@pytest.mark.parametrize(("batch", "threads"), [(1, 2), ("N", 1)])
def test_every_layout_gives_the_right_result(batch, threads, store):
    model = branching(batch)
    network = network_for(model, threads)
    arrangement = in_other_layouts(network)
    assert {*arrangement.layouts, BLOCKED} == {None, *FORMS}
    assert network.tasks(arrangement.layouts) != network.outline.tasks == network.tasks(())
    record(store, network, arrangement)
    result, feeds = tilestep.apply(model, threads=threads), random_feeds(model)
    assert {layer.layout for layer in result.layers} == set(arrangement.layouts)
    assert_same(results_of(result.compile(), feeds), session_of(model).run(None, feeds))


@pytest.mark.parametrize("name", PACKERS)
@given(st.lists(st.tuples(st.integers(0, 20000), st.integers(0, 8), st.integers(0, 3)), min_size=1))
def test_buffers_that_live_together_never_overlap(name, drawn):
    stays = [Stay(size, first, first + length) for size, first, length in drawn]
    total = PACKERS[name](stays)
    assert all(s.offset % 64 == 0 and 0 <= s.offset <= total - s.size for s in stays)
    for a, b in combinations(stays, 2):
        is_apart = a.offset + a.size <= b.offset or b.offset + b.size <= a.offset
        assert is_apart or a.last < b.first or b.last < a.first


def test_centred_buffers_keep_each_half_to_one_thread():
    stays = [Stay(size << 10, step, step + 1) for step, size in enumerate([64, 32, 16, 8])]
    PACKERS["centred"](stays)
    middles = [stay.offset + stay.size // 2 for stay in stays]
    assert middles[:2] == middles[2:]


def test_apply_repeats_the_recorded_arena(store):
    network = network_for(chain(4), threads=2)
    start = first_position(network).arrangement
    record(store, network, replace(start, arena="tight"))
    applied = tilestep.apply(chain(4), threads=2).program.objects
    tight, by_rule = (
        network_for(chain(4), 2).compile(lambda site: start.schedules[site.node], (), arena).objects
        for arena in ("tight", None)
    )
    assert applied == tight != by_rule


def test_a_module_is_arranged_too(store):
    model = branching()
    network, feeds = network_for(model, is_whole=False), random_feeds(model)
    arrangement = in_other_layouts(network)
    assert "channels last, padded" in arrangement.layouts
    record(store, network, arrangement)
    lowered = tilestep.apply(model).ir
    assert f"memref<{12 * 12 * (128 + 16)}xf32>" in lowered
    assert_same([run_stock(lowered, *feeds.values())], session_of(model).run(None, feeds))


def test_an_epilogue_in_a_pass_of_its_own_gives_the_right_result(monkeypatch):
    monkeypatch.setattr(moves, "_HEAVY_EPILOGUE", 2)
    model = branching()
    network, feeds = network_for(model), random_feeds(model)
    position = first_position(network)
    apart = {n: s for move in moves.fusions(position) for n, s in move.schedules.items()}
    assert len(apart) >= 3
    assert all("pack(output)" in str(schedule) for schedule in apart.values())
    schedules = position.after({}, apart).schedules
    compiled = network.compile(lambda site: schedules[site.node]).load()
    assert_same(results_of(compiled, feeds), session_of(model).run(None, feeds))


def test_a_rehearsal_computes_what_the_library_computes():
    """Given the real constants, so it has the library's kernels, data flow and lifetimes."""
    model = branching()
    network, feeds = network_for(model), random_feeds(model)
    arrangement = in_other_layouts(network)
    script, layout = (
        Rehearsal(network, None).script(arrangement),
        network.layout(arrangement.layouts),
    )
    values = {script.calls[0][0].operands[0][0]: feeds["x"]}
    for node, task in enumerate(network.tasks(arrangement.layouts)):
        if task and task.problem.weights:
            own, names = layout.nodes[node], [name for name, _ in script.calls[node][0].operands]
            plan = resolve(task, arrangement.schedules[node])
            values[names[1]] = prepack_weights(plan, own.weights.value)
            extras = zip(names[3:], own.extras, strict=False)
            values |= {name: extra.value for name, extra in extras if extra.is_constant}
    assert set(values) == set(script.lasting)
    arena = timing._Arena([script], "centred")
    addresses = arena.addresses(script) | {name: v.ctypes.data for name, v in values.items()}
    timing._time(timing._bound(script, addresses))
    result = np.frombuffer(ctypes.string_at(addresses[script.calls[-1][0].operands[2][0]], 20), "f")
    assert_same([result[None]], session_of(model).run(None, feeds))


def test_export_import_and_apply_reproduce_a_tuned_network(tmp_path):
    model = chain()
    tuned = tilestep.tune(model, trials=3)
    assert tuned.moves
    assert all(layer.error < 1e-4 for layer in tuned.layers)
    assert len(json.loads(json.dumps(tuned.as_json()))["moves"]) == len(tuned.moves)
    assert cli("db", "export", "-o", tmp_path / "all.jsonl").returncode == 0
    assert cli("db", "import", tmp_path / "all.jsonl", "--db", tmp_path / "new.db").returncode == 0
    applied = tilestep.apply(model, db=tmp_path / "new.db")
    assert applied.moves == tuned.moves
    assert applied.program.objects == tuned.program.objects
    assert tilestep.tune(model, trials=3).moves == tuned.moves  # that budget is spent
    assert not tilestep.apply(model, algorithms="direct").moves
    write_report([], Options(), tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count(">rollback") == sum(
        move.ending == "rollback" for move in tuned.moves
    )


def test_a_tune_starts_from_the_recorded_arrangement(store, monkeypatch):
    network = network_for(chain())
    odd = tilestep.Schedule.parse("matmul vectorize(k) registers(k=8,w=3) unroll(c,4)")
    schedules = tuple(Space(task).complete(odd).schedule for task in network.outline.tasks)
    record(store, network, Arrangement((Way(),) * 3, schedules))
    monkeypatch.setattr(Rehearsal, "race", lambda _, rivals, n, __: np.ones((n, len(rivals), 3)))
    result = tilestep.tune(chain(), trials=1)
    assert result.moves[0].ending == "rollback"
    assert {layer.schedule for layer in result.layers} == set(map(str, schedules))


def test_an_arrangement_from_before_paired_products_stays_in_use(store):
    network = network_for(chain())
    record(store, network, first_position(network).arrangement, algorithms=("direct", "winograd"))
    assert recorded_arrangement(network, Options())
    assert recorded_arrangement(network, Options(algorithms=("direct", "paired"))) is None


def test_a_tune_on_other_machines_gives_the_arrangement_up(store):
    network, runs = network_for(chain()), []
    record(store, network, first_position(network).arrangement)
    assert recorded_arrangement(network, Options())
    tune_networks(SimpleNamespace(options=Options(), backend=None, run=runs.append), [network])
    assert runs == [network.sequences]
    assert recorded_arrangement(network, Options()) is None


@pytest.mark.parametrize("layout", ["channels first", "in bands", "backwards"])
def test_an_arrangement_that_does_not_fit_is_left_out(layout, store):
    network = network_for(chain())
    record(store, network, first_position(network).arrangement.changed({2: Way(layout)}, {}))
    with pytest.warns(UserWarning, match="a layout that does not suit"):
        assert {layer.origin for layer in tilestep.apply(chain()).layers} == {"guessed"}


def test_the_stored_format_opens_whole_and_its_key_is_frozen(tmp_path):
    exported = (STORED / "arrangements_1.jsonl").read_text()
    shutil.copy(STORED / "arrangements_1.db", old := tmp_path / "old.db")
    assert cli("db", "export", "--db", old).stdout == exported
    for _ in range(2):
        assert cli("db", "import", STORED / "arrangements_1.jsonl").returncode == 0
    assert cli("db", "export").stdout == exported
    entry = json.loads(exported.splitlines()[-1])["arrangement"]
    assert entry["subject"]["network"] == network_for(chain()).outline.key

    newer = {"format": 2, "arrangement": entry | {"format": 99}}
    (tmp_path / "newer.jsonl").write_text(json.dumps(newer))
    assert "needs a newer tilestep" in cli("db", "import", tmp_path / "newer.jsonl").stderr
