"""The one rule that decides whether an output is right.

An output is right if it is close to the peer's. If it is not, either may be the one that rounds,
so the model is run in f64, and then with its values shaken in their last bits. Ours is right if
it is not much further from the first run than the others are.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import hypot, inf, sqrt
from typing import NamedTuple

import numpy as np

from tilestep.schedules.elements import Array

# As shares of an output's largest value. Errors add up from layer to layer, so f32 gets ten times
# a kernel's bound. An f64 output may have been computed in f32. Integers have none.
BOUNDS = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-3, "float64": 1e-3}
SHAKES = 16
SHORT_BITS = 1  # that a shaken value of a 16-bit type loses
_MARGIN = 2
_UNDERFLOW = {"float16": 2.0**-24, "bfloat16": 2.0**-120, "float32": 2.0**-120}

Runs = Iterator[Sequence[Array]]  # the outputs of the run in f64, and then of the rounded ones


class Bits(NamedTuple):
    """How many a shaken value loses."""

    result: int = 3
    factor: int = 8  # of a sum of products, which Winograd rounds about that much


# A block's scale follows its largest value, so most of its values keep fewer bits than the type.
_IN_16_BITS, _IN_8_BITS = Bits(factor=13), Bits(factor=19)
BITS_IN = {"f32": Bits(), "bf16": Bits(16, 16), "int16": _IN_16_BITS, "int8": _IN_8_BITS}
BITS_IN |= {"int16-weights": _IN_16_BITS, "int8-weights": _IN_8_BITS}
BITS_IN |= {"int16-paired": Bits(factor=14), "int16-winograd": Bits(factor=18)}


class _Distance(NamedTuple):
    other_shape: float = 0
    other_specials: float = 0  # the places where only one has a NaN or an infinity
    worst: float = 0
    typical: float = 0  # the root mean square
    drift: float = 0  # the part of that which one gain and one offset account for


@dataclass(frozen=True)
class Verdict:
    error: float  # as a share of the output's largest value
    fault: str | None = None
    is_refereed: bool = False
    loss: float = 0  # as the error, but of root mean squares, so that a rare flip counts for little


def judge(
    ours: Sequence[Array],
    peer: Sequence[Array] | None,
    runs: Runs,
    bounds: Mapping[str, float] = BOUNDS,
) -> list[Verdict]:
    """For each output. It takes no more of the runs than it needs."""
    verdicts = [Verdict(inf, "it has no peer")] * len(ours)
    if peer is not None:
        verdicts = [_verdict(*pair, bounds) for pair in zip(ours, peer, strict=True)]
    if not (disputed := [i for i, each in enumerate(verdicts) if each.fault]):
        return verdicts
    exact, spreads = next(runs), [_Distance()] * len(ours)
    run: Sequence[Array] | None = exact
    while disputed and run is not None:
        for i in disputed:
            spreads[i] = _Distance(*map(max, spreads[i], _distance(run[i], exact[i])))
            verdicts[i] = _verdict(ours[i], exact[i], bounds, spreads[i])
        disputed = [i for i in disputed if verdicts[i].fault]
        run = next(runs, None) if disputed else None
    return verdicts


def within(ours: Sequence[Array], peer: Sequence[Array], tolerance: float) -> list[Verdict] | None:
    """If every output is as near to the peer's as the user asked. That needs no referee."""
    bounds = dict.fromkeys(BOUNDS, tolerance)
    verdicts = [_verdict(*pair, bounds) for pair in zip(ours, peer, strict=True)]
    return None if any(each.fault for each in verdicts) else verdicts


def _verdict(
    ours: Array, right: Array, bounds: Mapping[str, float], spread: _Distance | None = None
) -> Verdict:
    found, allowed = _distance(ours, right), _Distance(*(_MARGIN * x for x in spread or ()))
    size, fault = _distance(np.zeros_like(right), right), None
    bound, scale = bounds.get(ours.dtype.name, 0), size.worst or 1
    least = _UNDERFLOW.get(ours.dtype.name, 0)
    floor, by_chance = least + bound * size.worst, _MARGIN * allowed.typical / sqrt(ours.size or 1)
    if found.other_shape > allowed.other_shape:
        fault = f"is {ours.dtype}{list(ours.shape)}, and not {right.dtype}{list(right.shape)}"
    elif found.other_specials > allowed.other_specials:
        fault = f"differs in {found.other_specials:.0f} NaNs or infinities"
    most_drift = least + bound * size.typical + allowed.drift + by_chance
    for how, own, most in (
        ("", found.worst, floor + allowed.worst),
        (" on average", found.typical, floor + allowed.typical),
        (" in gain or offset", found.drift, most_drift),
    ):
        if own > most and not fault:
            fault = f"is off by {own / scale:.2g} of its largest value{how}"
            fault += f", where rounding explains {most / scale:.2g}"
    error = found.other_shape or found.worst / scale
    loss = min(error, found.typical / (size.typical or 1))
    return Verdict(error, fault, spread is not None, loss)


def _distance(ours: Array, right: Array) -> _Distance:
    """A float may be compared with a wider one."""
    is_float = ours.dtype.name in BOUNDS and right.dtype.name in BOUNDS
    if ours.shape != right.shape or not (is_float or ours.dtype == right.dtype):
        return _Distance(other_shape=1)
    with np.errstate(all="ignore"):
        a, b = ours.astype(np.float64).ravel(), right.astype(np.float64).ravel()
        differs = (ours != right.astype(ours.dtype)).ravel() & ~(np.isnan(a) & np.isnan(b))
        is_finite = np.isfinite(gaps := a - b)
        specials, gaps = int((differs & ~is_finite).sum()), (gaps * differs)[is_finite]
        # An f64 cannot tell all integers apart.
        worst = float(max(np.abs(gaps).max(initial=0), not is_float and differs.any()))
        if not worst:
            return _Distance(0, specials)
        gaps, b = gaps / worst, b[is_finite] - b[is_finite].mean()
        gain = np.nan_to_num(np.mean(gaps * b) / b.std())
    typical, drift = sqrt(np.mean(gaps**2)), hypot(gaps.mean(), gain)
    return _Distance(0, specials, worst, worst * typical, worst * drift)


def key_of(shake: int) -> int:
    """Shakes come in pairs that round opposite ways, so one of them crosses any near threshold."""
    return int(np.random.default_rng(shake // 2).integers(1 << 62)) << 1 | shake % 2


def shaken(values: Array, bits: int, key: int) -> Array:
    """Rounded up or down by a hash of each, so that short values stay and equal ones stay equal."""
    if values.dtype.name not in BOUNDS:
        return values
    bits, width = bits if values.itemsize > 2 else SHORT_BITS, 8 * values.itemsize
    words, low = values.reshape(-1).view(f"u{values.itemsize}"), (1 << bits) - 1
    is_up = ((words >> bits) * (key >> 64 - width | 1) >> width - 1) ^ (key & 1)
    moved = ((words + is_up * low) >> bits << bits).view(values.dtype).reshape(values.shape)
    return np.where(np.isfinite(moved), moved, values)
