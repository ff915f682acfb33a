"""Learns the simulator's correction from the profile of one made-up network on one core."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilestep.passes.built import Built
from tilestep.passes.loader.profile import OpTime
from tilestep.passes.measure.cores import usable_cores
from tilestep.passes.simulated.correction import Correction
from tilestep.passes.simulated.terms import Chore, Loops, Terms, chore_terms, layer_terms
from tilestep.passes.simulated.work import work_of
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import fused_network, recorded_choices
from tilestep.schedules.conv.problem import Problem
from tilestep.schedules.cpu.machine import Machine
from tilestep.schedules.limits import MOST_COMPILE_SECONDS
from tilestep.schedules.space import Space
from tilestep.search.prior.prior import shipped_prior

_IMAGE = 1, 3, 192, 192
_WIDTHS = 32, 48, 112, 224, 448
_SECONDS = 2.0


def calibrate(machine: Machine) -> Correction:
    """In a network, each layer finds the caches as it does in real use."""
    options = Options(db=Path(os.devnull, "none"))  # no record and no trained prior may sway it
    network = fused_network(read_input(_network(), options), options, is_whole=True)
    work, tasks = work_of(network), {site.task.problem: site.task for site in network.sites}
    choices = recorded_choices([*tasks.values()], options)
    program = network.compile(lambda site: choices[site.task].schedule)
    profile = program.apart(partial(_profile, program), "the calibration", MOST_COMPILE_SECONDS)
    times = {(op.name, op.kernel): op.seconds for op in profile}
    cpu, loops = machine.target, Loops()

    def terms_of(what: Problem | Chore) -> Terms:
        if isinstance(what, Chore):
            return chore_terms(what, cpu)
        task = tasks[what]
        candidate = Space(replace(task, target=cpu)).complete(choices[task].schedule)
        return layer_terms(candidate, shipped_prior().scores([candidate])[0], loops)

    terms = [terms_of(each.what) for each in work]
    return Correction.learned(terms, [times[each.locations[0], each.kernel] for each in work])


def _profile(program: Built) -> list[OpTime]:
    os.sched_setaffinity(0, usable_cores()[:1])
    image = np.random.default_rng(0).standard_normal(_IMAGE, np.float32)
    return program.load().profile(image, seconds=_SECONDS)


def _network() -> onnx.ModelProto:
    """Each stage halves the image, and has the kinds of layer that most networks are made of."""
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []
    rng = np.random.default_rng(0)

    def node(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"{kind}{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def conv(
        x: str, channels: int, filters: int, taps: int, stride: int = 1, group: int = 1
    ) -> str:
        shape = filters, channels // group, taps, taps
        values = rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))
        weights.append(numpy_helper.from_array(values, f"w{len(weights)}"))
        steps = {"strides": [stride] * 2, "pads": [taps // 2] * 4}
        return node("Relu", node("Conv", x, weights[-1].name, group=group, **steps))

    x, before = "image", _IMAGE[1]
    for stage, width in enumerate(_WIDTHS):
        x, wide = conv(x, before, width, 3, 2), width * (2 + stage)
        if stage:
            x = node("Add", x, conv(x, width, width, 3))
        inner = conv(conv(x, width, wide, 1), wide, wide, 3 + 2 * (stage == 2), group=wide)
        x, before = conv(inner, wide, width, 1), width
        if stage % 2:
            x = node("Mul", node("Softmax", x, axis=1), node("Tanh", x))
    ends = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in (("image", _IMAGE), (x, None))
    ]
    graph = helper.make_graph(nodes, "calibration", ends[:1], ends[1:], weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
