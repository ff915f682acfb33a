"""A report explains the schedules that a build gets."""

import html
import re
from contextlib import closing

import onnx
from small_networks import chain, network_for
from support import cli
from test_arrangements import in_other_layouts, record

import tilestep
from tilestep.passes.mlir.build import MLIR
from tilestep.plugin.options import Options
from tilestep.plugin.reports.report import write_report
from tilestep.schedules.conv.loop_nest import loop_nest
from tilestep.schedules.measurement import Timed
from tilestep.schedules.rules import resolve
from tilestep.schedules.space import Space
from tilestep.search.store import Store
from tilestep.search.trial import Trial


def test_an_arrangement_takes_the_place_of_each_layers_own_winner(store, tmp_path):
    onnx.save(model := chain(), path := tmp_path / "chain.onnx")
    network = network_for(model, 1)
    alone = {
        site.task: Space(site.task).complete(tilestep.Schedule.parse("vectorize(w,4)")).schedule
        for site in network.sites
    }
    with closing(Store(store)) as opened:
        for task, schedule in alone.items():
            opened.add(
                task, MLIR.name, MLIR.version, [Trial("measure", schedule, Timed(1e-3, 1e-7))]
            )
    record(store, network, arrangement := in_other_layouts(network))
    built = [layer.schedule for layer in tilestep.apply(model).layers]
    assert not {*built} & {*map(str, alone.values())}

    write_report([path], Options(), tmp_path / "report.html")
    page = html.unescape((tmp_path / "report.html").read_text())
    assert sorted(re.findall(r"</p>\n<pre>(.*)</pre>", page)) == sorted(built)
    assert page.count("That winner is not shipped") == len(built)
    for task, schedule in zip(
        network.tasks(arrangement.layouts), arrangement.schedules, strict=True
    ):
        assert task is None or loop_nest(resolve(task, schedule)) in page
    assert "Built from an arrangement instead: test" in cli("db", "list").stdout
