"""Real inputs for the check, and what a command says of its stages and its library's time."""

import io
import json
import zipfile

import numpy as np
import onnx
import pytest
from onnx_support import parse_model
from support import cli, parse
from test_onnx_check import network, spoil

import tilestep
from tilestep.passes.check import calls
from tilestep.passes.onnx.language.scalars import where

IMAGE = np.random.default_rng(0).normal(0, 1, (1, 4, 9, 7)).astype("f")
GATHER = """func.func @main(%x: tensor<?xf32>, %i: i64) -> f32 {
  %seven = arith.constant 7 : i64
  %is_seven = arith.cmpi eq, %i, %seven : i64
  cf.assert %is_seven, "it must be seven"
  %at = arith.index_cast %i : i64 to index
  %y = tensor.extract %x[%at] : tensor<?xf32>
  return %y : f32
}"""


def test_a_fault_that_only_a_sample_shows_is_refused(monkeypatch):
    model = parse_model("g (float[4] x) => (y) {[size] y = Abs(x)}")
    spoil(monkeypatch, "Abs", lambda value: where(value > 100, value * 2, value))
    mild, wild = {"x": np.float32([1, 2, 3, 4])}, {"x": np.float32([1, 2, 3, 400])}
    tilestep.apply(model, inputs=[mild]).compile()
    with pytest.raises(tilestep.TilestepError, match=r"on inputs\[1\] .*'size' \(Abs\)"):
        tilestep.apply(model, inputs=[mild, wild]).compile()


@pytest.mark.filterwarnings("error")
def test_sources_that_cannot_run_on_noise_are_checked_on_samples():
    model = parse_model("g (float[2,6] x, int64[2] s) => (y) {y = Reshape<allowzero=1>(x, s)}")
    for source, sample in (
        (model, {"s": [3, 4], "x": np.ones((2, 6), "f")}),
        (parse(GATHER), {"arg0": np.arange(9, dtype="f"), "arg1": 7}),
    ):
        result = tilestep.apply(source, inputs=[sample])
        result.compile()
        assert (result.proof.samples, result.proof.shapes) == (("inputs[0]",), ())


def test_a_sample_whose_values_the_model_refuses_is_an_error():
    model = parse_model("g (float[4] x, int64[1] i) => (y) {y = Gather(x, i)}")
    with pytest.raises(tilestep.InputError, match=r"inputs\[0\]: model cannot run on it"):
        tilestep.apply(model, inputs=[{"x": np.ones(4, "f"), "i": [9]}]).compile()


def test_the_first_sample_gives_the_sizes_unless_a_shape_does():
    def layers(**options):
        return [each.problem for each in tilestep.apply(network("H,W"), **options).layers]

    samples = [{"x": IMAGE}, {"x": IMAGE[..., :5]}]
    assert layers(inputs=samples) == layers(shapes="1x4x9x7")
    assert layers(inputs=samples, shapes="1x4x6x6") == layers(shapes="1x4x6x6")


def test_the_command_takes_files_and_prints_its_stages_into_a_pipe(tmp_path):
    onnx.save(network("H,W"), tmp_path / "net.onnx")
    np.savez(tmp_path / "a.npz", x=IMAGE)
    np.savez_compressed(tmp_path / "b.npz", x=IMAGE[..., :5].astype(">f4"))
    samples = "--inputs", tmp_path / "a.npz", "--inputs", tmp_path / "b.npz"
    done = cli(
        "tune", tmp_path / "net.onnx", "--trials", 1, *samples, "-o", tmp_path / "n.so", "--json"
    )
    assert done.returncode == 0, done.stderr
    check = json.loads(done.stdout)["inputs"][0]["check"]
    assert (check["samples"], check["timed_at"]) == (list(map(str, samples[1::2])), "1x4x9x7")
    stages = [line.split("] ")[1].split()[0] for line in done.stderr.splitlines() if line[0] == "["]
    assert [x for x in stages if "%" not in x] == ["tuning", "compiling", "checking", "linking"]


def test_the_printed_time_is_that_of_the_tuned_size(monkeypatch):
    """The clock counts the pixels of the call."""
    monkeypatch.setattr(calls, "timer_of", lambda call: lambda _: float(call.args[0].size))
    result = tilestep.tune(network("H,W"), trials=1)
    result.compile()
    assert result.chosen_shapes == [{"x": (1, 4, 224, 224)}]
    assert (result.proof.seconds, result.proof.timed_at) == (4 * 224 * 224, "1x4x224x224")


def npz(save=np.savez, **arrays):
    save(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def other_zip():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("x", "text")
    return stream.getvalue()


BAD_FILES = {
    "'image' is none of the inputs": npz(image=IMAGE),
    "it lacks the input 'x'": npz(),
    "'x' must be float32, not float64": npz(x=IMAGE.astype("d")),
    "'x' must be float32, not <U": npz(x=np.array(["a"])),
    r"must be \?x4x\?x\?xf32, not 1x3x9x7": npz(x=IMAGE[:, :3]),
    "not 4x9x7": npz(x=IMAGE[0]),
    "holds Python objects": npz(x=np.array([{}])),
    "no file that numpy.savez wrote": npz(np.save, arr=IMAGE),
    "no file that numpy.savez": npz(x=IMAGE)[:-30],
    "no file that numpy": other_zip(),
    "no file that": b"",
    "no such file": None,
}


@pytest.mark.parametrize("complaint", BAD_FILES)
def test_a_bad_file_is_refused_before_any_tuning(complaint, tmp_path, monkeypatch):
    monkeypatch.setattr("tilestep.plugin.api.tune_networks", None)
    if BAD_FILES[complaint] is not None:
        (tmp_path / "bad.npz").write_bytes(BAD_FILES[complaint])
    with pytest.raises(tilestep.InputError, match=f"bad.npz.*{complaint}"):
        tilestep.tune(network("H,W"), inputs=[{"x": IMAGE}, tmp_path / "bad.npz"])


def test_sizes_that_contradict_each_other_and_bare_arrays_are_refused():
    model = parse_model("g (float[N,3] a, float[M,3] b) => (y) {y = Concat<axis=1>(a, b)}")
    with pytest.raises(tilestep.InputError, match=r"inputs\[0\]: model cannot take 2x3,4x3"):
        tilestep.apply(model, inputs=[{"a": np.ones((2, 3), "f"), "b": np.ones((4, 3), "f")}])
    with pytest.raises(tilestep.InputError, match="must be a dictionary of arrays"):
        tilestep.apply(model, inputs=IMAGE)
