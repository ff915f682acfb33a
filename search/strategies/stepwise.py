"""The default strategy: it runs the options of one decision, commits one, and rolls back the rest.

Which decision comes next, and whether a band or the whole op runs, goes by expected gain a second.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from math import exp

from tilestep.schedules.backend import RunsParts
from tilestep.schedules.guide import NextDecision
from tilestep.schedules.protocols import Candidate
from tilestep.schedules.transaction import Transaction
from tilestep.search.descent import follow, reopen
from tilestep.search.models.forecast import Forecaster, RunDepth
from tilestep.search.prices import Prices, prices, whole_price
from tilestep.search.prior.guesses import OPENING, hedges, opening
from tilestep.search.strategies.base import BudgetLeft, Context, StepStrategy
from tilestep.search.strategies.kernels import Kernels, kernel_of
from tilestep.search.strategies.neighbourhood import Pool, departure, firsts, neighbourhood
from tilestep.search.strategies.weighing import Run, Weigher

_UNSEEN = 0.1  # the gain that is hoped of a trial, until the model has been asked
_HOPEFULS = 60
_BATCH = 16  # options at most
# The whole runs that a task's budget must still afford, for every kernel to begin with bands.
_ROOM = 4
_SHORTEST_OP = 3e-5  # seconds, under which a band is mostly the cost of its calls
# If bands are typically this far from the whole runs of their schedules, they lose their place.
_MISLEADING = 0.08
# Seconds. On shorter ops, a search that may also run new kernels whole was measured to end better.
_DEAR_OP = 2.5e-3
# If so many kernels' bands in a row are mostly so far behind, one is checked by a whole run.
_STREAK, _FAR_BEHIND, _FEW_WHOLE_RUNS = 6, 1.3, 5


class Stepwise(StepStrategy):
    def __init__(self, context: Context, *, runs_bands: bool = True) -> None:
        super().__init__(context)
        self._backend, self._runs_bands = context.backend, runs_bands
        self._kernels = Kernels(context.backend)
        self._model: tuple[int, Forecaster] | None = None
        self._gain = _UNSEEN

    def decide(self, step: Transaction, allowance: BudgetLeft) -> None:
        history = self.history
        if history.best is None:
            first = self.first_open(self._openers) or self.any_open()
        else:
            first = self._doubted()
        if first:
            follow(step, first)
            self.measure(step)
        if first or history.best is None:
            return
        may_build = self._kernels.has_idle_builder() and allowance.trials > 2
        weigher = self._weigher(self._forecaster(), allowance)
        pool, is_opening = self._pool(allowance)
        if not (runs := weigher.ranked(pool)):
            return
        self._gain = max(r.gain / r.price for r in runs) * whole_price(history)
        self._gain = max(self._gain, _UNSEEN / 2) if is_opening else self._gain
        run = runs[0]
        if not (is_opening or self._kernels.is_begun(run.candidate, run.depth)):
            run = self._refined(run, pool[run.candidate], weigher)
        if may_build:
            self._build_ahead(run, runs, pool, allowance)
        if run.depth == "whole":
            self._kernels.use([run.candidate], "whole")
            follow(step, run.candidate)
            self.measure(step)
        else:
            dear = (r for r in runs[1:] if not self._kernels.is_loaded(r.candidate, r.depth))
            bar = next((r.rate for r in dear), 0)
            self._try_options(step, run, pool.get(run.candidate, history.best[0]), weigher, bar)

    def expected_gain(self) -> float:
        """The model's hope, which fades while the runs do not bear it out."""
        return self._gain / (1 + self.history.since_gain / 4)

    def _try_options(
        self, step: Transaction, run: Run, origin: Candidate, weigher: Weigher, bar: float
    ) -> None:
        """Of the stage at which the run departs from the schedule that it varies.

        Beside the run, each must gain at least `bar` for each second, as a new kernel would.
        """
        history, rival, candidate = self.history, self.history.rival, run.candidate
        assert history.best is not None
        like = history.best[0] if origin == candidate else origin
        stage = departure(candidate, like)
        self._kernels.use([candidate, history.best[0]], "band")
        siblings = [c for c in self.space.alternatives(like, stage) if history.is_open(c)]
        others = (
            r
            for r in weigher.ranked(c for c in siblings if self._kernels.is_loaded(c, "band"))
            if r.depth == "band" and r.rate > bar
        )
        batch = firsts([run, *others], lambda r: r.candidate.parts[stage])[:_BATCH]
        here = reopen(step, candidate, stage)
        here.probe_each([r.candidate.schedule for r in batch], "band", rival)

        name, best = self.space.stages[stage].name, history.best[1].seconds
        options = {
            r.candidate: NextDecision(
                name, r.candidate.parts[stage], best * exp(r.mean), r.deviation
            )
            for r in batch
        }
        if like.parts[stage] not in (option.decisions for option in options.values()):
            options[like] = NextDecision(name, like.parts[stage])
        means = dict(zip(options, self._forecaster().predict(list(options)).mean, strict=True))
        here.settle([options[candidate] for candidate in sorted(options, key=means.__getitem__)])

    def _forecaster(self) -> Forecaster:
        if self._model is None or self._model[0] != len(self.history.trials):
            self._model = len(self.history.trials), Forecaster(self.history, self.prior)
        return self._model[1]

    def _weigher(self, model: Forecaster, allowance: BudgetLeft) -> Weigher:
        known = prices(self.history)
        has_bands = self._has_bands and allowance.seconds > known.whole
        depths: Sequence[RunDepth] = ("whole", "band") if has_bands else ("whole",)
        return Weigher(model, depths, partial(self._price, known, allowance), allowance.share)

    def _price(
        self, known: Prices, allowance: BudgetLeft, candidate: Candidate, depth: RunDepth
    ) -> float | None:
        history, kernels = self.history, self._kernels
        assert history.best is not None
        price, best = kernels.price(known, candidate, depth), history.best[0]
        if depth == "whole":
            return None if self._awaits_band(candidate, allowance, known) else price
        # Only a whole run can win, so the last of a budget is kept for one.
        is_last = allowance.trials <= 1 and history.is_new(candidate.band_code)
        if is_last or history.has_run(candidate, depth):
            return None
        if best.band_code != candidate.band_code and not kernels.is_loaded(best, depth):
            price += known.new_band
        if not kernels.is_loaded(candidate, depth):
            price += known.whole * (_room(allowance, known) < 2 * _ROOM)  # to bank its gain
        return price

    def _awaits_band(self, candidate: Candidate, allowance: BudgetLeft, known: Prices) -> bool:
        """On a long op a band comes first, while there is room for both and bands guide well."""
        assert self.history.best is not None
        return (
            self.history.best[1].seconds > _DEAR_OP
            and _room(allowance, known) > _ROOM
            and self._has_bands
            and not self.history.has_run(candidate, "band")
            and self._forecaster().distortions["band"] < _MISLEADING
        )

    @cached_property
    def _has_bands(self) -> bool:
        backend, best = self._backend, self.history.best
        assert best is not None
        is_wanted = self._runs_bands and best[1].seconds > _SHORTEST_OP
        return (
            is_wanted
            and isinstance(backend, RunsParts)
            and backend.has_part(self.space.task, best[0].schedule, "band")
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

    def _build_ahead(self, run: Run, runs: Sequence[Run], pool: Pool, left: BudgetLeft) -> None:
        """While the worker makes this run, an idle core compiles the likeliest next kernel."""
        kernels, own = self._kernels, kernel_of(run.candidate, run.depth)
        assert self.history.best is not None
        best = self.history.best[0]
        if run.depth == "band" and best.band_code != own and not kernels.is_begun(best, "band"):
            return kernels.build_ahead(best, "band")

        def unbuilt(runs: Iterable[Run]) -> list[Run]:
            others = (r for r in runs if kernel_of(r.candidate, r.depth) != own)
            return [r for r in others if not kernels.is_begun(r.candidate, r.depth)]

        # This run will change what is worth trying.
        model = Forecaster(self.history, self.prior, [(run.candidate, run.depth)])
        weigher = self._weigher(model, left)
        for following in unbuilt(weigher.ranked(r.candidate for r in unbuilt(runs)))[:1]:
            refined = self._refined(following, pool[following.candidate], weigher)
            following = (unbuilt([refined]) or [following])[0]
            kernels.build_ahead(following.candidate, following.depth)


def _room(allowance: BudgetLeft, known: Prices) -> float:
    """The whole runs that the task can still expect."""
    return max(1, min(allowance.trials, allowance.own_seconds / known.whole))
