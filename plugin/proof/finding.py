"""What a check of a whole module asks, and what it found."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tilestep.passes.check.calls import Case, CheckedCall, Expectations
from tilestep.passes.check.rule import Verdict
from tilestep.schedules.elements import Array

PATIENCE = 600.0  # the seconds that each run of a check may take
# Of an output's size. A model that loses more to a precision is not fit for it, and one that loses
# more to its own rounding could hide a fault.
MOST_LOSS = 0.25


class Arbiter(Protocol):
    """Runs a source without our kernels. Its runs may crash, so they are made in a copy."""

    def on_noise(self) -> Expectations: ...

    def on_samples(self, calls: Sequence[CheckedCall]) -> Expectations: ...

    def random_calls(
        self, function: str, shapes: list[tuple[int, ...]]
    ) -> Iterable[CheckedCall]: ...

    def judge(self, case: Case, ours: Sequence[Array]) -> tuple[Sequence[Verdict], str]:
        """A verdict for each output, and the name of the referee."""

    def locate(self, call: CheckedCall) -> str:
        """What helps the user to find a fault."""


@dataclass(frozen=True)
class Proof:
    error: float  # the largest, as a share of that output's largest value
    seconds: float | None  # of one call, at the sizes that were tuned for
    against: str
    shapes: tuple[str, ...] = ()  # of the random inputs, for each run that was compared
    by_node: bool = False  # it differs from the peer, and the run in f64 decided
    in_bf16: bool = False  # the error is what multiplying in bf16 costs
    samples: tuple[str, ...] = ()  # the user's, that were compared
    timed_at: str | None = None  # the shapes of the inputs that `seconds` is for
    precision: str = "f32"  # the narrowest that its layers were allowed

    def __str__(self) -> str:
        noise = [f"random inputs of {' and '.join(self.shapes[:4])}"] * bool(self.shapes)
        where = " and ".join((*self.samples, *noise))
        rounding = "; the model's own rounding explains that" * self.by_node
        cost = f"; multiplying in {self.precision} costs {self.error:.2%} of the largest output"
        return f"within {self.error:.0e} of {self.against}, on {where}" + (
            cost if self.precision != "f32" else rounding
        )
