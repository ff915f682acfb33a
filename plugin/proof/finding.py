"""What a check of a whole module found."""

from dataclasses import dataclass

PATIENCE = 600.0  # the seconds that each run of a check may take


@dataclass(frozen=True)
class Proof:
    error: float  # as a share of the largest output
    seconds: float | None  # of one call
    against: str = "the stock lowering"
    shapes: tuple[str, ...] = ()  # of the inputs, for each run that was compared
    by_node: bool = False  # the error is rounding that grew: each node was compared by itself

    def __str__(self) -> str:
        where = f", on random inputs of {' and '.join(self.shapes)}" if self.shapes else ""
        nodes = "; each node agrees when it is compared by itself" * self.by_node
        return f"within {self.error:.0e} of {self.against}{where}{nodes}"
