"""The caches of MultiHeadAttention and Attention, in the memory of their pasts."""

import mmap
import resource

import numpy as np
import pytest
from onnx_support import assert_same, parse_model, session_of, with_constants

import tilestep

RNG = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("ignore:.*checked")  # random lengths seldom fit a cache


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def multi_head(is_shared):
    return parse_model(f"""g (float[B,S,32] x, float[B,2,P,16] pk, float[B,2,P,16] pv
        {", int32[1] held" * is_shared}) => (y, nk, nv) {{ v = Neg(x)
        y, nk, nv = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(
            x, x, v, "", "", "", pk, pv {", held" * is_shared}) }}""")


def projected(is_shared):
    model = parse_model(f"""g (float[B,S,32] x, float[2,B,2,P,16] past, float[32,96] w, float[96] b
        {", int32[1] held" * is_shared}) => (y, present) {{
        y, present = com.microsoft.Attention<num_heads=2, unidirectional=1
            {", past_present_share_buffer=1" * is_shared}>(x, w, b, "", past {', "", held' * is_shared})
        }}""")
    weights = np.random.default_rng(1).standard_normal((33, 96), np.float32) / 4
    return with_constants(model, w=weights[1:], b=weights[0])


FORMS = pytest.mark.parametrize(
    ("model", "shapes"), [(multi_head, [(2, 2)] * 2), (projected, [(2, 2, 2)])]
)


def expected(model, x, caches):
    session = session_of(model(False))
    return session.run(
        None, dict(zip((i.name for i in session.get_inputs()), (x, *caches), strict=True))
    )


@FORMS
def test_a_cache_with_room_gets_only_its_new_rows(model, shapes):
    compiled = tilestep.apply(model(True)).compile()
    ours = [normal(*shape, 30, 16) for shape in shapes]
    unused, held = [cache[..., 26:, :].copy() for cache in ours], 3
    for length in (20, 1, 2):
        x, count = normal(2, length, 32), np.int32([held])
        y, *theirs = expected(model, x, [cache[..., :held, :].copy() for cache in ours])
        apart, held = compiled(x, *ours, count), held + length
        assert_same(compiled(x, *ours, count, out=(None, *ours)), apart, 0)
        assert_same([apart[0], *(cache[..., :held, :] for cache in ours)], [y, *theirs], 1e-5)
    assert_same([cache[..., 26:, :] for cache in ours], unused, 0)
    for wrong in (-1, 29):
        with pytest.raises(tilestep.InputError, match="past_sequence_length"):
            compiled(x, *ours, np.int32([wrong]))
    # Were a cache copied on its way, all of its 4,096 pages would be touched.
    pages = [mmap.mmap(-1, 1 << 24) for _ in shapes]
    fresh = [np.frombuffer(x, "f").reshape(*shapes[0], -1, 16) for x in pages]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    compiled(x, *fresh, count, out=(None, *fresh))
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 200


@FORMS
def test_a_cache_grows_where_it_lies(model, shapes):
    compiled = tilestep.apply(model(False)).compile()
    memories = [normal(*shape, 30, 16).ravel() for shape in shapes]

    def caches(rows):
        pairs = zip(memories, shapes, strict=True)
        return [own[: np.prod(shape) * rows * 16].reshape(*shape, rows, 16) for own, shape in pairs]

    for held, length in ((0, 5), (5, 1), (6, 20)):
        x = normal(2, length, 32)
        wanted = expected(model, x, caches(held))
        assert_same(compiled(x, *caches(held), out=(None, *caches(held + length))), wanted, 1e-5)
