"""The search space: the whole schedules that the families offer for one task."""

from collections.abc import Callable, Iterable, Sequence
from random import Random
from typing import TypeVar

from tilestep.schedules.backend import Rules
from tilestep.schedules.conv.decisions import Algorithm
from tilestep.schedules.conv.problem import AnyTask
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.families import families_for
from tilestep.schedules.installed import default_families
from tilestep.schedules.protocols import Candidate, FamilyPlan, Option
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule

# Candidates that a cache may hold before it is emptied: a long search must not grow.
MOST_REMEMBERED = 4000
_Item = TypeVar("_Item")


class Space:
    def __init__(
        self, task: AnyTask, families: Sequence[str] | None = None, rules: Rules = resolve
    ) -> None:
        """Raises IllegalDecision if the rules leave no algorithm for the task."""
        self.task = task
        self.families, self.rules = default_families() if families is None else families, rules
        self._candidates: dict[Schedule, Candidate] = {}
        self._alternatives: dict[tuple[Candidate, int], list[Candidate]] = {}
        self._substitutes: dict[tuple[Candidate, int, Option], Candidate | None] = {}
        self._next: dict[tuple[Schedule, frozenset[str]], tuple[int, list[Option]]] = {}
        self.algorithms = self._expressible(_algorithms(task, self.families))
        first = rules(task, Schedule((self.algorithms[0],))).family
        self.stages, self.register_stage = first.stages, first.register_stage

    def complete(self, schedule: Schedule) -> Candidate:
        """Finish a prefix by the default rules. Raises IllegalDecision."""
        if schedule not in self._candidates:
            plan = self.rules(self.task, schedule)
            family = plan.family
            whole = family.spell_out(plan)
            if whole not in self._candidates:
                parts = tuple(stage.part_of(whole) for stage in family.stages)
                cost = family.estimate(plan)
                self._candidates[whole] = Candidate(str(whole), whole, plan, parts, cost)
            self._candidates[schedule] = self._candidates[whole]
        return self._candidates[schedule]

    def allows(self, schedule: Schedule) -> bool:
        return schedule.family in {algorithm.family for algorithm in self.algorithms}

    def options(self, plan: FamilyPlan, stage: int) -> list[Option]:
        """What is worth trying at a stage, after the plan's earlier decisions."""
        if stage == 0:
            return [(algorithm,) for algorithm in self.algorithms]
        return list(plan.family.stages[stage].options(plan))

    def next_options(self, schedule: Schedule, passed: frozenset[str]) -> tuple[int, list[Option]]:
        """The first open stage that has anything to decide, and its options that are legal here."""
        if (schedule, passed) not in self._next:
            self._next[schedule, passed] = self._next_options(schedule, passed)
        return self._next[schedule, passed]

    def alternatives(self, candidate: Candidate, stage: int) -> list[Candidate]:
        """Each option at one stage, with the earlier decisions kept and the later ones adapted."""
        if (candidate, stage) not in self._alternatives:
            found = (
                self.substitute(candidate, stage, o) for o in self.options(candidate.plan, stage)
            )
            self._alternatives[candidate, stage] = list(dict.fromkeys(filter(None, found)))
        return self._alternatives[candidate, stage]

    def finer(self, candidate: Candidate, stage: int) -> list[Candidate]:
        """Those and further ones, as far as their bands run on the candidate's kernel."""
        options = candidate.family.stages[stage].finer(candidate.plan)
        further = filter(None, (self.substitute(candidate, stage, o) for o in options))
        found = dict.fromkeys([*self.alternatives(candidate, stage), *further])
        return [other for other in found if other.band_code == candidate.band_code]

    def first_guess(self) -> Candidate:
        """What knowledge of the hardware alone would choose."""
        return self.first_guesses()[0]

    def first_guesses(self) -> list[Candidate]:
        """The best guess of each family of algorithms, the best first."""

        def refine(candidate: Candidate) -> Candidate:
            for stage in range(1, len(self.stages)):
                options = [candidate, *self.alternatives(candidate, stage)]
                best = min(options, key=lambda c: c.estimate)
                # The default rules know what the model does not: leave them for a clear gain only.
                candidate = best if best.estimate < 0.99 * candidate.estimate else candidate
            return candidate

        starts = self.alternatives(self.complete(Schedule((self.algorithms[0],))), 0)
        starts = sorted(starts, key=lambda c: c.estimate)
        of_families = {c.schedule.family: c for c in reversed(starts)}.values()
        hopefuls = dict.fromkeys([*starts[:2], *of_families])
        refined = sorted(map(refine, hopefuls), key=lambda c: c.estimate)
        return firsts(refined, lambda c: c.schedule.family)

    def adopt(self, schedule: Schedule) -> Candidate | None:
        """A schedule that was made for other layouts, if it suits these too."""
        family = families_for(self.task)[schedule.family]
        try:
            candidate = self.complete(family.transferable(schedule))
        except IllegalDecision:
            return None
        is_offered = candidate.schedule.algorithm in self.algorithms
        return candidate if is_offered and family.suits_layouts(candidate.plan) else None

    def forget(self) -> None:
        """Bound the memory of a long search. Candidates already handed out stay usable."""
        if len(self._candidates) > MOST_REMEMBERED:
            self._candidates.clear()
            self._alternatives.clear()
            self._substitutes.clear()
            self._next.clear()

    def substitute(self, candidate: Candidate, stage: int, option: Option) -> Candidate | None:
        """The candidate with another option at one stage, or None if that is illegal."""
        if (key := (candidate, stage, option)) not in self._substitutes:
            self._substitutes[key] = self._substitute(*key)
        return self._substitutes[key]

    def _next_options(self, schedule: Schedule, passed: frozenset[str]) -> tuple[int, list[Option]]:
        plan = self.rules(self.task, schedule)
        for number, stage in enumerate(self.stages):
            if stage.name not in passed and not stage.part_of(schedule):
                options = dict.fromkeys(self.options(plan, number))
                if any(legal := [x for x in options if self._is_legal(schedule, x)]):
                    return number, legal
        return 0, []

    def _is_legal(self, schedule: Schedule, option: Option) -> bool:
        try:
            self.rules(self.task, schedule.then(*option))
        except IllegalDecision:
            return False
        return True

    def _substitute(self, candidate: Candidate, stage: int, option: Option) -> Candidate | None:
        start = candidate.prefix(stage).then(*option)
        if option == candidate.parts[stage] and stage:
            return candidate
        later = candidate.family.carried_over(candidate, stage)
        for schedule in (start.then(*later), start):
            try:
                return self.complete(schedule)
            except IllegalDecision:
                continue
        return None

    def draw(self, random: Random) -> Candidate:
        """Each decision uniformly from the options of its stage."""
        candidate = self.complete(Schedule((self.algorithms[0],)))
        for stage in range(len(self.stages)):
            if options := self.options(candidate.plan, stage):
                candidate = self.substitute(candidate, stage, random.choice(options)) or candidate
        return candidate

    def _expressible(self, algorithms: list[Algorithm]) -> list[Algorithm]:
        if self.rules is resolve:
            return algorithms
        kept, refusals = [], []
        for algorithm in algorithms:
            try:
                self.rules(self.task, Schedule((algorithm,)))
                kept.append(algorithm)
            except IllegalDecision as refusal:
                refusals.append(refusal)
        if not kept:
            raise refusals[0]
        return kept


def firsts(items: Iterable[_Item], kind: Callable[[_Item], object]) -> list[_Item]:
    """Of each kind, in order."""
    found: dict[object, _Item] = {}
    for item in items:
        found.setdefault(kind(item), item)
    return list(found.values())


def leaders(ranked: Iterable[Candidate]) -> list[Candidate]:
    """The first of each algorithm."""
    return firsts(ranked, lambda candidate: candidate.parts[0])


def _algorithms(task: AnyTask, families: Sequence[str]) -> list[Algorithm]:
    """The fallback stays in where no chosen family applies."""
    fallback, *rest = families_for(task).values()
    is_forced = fallback.name not in families
    others = [x for own in rest if own.name in families for x in own.offers(task, is_forced)]
    return others if is_forced and others else [*fallback.offers(task, True), *others]
