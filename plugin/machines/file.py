"""A machine file, in TOML: one CPU, or several devices and the links between them."""

import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from math import inf
from pathlib import Path

from tilestep.plugin.importers import read_file
from tilestep.plugin.machines import settings
from tilestep.schedules.cpu.machine import Machine
from tilestep.schedules.errors import InputError
from tilestep.schedules.gpu.apis import parse_device
from tilestep.search.placement import Link

FORMAT_VERSION = 1
_MOST_BYTES, _MOST_DEVICES = 1 << 20, 16
_REMARKS = {
    "fma": "units of one core",
    "l3": "of all cores",
    "bandwidth": "GB/s from memory, to all cores together",
    "clock": "GHz",
    "core_share": "of that bandwidth, that one core alone can draw",
    "core": "the pipeline that it is like",
}


@dataclass(frozen=True)
class DeviceEntry:
    name: str
    device: str  # as `--device` spells it
    target: str | None  # of a GPU, as `--target` spells it
    memory: float  # bytes
    settings: Mapping[str, settings.Setting]  # of a CPU. What they leave out is as on this machine


@dataclass(frozen=True)
class MachineFile:
    devices: list[DeviceEntry]
    links: list[Link]


def read_machine_file(path: Path) -> MachineFile:
    data = read_file(path, _MOST_BYTES)
    with _within(str(path)):
        try:
            top = _table(tomllib.loads(data.decode("utf-8-sig")))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
            hint = "TOML in UTF-8, where a value with a unit stands in quotes"
            raise InputError(f"this is no {hint}: {error}") from None
        if not (version := str(top.pop("format", FORMAT_VERSION))).isdecimal():
            raise InputError(f"format must be a whole number, not {version!r}")
        if version != str(FORMAT_VERSION):
            raise InputError(f"it has format {version}, and needs a newer tilestep")
        _refuse_unknown(top, [*settings.READERS, "memory", "name", "device", "link"])
        if not top:
            raise InputError("it describes nothing; `tilestep doctor --machine FILE` writes one")
        links = _tables(top.pop("link", []), "link")
        entries = _tables(top.pop("device", [{}]), "device")
        if not 1 <= len(entries) <= _MOST_DEVICES:
            raise InputError(f"it must have from 1 to {_MOST_DEVICES} devices")
        devices = [_device(entry, top, number) for number, entry in enumerate(entries, 1)]
        names = [device.name.lower() for device in devices]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"two devices have the name {twice!r}")
        return MachineFile(devices, [_link(each, names, i) for i, each in enumerate(links, 1)])


def machine_text(machine: Machine, title: str) -> str:
    lines = [f"# {' '.join(title.split())}", f"format = {FORMAT_VERSION}"]
    for name, value in asdict(machine).items():
        text = repr(settings.spelt(name, value)).replace("'", '"')
        if value:
            lines.append(f"{name} = {text}" + f"  # {_REMARKS.get(name)}" * (name in _REMARKS))
    return "\n".join([*lines, ""])


def _device(entry: dict[str, object], common: dict[str, object], number: int) -> DeviceEntry:
    """Settings at the top of the file hold for every CPU in it."""
    name = str(entry.get("name", common.get("name", f"device{number}"))).strip()
    with _within(f"the device {name!r}" if entry else ""):
        kind = str(entry.get("kind", "cpu")).strip().lower()
        is_cpu = parse_device(kind)[0] == "cpu"
        _refuse_unknown(
            entry, ["name", "kind", "memory", *(settings.READERS if is_cpu else ["target"])]
        )
        given = common | entry
        memory = settings.read_memory("memory", given["memory"]) if "memory" in given else inf
        own = {key: read(key, given[key]) for key, read in settings.READERS.items() if key in given}
        target = str(entry["target"]) if "target" in entry else None
        return DeviceEntry(name, kind, target, memory, own if is_cpu else {})


def _link(entry: dict[str, object], names: list[str], number: int) -> Link:
    with _within(f"link {number}"):
        _refuse_unknown(entry, needed := ["between", "bandwidth", "latency"])
        if missing := [key for key in needed if key not in entry]:
            raise InputError(f"it has no {missing[0]}")
        given = entry["between"] if isinstance(entry["between"], list) else []
        ends = [str(end).strip().lower() for end in given]
        if len(ends) != 2 or ends[0] == ends[1] or not {*ends} <= {*names}:
            raise InputError(
                f"between must list two of {', '.join(names)}, not {entry['between']!r}"
            )
        rate = 1e9 * settings.read_bandwidth("bandwidth", entry["bandwidth"])
        latency = settings.read_latency("latency", entry["latency"])
        return Link(names.index(ends[0]), names.index(ends[1]), rate, latency)


def _table(given: Mapping[str, object]) -> dict[str, object]:
    table = {key.strip().lower(): value for key, value in given.items()}
    if len(table) < len(given):
        raise InputError("a key stands twice, in different letter case")
    return table


def _tables(given: object, name: str) -> list[dict[str, object]]:
    if not (isinstance(given, list) and all(isinstance(each, dict) for each in given)):
        raise InputError(f"each {name} must be a table under [[{name}]]")
    return list(map(_table, given))


def _refuse_unknown(table: Mapping[str, object], known: Collection[str]) -> None:
    if unknown := [key for key in table if key not in known]:
        raise InputError(f"there is no key {unknown[0]!r}; choose from {', '.join(known)}")


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}" if place else str(error)) from None
