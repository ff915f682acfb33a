"""No input ends or hangs the caller's process."""

import gc
import os
import time

import numpy as np
import psutil
import pytest
from onnx_support import parse_model, with_constants
from support import INPUTS, parse

import tilestep
from tilestep.passes.measure.isolation import isolated

MASKS = """
func.func @main(%x: tensor<?xf32>, %m: tensor<?xi1>, %flip: i1) -> (tensor<?xf32>, tensor<?xi1>, tensor<3xi1>) {
  %below = arith.cmpf olt, %x, %x : tensor<?xf32>
  %minus = arith.negf %x : tensor<?xf32>
  %above = arith.cmpf ogt, %x, %minus : tensor<?xf32>
  %both = arith.andi %above, %m : tensor<?xi1>
  %y = arith.select %both, %x, %minus : tensor<?xi1>, tensor<?xf32>
  %z = scf.if %flip -> tensor<?xi1> { scf.yield %both : tensor<?xi1> } else { scf.yield %below : tensor<?xi1> }
  %known = arith.constant dense<[true, false, true]> : tensor<3xi1>
  return %y, %z, %known : tensor<?xf32>, tensor<?xi1>, tensor<3xi1>
}"""


@pytest.mark.filterwarnings("error:.*not checked")
def test_boolean_tensors_work_in_mlir():
    compiled = tilestep.apply(parse(MASKS), shapes="arg0=3,arg1=3").compile()
    y, both, known = compiled(np.float32([1, 2, -3, 4]), np.array([True, False, True, True]), True)
    assert (y.tolist(), both.tolist()) == ([1, -2, 3, 4], [True, False, False, True])
    assert (known.dtype, known.tolist()) == (bool, [True, False, True])


def test_a_compilers_assertion_becomes_an_error():
    """MLIR's lowering asserts on an expansion into two dynamic sizes."""
    module = parse("""func.func @main(%x: tensor<?xf32>, %a: index, %b: index) -> tensor<?x?xf32> {
      %y = tensor.expand_shape %x [[0, 1]] output_shape [%a, %b] : tensor<?xf32> into tensor<?x?xf32>
      return %y : tensor<?x?xf32>
    }""")
    with pytest.raises(tilestep.TilestepError, match=r"the compiler failed \(SIGABRT\).*Assertion"):
        tilestep.apply(module).compile()


def test_damaged_bytecode_is_refused_or_read(tmp_path):
    with (tmp_path / "whole.mlirbc").open("wb") as file:
        parse((INPUTS / "torch_conv2d_bias.mlir").read_text()).operation.write_bytecode(file)
    data, rng, refused = (tmp_path / "whole.mlirbc").read_bytes(), np.random.default_rng(0), 0
    for _ in range(40):
        damaged = bytearray(data)
        damaged[rng.integers(8, len(data) // 2)] = rng.integers(256)
        (tmp_path / "damaged.mlirbc").write_bytes(damaged)
        try:
            tilestep.apply(tmp_path / "damaged.mlirbc", prior="none")
        except tilestep.InputError:
            refused += 1
    assert refused > 10


def test_a_job_that_hangs_is_stopped_and_leaves_no_process():
    before = psutil.Process().children()
    with pytest.raises(tilestep.TilestepError, match=r"the job took more than 0\.2 s"):
        isolated([os.getpid, lambda: time.sleep(60)], "the job", 0.2)
    assert psutil.Process().children() == before


def test_a_job_does_not_finalise_its_callers_garbage():
    class Pool:
        """Like a session of ONNX Runtime, it can be closed only where its threads are."""

        def __init__(self):
            self.owner, self.cycle = os.getpid(), self

        def __del__(self):
            if os.getpid() != self.owner:
                os.abort()

    pool = Pool()
    gc.collect()  # now old, it outlasts the small collections before the job starts
    del pool
    isolated([gc.collect], "the job", 30)
    assert gc.isenabled()


def test_a_bad_index_or_size_is_an_error_that_frees_what_the_call_held():
    model = parse_model("""g (int64[N] ids, int64[1] n) => (y) {
        big = ConstantOfShape(n)  sum = ReduceSum(big)  rows = Gather(table, ids)  y = Add(rows, sum)}""")
    compiled = tilestep.apply(with_constants(model, table=np.eye(3, dtype="f"))).compile()
    before = psutil.Process().memory_info().vms
    for _ in range(50):
        with pytest.raises(tilestep.InputError, match="out of range"):
            compiled(np.array([0, 3]), np.array([5_000_000]))
    assert psutil.Process().memory_info().vms - before < 200e6
    with pytest.raises(tilestep.InputError):
        compiled(np.array([0]), np.array([-4]))
    for huge in (1 << 50, 1 << 62):
        with pytest.raises((MemoryError, tilestep.InputError)):
            compiled(np.array([0]), np.array([huge]))
    assert compiled(np.array([-1]), np.array([1])).tolist() == [[0, 0, 1]]


def test_a_truncated_library_raises(tmp_path):
    tilestep.apply("mb1ic8ih8oc8kh3", weights="argument").save(tmp_path / "whole.so")
    data = (tmp_path / "whole.so").read_bytes()
    for size in (0, 20, 100, 1000, len(data) // 2, len(data) - 1):
        (tmp_path / f"cut{size}.so").write_bytes(data[:size])
        with pytest.raises(tilestep.InputError, match="truncated" if size else "no library"):
            tilestep.load(tmp_path / f"cut{size}.so")


def test_a_function_with_more_parameters_than_ctypes_takes():
    names = [f"y{i}" for i in range(1030)]
    nodes = "  ".join(f"{name} = Identity(x)" for name in names)
    compiled = tilestep.apply(
        parse_model(f"g (float[2] x) => ({', '.join(names)}) {{{nodes}}}")
    ).compile()
    assert [y.tolist() for y in compiled(np.float32([1, 2]))] == [[1, 2]] * 1030


@pytest.mark.filterwarnings("ignore:.*not checked")
def test_a_division_that_would_trap_is_an_error():
    compiled = tilestep.apply(
        parse("""func.func @main(%a: tensor<2xi32>, %b: tensor<2xi32>) -> tensor<2xi32> {
          %y = arith.divsi %a, %b : tensor<2xi32>
          return %y : tensor<2xi32>
        }""")
    ).compile()
    for divisor, cause in ((0, "divided by zero"), (-1, "quotient is out of range")):
        with pytest.raises(tilestep.InputError, match=cause):
            compiled(np.int32([6, -(2**31)]), np.int32([3, divisor]))
    assert compiled(np.int32([6, 6]), np.int32([3, -1])).tolist() == [2, -6]
