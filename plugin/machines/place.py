"""`tilestep place`: a model, divided among the devices of a machine file."""

import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from math import inf, isfinite
from pathlib import Path

from tilestep.passes.mlir.cutting import MlirCutter
from tilestep.passes.onnx.cutting import OnnxCutter
from tilestep.passes.onnx.module import OnnxSource
from tilestep.plugin import files
from tilestep.plugin.importers import SourceLike, read_input
from tilestep.plugin.machines.file import MachineFile, read_machine_file
from tilestep.plugin.machines.steps import division_of, grouped, kernels_of, refusal_of
from tilestep.plugin.machines.timings import DeviceCosts, costs_on
from tilestep.plugin.options import Options
from tilestep.schedules.errors import InputError
from tilestep.schedules.flow import FlowOp
from tilestep.schedules.limits import in_words
from tilestep.search.placement import Division, best_places

FORMAT_VERSION = 1
_PLAN_FILE = "plan.json"
# Each has a `flow`, the whole model as a `source` with the flow's locations, and writes a `part`.
Cutter = OnnxCutter | MlirCutter


@dataclass(frozen=True)
class PlacedPart:
    file: str
    device: str
    flags: str  # for `tune`
    inputs: list[str]
    outputs: list[str]
    ops: list[str]
    seconds: float
    simulated_share: float  # of those seconds. The rest is recorded


@dataclass(frozen=True)
class Use:
    name: str
    computing: float  # seconds for each input
    receiving: float
    memory: int
    alone: float | None  # the objective if it ran the whole model; None if it cannot


@dataclass(frozen=True)
class PlacementPlan:
    format: int
    objective: str
    seconds: float  # of the objective
    latency: float
    simulated: bool  # whether any of its times is
    inputs: list[str]
    outputs: list[str]
    parts: list[PlacedPart]
    devices: list[Use]


def place(
    given: SourceLike, machine: Path, objective: str, folder: Path | None, options: Options
) -> PlacementPlan:
    file, source = read_machine_file(machine), read_input(given, options)
    if folder and (folder.is_file() or not folder.absolute().parent.is_dir()):
        raise InputError(f"{folder}: the output must be a folder, in one that exists")
    is_pipeline = objective == "pipeline"
    if isinstance(source, OnnxSource):
        cutter: Cutter = OnnxCutter(source.file, options.shapes)
    else:
        cutter = MlirCutter(source)
    if not cutter.flow.ops:
        raise InputError(f"{source.name}: it computes nothing that could be divided")
    known: dict[str, DeviceCosts] = {}  # equal devices are simulated once
    for device in file.devices:
        if (key := repr(replace(device, name="", memory=0))) not in known:
            known[key] = costs_on(device, cutter.source, options)
    costs = [known[repr(replace(device, name="", memory=0))] for device in file.devices]
    groups = grouped(cutter.flow, costs)
    division = division_of(cutter.flow, groups, costs, file)
    if cut_off := [x.name for i, x in enumerate(file.devices) if division.transfer(1, 0, i) == inf]:
        warnings.warn(f"{machine}: no link leads to {', '.join(cut_off)}", stacklevel=1)
    if (found := best_places(division, is_pipeline=is_pipeline)) is None:
        raise InputError(f"{source.name} does not fit: {_misfit(division, groups, costs, file)}")
    places, gap = found
    if gap > 0.01:
        warnings.warn(
            f"the search ended early; a plan up to {gap:.0%} better may exist", stacklevel=1
        )

    parts, contents = _parts(cutter, groups, places, costs, file)
    computing, receiving = division.loads(places)
    alone = (division.cost([i] * len(places), is_pipeline=is_pipeline) for i in range(len(costs)))
    memories = (round(division.memory(places, i)) for i in range(len(costs)))
    names, possible = (x.name for x in file.devices), (x if isfinite(x) else None for x in alone)
    uses = list(map(Use, names, computing, receiving, memories, possible))
    loads = [use.computing + use.receiving for use in uses]
    times = max(loads) if is_pipeline else sum(loads), sum(loads)
    is_simulated = any(receiving) or any(part.simulated_share for part in parts)
    ends = [*cutter.flow.inputs], [*cutter.flow.outputs]
    plan = PlacementPlan(FORMAT_VERSION, objective, *times, is_simulated, *ends, parts, uses)
    if folder:
        _write(plan, contents, cutter, folder, [source.name, machine, *options.files])
    return plan


def _parts(
    cutter: Cutter,
    groups: Sequence[Sequence[FlowOp]],
    places: Sequence[int],
    costs: Sequence[DeviceCosts],
    file: MachineFile,
) -> tuple[list[PlacedPart], list[list[str]]]:
    """With the locations of each one's ops."""
    parts, contents, flow = list[PlacedPart](), [], cutter.flow
    for device, run in groupby(range(len(places)), places.__getitem__):
        steps, entry = list(run), file.devices[device]
        ops = [op for i in steps for op in groups[i]]
        made = dict.fromkeys(name for op in ops for name in op.makes)
        inputs = dict.fromkeys(name for op in ops for name in op.reads if name not in made)
        later = {name for group in groups[steps[-1] + 1 :] for op in group for name in op.reads}
        outputs = [name for name in made if name in later or name in flow.outputs]
        by_step = kernels_of(groups, costs[device])
        kernels = [kernel for i in steps for kernel in by_step[i]]
        seconds = sum(kernel.seconds for kernel in kernels)
        simulated = sum(kernel.seconds for kernel in kernels if not kernel.is_recorded)
        stem = re.sub(r"[^\w-]", "_", entry.name)[:60]
        name, names = f"part{len(parts) + 1}_{stem}{cutter.suffix}", [op.name for op in ops]
        where, share = (name, entry.name, costs[device].flags), simulated / (seconds or 1)
        parts.append(PlacedPart(*where, [*inputs], outputs, names, seconds, share))
        contents.append([op.location for op in ops])
    return parts, contents


def _write(
    plan: PlacementPlan, ops: list[list[str]], cutter: Cutter, folder: Path, read: list[str | Path]
) -> None:
    folder.mkdir(exist_ok=True)
    for name in (_PLAN_FILE, *(part.file for part in plan.parts)):
        files.check_output(folder / name, (), read)
    for part, locations in zip(plan.parts, ops, strict=True):
        model = cutter.part(locations, part.inputs, part.outputs)
        files.write_atomically(folder / part.file, model)
    files.write_atomically(folder / _PLAN_FILE, json.dumps(asdict(plan), indent=2).encode())


def _misfit(
    division: Division,
    groups: Sequence[Sequence[FlowOp]],
    costs: Sequence[DeviceCosts],
    file: MachineFile,
) -> str:
    """The plainest cause."""
    linked = [i for i in range(len(costs)) if isfinite(division.transfer(1, 0, i))]
    for step, group in zip(division.steps, groups, strict=True):
        causes = []
        for i, device in enumerate(file.devices):
            need = round(step.weights[i] + step.working[i])
            if refusal := refusal_of(group, costs[i]):
                causes.append(f"{device.name} cannot run it, as {refusal}")
            elif need > device.memory:
                room = in_words(round(device.memory))
                causes.append(f"on {device.name} it needs {in_words(need)} of memory, of {room}")
            elif i not in linked:
                causes.append(f"no link leads to {device.name}")
        if len(causes) == len(costs):
            return f"no device takes {group[0].name}: {'; '.join(causes)}"
    weights = sum(min(step.weights) for step in division.steps)
    working = max(min(step.working) for step in division.steps)
    rooms = (f"{x.name} {in_words(round(x.memory))}" for x in file.devices if isfinite(x.memory))
    return (
        f"no division keeps within the memories ({', '.join(rooms)}): its packed weights take "
        f"{in_words(round(weights))}, and its tensors up to {in_words(round(working))}"
    )
