"""Attention: ONNX Runtime's operators, hidden keys, caches that grow in place, and its tuning."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from attention_differential import check
from attention_models import model_of
from onnx_support import assert_same, parse_model, random_feeds, session_of, with_constants
from support import run_c

import tilestep
from tilestep.passes.measure.attention_bench import AttentionBench
from tilestep.passes.mlir.build import build_kernel
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.rehearsal.calls import script_of
from tilestep.passes.mlir.rehearsal.timing import race
from tilestep.plugin.arranging import subject_of
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import network_of
from tilestep.schedules.attention.problem import AttentionProblem
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.families import workload_of
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space

RNG = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("ignore:.*checked")  # random lengths seldom fit a cache


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


@pytest.mark.parametrize("seed", [0, 1, 4, 5, 7, 10, 16])
def test_an_operator_with_random_options(seed):
    assert "attention" in check(seed)


@pytest.mark.parametrize("cap", [0.0, 30.0])
def test_the_padding_of_a_prompt_has_the_window_that_onnx_runtime_gives_it(cap):
    feeds = {name: normal(2, 8, 8) for name in "qkv"} | {"pk": None, "pv": None}
    feeds |= {"lasts": np.int32([7, 3]), "total": np.array(8, np.int32)}
    options = {"num_heads": 1, "kv_num_heads": 1, "local_window_size": 3, "softcap": cap}
    model = model_of("GroupQueryAttention", feeds, ["y", "nk", "nv"], {}, **options)
    feeds = {name: x for name, x in feeds.items() if x is not None}
    assert_same(tilestep.apply(model).compile()(**feeds), session_of(model).run(None, feeds), 1e-5)


def decoder(extra=""):
    return parse_model(f"""g (float[B,S,64] q, float[B,S,32] k, float[B,S,32] v, float[B,2,P,16] pk,
        float[B,2,P,16] pv, int32[B] lasts, int32 total) => (y, nk, nv{extra and ", z"}) {{
        y, nk, nv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
            q, k, v, pk, pv, lasts, total)  {extra}}}""")


def step(length, lasts, caches):
    new = (normal(len(lasts), length, width) for width in (64, 32, 32))
    values = *new, *caches, np.int32(lasts), np.array(max(lasts) + 1, np.int32)
    return dict(zip(("q", "k", "v", "pk", "pv", "lasts", "total"), values, strict=True))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """With two shapes, the results come from a copy of the function."""
    return tilestep.apply(
        decoder(),
        shapes=["q=1x1x64", "q=1x200x64"],
        db=tmp_path_factory.mktemp("store") / "records.db",
    )


def test_a_cache_is_updated_in_place_and_its_unused_rows_are_left_alone(built):
    compiled, session = built.compile(), session_of(decoder())
    ours = [np.full((2, 2, 50, 16), np.nan, "f") for _ in range(2)]
    theirs = np.zeros((2, 2, 2, 50, 16), "f")
    for length, lasts in ((20, [19, 2]), (1, [20, 3]), (1, [21, 4])):
        feeds = step(length, lasts, theirs)
        expected, *theirs = session.run(None, feeds)
        y, *_ = compiled(**feeds | {"pk": ours[0], "pv": ours[1]}, out=(None, *ours))
        assert_same([y], [expected], 1e-5)
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(own[0, :, :22], other[0, :, :22])
        assert np.isnan(own[:, :, 22:]).all()


def test_a_cache_may_take_no_other_memory_and_no_lengths_beyond_it(built):
    compiled, caches = built.compile(), [normal(1, 2, 9, 16) for _ in range(2)]
    with pytest.raises(tilestep.InputError, match="overlaps"):
        compiled(**step(1, [3], caches), out=(None, *caches[::-1]))
    for length, lasts in ((1, [11]), (1, [-1]), (5, [2])):
        with pytest.raises(tilestep.InputError, match="seqlens_k"):
            compiled(**step(length, lasts, caches) | {"total": np.array(12, np.int32)})
    assert read_input(decoder("z = Neg(pk)"), Options()).updates == {"nv": "pv"}


def test_a_cache_grows_within_the_memory_that_c_lends_it(built, tmp_path):
    built.save(tmp_path / "model.so")
    assert "nk may be given the memory of pk" in (tmp_path / "model.h").read_text()
    run_c(
        """#include "model.h"
        int main(void) {
          static float q[64], k[32], y[64], keys[2 * 5 * 16], values[2 * 5 * 16];
          int64_t shapes[3][4];
          for (int32_t past = 0, total = 1; past < 5; past++, total++) {
            for (int i = 0; i < 32; i++) k[i] = 100 * past + i;
            CHECK(!model_run_into(q, 1, 1, k, 1, 1, k, 1, 1, keys, 1, past, values, 1, past, &past, 1,
                                  &total, y, 64, shapes[0], keys, 160, shapes[1], values, 160, shapes[2]));
          }
          for (int i = 0; i < 160; i++) CHECK(keys[i] == i / 16 % 5 * 100 + i / 80 * 16 + i % 16);
          CHECK(y[63] > 230.99 && y[63] < 231.01);
        }""",
        tmp_path,
        "model.so",
    )


@pytest.mark.parametrize("target", [None, *["avx2"] * (host_target().isa.name == "avx512")])
def test_keys_that_a_mask_hides_are_not_read_unless_it_hides_all(target):
    """Its keys come transposed, so that few queries must turn them."""
    model = parse_model("""g (float[2,L,20] q, float[2,20,K] k, float[2,K,9] v, float[L,K] m) => (y)
        {s = MatMul(q, k)  a = Add(s, m)  p = Softmax(a)  y = MatMul(p, v)}""")
    compiled, session = tilestep.apply(model, target=target).compile(), session_of(model)
    for queries, keys, first, stop in ((1, 7, 2, 5), (3, 300, 33, 290), (70, 200, 16, 64)):
        feeds = random_feeds(
            model, [(2, queries, 20), (2, 20, keys), (2, keys, 9), (queries, keys)]
        )
        feeds["m"][:, :first], feeds["m"][:, stop:] = -np.inf, np.finfo("f").min
        spoiled = feeds["v"].copy()
        spoiled[:, :first] = spoiled[:, stop:] = np.nan
        assert_same([compiled(**feeds | {"v": spoiled})], session.run(None, feeds), 1e-5)
        feeds["m"][-1] = np.finfo("f").min
        assert_same([compiled(**feeds)], session.run(None, feeds), 1e-5)


@pytest.mark.parametrize(
    ("problem", "threads"),
    [
        (AttentionProblem(3, 7, 2, 700, 40, 72, "causal"), 2),
        (AttentionProblem(1, 2, 77, 130, 19, 13, "pairs"), 3),
        (AttentionProblem(2, 1, 20, 50, 64, 64, "keys"), 1),
    ],
)
def test_random_schedules_pass_the_check_and_a_wrong_kernel_does_not(problem, threads):
    task, random = Task(problem, host_target(), threads), Random(0)
    space, bench = Space(task), AttentionBench(task)
    assert workload_of(problem.key) == problem
    for candidate in (space.draw(random) for _ in range(3)):
        assert space.complete(Schedule.parse(candidate.text)) == candidate
        assert bench.check(build_kernel(task, candidate.schedule)) < 1e-5
    unmasked = replace(task, problem=replace(problem, mask="none"))
    kernel = build_kernel(unmasked, Schedule())
    without_mask = replace(kernel, run=lambda n, places: kernel.run(n, [*places[:4], places[-1]]))
    assert bench.check(without_mask).kind == "wrong"


@pytest.mark.parametrize(
    "text", ["direct", "vectorize(c)", "registers(k=16,q=64)", "tile(k,0)", "tile(k,48) tile(k,96)"]
)
def test_a_decision_that_does_not_fit_is_refused(text):
    task = Task(AttentionProblem(1, 1, 99, 99, 8, 8), host_target())
    with pytest.raises(tilestep.IllegalDecision):
        resolve(task, Schedule.parse(text))


def test_attention_is_tuned_among_the_layers_and_its_record_is_built():
    model = parse_model("""g (float[2,40,32] x, float[32,96] w, float[96] b, float[32,32] u) => (y)
        {a = com.microsoft.Attention<num_heads=2>(x, w, b)  y = MatMul(a, u)}""")
    model = with_constants(model, w=normal(32, 96) / 4, b=normal(96), u=normal(32, 32))

    def layer_of(result):
        return next(layer for layer in result.layers if layer.algorithm == "attention")

    assert layer_of(tilestep.apply(model)).origin == "guessed"
    tuned, recalled = (
        layer_of(tilestep.tune(model, trials=3, threads=1)),
        tilestep.apply(model, threads=1),
    )
    assert (tuned.origin, tuned.trials >= 3, tuned.error < 1e-5) == ("measured", True, True)
    assert replace(layer_of(recalled), share_of_peak=tuned.share_of_peak) == tuned
    (task,) = (each for each in recalled.tasks if each.problem.kind == "attention")
    network, _ = recalled._network(is_whole=True)
    (attention,) = network.launch_plan(lambda _: Schedule()).groups[1].launches
    assert attention.kernel.fusion.tiling == resolve(task, Schedule.parse(tuned.schedule)).tiling
    # As it was recorded before attention was tuned.
    subject = subject_of(network, Options.of(algorithms="all"))
    assert subject.network == "6e4f303967dda2decc7a811c17592582"
    assert "attention" not in subject.algorithms


def test_a_decoder_can_be_rehearsed():
    options = Options.of(threads=2, shapes=["q=1x1x64"])
    network = network_of(read_input(decoder(), options), options, True)
    script = script_of(network.launch_plan(lambda _: Schedule()), network.target, 2, "tight")
    assert race([script], rounds=1, seconds=0).shape == (1, 1, len(network.graph.nodes))


def test_a_quantised_lstm_rounds_the_rows_together_that_onnx_runtime_does():
    def feeds(steps, lengths):
        weights = {
            name: RNG.integers(-60, 60, (2, n, 48), np.int8) for name, n in (("w", 7), ("r", 12))
        }
        states = {"h": normal(2, len(lengths), 12), "c": None, "p": None}
        scales = {
            "ws": np.float32(RNG.uniform(0.004, 0.01, (2, 48))),
            "wz": np.zeros((2, 48), "i1"),
        }
        scales |= {"rs": np.float32([0.01, 0.005]), "rz": np.zeros(2, "i1")}
        given = {"x": normal(steps, len(lengths), 7), **weights, "b": normal(2, 96)}
        return given | {"lengths": np.int32(lengths), **states, **scales}

    dynamic = {"x": {0: "T", 1: "B"}, "lengths": {0: "B"}, "h": {1: "B"}}
    constants, options = ("w", "r", "b", "ws", "wz", "rs", "rz"), {"direction": "bidirectional"}
    outputs, first = ["y", "yh", "yc"], feeds(1, [1])
    model = model_of(
        "DynamicQuantizeLSTM", first, outputs, dynamic, constants, hidden_size=12, **options
    )
    compiled, session = tilestep.apply(model).compile(), session_of(model)
    for each in (feeds(5, [3]), feeds(6, [3, 1, 0, 4, 4])):
        given = {name: each[name] for name in dynamic}
        assert_same(compiled(**given), session.run(None, given), 1e-5)


def test_the_gates_of_a_recurrent_layer_are_kernels():
    model = parse_model("""g (float[T,B,8] x, float[1,80,8] w, float[1,80,20] r) => (y)
        {y = LSTM<hidden_size=20>(x, w, r)}""")
    model = with_constants(model, w=normal(1, 80, 8), r=normal(1, 80, 20) / 4)
    compiled, x = tilestep.apply(model).compile(), normal(9, 3, 8)
    assert_same([compiled(x)], session_of(model).run(None, {"x": x}), 1e-5)
    assert sum(op.kernel.startswith("elementwise") for op in compiled.profile(x, seconds=0)) == 2
