"""`devices`."""

from dataclasses import dataclass

import click

from tilestep.plugin.commands.shared import json_flag, print_json


@dataclass(frozen=True)
class Listed:
    device: str  # as `--device` spells it
    is_usable: bool
    description: str  # or what is missing, and how to get it
    target: str | None = None  # the key of its records


def listed_gpus() -> list[Listed]:
    from tilestep.passes.gpu.discovery import discovered
    from tilestep.schedules.gpu.apis import APIS

    listed = []
    for api in APIS:
        if isinstance(found := discovered(api), str):
            listed.append(Listed(api, False, f"cannot be used: {found}"))
            continue
        for gpu in found:
            kind = "runs on the CPU" if gpu.is_software else gpu.cpu
            limits = f"workgroups of {gpu.most_threads} threads and {gpu.l1 >> 10} KiB"
            text = f"{gpu.model} ({kind}), {limits}"
            listed.append(Listed(f"{api}:{gpu.number}", True, text, gpu.key))
    return listed


@click.command()
@json_flag
def devices(as_json: bool) -> None:
    """List the CPU and the GPUs that can be used, and why any API cannot."""
    from tilestep.passes.measure.cores import usable_count
    from tilestep.passes.mlir.host import host_target

    cpu = host_target()
    text = f"{cpu.model} ({cpu.cpu}, {cpu.isa.name}), {usable_count()} usable cores"
    listed = [Listed("cpu", True, text, cpu.key), *listed_gpus()]
    if as_json:
        print_json(format=1, devices=listed)
        return
    for each in listed:
        print(f"{each.device:<10}{each.description}")
