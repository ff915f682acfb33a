"""Carries the typical sizes and the samples of a Relax function's parameters to its regions."""

from collections.abc import Callable, Mapping, Sequence

import tvm
from tvm import relax, tirx
from tvm_ffi import structural_map

from tilestep.passes.mlir.reader.shapes import parse_shapes, typical_sizes
from tilestep.passes.mlir.reader.typical import USUAL_SIDES, text_of
from tilestep.passes.tvm.expressions import RelaxSize, declared_sizes, is_same, settled, shape_of
from tilestep.passes.tvm.regions import Region
from tilestep.schedules.elements import Array

Named = list[tuple[RelaxSize, int]]  # symbolic sizes, with the values that the user gives them
_LARGEST_SYMBOL = 4096


def named_by(function: relax.Function, text: str) -> Named:
    """Raises LookupError if the shapes do not fit."""
    declared = list(map(declared_sizes, function.params))
    general = [tuple(n if isinstance(n, int) else None for n in shape) for shape in declared]
    given = typical_sizes(general, [each.name for each in function.params], parse_shapes(text))
    pairs = (pair for both in zip(declared, given, strict=True) for pair in zip(*both, strict=True))
    return _agreeing([(size, n) for size, n in pairs if n and not isinstance(size, int)])


def _agreeing(named: Named) -> Named:
    for size, value in named:
        if others := [n for other, n in named if is_same(size, other) and n != value]:
            raise LookupError(f"it makes {size} both {value} and {others[0]}")
    return named


def shapes_for(region: Region, function: relax.Function, named: Named) -> str:
    """As `--shape` takes them, or nothing if there is no size to tell."""
    usual = [
        (size, USUAL_SIDES[min(2, max(0, len(shape) - 3))] if axis else 1)
        for shape in map(declared_sizes, function.params)
        for axis, size in enumerate(shape)
    ]
    parts = []
    for declared, value in zip(region.model.graph.input, region.inputs, strict=True):
        # For a parameter the library finds usual sizes itself, and ones that the model accepts.
        symbols = _solved(named + usual * (value not in set(function.params)))
        sizes = [_value(size, symbols) for size in shape_of(value)]
        pairs = zip(sizes, shape_of(value), strict=True)
        if any(n and not isinstance(own, int) for n, own in pairs):
            parts.append(f"{declared.name}={'x'.join(str(n or '?') for n in sizes)}")
    return ",".join(parts)


def _solved(sizes: Named) -> dict[tirx.Var, int]:
    """The first size that holds a symbol decides it, as `2 * n` may stand for an even one."""
    symbols: dict[tirx.Var, int] = {}
    for size, wanted in (each for each in sizes if not isinstance(each[0], int)):
        unknown = [each for each in tirx.analysis.undefined_vars(size) if each not in symbols]
        if len(unknown) == 1:
            tried = range(1, _LARGEST_SYMBOL)
            fits = (n for n in tried if (_value(size, symbols | {unknown[0]: n}) or 0) >= wanted)
            symbols[unknown[0]] = wanted if is_same(size, unknown[0]) else next(fits, wanted)
    return symbols


def _value(size: RelaxSize, symbols: Mapping[tirx.Var, int]) -> int | None:
    def known(symbol: tirx.Var) -> tirx.Expr:
        return tirx.IntImm(str(symbol.ty), symbols[symbol]) if symbol in symbols else symbol

    size = settled(size if isinstance(size, int) else structural_map(size, (tirx.Var, known)))
    return size if isinstance(size, int) and size > 0 else None


def arguments_of(function: relax.Function, arrays: Mapping[str, Array]) -> dict[relax.Var, Array]:
    """Raises LookupError if the sample does not fit."""
    names, named = [parameter.name for parameter in function.params], Named()
    if strangers := [name for name in arrays if name not in names]:
        raise LookupError(f"{strangers[0]!r} is none of the inputs ({', '.join(names[:8])})")
    arguments = {}
    for parameter in function.params:
        if (array := arrays.get(parameter.name)) is None:
            raise LookupError(f"it lacks the input {parameter.name!r}")
        element, sizes = str(getattr(parameter.ty, "dtype", "")), declared_sizes(parameter)
        if element == "bfloat16" and array.dtype == "V2":  # as numpy.savez stores it
            array = array.view(element)
        pairs = list(zip(sizes, array.shape, strict=False))
        fits = array.ndim == len(sizes) and all(n == m for n, m in pairs if isinstance(n, int))
        if array.dtype.name != element or not fits:
            actual = f"{text_of(array.shape) or 'a scalar'} of {array.dtype}"
            raise LookupError(f"{parameter.name!r} must be {parameter.ty}, not {actual}")
        arguments[parameter], named = array, _agreeing(named + pairs)
    return arguments


def samples_for(
    regions: Sequence[Region],
    function: relax.Function,
    samples: Sequence[Mapping[relax.Var, Array]],
    build: Callable[[relax.Function], Callable[..., Sequence[Sequence[tvm.runtime.Tensor]]]],
) -> list[list[dict[str, Array]]]:
    """For each region, what each sample gives its inputs. TVM's own code works out inner values."""
    parameters, blocks, inner, ends = set(function.params), [], [], []
    for block in function.body.blocks:
        bound = {binding.var for binding in block.bindings}
        own = [x for r in regions if r.bindings[0].var in bound for x in r.inputs]
        inner.append([x for x in own if x not in parameters])
        ends.append(relax.Var("inputs", relax.TupleType([x.ty for x in inner[-1]])))
        end = relax.VarBinding(ends[-1], relax.Tuple(inner[-1]))
        blocks.append(type(block)([*block.bindings, end]))
    values = list(map(dict, samples))
    if samples and any(inner):
        body = relax.SeqExpr(blocks, relax.Tuple(ends))
        run = build(relax.Function(function.params, body, relax.AnyType(), function.is_pure))
        for known in values:
            results = run(*(tvm.runtime.tensor(known[each]) for each in function.params))
            for wanted, found in zip(inner, results, strict=True):
                known |= {x: tensor.numpy() for x, tensor in zip(wanted, found, strict=True)}
    return [
        [
            {own.name: known[x] for own, x in zip(r.model.graph.input, r.inputs, strict=True)}
            for known in values
        ]
        for r in regions
    ]
