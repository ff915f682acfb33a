"""Our schedules as scripts of the transform dialect, and the search of a user's script."""

import json
import subprocess

import pytest
import transform_differential
from support import (
    MLIR_HOME,
    assert_close,
    cli,
    random_arguments,
    run_stock,
    single_op,
    tensor,
    window,
)

import tilestep
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.reader.access import operations_in
from tilestep.passes.mlir.source import parse_mlir
from tilestep.passes.transform import network, rules
from tilestep.passes.transform.knobs import read_script
from tilestep.passes.transform.layers import layers_of
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.script import Knob, Pick

CONV = single_op(
    "conv_2d_nhwc_hwcf",
    tensor(1, 10, 10, 5),
    tensor(3, 3, 5, 20),
    tensor(1, 5, 5, 20),
    attributes=window([2, 2]),
    pads=([0, 1, 1, 0], [0, 1, 1, 0]),
)
MATMUL = single_op("matmul", tensor(8, 15), tensor(16, 32), tensor(8, 32), pads=([0, 0], [0, 1]))
HEAD = """!op = !transform.any_op
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !op {transform.consumed}) {
    %op = transform.structured.match ops{["linalg.matmul"]} in %root : (!op) -> !op
"""
END = "\n    transform.yield\n  }\n}\n"
# It pads with ones, which upstream cannot know to be wrong.
SPOIL = """%zero = transform.structured.match ops{["arith.constant"]} in %root : (!op) -> !op
      %one = transform.param.constant 1.0 : f32 -> !transform.any_param
      transform.annotate %zero "value" = %one : !op, !transform.any_param"""


@pytest.fixture
def write(tmp_path):
    def written(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return written


def mlir_opt(text, script):
    preload = f"--transform-preload-library=transform-library-paths={script}"
    words = [MLIR_HOME / "bin" / "mlir-opt", preload, "--transform-interpreter"]
    return subprocess.check_output(words, input=text, text=True)


def assert_same_results(scheduled, text):
    arguments = random_arguments(text)
    results = (run_stock(each, *(x.copy() for x in arguments)) for each in (scheduled, text))
    assert_close(*results)


def task_of(text):
    ((_, _, problem),), _ = layers_of(parse_mlir(text.encode(), "test.mlir"))
    return Task(problem, host_target())


def test_a_stock_mlir_opt_applies_the_winners_and_leaves_other_ops_alone(write, tmp_path):
    script = tmp_path / "out.transform.mlir"
    done = cli("tune", write("conv.mlir", CONV), "--trials", 2, "-o", script, "--json")
    assert done.returncode == 0, done.stderr
    (report,) = json.loads(done.stdout)["inputs"]
    assert report["check"]["error"] < 1e-5
    assert report["layers"][0]["schedule"] in script.read_text()

    scheduled = mlir_opt(CONV, script)
    assert "linalg.conv" not in scheduled and "vector.transfer_read" in scheduled
    assert_same_results(scheduled, CONV)
    # A pattern that reached this function would remove its needless product.
    other = CONV.replace("20", "24").replace("@main", "@other")
    other = other.replace("return", "%unused = arith.mulf %zero, %zero : f32\n  return")
    untouched = subprocess.check_output([MLIR_HOME / "bin" / "mlir-opt"], input=other, text=True)
    scheduled = mlir_opt(CONV + CONV.replace("@main", "@twin") + other, script)
    assert untouched.removeprefix("module {\n").strip() in scheduled
    assert scheduled.count("linalg.conv") == 1


def test_an_op_of_the_same_shapes_but_another_body_is_left_alone(write, tmp_path):
    text = transform_differential.random_op(transform_differential.Random(1))
    tilestep.apply(write("op.mlir", text), backend="transform").save(tmp_path / "s.transform.mlir")
    for body, is_taken in (text, True), (text.replace("arith.addf", "arith.maximumf"), False):
        assert ("scf.for" in mlir_opt(body, tmp_path / "s.transform.mlir")) == is_taken


@pytest.mark.parametrize("seed", [0, 7, 21, 24, 25, 31, 36, 43, 44])
def test_random_ops_and_schedules(seed):
    assert transform_differential.check(seed)


def test_the_sums_of_a_tile_with_several_rows_stay_in_registers():
    source = parse_mlir(CONV.encode(), "conv.mlir")
    schedule = tilestep.Schedule.parse("vectorize(k,4) registers(h=2,w=2,k=12) unroll(c,5)")
    text = network.ByLayers(source, host_target(), is_whole=False).script(lambda site: schedule)
    module = network.apply_script(source.module, text)
    writes = [op for op in operations_in(module) if op.name == "vector.transfer_write"]
    # Only the loops over the taps carry vectors.
    carried = {str(result.type) for op in writes for result in op.parent.results}
    assert writes and not any(kind.startswith("vector") for kind in carried)


def test_what_no_transform_can_do_is_refused_or_named(write):
    for words, reason in (
        ("winograd(2,2)", "only rearranges loops"),
        ("prefetch(weights)", "no transform that prefetches"),
        ("vectorize(w)", "side by side"),
        ("vectorize(k) pack(image)", "only along the vector axis"),
    ):
        with pytest.raises(tilestep.IllegalDecision, match=reason):
            rules.resolve(task_of(CONV), tilestep.Schedule.parse(words))
    with pytest.raises(tilestep.InputError, match="more than one thread"):
        tilestep.apply(write("a.mlir", MATMUL), backend="transform", threads=2)
    forms = MATMUL.replace("8x", "?x"), MATMUL.replace("f32", "f16").replace("main", "half")
    result = tilestep.apply(write("b.mlir", "".join(forms)), backend="transform")
    assert not result.layers
    assert [each.reason.split()[-2:] for each in result.skipped] == [
        ["static", "shapes"],
        ["f64", "alone"],
    ]


def test_a_wrong_script_is_never_written(write, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "script_for", lambda layers: HEAD + SPOIL + END)
    with pytest.raises(tilestep.TilestepError, match="nothing was written"):
        tilestep.apply(write("a.mlir", MATMUL), backend="transform").save(
            tmp_path / "out.transform.mlir"
        )
    assert not (tmp_path / "out.transform.mlir").exists()


def test_a_script_replaces_no_input_and_needs_its_backend(write):
    module, script = write("m.transform.mlir", MATMUL), write("s.transform.mlir", HEAD + END)
    for words, complaint in (
        (["-o", module], "name another output"),
        (["--script", script, "-o", script], "name another output"),
        (["--backend", "tvm", "-o", script], "needs --backend transform"),
        (["--algorithms", "script"], "must be one of"),
    ):
        assert complaint in cli("tune", module, *words).stderr
    assert (module.read_text(), script.read_text()) == (MATMUL, HEAD + END)


def test_a_users_choices_are_searched_and_the_bad_ones_left_out(write, tmp_path):
    script = write(
        "mine.mlir",
        f"""{HEAD}    // This is no tune.knob<"comment">.
    transform.tune.alternatives<"What to do"> {{
      {SPOIL}
      transform.yield
    }}, {{
      %first, %second = transform.split_handle %op : (!op) -> (!op, !op)
      transform.yield
    }}, {{
      %m = transform.tune.knob<"m"> options = [2, 4] -> !transform.param<i64>
      %n = transform.tune.knob<"n"> = 16 from options = [8, 16] -> !transform.param<i64>
      %tile, %loops:2 = transform.structured.tile_using_for %op tile_sizes [%m, %n]
        : (!op, !transform.param<i64>, !transform.param<i64>) -> (!op, !op, !op)
      %all = transform.structured.match ops{{["func.func"]}} in %root : (!op) -> !op
      %done = transform.structured.vectorize_children_and_apply_patterns %all : (!op) -> !op
      transform.yield
    }}
    %buffers = transform.bufferization.one_shot_bufferize %root
      {{bufferize_function_boundaries = true}} : (!op) -> !op{END}""",
    )
    module = write("matmul.mlir", MATMUL)
    with pytest.warns(UserWarning, match="candidates failed") as caught:
        result = tilestep.tune(module, script=script, trials=10)
    assert any("1 compile" in str(w.message) and "1 wrong" in str(w.message) for w in caught)
    (layer,) = result.layers
    assert layer.trials == 4
    assert layer.schedule in {f"script pick(what_to_do,2) pick(m,{m})" for m in (2, 4)}

    result.save(output := tmp_path / "out.transform.mlir")
    assert result.proof.error < 1e-5
    expected = script.read_text().replace('do">', 'do"> selected_region = 2')
    assert output.read_text() == expected.replace('"m">', f'"m"> = {layer.schedule[-2]} from')
    assert "vector.contract" in mlir_opt(MATMUL, output)
    assert tilestep.apply(module, script=script).layers[0].origin == "measured"
    assert layer.schedule in cli("db", "list").stdout


def test_a_script_is_read_in_any_spelling():
    knobs = """%a = transform.tune.knob<"1 é"> options = ["x", 2.5 : f32, -1, true, 7] -> !transform.any_param
    %b = "transform.tune.knob"() <{name = "algorithm", options = [3, 3]}> : () -> !transform.any_param
    transform.tune.alternatives<"follows"> selected_region = %b : !transform.any_param { transform.yield }
    transform.tune.alternatives<"algorithm"> { transform.yield }, {
      %c = transform.tune.knob<"c"> options = [1] -> !transform.any_param
      transform.yield
    }"""
    script = read_script((HEAD + knobs + END).encode(), "s.mlir")
    assert script.knobs == (
        Knob("knob1_", ("option0", "option1", "option2", "true", "7")),
        Knob("algorithm_2", ("3",)),
        Knob("algorithm_3", ("0", "1")),
        Knob("c", ("1",), (Pick("algorithm_3", "1"),)),
    )
    for at, clauses in script.gaps:
        for clause in clauses:
            selected = script.text[:at] + clause + script.text[at:]
            assert len(read_script(selected.encode(), "s.mlir").knobs) == 3
    for text, complaint in (
        (MATMUL, "no transform.named_sequence"),
        (HEAD + knobs.replace("[1]", "{most = 8}") + END, r"s\.mlir:9:.*list the knob's options"),
    ):
        with pytest.raises(tilestep.InputError, match=complaint):
            read_script(text.encode(), "s.mlir")
