"""Matrix products and Einsum."""

import re
from collections.abc import Sequence

from tilestep.passes.onnx.language.broadcasting import (
    broadcast_reader,
    broadcast_shapes,
    broadcast_to,
    pointwise,
)
from tilestep.passes.onnx.language.constant_products import folded_product
from tilestep.passes.onnx.language.elements import F64, Refusal, is_float
from tilestep.passes.onnx.language.loops import compute, reduce
from tilestep.passes.onnx.language.scalars import Scalar, Size, cast, product
from tilestep.passes.onnx.language.tensors import Tensor, conform, static_shape
from tilestep.passes.onnx.language.views import replaced, reshape, transpose
from tilestep.passes.onnx.node import OnnxNode, operator
from tilestep.passes.onnx.operators.reductions import reduced


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As NumPy's. The batch becomes one axis, since a kernel has one loop over groups."""
    if not a.rank or not b.rank:
        raise Refusal("it cannot multiply a scalar")
    left = a if a.rank > 1 else reshape(a, [1, a.size])
    right = b if b.rank > 1 else reshape(b, [b.size, 1])
    depths = left.shape[-1], right.shape[-2]
    depth = next((size for size in depths if isinstance(size, int)), depths[0])
    complaint = f"tensors of shapes {a} and {b} cannot be multiplied"
    left = conform(left, replaced(left.shape, left.rank - 1, depth), complaint)
    right = conform(right, replaced(right.shape, right.rank - 2, depth), complaint)
    rows, columns = left.shape[-2], right.shape[-1]
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    # Merged into a dynamic size, the static ones would be lost to the kernels.
    is_shared = right.rank == 2 and static_shape(batch) is None
    groups = batch if is_shared else [product(batch)] if batch else []

    def grouped(x: Tensor) -> Tensor:
        if x.rank == 2:
            return x
        if product(x.shape[:-2]) == 1 and product(batch) != 1:
            return reshape(x, x.shape[-2:])
        return reshape(broadcast_to(x, [*batch, *x.shape[-2:]]), [*groups, *x.shape[-2:]])

    left, right = grouped(left), grouped(right)

    def term(*at: Scalar) -> Scalar:
        *group, i, j, k = at
        return left[(*group[: left.rank - 2], i, k)] * right[(*group[: right.rank - 2], k, j)]

    shape = [*groups, rows, columns]
    sums = folded_product(left, right, shape) or reduce("add", shape, [depth], term)
    return reshape(sums, [*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)])


@operator("MatMul")
def matrix_product(node: OnnxNode) -> Tensor:
    return matmul(node[0], node[1])


def transposed_product(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    def turned(x: Tensor, name: str) -> Tensor:
        is_turned = node.get(name, 0) and x.rank > 1
        return transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) if is_turned else x

    return matmul(turned(a, "transA"), turned(b, "transB"))


def times(value: Scalar, factor: float) -> Scalar:
    if factor == 1:
        return value
    return value * factor if is_float(value.dtype) else cast(cast(value, F64) * factor, value.dtype)


@operator("Gemm")
def general_product(node: OnnxNode) -> Tensor:
    if node[1].rank != 2:
        raise Refusal(f"its second input has the shape {node[1]}, and is no matrix")
    return scaled_and_added(node, transposed_product(node, node[0], node[1]))


def scaled_and_added(node: OnnxNode, sums: Tensor) -> Tensor:
    node.ignore("broadcast")
    alpha, beta, addend = node.get("alpha", 1), node.get("beta", 1), node.optional(2)
    if addend is None or not beta:
        return pointwise(lambda value: times(value, alpha), sums)
    read = broadcast_reader(addend, sums.shape)
    return compute(sums.shape, lambda *at: times(sums[at], alpha) + times(read(*at), beta))


Labelled = tuple[Tensor, list[str]]


@operator("Einsum")
def einsum(node: OnnxNode) -> Tensor:
    """Two operands at a time, each pair as one batched matrix product."""
    terms, result = _parse(node.get("equation"), node.tensors())
    sizes: dict[str, Size] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = broadcast_shapes([sizes.get(label, 1)], [size])
    pending = [_on_diagonal(x, labels, sizes) for x, labels in terms]
    while len(pending) > 1:
        first, second, *rest = pending
        needed = {*result, *(label for _, labels in rest for label in labels)}
        pending = [_contract(first, second, needed, sizes), *rest]
    x, labels = _summed(pending[0], set(result))
    return transpose(x, [labels.index(label) for label in result])


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[Labelled], list[str]]:
    """The axes under an ellipsis are labelled by their distance from its end."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    texts = inputs.split(",")
    is_valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text) for text in (*texts, output))
    if not is_valid or len(texts) != len(operands):
        raise Refusal(f"its attribute equation = {equation!r} does not fit its inputs")

    def labels(text: str, hidden: int) -> list[str]:
        head, dots, tail = text.partition("...")
        return [*head, *(map(str, range(hidden, 0, -1)) if dots else ()), *tail]

    hidden = [x.rank - len(text.replace(".", "")) for x, text in zip(operands, texts, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    return list(zip(operands, map(labels, texts, hidden), strict=True)), labels(output, max(hidden))


def _on_diagonal(x: Tensor, labels: list[str], sizes: dict[str, Size]) -> Labelled:
    """With each label once, at its full size."""
    distinct, read = list(dict.fromkeys(labels)), broadcast_reader(x, [sizes[c] for c in labels])
    shape = [sizes[label] for label in distinct]
    return compute(shape, lambda *at: read(*(at[distinct.index(c)] for c in labels))), distinct


def _summed(term: Labelled, needed: set[str]) -> Labelled:
    x, labels = term
    kept = [i for i, label in enumerate(labels) if label in needed]
    sums = reduced("add", x, [label not in needed for label in labels])
    return reshape(sums, [x.shape[i] for i in kept]), [labels[i] for i in kept]


def _contract(
    first: Labelled, second: Labelled, needed: set[str], sizes: dict[str, Size]
) -> Labelled:
    a, left = _summed(first, needed | set(second[1]))
    b, right = _summed(second, needed | set(left))
    batch, inner = (
        [c for c in left if c in right and (c in needed) == kept] for kept in (True, False)
    )
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def matrices(x: Tensor, labels: list[str], *groups: list[str]) -> Tensor:
        ordered = transpose(x, [labels.index(label) for group in groups for label in group])
        return reshape(ordered, [product([sizes[label] for label in group]) for group in groups])

    sums = matmul(matrices(a, left, batch, rows, inner), matrices(b, right, batch, inner, columns))
    labels = batch + rows + columns
    return reshape(sums, [sizes[label] for label in labels]), labels
