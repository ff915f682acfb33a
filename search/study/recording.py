"""A large sample of one task's space, measured once. As gzipped JSON, a recorded space."""

import gzip
import zlib
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from tilestep.schedules.backend import InnerLoop
from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.errors import InputError
from tilestep.schedules.measurement import Misses
from tilestep.search.formats import decode_stored

FORMAT_VERSION = 2  # which adds bands, pieces and the costs of kernels
SUFFIX = ".space.gz"
_MOST_BYTES = 256 << 20
_DAMAGE = OSError, EOFError, zlib.error, msgspec.DecodeError, UnicodeError, RecursionError
_Positive = Annotated[float, msgspec.Meta(gt=0)]

# Drawn as pure random draws, met by a search, other loops around the kernel of such a one, or
# drawn from outside the expert constraints.
Provenance = Literal["uniform", "searched", "varied", "unconstrained"]


class RecordedSchedule(msgspec.Struct, frozen=True, array_like=True):
    schedule: str
    origin: Provenance
    timings: Annotated[list[_Positive], msgspec.Meta(min_length=1)]  # each as a trial would see it
    seconds: _Positive  # the best estimate: for the fastest, from a long race
    cost: float  # wall seconds of the trial, once its kernel has run under other loops
    misses: Misses
    loop: int  # among the recording's
    bands: list[_Positive] = []  # what each of a few batches made of its whole time
    band_cost: float = 0.0
    # What the first whole run and the first band of its kernel cost beyond that.
    first_costs: tuple[float, float] = 0.0, 0.0


class Recording(msgspec.Struct, frozen=True):
    format: int
    name: str
    problem: Problem
    cpu: str
    threads: Annotated[int, msgspec.Meta(ge=1)]
    cold: bool
    families: list[str]
    peak: _Positive
    bandwidths: tuple[_Positive, _Positive, _Positive]
    entries: Annotated[list[RecordedSchedule], msgspec.Meta(min_length=2)]
    probes: dict[str, tuple[_Positive, float]]  # by prefix: the scaled seconds, and the cost
    loops: list[InnerLoop]
    pieces: dict[str, tuple[_Positive, float]] = {}  # by name: the seconds, and the cost

    @property
    def task(self) -> Task:
        target = Target.from_key(self.cpu)
        assert target is not None
        return Task(self.problem, target, self.threads, self.cold)

    def encode(self) -> bytes:
        return gzip.compress(msgspec.json.encode(self), mtime=0)


def read_recording(path: Path) -> Recording:
    try:
        with gzip.open(path) as file:
            data = file.read(_MOST_BYTES)
        recording = decode_stored(data, Recording, FORMAT_VERSION, f"{path}: it")
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except _DAMAGE as error:
        raise InputError(f"{path}: this is no recorded space, or a damaged one ({error})") from None
    is_whole = all(0 <= entry.loop < len(recording.loops) for entry in recording.entries)
    if recording.problem.fault or not (is_whole and Target.from_key(recording.cpu)):
        raise InputError(f"{path}: this recorded space is damaged")
    return recording


def shipped_recordings() -> list[Path]:
    return sorted(Path(str(files(__package__) / "spaces")).glob(f"*{SUFFIX}"))
