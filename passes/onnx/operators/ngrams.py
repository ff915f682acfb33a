"""TfIdfVectorizer, on integer tokens."""

import numpy as np

from tilestep.passes.onnx.language.broadcasting import pointwise
from tilestep.passes.onnx.language.control import update
from tilestep.passes.onnx.language.elements import F32, I64
from tilestep.passes.onnx.language.loops import full, reduce
from tilestep.passes.onnx.language.scalars import Scalar, cast, equal, lift, minimum
from tilestep.passes.onnx.language.tensors import Tensor, constant
from tilestep.passes.onnx.language.views import reshape
from tilestep.passes.onnx.node import OnnxNode, known_integer, operator
from tilestep.schedules.elements import Array


@operator("TfIdfVectorizer")
def count_ngrams(node: OnnxNode) -> Tensor:
    x = node[0] if node[0].rank == 2 else reshape(node[0], [1, node[0].size])
    pool, columns, starts = map(node.get, ("pool_int64s", "ngram_indexes", "ngram_counts"))
    lengths = range(node.get("min_gram_length"), node.get("max_gram_length") + 1)
    counts, first = full([x.shape[0], max(columns) + 1], 0, F32), 0
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
        grams = np.array(pool[start:end], I64).reshape(-1, length)
        if length in lengths:
            skips = node.get("max_skip_count") if length > 1 else 0
            counts = _add_matches(counts, x, grams, columns[first : first + len(grams)], skips)
        first += len(grams)
    node.ignore("max_skip_count")
    mode, weights = node.choice("mode", "TF", "IDF", "TFIDF"), node.get("weights", None)
    factors = constant(1 if weights is None or mode == "TF" else weights, F32)
    y = pointwise(
        lambda n, weight: (minimum(n, 1) if mode == "IDF" else n) * weight, counts, factors
    )
    return reshape(y, y.shape[2 - node[0].rank :])


def _add_matches(counts: Tensor, x: Tensor, grams: Array, columns: list[int], skips: int) -> Tensor:
    (batch, size), wanted = x.shape, constant(grams)
    places = constant(np.arange(known_integer(counts.shape[1], "width"))[columns])

    def matches(n: Scalar, gram: Scalar, skip: Scalar, start: Scalar) -> Scalar:
        is_match = lift(True)
        for i in range(grams.shape[1]):
            at = start + i * (skip + 1)
            is_match &= (at < size) & equal(cast(x[n, minimum(at, size - 1)], I64), wanted[gram, i])
        return cast(is_match, F32)

    found = reduce("add", [batch, len(grams)], [skips + 1, size], matches)
    return update(
        counts, found.shape, lambda now, n, i: ((n, places[i]), now[n, places[i]] + found[n, i])
    )
