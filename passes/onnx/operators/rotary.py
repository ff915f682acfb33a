"""Rotary embeddings: each pair of a head's channels turns by an angle that its position sets."""

from tilestep.passes.onnx.language.broadcasting import broadcast_to
from tilestep.passes.onnx.language.elements import F32
from tilestep.passes.onnx.language.loops import compute
from tilestep.passes.onnx.language.scalars import Scalar, Size
from tilestep.passes.onnx.language.tensors import Tensor, conform, constant, require
from tilestep.passes.onnx.language.views import concatenate, cut, reshape
from tilestep.passes.onnx.node import MICROSOFT, OnnxNode, operator
from tilestep.passes.onnx.operators.gathers import picked


def angles_at(places: Tensor, cosines: Tensor, sines: Tensor, half: Size) -> list[Tensor]:
    """The cosines and the sines, by sample, position and pair."""
    sines = conform(sines, cosines.shape, "its caches differ in shape")
    longest, cached = cosines.shape
    require(half <= cached, "its caches are narrower than its rotary_embedding_dim")

    def rows(cache: Tensor) -> Tensor:
        """ONNX Runtime takes them from the cache's memory, however wide its own rows are."""
        flat = cache if half == cached else cut(reshape(cache, [cache.size]), 0, 0, longest * half)
        return reshape(flat, [longest, half])

    what = "a position in the sequence"
    return [picked(rows(cache), 0, places, what, wraps=False) for cache in (cosines, sines)]


def rotated(x: Tensor, angles: list[Tensor], time: int, *, is_interleaved: bool) -> Tensor:
    """Heads lie along the last of four axes. Only linear indices are used, as a kernel needs."""
    (cosines, sines), (*outer, width) = angles, x.shape
    half, is_first = cosines.shape[2], constant([1, 0], F32)
    require(2 * half <= width, "its caches are wider than its heads")
    pairs = reshape(cut(x, 3, 0, 2 * half), [*outer, *((half, 2) if is_interleaved else (2, half))])

    def element(*at: Scalar) -> Scalar:
        j, side = at[3:] if is_interleaved else at[:2:-1]
        a, b = (pairs[(*at[:3], *((j, n) if is_interleaved else (n, j)))] for n in range(2))
        cosine, sine = (table[at[0], at[time], j] for table in (cosines, sines))
        first, second = is_first[side], 1 - is_first[side]
        return a * (cosine * first + sine * second) + b * (cosine * second - sine * first)

    turned = reshape(compute(pairs.shape, element, x.dtype), [*outer, 2 * half])
    return concatenate([turned, cut(x, 3, 2 * half, width - 2 * half)], 3)


@operator("RotaryEmbedding")
def standard_rotary_embedding(node: OnnxNode) -> Tensor:
    node.ignore("num_heads")
    x, places, time = node[0], node.optional(3), 2 if node[0].rank == 4 else 1
    count = 1 if x.rank == 4 else node.get("num_heads")
    heads = x if x.rank == 4 else reshape(x, [*x.shape[:2], count, x.shape[2] // count])
    half = (node.get("rotary_embedding_dim", 0) or heads.shape[3]) // 2
    caches = [x if places is None else picked(x, 0, places) for x in (node[1], node[2])]
    angles = [broadcast_to(each, [x.shape[0], x.shape[time], half]) for each in caches]
    return reshape(rotated(heads, angles, time, is_interleaved=node.get("interleaved", 0)), x.shape)


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(node: OnnxNode) -> Tensor:
    node.choice("scale", 1)
    node.choice("is_packed_batching", 0)
    x, given, count = node[0], node[1], node.get("num_heads", 0)
    half = node.get("rotary_embedding_dim", 0) // 2 or node[2].shape[1]
    width = x.shape[3] if x.rank == 4 else x.shape[2] // count if count else 2 * half
    heads = x if x.rank == 4 else reshape(x, [*x.shape[:2], x.shape[2] // width, width])
    time = 2 if x.rank == 4 else 1
    shape = x.shape[0], x.shape[time]
    if given.size == 1:
        places = compute(shape, lambda _, i: given[[0] * given.rank] + i)
    else:
        places = conform(given, shape, "its positions do not fit its input")
    angles = angles_at(places, node[2], node[3], half)
    return reshape(rotated(heads, angles, time, is_interleaved=node.get("interleaved", 0)), x.shape)
