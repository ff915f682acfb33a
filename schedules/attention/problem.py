"""`softmax(Q·Kᵀ + mask)·V`, by its sizes alone."""

from dataclasses import dataclass, replace
from math import log2
from typing import Annotated, ClassVar, Literal, Self

import msgspec

# The heads of a group share their keys and values. Any other axis counts heads or samples.
GROUP, QUERY, KEY, DEPTH, FEATURE = "group", "query", "key", "depth", "feature"
# What is added to the scores: a number for each key, one for each query and key, or what hides
# the keys after a query's own.
Mask = Literal["none", "keys", "pairs", "causal"]
_Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 40)]


@dataclass(frozen=True)
class AttentionProblem:
    kind: ClassVar[str] = "attention"
    heads: _Count  # with keys and values of their own, over all samples
    group: _Count  # heads of queries that share those
    queries: _Count
    keys: _Count
    depth: _Count  # of a query and a key
    features: _Count  # of a value
    mask: Mask = "none"
    is_paired: bool = False  # whether its scores may come from paired products

    @classmethod
    def from_key(cls, key: str) -> Self:
        try:
            return msgspec.json.decode(key, type=cls)
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None

    @property
    def key(self) -> str:
        return msgspec.json.encode({"kind": self.kind, **msgspec.to_builtins(self)}).decode()

    @property
    def sizes_key(self) -> str:
        return replace(self, mask="none", is_paired=False).key

    @property
    def compute(self) -> str:
        return "f32"

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.heads, self.group, self.queries, self.keys, self.depth, self.features

    @property
    def scores(self) -> int:
        """Those that count."""
        later = min(self.queries, self.keys) if self.mask == "causal" else 0
        return self.heads * self.group * (self.queries * self.keys - later * (later - 1) // 2)

    @property
    def flops(self) -> int:
        return 2 * self.scores * (self.depth + self.features)

    @property
    def bench_elements(self) -> int:
        rows = self.heads * (self.group * self.queries + self.keys)
        return rows * (self.depth + self.features) + self.queries * self.keys * (
            self.mask == "pairs"
        )

    def unlikeness(self, other: Self) -> float:
        return sum(abs(log2(a / b)) for a, b in zip(self.sizes, other.sizes, strict=True))

    def __str__(self) -> str:
        heads = f"{self.heads}x{self.group}" if self.group > 1 else self.heads
        mask = {"none": "", "causal": " causal"}.get(self.mask, " masked")
        return f"attention {self.queries}x{self.keys} depth {self.depth} heads {heads}{mask}"
