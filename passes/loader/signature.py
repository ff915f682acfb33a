"""What a library says about itself. This is a stored format."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np

FORMAT_VERSION = 3
UNSUPPORTED_CPU, OUT_OF_MEMORY, BAD_SHAPE = 1, 2, 3
SHAPE_NEEDS_DATA, RESULT_TOO_LARGE, BAD_THREAD_COUNT, BAD_WEIGHTS = 4, 5, 6, 7
WHY_BYTES = 1024  # of the text that says why weights were refused
MOST_THREADS = 1024
# The marks of a profile. Mark 0 is outside any call, and the ops' own follow the call's.
CALL_MARK, FIRST_OP_MARK = 1, 2
MOST_WORDS = 1024  # that ctypes can pass to a function of format 1


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Literal["tensor", "memref", "scalar"]
    type: str
    shape: tuple[int | None, ...]  # None: dynamic
    strides: tuple[int | None, ...] | None = None  # in elements; None: row-major
    offset: int = 0
    unsigned: bool = False
    signless: bool = True  # as MLIR's integers are, unlike ONNX's. Only format 3 tells
    updates: str | None = None  # of a result: the input whose memory it may be given

    @property
    def is_static(self) -> bool:
        return None not in self.shape

    @property
    def dtype(self) -> "np.dtype[Any]":
        import numpy as np  # which a command's help and errors can do without

        from tilestep.schedules.elements import dtype_of

        dtype = dtype_of(self.type)
        return np.dtype(f"u{dtype.itemsize}") if self.unsigned else dtype

    def __str__(self) -> str:
        element = "u" * self.unsigned + self.type
        return "x".join([*("?" if size is None else str(size) for size in self.shape), element])


@dataclass(frozen=True)
class Function:
    name: str
    inputs: tuple[Parameter, ...]
    results: tuple[Parameter, ...]

    @property
    def words(self) -> int:
        """How many parameters it has in C."""
        given = sum(1 + (*p.shape, *(p.strides or ())).count(None) for p in self.inputs)
        return given + sum(2 - p.is_static for p in self.results)

    @property
    def dynamic_results(self) -> list[Parameter]:
        return [result for result in self.results if not result.is_static]


@dataclass(frozen=True)
class Op:
    """What a profile times as one."""

    name: str
    kernel: str


@dataclass(frozen=True)
class Manifest:
    format: int
    prefix: str
    instruction_set: str  # the least that the library has code for
    features: tuple[str, ...]  # of that one
    functions: list[Function]
    symbols: list[str]
    threads: int | None = None  # tuned for. In format 1 the count is built in, and not told
    ops: list[Op] | None = None  # None if the library cannot be profiled
    weights: list[str] | None = None  # those that a file can replace, if they are external
    metadata: dict[str, str] = field(default_factory=dict)
