"""ONNX's own Attention and TensorScatter, against `onnx.reference`, with caches in place.

Long test: python tests/test_standard_attention.py COUNT
"""

import mmap
import resource
import sys
import warnings

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx_support import assert_same, parse_model, results_of

import tilestep

pytestmark = pytest.mark.filterwarnings("ignore:.*checked")  # random lengths seldom fit a cache
HEADER = '<ir_version: 11, opset_import: ["" : 24]>'


def drawn(seed):
    """A model with random options, and its inputs."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    opset, is_flat, cache = pick(23, 24, 25), pick(0, 1), pick("", "past", "outside")
    batch, shared, group, length, new = pick(1, 2), pick(1, 2), pick(1, 3), pick(1, 5, 37), 19
    feeds, options = {}, {"is_causal": pick(0, 1), "softcap": pick(0.0, 0.0, 2.0)}
    for name, heads, rows in (
        ("q", shared * group, length),
        ("k", shared, new),
        ("v", shared, new),
    ):
        feeds[name] = normal(batch, rows, heads * 8) if is_flat else normal(batch, heads, rows, 8)
    options |= {"q_num_heads": shared * group, "kv_num_heads": shared} if is_flat else {}
    options |= pick({}, {"scale": 0.2}) | pick({}, {}, {"softmax_precision": 11})
    if opset == 25:
        options |= {"left_window_size": pick(-1, 0, 4)}
        options |= {} if options["is_causal"] else {"right_window_size": pick(-1, 2)}
    if cache == "past":
        feeds["pk"], feeds["pv"] = normal(2, batch, shared, pick(1, 22), 8)
    if cache == "outside" and opset > 23:
        feeds["counts"] = rng.integers(0, new + 1, batch)
    if kind := pick("", "flags", "numbers"):
        keys = new + feeds["pk"].shape[2] if cache == "past" else new
        outer = pick((), (pick(1, shared * group),), (pick(1, batch), pick(1, shared * group)))
        is_seen = rng.random((*outer, length, keys - pick(0, 3) * (opset > 23))) < pick(0.1, 0.8)
        feeds["mask"] = is_seen if kind == "flags" else np.where(is_seen, normal(1), -np.inf)
    outputs = ["y", *(["nk", "nv"] if cache == "past" else ["", ""]), pick("", "", "", "scores")]
    options["qk_matmul_output_mode"] = pick(0, 1, 2, 3) if outputs[3] else 0
    inputs = [x * (x in feeds) for x in ("q", "k", "v", "mask", "pk", "pv", "counts")]
    inputs, outputs = (" ".join(x).rstrip().split(" ") for x in (inputs, outputs))
    is_dynamic = pick(0, 1)

    def declared(name, x):
        sizes = [f"n{n}" if is_dynamic and n in (5, 19, 22, 37, 38, 41) else n for n in x.shape]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), sizes)

    graph = helper.make_graph(
        [helper.make_node("Attention", inputs, outputs, **options)],
        "attention",
        [declared(*pair) for pair in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs if name],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), feeds


def expected(model, feeds):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


@pytest.mark.parametrize("seed", [1])
def test_random_options(seed):
    model, feeds = drawn(seed)
    compiled = tilestep.apply(model).compile()
    assert_same(results_of(compiled, feeds), expected(model, feeds), 2e-5)
    kernels = [op.kernel.split()[0] for op in compiled.profile(**feeds, seconds=0)]
    (node,) = model.graph.node
    is_plain = len(node.output) < 4 and "softmax_precision" not in str(node)
    assert "attention" in kernels or not is_plain, kernels


def test_a_cache_outside_the_operator_gets_only_its_new_rows():
    model = parse_model(f"""{HEADER} g (float[2,4,S,16] q, float[2,2,S,16] k, float[2,2,16384,16] pk,
        float[2,2,16384,16] pv, int64[2] starts, int64[2] counts) => (y, nk, nv) {{
        v = Neg(k)  nk = TensorScatter(pk, k, starts)  nv = TensorScatter(pv, v, starts)
        y = Attention<is_causal=1>(q, nk, nv, "", "", "", counts) }}""")
    compiled, rng = tilestep.apply(model).compile(), np.random.default_rng(0)
    pages = [mmap.mmap(-1, 1 << 22) for _ in range(2)]
    ours = [np.frombuffer(x, "f").reshape(2, 2, -1, 16) for x in pages]
    theirs, starts = [np.zeros((2, 2, 30, 16), "f")] * 2, np.array([0, 3])
    for length in (20, 1, 2):
        q, k = (rng.standard_normal((2, heads, length, 16), "f") for heads in (4, 2))
        feeds = {"q": q, "k": k, "starts": starts, "counts": starts + length}
        wanted, *theirs = expected(model, feeds | {"pk": theirs[0], "pv": theirs[1]})
        apart = compiled(**feeds, pk=ours[0].copy(), pv=ours[1].copy()) if length == 2 else None
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        y, *_ = compiled(**feeds, pk=ours[0], pv=ours[1], out=(None, *ours))
        # Were a cache copied on its way, all of its 1,024 pages would be touched.
        assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 500
        assert_same([y, *(cache[:, :, :30] for cache in ours)], [wanted, *theirs], 1e-5)
        starts = starts + length
    assert_same(apart, [y, *ours], 0)
    for wrong in (-1, 16383):
        with pytest.raises(tilestep.InputError, match="place in its cache"):
            compiled(**feeds | {"starts": np.array([0, wrong])}, pk=ours[0], pv=ours[1])


def test_a_past_grows_where_it_lies():
    model = parse_model(f"""{HEADER} g (float[2,S,64] q, float[2,S,32] k, float[2,2,P,16] pk,
        float[2,2,P,16] pv) => (y, nk, nv) {{ v = Neg(k)
        y, nk, nv = Attention<is_causal=1, q_num_heads=4, kv_num_heads=2>(q, k, v, "", pk, pv) }}""")
    compiled, rng = tilestep.apply(model).compile(), np.random.default_rng(0)
    memories = rng.standard_normal((2, 64 * 30), "f")

    def caches(rows):
        return [own[: 64 * rows].reshape(2, 2, rows, 16) for own in memories]

    for held, length in ((0, 5), (5, 1), (6, 20)):
        new = [rng.standard_normal((2, length, width), "f") for width in (64, 32)]
        wanted = expected(model, dict(zip(("q", "k", "pk", "pv"), new + caches(held), strict=True)))
        results = compiled(*new, *caches(held), out=(None, *caches(held + length)))
        assert_same(results, wanted, 1e-5)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*checked")
    for seed in range(int(sys.argv[1])):
        print(seed, flush=True)
        test_random_options(seed)
