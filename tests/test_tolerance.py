"""An error budget chooses each layer's precision."""

import numpy as np
import onnx
import pytest
import test_onnx_runtime as in_runtime
import test_tvm_regions as tvm_regions
from mlir import ir
from onnx_support import parse_model, session_of, with_constants
from support import INPUTS, cli

import tilestep
from tilestep.plugin import tolerance
from tilestep.plugin.pipelines.passes import make_pass
from tilestep.plugin.reports.precisions import pareto_front
from tilestep.search.precision.search import PrecisionSearch

RNG = np.random.default_rng(0)


class MadeUp:
    """Layers of 1 s, whose errors at 16 bits are a fiftieth of those at 8."""

    def __init__(self, errors, speeds=(1, 0.7, 0.4)):
        self.added, self.speeds = np.outer(errors, [0, 0.02, 1]), np.array(speeds)

    def times(self):
        return np.tile(self.speeds, (3, len(self.added), 1))

    def mean_square(self, precisions):
        return float((self.added[np.arange(len(precisions)), precisions] ** 2).sum() / 9)

    def errors(self, precisions):
        return 3 * self.mean_square(precisions) ** 0.5 * np.array([0.9, 1, 1.1])

    def race(self, arrangements):
        return [float(self.speeds[each].sum()) for each in arrangements]


def search(runner, allowed):
    return PrecisionSearch(runner, ("f32", "int16", "int8"), allowed, 60).run()


def test_the_budget_goes_to_the_layers_that_need_least_of_it():
    found = search(MadeUp([1e-3] * 20 + [0.05, 3]), 1e-2)
    assert found.precisions.tolist() == [2] * 20 + [1, 0]
    assert "no room" in found.reasons[-1] and len(found.attempts) < 6
    assert [each.ending for each in found.attempts[:3]] == ["commit", "rollback", "commit"]
    assert pareto_front(found.attempts)[0] == (0, 22)


def test_a_precision_of_a_few_robust_layers_is_judged_by_their_errors():
    runner = MadeUp([1e-2] * 6 + [1] * 3)
    runner.added[:, 1] *= 25
    times = runner.times()
    times[:, :6, 1], times[:, 6:, 1] = 0.3, np.inf
    runner.times = lambda: times
    found = search(runner, 1.2e-2)
    assert found.precisions.tolist().count(1) == 3 and not found.precisions[6:].any()
    assert len(found.attempts) < 6


def test_where_nothing_is_faster_all_stays_in_f32():
    found = search(MadeUp([1e-5] * 3, speeds=(1, 1.01, 0.99)), 0.5)
    assert not found.precisions.any() and "faster" in found.reasons[0]


def two_layers(seed):
    """The second takes a small difference of large sums, which no narrow type can hold."""
    rng = np.random.default_rng(seed)
    model = parse_model("""g (float[24,64] x) => (float[24,32] a, float[24,16] b) {
        a = MatMul(x, u)  y = Add(x, offset)  b = MatMul(y, v) }""")
    u, v = rng.normal(size=(64, 32)).astype("f"), rng.normal(size=(64, 16))
    offset = np.float32([3e3, -3e3] * 32)
    return with_constants(model, u=u, v=v[::2].repeat(2, 0).astype("f"), offset=offset)


@pytest.fixture
def narrow_is_fast(monkeypatch):
    make_fast(monkeypatch, [1, 0.7, 0.4, 1, 1, 1, 1])


def make_fast(monkeypatch, seconds):
    """Of a layer in each precision, so that no result depends on the clock."""
    speeds = np.array(seconds)
    monkeypatch.setattr(
        tolerance._Runner,
        "times",
        lambda self: [np.where(self._offered, speeds, np.inf)] * np.ones((3, 1, 1)),
    )
    monkeypatch.setattr(
        tolerance._Runner, "race", lambda _, all: [float(speeds[x].sum()) for x in all]
    )


def samples(count):
    return [{"x": RNG.normal(size=(24, 64)).astype("f")} for _ in range(count)]


def test_a_choice_holds_is_recalled_for_its_own_weights_and_is_reported(narrow_is_fast, tmp_path):
    onnx.save(two_layers(0), path := tmp_path / "two.onnx")
    result = tilestep.tune(path, tolerance=2e-2, inputs=samples(8), trials=1)
    assert [layer.precision for layer in result.precisions.layers] == ["int8", "f32"]
    (unseen,), model = samples(1), result.compile()
    for ours, right in zip(model(**unseen), session_of(path).run(None, unseen), strict=True):
        assert np.abs(ours - right).max() < 2e-2 * np.abs(right).max()

    copy = "--db", tmp_path / "copy.db"
    assert cli("db", "export", "-o", tmp_path / "all.jsonl").returncode == 0
    assert cli("db", "import", tmp_path / "all.jsonl", *copy).returncode == 0
    assert tilestep.apply(two_layers(0), tolerance=2e-2, db=copy[1]).precisions == result.precisions
    assert tilestep.apply(path).precisions is None
    with pytest.warns(UserWarning, match="stays in f32"):
        assert all(
            x.algorithm != "stepped" for x in tilestep.apply(two_layers(1), tolerance=2e-2).layers
        )

    done = cli("report", path, "--tolerance", "2e-2", "-o", page := tmp_path / "report.html")
    assert done.returncode == 0, done.stderr
    assert all(words in page.read_text() for words in ("Pareto front", "no room", "int8 by int8"))


def test_layers_of_two_sizes_that_share_weights_run_under_every_choice(monkeypatch):
    """Only the one with few rows can narrow its weights alone."""
    model = parse_model("""g (float[24,64] x, float[2,64] z) => (float[24,32] a, float[2,32] b) {
        a = MatMul(x, w)  b = MatMul(z, w) }""")
    model = with_constants(model, w=RNG.normal(size=(64, 32)).astype("f"))
    make_fast(monkeypatch, [1, 1, 1, 0.5, 1, 1, 1])
    given = [each | {"z": each["x"][:2]} for each in samples(4)]
    for first in ("a", "b"):
        model.graph.node.sort(key=lambda node, first=first: node.output[0] != first)
        chosen = tilestep.apply(model, tolerance=1e-3, inputs=given).precisions
        assert [layer.precision for layer in chosen.layers] == ["int16-weights"]


def test_a_sample_that_the_search_never_saw_can_refuse_the_model(narrow_is_fast):
    model, given = two_layers(0), samples(4)
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0])
    given[3]["x"] += 1e3 * np.linalg.svd(weights)[0][:, -1]  # which the first layer cancels
    with pytest.raises(tilestep.TilestepError, match="never saw"):
        tilestep.apply(model, tolerance=2e-2, inputs=given)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"inputs": samples(3)}, "at least 4 different"),
        ({"inputs": samples(1) * 5}, "gave 1"),
        ({}, "needs at least 4"),
        ({"precision": "int8"}, "leave --precision out"),
        ({"tolerance": "5%"}, "between 0 and 1"),
    ],
)
def test_what_cannot_be_judged_is_refused(options, words):
    with pytest.raises(tilestep.InputError, match=words):
        tilestep.tune(two_layers(0), **{"tolerance": 1e-2} | options)


def test_the_passes_take_a_tolerance(narrow_is_fast, tmp_path):
    weights, paths = RNG.normal(size=(64, 32)).astype("f"), []
    text = f"""func.func @main(%x: tensor<24x64xf32>) -> tensor<24x32xf32> {{
      %w = arith.constant dense<"0x{weights.tobytes().hex()}"> : tensor<64x32xf32>
      %zero = arith.constant dense<0.0> : tensor<24x32xf32>
      %y = linalg.matmul ins(%x, %w : tensor<24x64xf32>, tensor<64x32xf32>)
                         outs(%zero : tensor<24x32xf32>) -> tensor<24x32xf32>
      return %y : tensor<24x32xf32> }}"""
    for number, sample in enumerate(samples(4)):
        np.savez(path := tmp_path / f"{number}.npz", arg0=sample["x"])
        paths.append(str(path))
    for options in ({"inputs": ";".join(paths)}, {}):  # the second recalls what the first found
        with ir.Context():
            module = ir.Module.parse(text)
            make_pass("tilestep-apply", {"tolerance": "3e-2", **options}).run(module.operation)
        assert "stepped" in str(module)
    x = samples(1)[0]["x"]
    error = np.abs(tilestep.apply(module).compile()(x) - x @ weights).max()
    assert 1e-4 < error / np.abs(x @ weights).max() < 3e-2


def test_in_tvm_the_whole_function_must_keep_the_tolerance(narrow_is_fast):
    weights, op = RNG.normal(size=(64, 32)).astype("f"), tvm_regions.op

    def built(last):
        module = tvm_regions.module_of(
            lambda _, x: last(op.matmul(x, tvm_regions.const(weights))), (24, 64)
        )
        return tvm_regions.built(module, tolerance=3e-2, inputs=samples(4))

    x = samples(1)[0]["x"]
    error = np.abs(built(lambda y: y)(x) - x @ weights).max()
    assert 1e-4 < error / np.abs(x @ weights).max() < 3e-2
    with pytest.raises(RuntimeError, match="magnify"):
        built(op.tan)


def test_a_stored_choice_opens_whole_and_stays_in_use():
    stored = INPUTS.with_name("stored")
    assert cli("db", "import", stored / "precisions_1.jsonl").returncode == 0
    assert cli("db", "export").stdout == (stored / "precisions_1.jsonl").read_text()
    result = tilestep.apply(stored / "precisions.onnx", tolerance=2e-2, target="avx2")
    assert [layer.algorithm == "stepped" for layer in result.layers] == [True, False]


@pytest.mark.filterwarnings("ignore:.*not supported")
def test_a_divided_model_must_keep_the_tolerance_as_a_whole(narrow_is_fast, tmp_path):
    def written(last):
        text = f"""m (float[24,64] x, float[64,32] w) => (float[24,32] y) {{
            a = MatMul (x, w)  b = com.microsoft.Trilu (a)  y = {last} (b) }}"""
        source = in_runtime.model_of(text, "w")
        tilestep.apply(source, tolerance=3e-2, inputs=samples(4)).save(tmp_path / "fast.onnx")
        return session_of(source), in_runtime.opened(tmp_path / "fast.onnx")

    (unseen,) = samples(1)
    right, ours = (session.run(None, unseen)[0] for session in written("Neg"))
    assert 1e-4 < np.abs(ours - right).max() / np.abs(right).max() < 3e-2
    with pytest.raises(tilestep.TilestepError, match="over the tolerance"):
        written("Tan")
