"""What a study finds, as plain data for a terminal, a page or JSON."""

from dataclasses import dataclass, field
from typing import Literal

Finding = str | float | None


@dataclass(frozen=True)
class FindingsTable:
    title: str
    headings: list[str]
    rows: list[list[Finding]]


@dataclass(frozen=True)
class Series:
    name: str
    x: list[float]
    y: list[float]
    # A confidence band.
    low: list[float] = field(default_factory=list)
    high: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    # "agreement" is points beside the diagonal, on logarithmic axes.
    kind: Literal["lines", "lines by doublings", "agreement"] = "lines"


@dataclass(frozen=True)
class Findings:
    title: str
    method: str
    tables: list[FindingsTable]
    charts: list[Chart] = field(default_factory=list)
