"""The report's path of a search: each decision that was put to the test, and what came of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilestep.plugin.progress import duration
from tilestep.schedules.guide import Ending
from tilestep.schedules.measurement import Timed
from tilestep.schedules.schedule import Schedule
from tilestep.search.trial import History, Trial

_MOST_TURNS = 40


@dataclass(frozen=True)
class OptionRow:
    decisions: str
    predicted: str
    measured: str


@dataclass(frozen=True)
class Turn:
    """A batch of one stage's options, or a whole run."""

    number: int  # of its first run
    stage: str
    chosen: OptionRow
    outcome: str
    rolled_back: Sequence[OptionRow] = ()


@dataclass(frozen=True)
class SearchPath:
    turns: list[Turn]
    left_out: int


def path_of(history: History) -> SearchPath:
    """Of a long search it shows first the whole runs that won, and then the other changes."""
    turns = list(_turns(history))
    committed = [turn for turn in turns if turn.outcome == "committed"]
    committed.sort(key=lambda turn: turn.stage != "whole")
    shown = [*committed, *(turn for turn in turns if turn.outcome != "committed")][:_MOST_TURNS]
    return SearchPath(sorted(shown, key=lambda turn: turn.number), len(turns) - len(shown))


def _turns(history: History) -> Iterator[Turn]:
    batch: list[Trial] = []
    runs = (trial for trial in history.trials if trial.kind != "race")
    for number, trial in enumerate(runs, 1):
        batch.append(trial)
        if trial.kind == "measure":
            is_kept = any((end.action, end.level) == ("commit", 1) for end in trial.endings)
            row = OptionRow(str(trial.schedule), "", _measured(trial))
            yield Turn(number, "whole", row, "committed" if is_kept else "rolled back")
        elif endings := [ending for ending in trial.endings if ending.option]:
            *others, chosen = (_row(history, ending, batch) for ending in endings)
            stage, first = endings[0].option and endings[0].option.stage, number + 1 - len(batch)
            outcome = "committed" if chosen.measured else "kept"
            yield Turn(first, stage or "", chosen, outcome, others[::-1])
        if trial.endings or trial.kind == "measure":
            batch = []


def _row(history: History, ending: Ending, batch: Sequence[Trial]) -> OptionRow:
    """The option that a decision had before its batch has no run in it, and no prediction."""
    option = ending.option
    assert option is not None
    text = ending.decisions or f"no {option.stage}"
    if option.seconds is None:
        return OptionRow(text, "", "")
    stages = [stage for stage in history.space.stages if stage.name == option.stage]
    own = (
        t for t in batch for s in stages if str(Schedule(s.part_of(t.schedule))) == ending.decisions
    )
    predicted = f"{duration(option.seconds)} ± {option.uncertainty or 0:.0%}"
    return OptionRow(text, predicted, next(map(_measured, own), ""))


def _measured(trial: Trial) -> str:
    outcome = trial.outcome
    return duration(outcome.seconds) if isinstance(outcome, Timed) else outcome.kind
