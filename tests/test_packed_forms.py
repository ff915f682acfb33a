"""The forms that other pipelines write: packed layouts, dynamic strides, softmax and attention."""

import runpy

import numpy as np
import pytest
from support import INPUTS, ROOT, assert_close, network_of, parse, random_arguments, run_stock

import tilestep

Function = runpy.run_path(ROOT / "benchmarks" / "spellings.py")["Function"]
BUFFERIZE = "one-shot-bufferize{bufferize-function-boundaries}"
TO_PLAIN_MEMREFS = BUFFERIZE.replace("}", " function-boundary-type-conversion=identity-layout-map}")
NCHWC = "n C h+r w+s c, K C r s c k -> n K h w k"


def after(passes, text):
    module = parse(text)
    tilestep.pass_manager(f"builtin.module({passes})", module.context).run(module.operation)
    return str(module)


def kernels_of(text):
    """The kind of each kernel that the passes make. No op may be left to upstream's loops."""
    network = network_of(text, is_whole=False)
    kinds = [str(node).split()[0] for node in network.graph.nodes]
    assert network.skipped == []
    return kinds


def check(text, reference, *, library=True):
    """Against NumPy. Returns what the pass makes."""
    arguments = random_arguments(text)
    expected, lowered = reference(*arguments), after("tilestep-apply", text)
    assert_close(run_stock(lowered, *(x.copy() for x in arguments)), expected)
    if library:
        assert_close(tilestep.apply(parse(text)).compile()(*arguments), expected)
    return lowered


def convolve_blocks(x, w):
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:4], (2, 3))
    return np.einsum("nChwcrs,KCrsck->nKhwk", windows, w)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("name", "kernels", "reference"),
    [
        ("einsum_qkv", ["matmul"], lambda a, b: np.einsum("bsd,dhe->bshe", a, b)),
        ("nchwc", ["copy", "copy", "conv", "copy"], convolve_blocks),
        ("pack_mmt4d", ["matmul"], np.matmul),
        (
            "default_bufferized",
            ["conv"],
            lambda x, w: convolve_blocks(x[:, None], w[None, None])[:, 0],
        ),
    ],
)
def test_a_form_from_a_real_pipeline(name, kernels, reference):
    text = (INPUTS / "faults" / f"{name}.mlir").read_text()
    assert kernels_of(text) == kernels
    assert "linalg.generic" not in check(text, reference)


@pytest.mark.parametrize(
    ("indices", "rows", "passes"),
    [
        ("bsd,dhe->bhse", 3, BUFFERIZE),
        ("bshd,bthd->bhst", 3, ""),
        ("bsd,hed->besh", "?", ""),
        ("bsd,hed->besh", "?", TO_PLAIN_MEMREFS),
        ("bMKmk,bNKnk->bMNmn", 3, ""),
    ],
)
def test_an_einsum(indices, rows, passes):
    f = Function(b=2, s=rows, t=5, d=6, h=4, e=3, M=2, N=3, K=2, m=4, n=5, k=3)
    spaced = " ".join(indices).replace("- >", "->")
    factors = (f.argument(f.shape(each)) for each in spaced.partition("->")[0].split(","))
    text = after(passes, f.returning(f.product(spaced, *factors)))
    assert kernels_of(text).count("matmul") == 1
    check(text, lambda a, b: np.einsum(indices, a, b), library=passes == TO_PLAIN_MEMREFS)


@pytest.mark.parametrize("filters", ["h", "h e"])
def test_weights_in_a_global_stay_constant(filters):
    f = Function(s=5, d=6, h=4, e=3)
    x, init = f.argument(f.shape("s d")), f.argument(f.shape(f"s {filters}"))
    y = f.product(f"s d, {filters} d -> s {filters}", x, f.constant(f.shape(f"{filters} d")), init)
    text = after(BUFFERIZE, f.returning(y))
    assert network_of(text, is_whole=False).sites[0].task.problem.constant_weights
    check(text, lambda x, init: init + np.inner(x, f.constants[0]), library=False)


@pytest.mark.parametrize(("rows", "tiles"), [(13, 2), ("?", "?/8")])
def test_packs_that_pad_leave_the_task_of_the_plain_layer(rows, tiles):
    def layer(is_packed):
        f = Function(b=2, m=rows, k=9, n=21, M=tiles, N=3, i=8, j=8)
        x, w = f.argument(f.shape("b m k")), f.constant(f.shape("b k n"))
        if not is_packed:
            return f, f.named("batch_matmul", x, w, f.shape("b m n"))
        x, w = f.pack(x, {1: 8, 2: 2}), f.pack(w, {2: 8, 1: 2}, [0, 2, 1])
        y = f.named("batch_mmt4d", x, w, f.shape("b M N i j"))
        return f, f.unpack(y, {1: 8, 2: 8}, f.shape("b m n"))

    plain, packed = (f.returning(y) for f, y in map(layer, (False, True)))
    assert network_of(packed).sites[0].task == network_of(plain).sites[0].task
    lowered = check(packed, lambda x: x @ layer(True)[0].constants[0], library=False)
    assert "linalg." not in lowered


def test_layers_in_blocks_stay_plain_between_one_another():
    f = Function(n="?", C=2, K=2, c=4, k=4, h=6, w=6, r=3, s=3)
    x = first = f.argument(f.shape("n C h w c"))
    for _ in range(2):
        x = f.product(NCHWC, f.pad(x, [0, 0, 1, 1, 0]), f.constant(f.shape("K C r s c k")))
        x = f.bias_and_relu(x, "n K h w k", "K k")
    twice = "n K h w k, n K h w k -> n K h w k"
    text = f.returning(f.generic(twice, [x, first], "%y = arith.addf %a, %b : f32"))

    def reference(first):
        x = first
        for w, bias in zip(f.constants[::2], f.constants[1::2], strict=True):
            x = convolve_blocks(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)]), w)
            x = np.maximum(x + bias[:, None, None], 0)
        return x + first

    assert kernels_of(text) == ["copy", "conv", "conv", "copy"]
    assert all(site.task.problem.constant_weights for site in network_of(text).sites)
    assert "tensor.pad" not in check(text, reference)


def test_a_product_in_a_loop_writes_into_what_the_loop_carries():
    kind = "tensor<2x3x4x4xf32>"
    text = f"""func.func @main(%x: {kind}, %w: tensor<3x3x4x4xf32>) -> {kind} {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %y = scf.for %i = %c0 to %c2 step %c1 iter_args(%a = %x) -> {kind} {{
        %b = linalg.mmt4d ins(%a, %w : {kind}, tensor<3x3x4x4xf32>) outs(%a : {kind}) -> {kind}
        scf.yield %b : {kind}
      }}
      return %y : {kind}
    }}"""

    def reference(x, w):
        for _ in range(2):
            x = x + np.einsum("MKmk,NKnk->MNmn", x, w)
        return x

    assert "linalg.mmt4d" not in check(text, reference, library=False)


def test_a_pack_without_a_product_is_a_kernel():
    f = Function()
    text = f.returning(f.pack(f.argument([16, 6]), {0: 8, 1: 2}))
    assert kernels_of(text) == ["copy"]
    check(text, lambda x: x.reshape(2, 8, 3, 2).transpose(0, 2, 1, 3))


ANY = "memref<?x?xf32, strided<[?, ?], offset: ?>>"
ON_ANY_STRIDES = f"""func.func @main(%a: {ANY}, %b: {ANY}, %c: {ANY}) {{
  linalg.matmul ins(%a, %b : {ANY}, {ANY}) outs(%c : {ANY})
  return
}}"""
VIEWS = {
    "plain": lambda m: (m[:35].reshape(5, 7), m[100:142].reshape(7, 6), m[200:230].reshape(5, 6)),
    "gaps": lambda m: (
        m[:70].reshape(5, 14)[:, ::2],
        m[100:142].reshape(6, 7).T,
        m[200:240].reshape(5, 8)[:, 1:7],
    ),
    "backward": lambda m: (*VIEWS["plain"](m)[:2], m[200:230].reshape(5, 6)[::-1, ::-1]),
    "overlap behind the start": lambda m: (
        *VIEWS["plain"](m)[:2],
        m[130:160].reshape(5, 6)[::-1, ::-1],
    ),
    "one row for all": lambda m: (
        *VIEWS["plain"](m)[:2],
        np.lib.stride_tricks.as_strided(m[200:], (5, 6), (0, 4)),
    ),
}


@pytest.fixture(scope="module")
def on_any_strides():
    return after("tilestep-apply", ON_ANY_STRIDES)


@pytest.mark.parametrize("views", VIEWS)
def test_strides_are_checked_at_run_time(views, on_any_strides):
    assert "tilestep.schedule" in on_any_strides
    actual = np.random.default_rng(0).uniform(-1, 1, 300).astype(np.float32)
    a, b, c = VIEWS[views](expected := actual.copy())
    for i, j, k in np.ndindex(5, 6, 7):
        c[i, j] += a[i, k] * b[k, j]
    run_stock(on_any_strides, *VIEWS[views](actual))
    assert_close(actual, expected)


def test_a_packed_product_that_feeds_itself_keeps_its_order():
    kind = "memref<2x2x2x2xf32>"
    text = f"""func.func @main(%a: {kind}, %b: {kind}, %c: {kind}) {{
      linalg.mmt4d ins(%a, %b : {kind}, {kind}) outs(%c : {kind})
      return
    }}"""
    assert tilestep.apply(parse(text.replace("outs(%c", "outs(%a"))).skipped
    (actual, b, _), (expected, *_) = random_arguments(text), random_arguments(text)
    run_stock(after("tilestep-apply", text), actual, b, actual)
    run_stock(text, expected, b, expected)
    assert_close(actual, expected)


def attention():
    f = Function(b=2, h=2, q=9, k=11, d=8)
    q, k, v = (f.argument(f.shape(f"b {length} h d")) for length in "qkk")
    weights = f.softmax(f.product("b q h d, b k h d -> b h q k", q, k))
    return f.returning(f.product("b h q k, b k h d -> b q h d", weights, v))


def test_attention_is_one_kernel_unless_its_products_are_lowered_by_hand():
    def reference(q, k, v):
        return np.einsum("bhqk,bkhd->bqhd", softmax(np.einsum("bqhd,bkhd->bhqk", q, k)), v)

    assert kernels_of(attention()) == ["attention"]
    assert "linalg." not in check(attention(), reference)
    decided = after('tilestep-lower{schedule="tile(c,4)"}', attention())
    assert "linalg.softmax" in decided
    assert [k for k in kernels_of(decided) if k != "copy"] == ["matmul", "softmax", "matmul"]
    check(decided, reference, library=False)


def test_softmax_and_a_norm_are_kernels():
    f = Function(m="?", n=37)
    text = f.returning(f.layer_norm(f.argument(["?", 37])))
    assert kernels_of(text) == ["norm"]
    check(text, lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5))
    f = Function()
    text = f.returning(f.softmax(f.argument([3, 37])))
    assert kernels_of(text) == ["softmax"]
    check(text, softmax, library=False)


@pytest.mark.parametrize(
    ("op", "start", "reference"),
    [
        ("maxnumf", "0xFFC00000", lambda x: x - np.fmax.reduce(x, 1, keepdims=True)),
        ("maximumf", "-3.40282347E+38", lambda x: x - x.max(1, keepdims=True, initial=-3.4e38)),
    ],
)
def test_a_maximum_keeps_its_meaning_outside_a_softmax(op, start, reference):
    f = Function(m=3, n=20)
    x = f.argument([3, 20])
    top = f.generic("m n -> m", [x], f"%y = arith.{op} %a, %out : f32", f.filled([3], start))
    text = f.returning(f.generic("m n, m -> m n", [x, top], "%y = arith.subf %a, %b : f32"))
    (x,) = random_arguments(text)
    x[0, 3], x[1] = np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        assert_close(run_stock(after("tilestep-apply", text), x.copy()), reference(x))


def test_the_softmax_of_pytorch_which_also_finds_the_largest_place():
    f = Function(m=3, n=20)
    x, lowest = f.argument([3, 20]), f.filled([3], "0xFF800000")
    top = f.op([3], "TOP")
    powers = f.generic(
        "m n, m -> m n", [x, top], "%less = arith.subf %a, %b : f32\n%y = math.exp %less : f32"
    )
    total = f.generic("m n -> m", [powers], "%y = arith.addf %a, %out : f32", f.filled([3]))
    text = f.returning(f.generic("m n, m -> m n", [powers, total], "%y = arith.divf %a, %b : f32"))
    text = text.replace(
        f"{top} = TOPtensor<3xf32>",
        f"""%first = arith.constant dense<0> : tensor<3xi64>
        {top}, %place = linalg.generic {{iterator_types = ["parallel", "reduction"], indexing_maps =
            [affine_map<(m, n) -> (m, n)>, affine_map<(m, n) -> (m)>, affine_map<(m, n) -> (m)>]}}
            ins({x} : tensor<3x20xf32>) outs({lowest}, %first : tensor<3xf32>, tensor<3xi64>) {{
          ^bb0(%a: f32, %most: f32, %at: i64):
            %n = linalg.index 1 : index
            %here = arith.index_cast %n : index to i64
            %y = arith.maximumf %a, %most : f32
            %is_more = arith.cmpf ogt, %a, %most : f32
            %best = arith.select %is_more, %here, %at : i64
            linalg.yield %y, %best : f32, i64
        }} -> (tensor<3xf32>, tensor<3xi64>)""",
    )
    assert kernels_of(text) == ["softmax"]
    check(text, softmax, library=False)
