"""Borders, reversals and resizing read neighbours, which loads and permutations get quickest."""

from collections.abc import Callable

from tilestep.passes.mlir.kernels.arithmetic import (
    element_in,
    intrinsic,
    lanes_of,
    reduced,
    select,
    subtract,
)
from tilestep.passes.mlir.kernels.builder import (
    Index,
    Ix,
    Value,
    Values,
    branch_of,
    current_frame,
    fold,
    integer,
    is_less,
    op,
    type_of,
    value_of,
)
from tilestep.passes.mlir.kernels.view import View, shuffle

_PERMUTATIONS = {("avx512", 16): "x86.avx512.permvar.sf.512", ("avx2", 8): "x86.avx2.permps"}
_MOST_LOADS, _SIGNED_AT_LEAST = 4, 5


def gatherer(element: str, offsets: Value, valid: Ix) -> Callable[[View], Value]:
    """As `View.gather`. It touches no memory beyond the lowest and the highest offset."""
    frame, lanes = current_frame(), lanes_of(offsets)
    permutation = _PERMUTATIONS.get((frame.isa.name, lanes))
    if permutation is None or element != "f32" or not frame.pipeline.has_intrinsics:
        return lambda view: view.gather(offsets, valid)
    if valid != lanes:
        flags = op("vector.create_mask", type_of("i1", lanes), value_of(valid))
        offsets = select(flags, offsets, shuffle(offsets, offsets, [0] * lanes))

    low, high = (_as_index(reduced(kind, offsets)) for kind in ("minsi", "maxsi"))
    places = subtract(offsets, _splat(low, element_in(offsets), lanes))
    if element_in(places) != "i32":
        places = op("arith.trunci", type_of("i32", lanes), places)
    count, kinds = high - low + 1, [type_of(element, lanes)]
    is_near = is_less(count, _MOST_LOADS * lanes + 1)

    def read(view: View) -> Value:
        def permuted(first: Ix) -> Value:
            near = (view.laid_out({"": 1}) + low + first).load("", lanes, count - first)
            return intrinsic(permutation, near, places)  # which takes them modulo the lanes

        def blended(first: Ix, found: Values) -> Values:
            test, limit = integer(_SIGNED_AT_LEAST), _splat(first, "i32", lanes)
            is_here = op("arith.cmpi", type_of("i1", lanes), places, limit, predicate=test)
            return [select(is_here, permuted(first), *found)]

        def loaded() -> Values:
            return fold(lanes, count, lanes, [permuted(0)], blended)

        return branch_of(is_near, kinds, loaded, lambda: [view.gather(offsets, valid)])[0]

    return read


def _splat(number: Ix, element: str, lanes: int) -> Value:
    scalar = op("arith.index_cast", type_of(element), value_of(number))
    return op("vector.broadcast", type_of(element, lanes), scalar)


def _as_index(number: Value) -> Index:
    return Index(op("arith.index_cast", type_of("index"), number))
