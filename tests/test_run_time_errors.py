"""A call that fails names the node and the cause, and reads nothing outside its arrays."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_support import parse_model, with_constants
from support import INPUTS, network_of, parse, run_c

import tilestep

ENCODER = """g (int64[S] tokens, float[M] mask, float[10] words, float[6] places) => (y)
    <int64 zero = {0}, int64 one = {1}> {
  embedded = Gather(words, tokens)
  length = Size(tokens)
  steps = Range(zero, length, one)
  placed = Gather(places, steps)
  both = Add(embedded, placed)
  y = Mul(both, mask)
}"""
ODD_NAME = 'place "%s" \\ */ ×'
ACCESSES = """
func.func @insert(%a: tensor<4xf32>, %i: index) -> tensor<4xf32> {
  %one = arith.constant 1.0 : f32
  %r = tensor.insert %one into %a[%i] : tensor<4xf32>
  return %r : tensor<4xf32>
}
func.func @load(%a: memref<?xf32>, %i: index) -> f32 {
  %v = memref.load %a[%i] : memref<?xf32>
  return %v : f32
}
func.func @store(%a: memref<4xf32>, %i: index) {
  %one = arith.constant 1.0 : f32
  memref.store %one, %a[%i] : memref<4xf32>
  return
}
func.func @affine(%a: memref<4xf32>, %i: index) -> f32 {
  %v = affine.load %a[3 - symbol(%i)] : memref<4xf32>
  return %v : f32
}
func.func @wide(%a: memref<4xf32>, %i: index) -> f32 {
  %v = vector.load %a[%i] : memref<4xf32>, vector<2xf32>
  %e = vector.extract %v[1] : f32 from vector<2xf32>
  return %e : f32
}
func.func @transfer(%a: memref<4xf32>, %i: index) {
  %ones = arith.constant dense<1.0> : vector<2xf32>
  vector.transfer_write %ones, %a[%i] {in_bounds = [true]} : vector<2xf32>, memref<4xf32>
  return
}
func.func @masked(%a: memref<4xf32>, %i: index) {
  %ones = arith.constant dense<1.0> : vector<4xf32>
  %mask = arith.constant dense<[true, true, false, false]> : vector<4xi1>
  vector.maskedstore %a[%i], %mask, %ones : memref<4xf32>, vector<4xi1>, vector<4xf32>
  return
}
func.func @packed(%a: memref<4xf32>, %i: index) {
  %ones = arith.constant dense<1.0> : vector<4xf32>
  %mask = arith.constant dense<[false, true, false, true]> : vector<4xi1>
  vector.compressstore %a[%i], %mask, %ones : memref<4xf32>, vector<4xi1>, vector<4xf32>
  return
}
func.func @gather(%a: memref<4xf32>, %i: index) -> f32 {
  %ones = arith.constant dense<1.0> : vector<4xf32>
  %mask = arith.constant dense<[true, false, true, true]> : vector<4xi1>
  %at = arith.constant dense<[1, 99, 0, 1]> : vector<4xi32>
  %v = vector.gather %a[%i] [%at], %mask, %ones : memref<4xf32>, vector<4xi32>, vector<4xi1>, vector<4xf32> into vector<4xf32>
  %e = vector.extract %v[0] : f32 from vector<4xf32>
  return %e : f32
}
func.func @parallel(%a: tensor<4xf32>, %i: index) -> tensor<4xf32> {
  %ones = arith.constant dense<1.0> : tensor<2xf32>
  %r = scf.forall (%j) in (1) shared_outs(%o = %a) -> tensor<4xf32> {
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %ones into %o[%i] [2] [1] : tensor<2xf32> into tensor<4xf32>
    }
  }
  return %r : tensor<4xf32>
}
func.func @slice(%a: tensor<4xf32>, %i: index) -> tensor<2xf32> {
  %s = tensor.extract_slice %a[%i] [2] [1] : tensor<4xf32> to tensor<2xf32>
  %r = arith.negf %s : tensor<2xf32>
  return %r : tensor<2xf32>
}
func.func @stride(%a: tensor<4xf32>, %i: index) -> tensor<3xf32> {
  %s = tensor.extract_slice %a[0] [3] [%i] : tensor<4xf32> to tensor<3xf32>
  return %s : tensor<3xf32>
}
func.func @paste(%a: tensor<4xf32>, %i: index) -> tensor<4xf32> {
  %ones = arith.constant dense<1.0> : tensor<2xf32>
  %r = tensor.insert_slice %ones into %a[%i] [2] [1] : tensor<2xf32> into tensor<4xf32>
  return %r : tensor<4xf32>
}
func.func @view(%a: memref<4xf32>, %i: index) {
  %one = arith.constant 1.0 : f32
  %s = memref.subview %a[%i] [2] [1] : memref<4xf32> to memref<2xf32, strided<[1], offset: ?>>
  linalg.fill ins(%one : f32) outs(%s : memref<2xf32, strided<[1], offset: ?>>)
  return
}
func.func @shifted(%a: tensor<?xf32>, %i: index) -> tensor<2xf32> {
  %e = tensor.empty() : tensor<2xf32>
  %r = linalg.generic {indexing_maps = [affine_map<(d) -> (d)>], iterator_types = ["parallel"]} outs(%e: tensor<2xf32>) {
  ^bb0(%o: f32):
    %d = linalg.index 0 : index
    %k = arith.addi %d, %i : index
    %v = tensor.extract %a[%k] : tensor<?xf32>
    linalg.yield %v : f32
  } -> tensor<2xf32>
  return %r : tensor<2xf32>
}
func.func @generated(%a: tensor<4xf32>, %i: index) -> tensor<2xf32> {
  %r = tensor.generate {
  ^bb0(%d: index):
    %k = arith.addi %d, %i : index
    %v = tensor.extract %a[%k] : tensor<4xf32>
    tensor.yield %v : f32
  } : tensor<2xf32>
  return %r : tensor<2xf32>
}"""
ROWS = """
func.func @main(%table: tensor<50x32xf32>, %rows: tensor<?xi64>) -> tensor<?x32xf32> {
  %zero = arith.constant 0 : index
  %n = tensor.dim %rows, %zero : tensor<?xi64>
  %e = tensor.empty(%n) : tensor<?x32xf32>
  %r = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]} ins(%rows : tensor<?xi64>) outs(%e : tensor<?x32xf32>) {
  ^bb0(%row: i64, %o: f32):
    %i = arith.index_cast %row : i64 to index
    %j = linalg.index 1 : index
    %v = tensor.extract %table[%i, %j] : tensor<50x32xf32>
    linalg.yield %v : f32
  } -> tensor<?x32xf32>
  return %r : tensor<?x32xf32>
}"""
IN_RANGE = """
func.func @main(%a: memref<?xf32>, %b: memref<64xf32>) {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %n = memref.dim %a, %zero : memref<?xf32>
  scf.for %i = %zero to %n step %one {
    %v = memref.load %a[%i] : memref<?xf32>
    %w = arith.negf %v : f32
    memref.store %w, %a[%i] : memref<?xf32>
  }
  affine.for %i = 0 to 32 {
    %v = affine.load %b[2 * %i + 1] : memref<64xf32>
    affine.store %v, %b[%i] : memref<64xf32>
  }
  return
}"""


def unchecked(text, **options):
    return network_of(text, **options).compile(lambda site: None)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder, ones = tmp_path_factory.mktemp("errors"), np.ones(10, "f")
    model = with_constants(parse_model(ENCODER), words=ones.cumsum(), places=ones[:6].cumsum())
    for node, name in zip(
        model.graph.node, ["embed", "", "", ODD_NAME, "", "masking"], strict=True
    ):
        node.name = name
    tilestep.apply(model, db=folder / "none").save(folder / "net.so")
    return folder / "net.so"


def test_each_thread_learns_the_node_and_cause_of_its_own_failure(encoder):
    model = tilestep.load(encoder)
    cases = [
        ([10], 1, "embed: an index is out of range"),
        ([0] * 7, 7, f"{ODD_NAME}: an index is out of range"),
        ([0] * 3, 2, "masking: "),
    ]

    def fails_rightly(number):
        tokens, length, cause = cases[number % 3]
        with pytest.raises(tilestep.InputError) as caught:
            model(np.int64(tokens), np.ones(length, "f"))
        return str(caught.value).startswith(cause)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(fails_rightly, range(300)))
    with pytest.raises(tilestep.InputError, match=r"^masking: "):
        model.result_shapes([3], [2])


def test_c_learns_them_too(encoder):
    source = """#include <pthread.h>
    #include "net.h"
    static int run(int64_t token) {
      float mask = 1, y;
      int64_t shape;
      return net_run_into(&token, 1, &mask, 1, &y, 1, &shape);
    }
    static void *other(void *unused) {
      int64_t shape;
      CHECK(!*net_last_error() && net_run_shapes(-1, 1, &shape) == TILESTEP_BAD_SHAPE);
      puts(net_last_error());
      return 0;
    }
    int main(void) {
      pthread_t thread;
      CHECK(run(10) == TILESTEP_BAD_SHAPE);
      pthread_create(&thread, 0, other, 0);
      pthread_join(thread, 0);
      puts(net_last_error());
      CHECK(run(9) == TILESTEP_OK && !*net_last_error());
    }"""
    assert run_c(source, encoder.parent, "net.so").splitlines() == [
        "tokens: a size is negative or too large",
        "embed: an index is out of range for 10 entries",
    ]


def test_an_extract_outside_its_tensor_names_its_line():
    model = tilestep.apply(INPUTS / "faults" / "extract_out_of_range.mlir").compile()
    table = np.arange(4, dtype="f")
    assert model(table, np.int64([3, 0])).tolist() == [3, 0]
    for index in (4, 9, -1, 2**40):
        with pytest.raises(
            tilestep.InputError, match=r"range.mlir:6:8: an index of tensor.extract"
        ):
            model(table, np.int64([0, index]))


def test_every_kind_of_access_takes_the_indices_that_fit_and_no_others():
    model = unchecked(ACCESSES).load()
    counts = dict.fromkeys(["insert", "load", "store", "affine"], 4) | {"stride": 2}
    for name, function in model.functions.items():
        count, memory = counts.get(name, 3), np.zeros(12, "f")
        for index in range(count):
            function(memory[4:8], index)
        for index in (count, -1, 2**40, 2**63 - 1, -(2**63)):
            with pytest.raises(tilestep.InputError, match="out of range"):
                function(memory[4:8], index)
        assert not memory[:4].any() and not memory[8:].any(), name
    assert model["shifted"](np.arange(4, dtype="f"), 2).tolist() == [2, 3]


def test_a_checked_lookup_of_rows_is_still_a_kernel():
    program = unchecked(ROWS, threads=2)
    assert any(op.kernel.startswith("gather") for op in program.ops)
    model, table = program.load(), np.arange(1600, dtype="f").reshape(50, 32)
    for rows in ([], [49, 0, 7]):
        assert np.array_equal(model(table, np.int64(rows)), table[rows])
    with pytest.raises(tilestep.InputError, match="out of range"):
        model(table, np.int64([1] * 999 + [50]))


def test_accesses_that_are_surely_in_range_keep_no_check():
    assert not any(b"out of range" in code for code in unchecked(IN_RANGE).objects)
    assert any(b"out of range" in c for c in unchecked(IN_RANGE.replace("to 32", "to 33")).objects)


def test_equal_ops_fail_each_under_its_own_name():
    text = """func.func @main(%a: tensor<4xi32>, %b: tensor<4xi32>, %c: tensor<4xi32>) -> tensor<4xi32> {
      %x = arith.divsi %a, %b : tensor<4xi32> loc("first")
      %y = arith.divsi %x, %c : tensor<4xi32> loc("second")
      return %y : tensor<4xi32>
    }"""
    model, ones = unchecked(text).load(), np.ones(4, "i4")
    for name, divisors in (("first", (0 * ones, ones)), ("second", (ones, 0 * ones))):
        with pytest.raises(tilestep.InputError, match=f"^{name}: an integer is divided by zero"):
            model(ones, *divisors)


def test_an_onnx_integer_has_a_sign_and_an_mlir_integer_has_none(tmp_path):
    kinds = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
    text = "g ({}) => ({}) {{{}}}".format(
        ", ".join(f"{kind}[1] x_{kind}" for kind in kinds),
        ", ".join(f"y_{kind}" for kind in kinds),
        " ".join(f"y_{kind} = Identity(x_{kind})" for kind in kinds),
    )
    (result := tilestep.apply(parse_model(text))).save(tmp_path / "net.so")
    right = {f"x_{kind}": np.ones(1, kind) for kind in kinds}
    for model in (result.compile(), tilestep.load(tmp_path / "net.so")):
        assert [each.dtype for each in model(**right)] == kinds
        for number, kind in enumerate(kinds):
            with pytest.raises(TypeError, match=f"must be {kind}, not {kinds[number ^ 1]}"):
                model(**right | {f"x_{kind}": np.ones(1, kinds[number ^ 1])})
    same = "func.func @main(%x: tensor<1xi8>) -> tensor<1xi8> { return %x : tensor<1xi8> }"
    model = tilestep.apply(parse(same)).compile()
    assert model(np.uint8([200])) == model(np.int8([-56])) == -56
