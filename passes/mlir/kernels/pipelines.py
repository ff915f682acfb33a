"""Who compiles the code that we emit, and what it may therefore hold."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pipeline:
    links_apart: bool  # routines and constants are objects of their own, and buffers bare pointers
    has_intrinsics: bool  # of the target, and inline assembly
    has_pool: bool  # our threads, whose count is known only at run time


OURS = Pipeline(links_apart=True, has_intrinsics=True, has_pool=True)
# A user's own passes, which get upstream dialects alone.
UPSTREAM = Pipeline(links_apart=False, has_intrinsics=False, has_pool=False)
