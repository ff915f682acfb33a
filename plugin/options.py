"""The options that the command line, the Python API and the passes share."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from tilestep.passes.loader.signature import MOST_THREADS
from tilestep.passes.measure.cores import usable_count
from tilestep.schedules.errors import InputError
from tilestep.schedules.gpu.apis import parse_device
from tilestep.schedules.installed import all_families, default_families
from tilestep.schedules.precisions import STEPPED_PRECISIONS

if TYPE_CHECKING:
    from tilestep.plugin.sample_files import Sample

PRECISIONS = "f32", "bf16", *STEPPED_PRECISIONS
_LONGEST_DURATION = 100  # characters
_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_DURATION_PART = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)(ms|sec|s|min|m|h|$)")


class ApplyKeywords(TypedDict, total=False):
    """The options as the Python API takes them. `Options` holds their defaults."""

    threads: int | str
    algorithms: str | Sequence[str] | None
    backend: str
    db: str | os.PathLike[str] | None
    shapes: Any
    layout: str
    weights: str
    prior: str | os.PathLike[str] | None
    target: str | Sequence[str] | None
    precision: str
    tolerance: float | str | None
    device: str
    inputs: Any


class TuneKeywords(ApplyKeywords, total=False):
    time: float | str | None
    trials: int | None
    strategy: str | None
    seed: int
    cluster: str | None


@dataclass(frozen=True)
class Options:
    time: float | None = None
    trials: int | None = None
    threads: int = 1
    algorithms: tuple[str, ...] = field(default_factory=default_families)
    strategy: str = "stepwise"
    backend: str = "mlir"
    db: Path | None = None
    seed: int = 0
    shapes: tuple[str, ...] = ()
    layout: str = "nhwc"
    weights: str = "constant"
    target: str | None = None
    other_targets: tuple[str, ...] = ()  # that the same library is to hold code for
    prior: str | None = None
    cluster: str | None = None
    # Those on the command line, where a default that is written out is still a choice.
    typed: frozenset[str] = field(default=frozenset(), compare=False)
    precision: str = "f32"
    tolerance: float | None = None
    device: str = "cpu"
    inputs: tuple["Sample", ...] = ()

    @staticmethod
    def of(**given: Any) -> "Options":
        """From values or their text. None stands for the default."""
        if unknown := [name for name in given if name not in _READERS]:
            raise InputError(f"there is no option {unknown[0]!r}; use {', '.join(_READERS)}")
        read = {name: _READERS[name](value) for name, value in given.items() if value is not None}
        target, *others = read.pop("target", None) or [None]
        options = Options(**read, target=target, other_targets=tuple(others))
        if options.tolerance and options.precision != "f32":
            raise InputError("--tolerance chooses each layer's precision, so leave --precision out")
        if options.api:
            _refuse_on_a_gpu(options)
        return options

    @staticmethod
    def of_flags(**given: Any) -> "Options":
        typed = frozenset(name for name, value in given.items() if value not in (None, ()))
        return replace(Options.of(**given), typed=typed)

    @property
    def api(self) -> str | None:
        """Of the GPU that it names."""
        return None if self.device == "cpu" else parse_device(self.device)[0]

    @property
    def store_path(self) -> Path:
        from platformdirs import user_cache_path

        default = os.environ.get("TILESTEP_DB") or user_cache_path("tilestep") / "records.db"
        return Path(self.db or default).expanduser()

    @property
    def trained_prior_path(self) -> Path:
        """What `tilestep train` learns from a store lies beside it."""
        return self.store_path.with_name(f"{self.store_path.name}.prior.json")

    @property
    def files(self) -> list[Path]:
        """Those that a run with these options reads, and that its output must thus not replace."""
        journal = Path(f"{os.path.realpath(self.store_path)}-journal")
        samples = [Path(sample.name) for sample in self.inputs]
        return [self.store_path, journal, Path(self.prior or self.trained_prior_path), *samples]


def _refuse_on_a_gpu(options: Options) -> None:
    for is_given, subject in (
        (options.precision != "f32", f"--precision {options.precision}"),
        (options.backend != "mlir", f"--backend {options.backend}"),
        (options.tolerance, "--tolerance"),
        (options.cluster, "--cluster"),
        (options.other_targets, "more than one --target"),
    ):
        if is_given:
            raise InputError(
                f"{subject} is for a CPU, and cannot go with --device {options.device}"
            )


def parse_duration(value: str | float) -> float:
    """Seconds, from a number or from text such as `90`, `90s`, `2m` or `1m30s`."""
    seconds = value if isinstance(value, int | float) else math.nan
    if isinstance(value, str) and len(value) < _LONGEST_DURATION:
        text = re.sub(r"(?<=[a-z]) +| +(?=[a-z])", "", value.strip().lower())
        parts = _DURATION_PART.findall(text)
        if "".join(number + unit for number, unit in parts) == text:
            seconds = sum(float(number) * _UNITS.get(unit, 1) for number, unit in parts)
    if not 0 < seconds < math.inf:
        raise InputError(f"time must be a positive duration such as 90, 90s or 2m, not {value!r}")
    return seconds


def whole_number(name: str, value: object, least: int, most: int = 1 << 62) -> int:
    text = str(value).strip()
    if not re.fullmatch("[0-9]{1,19}", text) or not least <= int(text) <= most:
        limit = f"from {least} to {most}" if most < 1 << 62 else f"of at least {least}"
        raise InputError(f"{name} must be a whole number {limit}, not {value!r}")
    return int(text)


def _tolerance(value: object) -> float:
    with suppress(ValueError):
        if 0 < (share := float(str(value))) < 1:
            return share
    raise InputError(f"tolerance must be a number between 0 and 1, such as 1e-2, not {value!r}")


def _threads(value: object) -> int:
    if str(value).lower() == "all":
        return usable_count()
    return whole_number("threads, unless 'all',", value, 1, MOST_THREADS)


def _one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return word


def _algorithms(value: str | Sequence[str]) -> tuple[str, ...]:
    words = value.split(",") if isinstance(value, str) else list(value) or [""]
    chosen = {_one_of("each algorithm", word, (*all_families(), "all")) for word in words}
    return tuple(name for name in all_families() if chosen & {name, "all"})


def _shapes(value: Any) -> tuple[str, ...]:
    """Each entry is text, a sequence of sizes, or a mapping from input names to sizes."""

    def text(entry: Any) -> str:
        if isinstance(entry, dict):
            return ",".join(f"{name}={text(sizes)}" for name, sizes in entry.items())
        return entry if isinstance(entry, str) else "x".join(map(str, entry))

    is_single = isinstance(value, str | dict) or any(isinstance(entry, int) for entry in value)
    return tuple(map(text, [value] if is_single else value))


def _targets(value: Any) -> list[str]:
    """Each entry is one name, or several with commas between them."""
    entries = value if isinstance(value, list | tuple) else [value]
    return [name.strip() for entry in entries for name in str(entry).split(",")]


def _samples(value: Any) -> tuple["Sample", ...]:
    if isinstance(value, tuple) and not value:
        return ()  # before NumPy is imported, which a command's help and errors can do without
    from tilestep.plugin.sample_files import read_samples

    return read_samples(value)


_READERS: dict[str, Any] = {
    "time": parse_duration,
    "trials": lambda value: whole_number("trials", value, 1),
    "threads": _threads,
    "algorithms": _algorithms,
    "strategy": lambda value: str(value).strip().lower(),
    "backend": lambda value: _one_of("backend", value, ("mlir", "tvm")),
    "precision": lambda value: _one_of("precision", value, PRECISIONS),
    "tolerance": _tolerance,
    "device": lambda value: ":".join(str(x) for x in parse_device(value) if x is not None),
    "db": Path,
    "target": _targets,
    "prior": os.fspath,
    "cluster": lambda value: str(value).strip(),
    "seed": lambda value: whole_number("seed", value, 0),
    "shapes": _shapes,
    "inputs": _samples,
    "layout": lambda value: _one_of("layout", value, ("nhwc", "nchw")),
    "weights": lambda value: _one_of("weights", value, ("constant", "argument", "external")),
}
