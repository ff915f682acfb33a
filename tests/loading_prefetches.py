"""A builder whose kernels load what they would prefetch. The worker imports this."""

import re
from itertools import count
from unittest.mock import patch

from tilestep.passes.mlir import llvm
from tilestep.passes.mlir.build import build_kernel

_compile_ir = llvm.compile_ir


def _with_loads(text, *rest, **options):
    numbers, prefetch = count(), r"call void @llvm\.prefetch\.p0\(ptr (%\w+),.*"
    loads = re.sub(prefetch, lambda m: f"%p{next(numbers)} = load volatile i8, ptr {m[1]}", text)
    return _compile_ir(loads, *rest, **options)


def build(task, schedule):
    with patch.object(llvm, "compile_ir", _with_loads):
        return build_kernel(task, schedule)
