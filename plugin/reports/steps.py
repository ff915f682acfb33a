"""The report's tables of a search's runs at each depth, and of its commits and rollbacks."""

from dataclasses import dataclass

from tilestep.plugin.progress import duration
from tilestep.schedules.measurement import Timed
from tilestep.search.models.forecast import DEPTHS, Forecaster
from tilestep.search.prior.prior import Prior
from tilestep.search.trial import History, Trial

_MOST_STEPS = 100


@dataclass(frozen=True)
class DepthRow:
    depth: str
    runs: int
    seconds: float  # of the search
    distortion: float | None  # how far the model thinks such a run lies from a whole one


@dataclass(frozen=True)
class LogRow:
    number: str
    depth: str
    outcome: str
    schedule: str
    ending: str


def depth_rows(history: History, prior: Prior) -> list[DepthRow]:
    distortions = {str(d): size for d, size in Forecaster(history, prior).distortions.items()}
    runs = {depth: [t for t in history.trials if _depth_of(t) == depth] for depth in DEPTHS}
    return [
        DepthRow(depth, len(own), sum(trial.cost for trial in own), distortions.get(depth))
        for depth, own in runs.items()
        if own
    ]


def log_rows(history: History) -> list[LogRow]:
    """The latest runs in order, each with the transactions that ended in its step."""
    rows, number = [], 0
    for trial in history.trials:
        number += trial.kind != "race"
        outcome, label = trial.outcome, "" if trial.kind == "race" else str(number)
        result = duration(outcome.seconds) if isinstance(outcome, Timed) else outcome.kind
        rows.append(LogRow(label, _depth_of(trial), result, str(trial.schedule), _in_words(trial)))
    return rows[-_MOST_STEPS:]


def _depth_of(trial: Trial) -> str:
    """The probes of format 1 have no depth. They were all of a register tile."""
    return {"measure": "whole", "race": "race"}.get(trial.kind) or trial.depth or "tile"


def _in_words(trial: Trial) -> str:
    undone = [e.decisions for e in trial.endings if e.action == "rollback" and not e.option]
    words = [f"rolled back {' '.join(reversed(undone))}"] if undone else []
    is_kept = any((ending.action, ending.level) == ("commit", 1) for ending in trial.endings)
    return "; ".join(words + ["committed"] * is_kept)
