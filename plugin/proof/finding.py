"""What a check of a whole module found."""

from dataclasses import dataclass

PATIENCE = 600.0  # the seconds that each run of a check may take
# Of the largest output. A model that loses more than this to bf16 is not fit for it.
MOST_BF16_ERROR = 0.25


@dataclass(frozen=True)
class Proof:
    error: float  # as a share of the largest output
    seconds: float | None  # of one call
    against: str = "the stock lowering"
    shapes: tuple[str, ...] = ()  # of the inputs, for each run that was compared
    by_node: bool = False  # the error is rounding that grew: each node was compared by itself
    in_bf16: bool = False  # the error is what multiplying in bf16 costs

    def __str__(self) -> str:
        where = f", on random inputs of {' and '.join(self.shapes)}" if self.shapes else ""
        nodes = "; each node agrees when it is compared by itself" * self.by_node
        cost = f"; multiplying in bf16 costs {self.error:.2%} of the largest output" * self.in_bf16
        return f"within {self.error:.0e} of {self.against}{where}{nodes}{cost}"
