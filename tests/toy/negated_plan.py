"""A toy algorithm for a matrix product: multiply negated pixels by negated weights."""

from dataclasses import dataclass
from functools import cached_property

from tilestep.schedules.conv.decisions import Algorithm
from tilestep.schedules.conv.family import ConvFamily
from tilestep.schedules.conv.transformed import TransformedNest
from tilestep.schedules.schedule import Syntax


@dataclass(frozen=True)
class Negated(Algorithm):
    family = "negated"

    def __str__(self):
        return "negated"


class NegatedNest(TransformedNest):
    @cached_property
    def problem(self):
        return self.task.problem.as_matmul or self.task.problem

    @cached_property
    def extents(self):
        return {"t": self.problem.extents["w"], "k": self.problem.filters}

    def phases(self, i, j):
        return 1

    def objection(self):
        flat = self.task.problem.as_matmul
        if not flat or not flat.constant_weights or any(flat.extents[a] > 1 for a in "ngdh"):
            return "it needs one matrix product with constant weights"
        return "it needs whole vectors" if flat.channels % 16 or flat.filters % 16 else None


def variants(task, is_forced):
    return [] if NegatedNest(task, Negated()).objection() else [Negated()]


WORDS = {"negated": Syntax(Negated, "", "negated")}
FAMILY = ConvFamily("negated", NegatedNest, WORDS, variants, is_default=False)
