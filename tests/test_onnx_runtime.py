"""Models that are written for ONNX Runtime. The reference is always its run of the source."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_support import assert_same, parse_model, random_feeds, session_of, with_constants
from support import cli

import tilestep
from tilestep.plugin import ort
from tilestep.plugin.api import results_for
from tilestep.plugin.options import Options

pytestmark = pytest.mark.filterwarnings("ignore:.*not supported")
HEADER = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1, "ai.onnx.ml" : 3]>'
# A skip connection and shape arithmetic cross the foreign node, and one result's size needs data.
DIVIDED = """m (float[n,4,h,w] x, float[8,4,3,3] a, float[8,8,1,1] b) => (float[n,8,?] y, int64[4,?] places) {
  c = Conv <pads = [1, 1, 1, 1]> (x, a)
  r = Relu (c)
  s = Shape <end = 2> (r)
  skip = Tanh (c)
  [odd] t = com.microsoft.Trilu (r)
  d = Conv (t, b)
  e = Add (d, skip)
  rest = Constant <value_ints = [-1]> ()
  shape = Concat <axis = 0> (s, rest)
  y = Reshape (e, shape)
  places = NonZero (t)
}"""
WHOLE = """m (float[2,16] x, float[16,8] a, float unused) => (float[2,8] y, float[2,16] x, bool[2,8] z) {
  y = MatMul (x, a)
  z = IsNaN (y)
}"""


def model_of(text, *weights, seed=0):
    model = parse_model(HEADER + text)
    feeds = random_feeds(model, seed=seed) if weights else {}
    return with_constants(model, **{name: feeds[name] for name in weights})


def opened(path, *others, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    for each in others or [path]:
        options.register_custom_ops_library(str(each.with_suffix(".so")))
    return onnxruntime.InferenceSession(str(path), options)


def kinds_in(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def assert_agrees(session, source, *shapes):
    feeds = random_feeds(source, shapes)
    assert_same(session.run(None, feeds), session_of(source).run(None, feeds))


@pytest.fixture(scope="module")
def divided(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("divided"), model_of(DIVIDED, "a", "b")
    onnx.helper.set_model_props(source, {"labels": "cat,dog"})
    onnx.save(source, folder / "source.onnx")
    options = "--shape", "1x4x48x48", "--db", folder / "records.db"
    done = cli("apply", folder / "source.onnx", "-o", folder / "fast.onnx", *options)
    assert done.returncode == 0, done.stderr
    assert "Trilu at odd: left to ONNX Runtime" in done.stdout and "warning" not in done.stderr
    return source, folder / "fast.onnx"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("whole"), model_of(WHOLE, "a")
    result = tilestep.apply(source, db=folder / "records.db")
    result.save(folder / "fast.onnx")
    return source, folder / "fast.onnx", result


def test_a_foreign_node_stays_between_two_regions(divided):
    source, path = divided
    assert kinds_in(path) == ["Region0", "Trilu", "Region1"]
    written = onnx.load(path)
    assert not written.graph.initializer and written.metadata_props == source.metadata_props
    assert (written.graph.input, written.graph.output) == (source.graph.input, source.graph.output)
    session = opened(path)
    for shape in ((1, 4, 48, 48), (3, 4, 5, 9)):
        assert_agrees(session, source, shape)


def test_a_whole_model_is_one_operator(whole):
    source, path, _ = whole
    assert kinds_in(path) == ["Region0"]
    assert_agrees(opened(path), source)


def test_several_models_and_calls_run_at_once_on_the_sessions_threads(divided, whole):
    both = divided[1], whole[1]
    sessions = [opened(path, *both, threads=2) for path in both]
    before = len(os.listdir("/proc/self/task"))
    assert_agrees(sessions[0], divided[0], (1, 4, 96, 96))
    assert len(os.listdir("/proc/self/task")) <= before
    jobs = [(sessions[0], divided[0], (2, 4, 40 + i, 50)) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda job: assert_agrees(*job), jobs + [(sessions[1], whole[0])] * 8))


def test_a_model_refuses_the_library_of_other_weights(whole, tmp_path):
    tilestep.apply(model_of(WHOLE, "a", seed=1)).save(other := tmp_path / "fast.onnx")
    with pytest.raises(Exception, match="not a registered function/op"):
        opened(whole[1], other)


def test_it_is_served_without_tilestep(whole):
    code = """import sys; sys.modules["tilestep"] = None
import numpy as np, onnxruntime as ort
(options := ort.SessionOptions()).register_custom_ops_library("./fast.so")
feeds = {"x": np.ones((2, 16), "f"), "unused": np.zeros((), "f")}
print(ort.InferenceSession("fast.onnx", options).run(None, feeds)[0].sum())"""
    total = subprocess.check_output([sys.executable, "-c", code], cwd=whole[1].parent)
    weights = onnx.numpy_helper.to_array(whole[0].graph.initializer[0])
    assert float(total) == pytest.approx(2 * weights.sum(), abs=1e-3)


def test_values_that_cannot_pass_stay_and_failures_name_their_node(tmp_path):
    text = """m (string[n] words, int64[n] ids, float[5,8] table, float[8,8] a) => (float[] y, string[n] same) {
      same = Identity (words)
      [embed] rows = Gather (table, ids)
      p = MatMul (rows, a)
      list = SequenceConstruct (p, p)
      longer = SequenceInsert (list, rows)
      at = Constant <value_int = 0> ()
      last = ArgMin <keepdims = 0> (ids)
      q = SequenceAt (longer, last)
      y = Squeeze (q)
    }"""
    weights = np.random.default_rng(0).standard_normal((13, 8), np.float32)
    source = with_constants(parse_model(HEADER + text), table=weights[:5], a=weights[5:])
    samples = [{"words": np.array(["a"] * n, object), "ids": np.arange(n)} for n in (3, 1)]
    result = tilestep.apply(source, inputs=samples)
    with pytest.raises(tilestep.InputError):
        result.compile()
    result.save(path := tmp_path / "fast.onnx")
    assert "Region0" in kinds_in(path) and "MatMul" not in kinds_in(path)
    session = opened(path)
    for feeds in samples:
        assert_same(session.run(["y"], feeds), session_of(source).run(["y"], feeds))
    with pytest.raises(Exception, match="embed: an index is out of range"):
        session.run(None, samples[1] | {"ids": np.array([5])})


def test_tune_keeps_only_the_regions_that_pay(tmp_path, monkeypatch):
    def race(draft, models, calls):
        """The model runs faster with one region, and slower with the other."""
        assert real(draft, models, calls).keys() == models.keys()
        kinds = {name: kinds_in(path) for name, path in models.items()}
        return {name: 2 - (good in own) + (bad in own) for name, own in kinds.items()}

    real = ort._Draft._race
    monkeypatch.setattr(ort, "_RACE_SECONDS", 0)
    monkeypatch.setattr(ort._Draft, "_race", race)
    source = model_of(text := DIVIDED.replace("n,4,h,w", "1,4,6,6").replace("n,8", "1,8"), "a", "b")
    result = tilestep.tune(source, trials=1, algorithms="direct")
    for number in range(2):
        good, bad = f"Region{1 - number}", f"Region{number}"
        with pytest.warns(UserWarning, match=f"region {number + 1}: left to ONNX Runtime"):
            result.save(path := tmp_path / f"fast{number}.onnx")
        kinds = kinds_in(path)
        assert [kinds.count(kind) for kind in ("Region0", "Region1", "Conv")] == [1, 0, 1]
        assert ("Tanh" in kinds) == (bad == "Region0")
        assert_agrees(opened(path), source)
    # The latest race holds, also for other weights.
    retrained = model_of(text, "a", "b", seed=1)
    with pytest.warns(UserWarning, match="region 2: left to ONNX Runtime, as `tune` found"):
        tilestep.apply(retrained, algorithms="direct").save(path)
    assert kinds_in(path) == kinds
    assert_agrees(opened(path), retrained)


def test_each_session_reads_the_external_weights_beside_its_library(tmp_path):
    old, new = (model_of(WHOLE, "a", seed=seed) for seed in (0, 1))
    tilestep.apply(old, weights="external").save(path := tmp_path / "fast.onnx")
    first = opened(path)
    onnx.save(new, tmp_path / "new.onnx")
    weights = path.with_suffix(".safetensors")
    assert cli("weights", tmp_path / "new.onnx", "-o", weights).returncode == 0
    assert_agrees(opened(path), new)
    assert_agrees(first, old)
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(Exception, match=r"fast\.safetensors: .*'a'"):
        opened(path)
    with pytest.raises(tilestep.InputError, match="without such a node"):
        tilestep.apply(model_of(DIVIDED, "a", "b"), weights="external")


def test_a_rank_that_depends_on_the_sizes_is_the_sources(tmp_path):
    text = "m (float[n,8] x, float[8,4] a) => (float[] y) { p = MatMul (x, a) y = Squeeze (p) }"
    source = model_of(text, "a")
    (result,) = results_for([source], Options(), is_whole=True, measure=False, divides=True)
    result.save(path := tmp_path / "fast.onnx")
    assert kinds_in(path) == ["Region0", "Squeeze"]
    assert_agrees(opened(path), source, (1, 8))


def test_a_model_with_nothing_for_us_is_accepted(tmp_path):
    source = model_of("m (float[3,3] x) => (float y) { y = Det (x) }")
    onnx.save(source, given := tmp_path / "source.onnx")
    done = cli("apply", given, "-o", tmp_path / "out.onnx")
    assert "all of its nodes are left to ONNX Runtime" in done.stderr
    assert_agrees(opened(tmp_path / "out.onnx"), source)
    with pytest.raises(tilestep.InputError, match=r"operator Det .*ends in \.onnx"):
        tilestep.apply(given)


def test_large_weights_that_stay_go_to_a_file_of_their_own(tmp_path, monkeypatch):
    text = "m (float[3,3] x, float[200,200] a) => (float[200,200] y) { d = Det (x) y = Mul (d, a) }"
    monkeypatch.setattr(ort, "_MOST_INSIDE", 1000)
    monkeypatch.chdir(tmp_path)
    source = model_of(text, "a")
    (result,) = results_for([source], Options(), is_whole=True, measure=False, divides=True)
    for _ in range(2):
        with pytest.warns(UserWarning, match="all of its nodes"):
            result.save("out.onnx")
    assert os.path.getsize("out.onnx") < 1000 < os.path.getsize("out.onnx.data") == 4 * 200 * 200
    assert_agrees(opened(tmp_path / "out.onnx"), source)


def test_a_wrong_model_is_not_written(whole, tmp_path, monkeypatch):
    results_of = ort.runs.results_of
    monkeypatch.setattr(ort.runs, "results_of", lambda *x: [y[::-1] for y in results_of(*x)])
    with pytest.raises(tilestep.TilestepError, match=r"'y' is off .*nothing was written"):
        whole[2].save(tmp_path / "fast.onnx")
    assert not list(tmp_path.glob("*fast*"))


def test_the_source_is_never_replaced(whole, tmp_path):
    onnx.save(whole[0], path := tmp_path / "source.onnx")
    with pytest.raises(tilestep.InputError, match="name another output"):
        tilestep.apply(path).save(path)
    with pytest.raises(tilestep.InputError, match="only an ONNX model"):
        tilestep.apply("mb1ic4ih4oc4kh1").save(path)
    assert onnx.load(path) == whole[0]
