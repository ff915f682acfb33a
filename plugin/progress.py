"""The live display on standard error, and the table at the end."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count

from tilestep.search.budget import Observer
from tilestep.search.network.journal import Entry, MoveRecord
from tilestep.search.tuner import Tuner

_LINE_SECONDS = 15  # between the lines that stand in for a bar
_started: ContextVar[float | None] = ContextVar("started", default=None)


@contextmanager
def showing_stages() -> Iterator[None]:
    """For a command. The API says nothing."""
    token = _started.set(time.monotonic())
    try:
        yield
    finally:
        _started.reset(token)


def announce(stage: str) -> None:
    if (started := _started.get()) is not None:
        print(f"[{time.monotonic() - started:4.0f} s] {stage}", file=sys.stderr, flush=True)


@contextmanager
def showing_progress() -> Iterator[Observer]:
    trials: dict[Tuner, int] = {}
    with _bar() as show:

        def observe(tuner: Tuner, spent: float) -> None:
            trials[tuner], problem, speed = tuner.history.count, tuner.task.problem, "no kernel yet"
            if best := tuner.history.best:
                speed = f"{problem.flops / best[1].seconds / 1e9:.0f} GFLOP/s"
            show(spent, f"{sum(trials.values())} trials | {problem}: {speed}")

        yield observe


@contextmanager
def showing_moves() -> Iterator[Callable[[Entry, float], None]]:
    moves: list[MoveRecord] = []
    with _bar() as show:

        def observe(entry: Entry, spent: float) -> None:
            moves.extend(entry.moves)
            show(spent, f"{tally(moves)} | {entry.name}: {duration(entry.seconds)}")

        yield observe


def tally(moves: Sequence[MoveRecord]) -> str:
    commits = sum(move.ending == "commit" for move in moves)
    return f"{commits} of {len(moves)} moves committed"


@contextmanager
def counting(subject: str, total: int) -> Iterator[Callable[[], None]]:
    done = count(1)
    with _bar() as show:
        yield lambda: show(next(done) / total, subject)


@contextmanager
def _bar() -> Iterator[Callable[[float, str], None]]:
    if not sys.stderr.isatty():
        said = time.monotonic()

        def say(share: float, text: str) -> None:
            nonlocal said
            if time.monotonic() > said + _LINE_SECONDS:
                said = time.monotonic()
                announce(f"{share:.0%}: {text}")

        yield say
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # It redraws between trials only: a thread that did so would disturb the timings.
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
    with bar:
        task = bar.add_task("starting", total=1)
        bar.refresh()
        yield lambda share, text: bar.update(task, completed=share, description=text, refresh=True)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def cell_text(value: str | float | None) -> str:
    return "-" if value is None else value if isinstance(value, str) else f"{value:.3f}"


def print_table(headings: list[str], rows: list[list[str]], left: tuple[str, ...]) -> None:
    """Columns in `left` are text; the others are numbers. Piped output is never wrapped."""
    from rich.console import Console, JustifyMethod
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for title in headings:
        side: JustifyMethod = "left" if title in left else "right"
        table.add_column(title, justify=side, no_wrap=title not in left, overflow="fold")
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else 1000
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
