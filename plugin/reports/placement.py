"""The plan of `tilestep place`, for a terminal."""

from tilestep.plugin.machines.place import PlacementPlan
from tilestep.plugin.progress import duration, print_table
from tilestep.schedules.limits import in_words


def _span(ops: list[str]) -> str:
    return f"{ops[0]} to {ops[-1]}" if len(ops) > 1 else ops[0]


def print_plan(plan: PlacementPlan) -> None:
    parts = [
        [x.file, x.device, _span(x.ops), duration(x.seconds), f"{x.simulated_share:.0%}", x.flags]
        for x in plan.parts
    ]
    headings = ["part", "device", "ops", "time", "simulated", "tune with"]
    print_table(headings, parts, left=(*headings[:3], headings[-1]))
    print()
    devices = [
        [x.name, *map(duration, (x.computing, x.receiving)), in_words(x.memory), duration(x.alone)]
        for x in plan.devices
    ]
    print_table(
        ["device", "computing", "receiving", "memory", "all by itself"], devices, ("device",)
    )
    name = "slowest stage" if plan.objective == "pipeline" else "latency"
    latency = f", latency {duration(plan.latency)}" * (plan.objective == "pipeline")
    print(
        f"\n{name} of the plan: {duration(plan.seconds)}{latency}{' (simulated)' * plan.simulated}"
    )
    if able := [(device.alone, device.name) for device in plan.devices if device.alone is not None]:
        seconds, best = min(able)
        ratio = seconds / plan.seconds if plan.seconds else 1
        print(f"best single device: {best}, {duration(seconds)}, {ratio:.2f} times as long")
    else:
        print("best single device: none, as no device can take the whole model")
