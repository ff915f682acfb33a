"""The default strategy: it runs the options of one decision, commits one, and rolls back the rest.

Which decision comes next, and whether a band or the whole op runs, goes by expected gain a second.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from math import exp

from tilestep.schedules.backend import RunsParts
from tilestep.schedules.guide import NextDecision
from tilestep.schedules.protocols import Candidate
from tilestep.schedules.space import firsts
from tilestep.schedules.transaction import Transaction
from tilestep.search.descent import follow, reopen
from tilestep.search.models.forecast import Forecaster, RunDepth
from tilestep.search.prices import Prices, prices, whole_price
from tilestep.search.prior.guesses import OPENING, hedges, opening
from tilestep.search.strategies.base import BudgetLeft, Context, StepStrategy
from tilestep.search.strategies.kernels import Kernels, kernel_of
from tilestep.search.strategies.neighbourhood import Pool, departure, neighbourhood
from tilestep.search.strategies.weighing import Run, Weigher
from tilestep.search.trial import History

_UNSEEN = 0.1  # the gain that is hoped of a trial, until the model has been asked
_HOPEFULS = 60
_BATCH = 24  # options at most
_PIECES_AHEAD = 8  # kernels, of the most promising, whose pieces are timed before one is chosen
# An option is left out of a batch if it trails by this much more than two deviations explain.
_HOPELESS = 0.03
# The whole runs that a task's budget must still afford, for every kernel to begin with bands.
_ROOM = 4
_SHORTEST_OP = 3e-5  # seconds, under which a band is mostly the cost of its calls
# If bands are typically this far from the whole runs of their schedules, no more of them run.
_MISLEADING = 0.12
_LONG_OPENING = 1.5  # seconds for a task, from which its first bands are sure to run
# If so many kernels' bands in a row are mostly so far behind, one is checked by a whole run.
_STREAK, _FAR_BEHIND, _FEW_WHOLE_RUNS = 6, 1.3, 5


class Stepwise(StepStrategy):
    def __init__(
        self, context: Context, *, runs_bands: bool = True, is_curious: bool = True
    ) -> None:
        """Without `is_curious`, it goes by its predictions as if they were sure."""
        super().__init__(context)
        self._backend, self._runs_bands, self._is_curious = context.backend, runs_bands, is_curious
        self._pieces = context.pieces if runs_bands else None
        self._kernels = Kernels(context.backend)
        self._model: tuple[int, Forecaster] | None = None
        self._gain = _UNSEEN
        # What the last batch committed, and the stage after the one that it decided.
        self._descent: tuple[Candidate, int] | None = None

    def decide(self, step: Transaction, allowance: BudgetLeft) -> None:
        history = self.history
        if history.best is None:
            first = self.first_open(self._openers) or self.any_open()
            self._build_opening(allowance)
        else:
            first = self._doubted()
        if first:
            follow(step, first)
            self.measure(step)
        if not (first or history.best is None or self._descend(step, allowance)):
            self._choose_anew(step, allowance)

    def _descend(self, step: Transaction, allowance: BudgetLeft) -> bool:
        """Decide the next stage that compiles nothing. False if none is left, or worth it."""
        descent, self._descent = self._descent, None
        if not descent or allowance.seconds < 2 * whole_price(self.history):
            return False
        candidate, first = descent
        weigher = self._weigher(self._forecaster(), allowance)
        for stage in range(first, len(self.space.stages)):
            if self.space.stages[stage].compiled and (
                batch := self._batch(self.space.finer(candidate, stage), stage, weigher)
            ):
                self._try_options(step, batch, candidate, stage)
                return True
        return False

    def _choose_anew(self, step: Transaction, allowance: BudgetLeft) -> None:
        """Among the decisions of all stages, of the fastest schedules so far."""
        history, kernels = self.history, self._kernels
        room = min(kernels.room(), allowance.trials - 2)
        weigher = self._weigher(self._forecaster(), allowance)
        pool, is_opening = self._pool(allowance)
        if not (runs := weigher.ranked(pool)):
            return
        if self._time_pieces(runs, allowance):
            weigher = self._weigher(self._forecaster(), allowance)
            runs = weigher.ranked(pool)
        self._gain = max(r.gain / r.price for r in runs) * whole_price(history)
        self._gain = max(self._gain, _UNSEEN / 2) if is_opening else self._gain
        run = runs[0]
        if not (is_opening or kernels.is_begun(run.candidate, run.depth)):
            run = self._refined(run, pool[run.candidate], weigher)
        self._build_ahead(run, runs, pool, allowance, int(room))
        if run.depth == "whole":
            kernels.use([run.candidate], "whole")
            follow(step, run.candidate)
            self.measure(step)
            return
        origin = pool.get(run.candidate, history.winner)
        like = history.winner if origin == run.candidate else origin
        stage = departure(run.candidate, like)
        kernels.use([run.candidate, history.winner], "band")
        others = [*self.space.alternatives(like, stage), *self.space.finer(run.candidate, stage)]
        others += [c for c in kernels.built.values() if departure(c, run.candidate) >= stage]
        batch = firsts([run, *self._batch(others, stage, weigher)], _option_at(stage))
        self._try_options(step, _affordable(batch, history, allowance), like, stage)

    def _time_pieces(self, runs: Sequence[Run], allowance: BudgetLeft) -> bool:
        """A register tile or a transform alone costs a part of its kernel, and only once."""
        if self._pieces is None or allowance.trials < _ROOM or allowance.seconds < 1:
            return False
        unseen = (r.candidate for r in runs if self._forecaster().is_unseen_kernel(r.candidate))
        hopefuls = firsts(unseen, lambda candidate: candidate.band_code)[:_PIECES_AHEAD]
        if has_run := self._pieces.time([self.history.winner, *hopefuls]):
            self._model = None
        return has_run

    def expected_gain(self) -> float:
        """The model's hope, which fades while the runs do not bear it out."""
        return self._gain / (1 + self.history.since_gain / 4)

    def _batch(self, options: Iterable[Candidate], stage: int, weigher: Weigher) -> list[Run]:
        """The bands that need no new kernel and may win, one for each option of the stage."""
        loaded = (c for c in options if self._kernels.is_at_hand(c, "band"))
        runs = weigher.ranked(filter(self.history.is_open, loaded))
        bands = (r for r in runs if r.depth == "band" and r.mean - 2 * r.deviation < _HOPELESS)
        return firsts(bands, _option_at(stage))[:_BATCH]

    def _try_options(
        self, step: Transaction, batch: Sequence[Run], like: Candidate, stage: int
    ) -> None:
        """Run them all, and commit the best of them and of the schedule that they vary."""
        history, rival, candidate = self.history, self.history.rival, batch[0].candidate
        self._kernels.use([history.winner, *(run.candidate for run in batch)], "band")
        here = reopen(step, candidate, stage)
        here.probe_each([r.candidate.schedule for r in batch], "band", rival)

        name, best = self.space.stages[stage].name, history.best_seconds
        options = {
            r.candidate: NextDecision(
                name, r.candidate.parts[stage], best * exp(r.mean), r.deviation
            )
            for r in batch
        }
        if like.parts[stage] not in (option.decisions for option in options.values()):
            options[like] = NextDecision(name, like.parts[stage])
        means = dict(zip(options, self._forecaster().predict(list(options)).mean, strict=True))
        ranked = sorted(options, key=means.__getitem__)
        here.settle([options[candidate] for candidate in ranked])
        # A new kernel gets its loops decided even if it trails, as it has only borrowed them.
        is_compiled = self.space.stages[stage].compiled is None
        self._descent = next(c for c in ranked if c != like or not is_compiled), stage + 1

    def _forecaster(self) -> Forecaster:
        if self._model is None or self._model[0] != len(self.history.trials):
            self._model = len(self.history.trials), Forecaster(self.history, self.prior)
        return self._model[1]

    def _weigher(self, model: Forecaster, allowance: BudgetLeft) -> Weigher:
        known = prices(self.history)
        has_bands = self._trusts_bands and allowance.seconds > known.whole
        depths: Sequence[RunDepth] = ("whole", "band") if has_bands else ("whole",)
        return Weigher(
            model, depths, partial(self._price, known, allowance), allowance.share, self._is_curious
        )

    def _price(
        self, known: Prices, allowance: BudgetLeft, candidate: Candidate, depth: RunDepth
    ) -> float | None:
        history, kernels = self.history, self._kernels
        price, best = kernels.price(known, candidate, depth), history.winner
        if depth == "whole":
            return None if self._awaits_band(candidate, allowance, known) else price
        # Only a whole run can win, so the last of a budget is kept for one.
        is_last = allowance.trials <= 1 and history.is_new(candidate.band_code)
        if is_last or history.has_run(candidate, depth):
            return None
        if best.band_code != candidate.band_code and not kernels.is_begun(best, depth):
            price += known.new_band
        if history.is_new(candidate.band_code):
            price += known.whole * (_room(allowance, known) < 2 * _ROOM)  # to bank its gain
        return price

    def _awaits_band(self, candidate: Candidate, allowance: BudgetLeft, known: Prices) -> bool:
        """A band comes first, while there is room for both and bands guide well."""
        has_room = _room(allowance, known) > _ROOM
        return has_room and self._trusts_bands and not self.history.has_run(candidate, "band")

    @property
    def _trusts_bands(self) -> bool:
        return self._has_bands and self._forecaster().distortions["band"] < _MISLEADING

    @cached_property
    def _has_bands(self) -> bool:
        backend, first = self._backend, self.guesses[0]
        return (
            self._runs_bands
            and first.estimate > _SHORTEST_OP
            and isinstance(backend, RunsParts)
            and backend.has_part(self.space.task, first.schedule, "band")
        )

    def _doubted(self) -> Candidate | None:
        """If the best's own band flatters it, all others look slow. Only a whole run can tell."""
        history = self.history
        if len(history.measured) > _FEW_WHOLE_RUNS or not history.trials[-1].depth:
            return None
        latest = [run for run in history.partial_runs[history.parts_before_whole :] if run.is_new]
        runs = sorted(latest[-_STREAK:], key=lambda run: run.ratio)
        is_suspect = len(runs) == _STREAK and runs[_STREAK // 2].ratio > _FAR_BEHIND
        return self.first_open(run.candidate for run in runs) if is_suspect else None

    @cached_property
    def _openers(self) -> list[Candidate]:
        return list(opening(self.space, self.guesses, self.prior))

    @cached_property
    def _hedges(self) -> list[Candidate]:
        return list(hedges(self.space, self.guesses, self.prior))

    def _pool(self, allowance: BudgetLeft) -> tuple[Pool, bool]:
        """The candidates to weigh, and whether this is still the opening."""
        history = self.history
        if history.count < OPENING:
            unseen = [c for c in self._openers if history.is_open(c)]
            unseen = [c for c in unseen if not history.has_run(c, "band")]
            # A short budget is better spent where the model sees a gain for each second.
            is_short = self._has_bands and _room(allowance, prices(history)) < 2 * OPENING
            if unseen := [c for c in unseen if c in self._hedges] or unseen * (not is_short):
                return {candidate: candidate for candidate in unseen}, True
        hopefuls = [*self.guesses[:_HOPEFULS], *self._kernels.built.values()]
        pool = neighbourhood(history, hopefuls, has_bands=self._has_bands)
        return pool or {drawn: drawn for drawn in filter(None, [self.any_open()])}, False

    def _refined(self, run: Run, origin: Candidate, weigher: Weigher) -> Run:
        """Before it is compiled, the model may improve the decisions after the one that is new."""
        for stage in range(departure(run.candidate, origin) + 1, len(self.space.stages)):
            rivals = filter(self.history.is_open, self.space.alternatives(run.candidate, stage))
            run = next(r for r in weigher.ranked([run.candidate, *rivals]) if r.depth == run.depth)
        return run

    def _build_opening(self, allowance: BudgetLeft) -> None:
        """The first run is the longest, as it also makes the buffers and the reference."""
        if allowance.own_seconds > _LONG_OPENING and allowance.trials > 2 * OPENING:
            depth: RunDepth = "band" if self._has_bands else "whole"
            for candidate in filter(self.history.is_open, self._openers[depth == "whole" :]):
                self._kernels.build_ahead(candidate, depth)

    def _build_ahead(
        self, run: Run, runs: Sequence[Run], pool: Pool, left: BudgetLeft, room: int
    ) -> None:
        """While the worker makes this run, idle cores compile the likeliest next kernels."""
        kernels, own = self._kernels, kernel_of(run.candidate, run.depth)
        best, pending = self.history.winner, [(run.candidate, run.depth)]
        if run.depth == "band" and best.band_code != own and not kernels.is_begun(best, "band"):
            kernels.build_ahead(best, "band")
            room -= 1

        def unbuilt(runs: Iterable[Run]) -> list[Run]:
            others = (r for r in runs if kernel_of(r.candidate, r.depth) != own)
            return [r for r in others if not kernels.is_begun(r.candidate, r.depth)]

        for _ in range(room):
            # The runs that are under way will change what is worth trying.
            weigher = self._weigher(Forecaster(self.history, self.prior, pending), left)
            for following in unbuilt(weigher.ranked(r.candidate for r in unbuilt(runs)))[:1]:
                refined = self._refined(following, pool[following.candidate], weigher)
                following = (unbuilt([refined]) or [following])[0]
                kernels.build_ahead(following.candidate, following.depth)
                pending.append((following.candidate, following.depth))


def _affordable(batch: Sequence[Run], history: History, allowance: BudgetLeft) -> list[Run]:
    """Each new kernel is a trial, and the last trial is kept for a whole run."""
    codes = dict.fromkeys(run.candidate.band_code for run in batch)
    beyond = list(filter(history.is_new, codes))[int(min(_BATCH, max(1, allowance.trials - 1))) :]
    return [run for run in batch if run.candidate.band_code not in beyond][:_BATCH]


def _option_at(stage: int) -> Callable[[Run], object]:
    return lambda run: run.candidate.parts[stage]


def _room(allowance: BudgetLeft, known: Prices) -> float:
    """The whole runs that the task can still expect."""
    return max(1, min(allowance.trials, allowance.own_seconds / known.whole))
