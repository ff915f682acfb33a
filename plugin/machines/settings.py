"""The values of a machine's settings, as a file or `--vary` spells them."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tilestep.plugin.options import whole_number
from tilestep.schedules.cpu.machine import RESOURCES
from tilestep.schedules.cpu.target import INSTRUCTION_SETS, KNOWN_CPUS
from tilestep.schedules.errors import InputError

Setting = str | float

_QUANTITY = re.compile(
    r"([0-9]{1,15}(?:\.[0-9]{0,30})?(?:e-?[0-9]{1,2})?|\.[0-9]{1,15}) *([a-zµ/]*)"
)
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: 1 << 10 * power
    for power, prefix in enumerate("kmgt", 1)
    for suffix in ("", "b", "ib")
}
_RATES = {"": 1, "g": 1, "gb": 1, "gb/s": 1, "mb/s": 1e-3, "tb/s": 1e3}
_CLOCKS = {"": 1, "g": 1, "ghz": 1, "mhz": 1e-3}
_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}


def _quantity(
    units: Mapping[str, float], least: float, most: float, wanted: str, name: str, value: object
) -> float:
    found = _QUANTITY.fullmatch(str(value).strip().lower())
    unit = units.get(found[2], 0 if found[1].strip("0.") else 1) if found else 0
    if not (found and unit and least <= float(found[1]) * unit <= most):
        raise InputError(f"{name} must be {wanted}, not {value!r}")
    return float(found[1]) * unit


def _bytes(least: int, most: int, wanted: str, name: str, value: object) -> int:
    return round(_quantity(_BYTES, least, most, f"a size with its unit, {wanted}", name, value))


def _choice(choices: Sequence[str], name: str, value: object) -> str:
    if (word := str(value).strip().lower().replace("avx-", "avx")) not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return word


read_memory = partial(_bytes, 1 << 10, 1 << 50, "such as 512M or 8G")
read_bandwidth = partial(_quantity, _RATES, 1e-4, 1e5, "in GB/s, from 0.0001 to 100000")
read_latency = partial(_quantity, _SECONDS, 0, 60, 'a time with its unit, such as "10us"')
READERS: dict[str, Callable[[str, object], Setting]] = {
    "isa": partial(_choice, [*INSTRUCTION_SETS]),
    "fma": partial(whole_number, least=1, most=16),
    "cores": partial(whole_number, least=1, most=256),
    "l1": partial(_bytes, 4 << 10, 16 << 20, "from 4K to 16M"),
    "l2": partial(_bytes, 32 << 10, 1 << 30, "from 32K to 1G"),
    "l3": partial(_bytes, 128 << 10, 8 << 30, "from 128K to 8G"),
    "bandwidth": read_bandwidth,
    "clock": partial(_quantity, _CLOCKS, 0.05, 20, "in GHz, from 0.05 to 20"),
    "core_share": partial(_quantity, {"": 1}, 0.001, 1, "a share from 0.001 to 1"),
    "core": partial(_choice, [name for name, cpu in KNOWN_CPUS.items() if name == cpu.cpu]),
}


def read_sweep(texts: Sequence[str]) -> dict[str, list[Setting]]:
    """From the values of `--vary`."""
    sweep: dict[str, list[Setting]] = {}
    for text in texts:
        word, _, listed = text.partition("=")
        name = _choice(RESOURCES, "the name in --vary", word)
        if not (values := [value for value in re.split("[,;]", listed) if value.strip()]):
            raise InputError(f"--vary {text}: give its values, as in {name}=A,B")
        read = (READERS[name](name, value) for value in values)
        sweep[name] = list(dict.fromkeys([*sweep.get(name, []), *read]))
    return sweep


def spelt(name: str, value: Setting) -> Setting:
    """As a user would write it."""
    if not isinstance(value, int):
        return value if isinstance(value, str) else float(f"{value:.4g}")
    if name not in ("l1", "l2", "l3"):
        return value
    return f"{value >> 20}M" if value % (1 << 20) == 0 else f"{value / 1024:.10g}K"
