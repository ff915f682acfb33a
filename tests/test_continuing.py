"""What a user has decided by hand is kept by all that comes after."""

import numpy as np
import pytest
from onnx_support import assert_same, random_feeds, results_of, session_of
from small_networks import chain, with_weights
from support import ROOT, assert_close, network_of, parse, random_arguments, run_stock

import tilestep
from tilestep.passes.mlir.network import Network
from tilestep.schedules.rules import resolve

CONV = (ROOT / "examples" / "conv.mlir").read_text()
ON_MEMREFS = """
func.func @main(%a: memref<1x9x9x8xf32>, %w: memref<3x3x8x32xf32>, %o: memref<1x7x7x32xf32>) {
  linalg.conv_2d_nhwc_hwcf ins(%a, %w : memref<1x9x9x8xf32>, memref<3x3x8x32xf32>)
                           outs(%o : memref<1x7x7x32xf32>)
  return
}"""
GENERALIZE = "linalg-generalize-named-ops"
BUFFERIZE = "one-shot-bufferize{bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map}"
CONVOLVE = """linalg.conv_2d_nhwc_hwcf ins(%a, %w : tensor<1x9x9x8xf32>, tensor<3x3x8x32xf32>)
    outs(%o : tensor<1x7x7x32xf32>) -> tensor<1x7x7x32xf32>"""
TWINS = f"""
func.func @main(%a: tensor<1x9x9x8xf32>, %w: tensor<3x3x8x32xf32>, %o: tensor<1x7x7x32xf32>)
    -> (tensor<1x7x7x32xf32>, tensor<1x7x7x32xf32>) {{
  %first = {CONVOLVE}
  %second = {CONVOLVE}
  return %first, %second : tensor<1x7x7x32xf32>, tensor<1x7x7x32xf32>
}}"""


def after(passes, text=CONV):
    module = parse(text)
    tilestep.pass_manager(f"builtin.module({passes})", module.context).run(module.operation)
    return str(module)


def assert_computes_the_same(lowered, source):
    def result(text):
        arguments = random_arguments(source)
        returned = run_stock(text, *arguments)
        return arguments[-1] if returned is None else returned

    assert_close(result(lowered), result(source))


@pytest.mark.parametrize("source", [CONV, ON_MEMREFS], ids=["tensors", "memrefs"])
@pytest.mark.parametrize("between", ["", ",canonicalize,cse", f",{GENERALIZE}"])
@pytest.mark.parametrize(
    "decided", ["parallel(h=2) tile(k,24) tile(c,5)", "unroll(c,4)", "winograd(2,2) pack(output)"]
)
def test_a_later_pass_sees_the_whole_layer_and_its_decisions(source, between, decided):
    partial = after(f'tilestep-lower{{schedule="{decided}"}}{between}', source)
    (site,), (untouched,) = (network_of(text, is_whole=False).sites for text in (partial, source))
    assert (site.task, str(site.decided)) == (untouched.task, decided)


def decisions_in(text, is_whole=False):
    return [str(site.decided) for site in network_of(text, is_whole=is_whole).sites]


@pytest.mark.parametrize(
    "between",
    [
        f"{GENERALIZE},linalg-specialize-generic-ops",
        f"{GENERALIZE},linalg-fuse-elementwise-ops,canonicalize,cse,inline,strip-debuginfo",
        f"{GENERALIZE},linalg-fold-unit-extent-dims",
        f"{BUFFERIZE},{GENERALIZE}",
        "linalg-morph-ops{named-to-generic}",
        "one-shot-bufferize{bufferize-function-boundaries},drop-equivalent-buffer-results,symbol-dce",
    ],
)
@pytest.mark.parametrize("decided", ["direct", "winograd(2,2) reorder(t,k) pack(weights)"])
def test_a_decision_survives_passes_that_rebuild_the_op(between, decided):
    assert decisions_in(after(f'tilestep-lower{{schedule="{decided}"}},{between}')) == [decided]


def test_stages_on_memrefs_are_right():
    schedule = "winograd(3,2) vectorize(k,4) pack(weights) pack(output) unroll(c,3) tile(t,5)"
    assert_computes_the_same(
        after(f'tilestep-lower{{schedule="{schedule}"}}', ON_MEMREFS), ON_MEMREFS
    )


def test_equal_layers_keep_their_own_decisions():
    with tilestep.Lowering(parse(TWINS), index=1) as lowering, lowering.transaction() as step:
        step.apply("direct tile(k,16)")
        assert decisions_in(after(GENERALIZE, step.ir)) == ["", "direct tile(k,16)"]
    assert decisions_in(after('tilestep-lower{schedule="direct"},cse', TWINS)) == ["direct"]


@pytest.mark.parametrize("between", ["convert-linalg-to-loops", f"{GENERALIZE},convert-scf-to-cf"])
def test_a_decision_that_cannot_be_kept_is_an_error(between):
    changed = after(f'tilestep-lower{{schedule="tile(k,16)"}},{between}', ON_MEMREFS)
    with pytest.raises(tilestep.InputError, match=r"`tile\(k,16\)` was decided for a layer"):
        tilestep.apply(parse(changed))


def test_a_layer_on_a_part_of_a_buffer_stays_there_when_views_are_merged():
    part = "memref<1x7x7x32xf32, strided<[2016, 224, 32, 1], offset: 224>>"
    source = f"""
    func.func @main(%a: memref<1x11x9x8xf32>, %w: memref<3x3x8x32xf32>, %o: memref<1x9x7x32xf32>) {{
      %x = memref.subview %a[0, 1, 0, 0] [1, 9, 9, 8] [1, 1, 1, 1] : memref<1x11x9x8xf32> to memref<1x9x9x8xf32, strided<[792, 72, 8, 1], offset: 72>>
      %y = memref.subview %o[0, 1, 0, 0] [1, 7, 7, 32] [1, 1, 1, 1] : memref<1x9x7x32xf32> to {part}
      linalg.conv_2d_nhwc_hwcf ins(%x, %w : memref<1x9x9x8xf32, strided<[792, 72, 8, 1], offset: 72>>, memref<3x3x8x32xf32>) outs(%y : {part})
      return
    }}"""
    passes = 'tilestep-lower{schedule="tile(h,1)"},fold-memref-alias-ops,tilestep-apply'
    assert_computes_the_same(after(passes, source), source)


def test_a_decided_product_is_not_fused_into_attention():
    text = """g (float[64,32] q, float[32,64] k, float[64,32] v) => (float[64,32] y) {
        scores = MatMul(q, k)
        weights = Softmax(scores)
        y = MatMul(weights, v)
    }"""
    for index in range(2):
        with tilestep.Lowering(with_weights(text), index=index) as lowering:
            assert decisions_in(lowering.ir, is_whole=True) == []
            with lowering.transaction() as step:
                step.apply("tile(k,16)")
                assert decisions_in(step.ir, is_whole=True)[index] == "tile(k,16)"


@pytest.mark.parametrize("source", [CONV, ON_MEMREFS], ids=["tensors", "memrefs"])
@pytest.mark.parametrize("finish", ["tilestep-apply", "tilestep-tune{trials=6}"])
def test_the_passes_keep_what_was_decided(finish, source, monkeypatch):
    used, real = [], Network.lower

    def lower(network, choose, ways):
        used.extend(map(choose, network.sites))
        return real(network, choose, ways)

    monkeypatch.setattr(Network, "lower", lower)
    first, second = "vectorize(k,4) tile(c,5)", "unroll(s,3)"
    passes = [f'tilestep-lower{{schedule="{text}"}}' for text in (first, second)]
    lowered = after(",".join([*passes, GENERALIZE, finish]), source)
    assert set(tilestep.Schedule.parse(f"{first} {second}")) <= set(used[0])
    assert decisions_in(lowered) == []
    assert "tilestep.loop" not in lowered
    assert "tilestep.decided" not in lowered
    assert_computes_the_same(lowered, source)


def test_records_count_only_if_they_keep_the_decisions():
    (free,) = tilestep.tune(parse(CONV), trials=4).layers
    partial = after('tilestep-lower{schedule="tile(c,5)"}')
    (guessed,) = tilestep.apply(parse(partial)).layers
    assert (guessed.trials, "tile(c,5)" in guessed.schedule) == (0, True)
    (bound,) = tilestep.tune(parse(partial), trials=3).layers
    assert (bound.origin, bound.trials, "tile(c,5)" in bound.schedule) == ("measured", 3, True)
    assert tilestep.apply(parse(partial)).layers[0].schedule == bound.schedule
    assert tilestep.apply(parse(CONV)).layers[0].trials == free.trials + 3


def test_a_lowering_compiles_and_saves_what_it_has_committed(tmp_path, monkeypatch):
    used, real = [], Network.compile

    def compile_(network, choose, *rest):
        used[:] = map(choose, network.sites)
        return real(network, choose, *rest)

    monkeypatch.setattr(Network, "compile", compile_)
    model = chain()
    feeds = random_feeds(model)
    expected = session_of(model).run(None, feeds)
    with tilestep.Lowering(model, index=1) as lowering:
        with lowering.transaction() as step:
            step.apply("vectorize(k) registers(k=8,w=3) tile(c,5)")
            step.commit()
        assert_same(results_of(lowering.compile(), feeds), expected)
        plan = resolve(lowering.task, lowering.schedule)
        assert used[1] == plan.family.spell_out(plan) != used[0]
        for name in ("model.so", "model.mlir"):
            lowering.save(tmp_path / name)
    assert_same(results_of(tilestep.load(tmp_path / "model.so"), feeds), expected)
    assert_same([run_stock((tmp_path / "model.mlir").read_text(), *feeds.values())], expected)


def test_a_matrix_product_is_shown_and_scheduled_as_one():
    text = """g (float[8,40,120] a, float[8,32,24] b) => (float[8,40,24] y) {
        shared = MatMul(a, w)
        y = MatMul(shared, b)
    }"""
    result = tilestep.apply(with_weights(text, w=(120, 32)))
    shared, batched = result.layers
    assert shared.problem == "matmul 320x120 by 120x32"
    assert batched.problem == "matmul 40x32 by 32x24 batch 8"
    extents = resolve(result.tasks[0], tilestep.Schedule.parse(shared.schedule)).nest.extents
    assert (extents["w"], np.prod([extents[axis] for axis in "ngdh"])) == (320, 1)
