"""What each kernel of a model costs on one device of a machine file."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from math import isclose

from tilestep.passes.gpu.device import GpuDevice
from tilestep.passes.mlir.network import Network
from tilestep.passes.mlir.source import Source
from tilestep.passes.simulated.terms import Chore
from tilestep.passes.simulated.work import CountedWork, work_of
from tilestep.plugin.devices import backend_for
from tilestep.plugin.gpus import gpu_for
from tilestep.plugin.machines.file import DeviceEntry
from tilestep.plugin.machines.host import measured_host
from tilestep.plugin.machines.retuning import Retuner
from tilestep.plugin.machines.settings import Setting, spelt
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import fused_network, recorded_choices
from tilestep.schedules.conv.problem import Problem, Task, task_in_network
from tilestep.schedules.errors import InputError
from tilestep.schedules.gpu.cost import map_seconds
from tilestep.schedules.rules import resolve
from tilestep.search.store import Store
from tilestep.search.warm_start import recorded_history


@dataclass(frozen=True)
class KernelCost:
    work: CountedWork
    seconds: float
    is_recorded: bool = False
    grown: float = 0  # bytes by which its packed weights are larger than the model's
    scratch: float = 0


@dataclass(frozen=True)
class DeviceCosts:
    kernels: list[KernelCost]
    flags: str  # with which `tune` builds for it
    refusals: Mapping[str, str]  # by location, why an op cannot run there; "" stands for all


def costs_on(device: DeviceEntry, source: Source, options: Options) -> DeviceCosts:
    return (_on_a_cpu if device.device == "cpu" else _on_a_gpu)(device, source, options)


def _on_a_cpu(device: DeviceEntry, source: Source, options: Options) -> DeviceCosts:
    """Records count where it is this CPU, perhaps with fewer cores or narrower vectors."""
    host = measured_host()
    machine = host.machine.changed(**device.settings)
    acting = host.machine.changed(isa=machine.isa, cores=machine.cores)
    is_real = all(
        spelt(name, value) == spelt(name, getattr(acting, name))
        or _is_near(value, getattr(acting, name))
        for name, value in device.settings.items()
    )
    named = None if machine.isa == host.machine.isa else machine.isa
    options = replace(options, threads=machine.cores, target=named)
    network = fused_network(source, options, is_whole=True)
    work, recorded = work_of(network), {}
    with closing(Store(options.store_path, create=False)) as store:
        for task in (site.task for site in network.sites if is_real):
            if best := recorded_history(task, options.algorithms, backend_for(options), store).best:
                recorded[task.problem] = best
    (ops,) = Retuner(network, work, host, options).simulate([machine], {})
    kernels = []
    for each, op in zip(work, ops, strict=True):
        cost = KernelCost(each, float(host.correction.seconds([op.terms])[0]))
        if isinstance(problem := each.what, Problem) and op.schedule:
            plan = resolve(task_in_network(problem, 0, machine.target, machine.cores), op.schedule)
            if problem in recorded:
                winner, timed = recorded[problem]
                cost, plan = KernelCost(each, timed.seconds, True), winner.plan
            grown = (plan.nest.weight_bytes - problem.weight_bytes) * problem.constant_weights
            cost = replace(cost, grown=max(0, grown))
        kernels.append(cost)
    flags = f"--threads {machine.cores}" + f" --target {named}" * bool(named)
    return DeviceCosts(kernels, flags, {})


def _is_near(stated: Setting, measured: Setting) -> bool:
    """A file that `doctor` wrote differs from a later measurement by its noise."""
    return isinstance(stated, float) and isclose(stated, float(measured), rel_tol=0.15)


def _on_a_gpu(device: DeviceEntry, source: Source, options: Options) -> DeviceCosts:
    """Without a record, by the GPU's one-shot model, scaled to those records that there are."""
    options = replace(options, device=device.device, target=device.target)
    gpu = gpu_for(options)
    has_chip = bool(device.target and gpu.ptx_chip)
    flags = f"--device {device.device}" + f" --target {gpu.cpu}" * has_chip
    try:
        network = Network(source, GpuDevice(gpu), is_whole=True)
    except InputError as refusal:
        return DeviceCosts([], flags, {"": str(refusal).removeprefix(f"{source.name}: ")})
    work = [each for each in work_of(network) if network.refusals.keys().isdisjoint(each.locations)]
    tasks = [Task(each.what, gpu) for each in work if isinstance(each.what, Problem)]
    choices = recorded_choices(tasks, options)
    plans = {task: resolve(task, choice.schedule) for task, choice in choices.items()}
    guesses = {task: plan.family.estimate(plan).seconds for task, plan in plans.items()}
    timed = {task: choice.timed.seconds for task, choice in choices.items() if choice.timed}
    scale = sum(timed.values()) / sum(guesses[task] for task in timed) if timed else 1
    kernels = []
    for each in work:
        if isinstance(each.what, Chore):
            seconds = map_seconds(gpu, each.what.operations, each.what.moved / 4)
            kernels.append(KernelCost(each, scale * seconds))
            continue
        plan, problem = plans[task := Task(each.what, gpu)], each.what
        grown = (4 * plan.nest.packed_count(plan) - problem.weight_bytes) * problem.constant_weights
        room = max(0, grown), 4 * sum(plan.temporaries.values())
        seconds = timed.get(task, scale * guesses[task])
        kernels.append(KernelCost(each, seconds, task in timed, *room))
    return DeviceCosts(kernels, flags, network.refusals)
