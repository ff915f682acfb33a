"""What a caller can ask of a library with dynamic sizes, and the memory that this takes."""

import subprocess

import numpy as np
import pytest
from onnx_support import parse_model, with_constants
from support import parse, run_c

import tilestep

CHAIN = """g (float[N,M] image) => (scores, total) {
    a = Softmax(image)  b = Softmax<axis=0>(a)  c = Softmax(b)  d = Softmax<axis=0>(c)  e = Softmax(d)
    scores = Concat<axis=1>(e, image)  total = ReduceSum<keepdims=0>(image)}"""
# Counts what the library allocates, and can refuse it.
PRELUDE = """
#include <malloc.h>
#include "net.h"
int allocations, refused = -1;
void *aligned_alloc(size_t alignment, size_t size) {
  return allocations++ == refused ? 0 : memalign(alignment, size);
}
size_t in_use(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }
float x[1 << 20], into[2 << 20], total, *y;
int64_t shape[2];
int run(int64_t n, int64_t m) {
  int status = net_run(x, n, m, &y, shape, &total);
  CHECK(status ? !y : (uintptr_t)y % 64 == 0 && shape[0] == n && shape[1] == 2 * m);
  free(y);
  return status;
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    tilestep.apply(parse_model(CHAIN), db=folder / "none").save(folder / "net.so")
    return folder / "net.so"


def check_in_c(library, body):
    source = f'{PRELUDE} int main(void) {{ {body} printf("done"); }}'
    assert run_c(source, library.parent, library.name) == "done"


def test_impossible_sizes_are_a_status_and_an_empty_batch_is_empty(library):
    body = """
        int64_t bad[][2] = {{-1, 4}, {-2, -2}, {0, -1}, {1L << 32, 1L << 32}, {1L << 62, 4}, {0, 1L << 61}};
        for (int i = 0; i < 6; i++) {
          CHECK(run(bad[i][0], bad[i][1]) == TILESTEP_BAD_SHAPE);
          CHECK(net_run_shapes(bad[i][0], bad[i][1], shape) == TILESTEP_BAD_SHAPE);
        }
        CHECK(run(0, 4) == TILESTEP_OK && total == 0);"""
    check_in_c(library, body)
    assert tilestep.load(library)(np.zeros((0, 4), "f"))[0].shape == (0, 8)


def test_any_allocation_may_fail_without_a_leak(library):
    body = """
        size_t before = in_use();
        int failures = 0;
        for (refused = 0; refused == 0 || refused <= allocations; refused++) {
          allocations = 0;
          int status = run(1000, 1000);
          CHECK(status == TILESTEP_OK || status == TILESTEP_OUT_OF_MEMORY);
          failures += status != TILESTEP_OK;
          net_trim();
          CHECK(in_use() < before + 65536);  /* malloc caches scraps; a buffer has 4 MB */
        }
        CHECK(failures > 1);"""
    check_in_c(library, body)


def test_memory_is_kept_reused_and_bounded(library):
    body = """
        size_t before = in_use();
        for (int n = 1; n <= 1024; n += 31) {
          CHECK(!run(n, 1024));
          allocations = 0;
          CHECK(!run(n, 1024) && allocations == 1);
          CHECK(!net_run_into(x, n, 1024, into, 2 << 20, shape, &total) && allocations == 1);
        }
        CHECK(in_use() - before < 5 * sizeof x);  /* the layers make ten such buffers */
        net_trim();
        CHECK(in_use() < before + 65536);"""
    check_in_c(library, body)


def test_the_caller_can_own_the_results(library):
    body = """
        CHECK(!net_run_shapes(3, 5, shape) && shape[0] == 3 && shape[1] == 10);
        x[9] = 7, into[19] = into[20] = -1;
        CHECK(net_run_into(x, 2, 5, into, 19, shape, &total) == TILESTEP_RESULT_TOO_LARGE);
        CHECK(shape[0] == 2 && into[19] == -1);
        CHECK(!net_run_into(x, 2, 5, into, 20, shape, &total) && into[19] == 7 && into[20] == -1);"""
    check_in_c(library, body)
    wanted = "(const float *image, int64_t image_size0, int64_t image_size1, float **scores, int64_t *scores_shape, float *total)"
    assert wanted in library.with_suffix(".h").read_text()


def test_results_by_name_and_into_given_arrays(library):
    model, x = tilestep.load(library), np.arange(6, dtype="f").reshape(2, 3)
    assert model.result_shapes(image=(2, 3)) == {"scores": (2, 6), "total": ()}
    named, scores, total = model.run(x), np.zeros((2, 6), "f"), np.zeros((), "f")
    assert (list(named), named["total"]) == (["scores", "total"], 15)
    assert model(x, out={"scores": scores})[0] is scores
    assert np.array_equal(scores, named["scores"])
    assert (model(x, out=(None, total))[0].shape, total) == ((2, 6), 15)
    for bad, error, cause in (
        (scores, TypeError, "must match its results"),
        ({"other": scores}, TypeError, "must match its results"),
        ({"scores": scores.astype(float)}, TypeError, "array of float32"),
        ({"scores": scores[:1]}, ValueError, r"has the shape \(2, 6\)"),
        ({"scores": np.zeros((3, 6), "f")}, ValueError, r"has the shape \(2, 6\)"),
        ({"scores": np.zeros((6, 2), "f").T}, ValueError, "contiguous"),
        ({"scores": x}, ValueError, "overlaps"),
    ):
        with pytest.raises(error, match=cause):
            model(x, out=bad)
    with pytest.raises(tilestep.InputError, match="cannot take"):
        model.result_shapes((-2, 3))


def test_shapes_follow_the_layers_and_their_conditions():
    model = parse_model("g (float[N,2,H,W] out) => (y) {y = Conv<strides=[2,2]>(out, w)}")
    compiled = tilestep.apply(with_constants(model, w=np.ones((4, 2, 3, 3), "f")), shapes="1x2x9x9")
    compiled = compiled.compile()
    for shape in ((1, 2, 9, 9), (3, 2, 4, 12), (0, 2, 5, 5)):
        assert compiled.result_shapes(shape)["y"] == compiled(out=np.ones(shape, "f")).shape
    with pytest.raises(tilestep.InputError):
        compiled.result_shapes((1, 2, 0, 9))


@pytest.mark.filterwarnings("ignore:.*not checked")
def test_a_shape_that_depends_on_data_is_known_only_by_a_run():
    model = parse_model("g (int64[1] n) => (y) {y = ConstantOfShape(n)}")
    compiled, out = tilestep.apply(model).compile(), np.ones(3, "f")
    with pytest.raises(tilestep.TilestepError, match="known only by a run"):
        compiled.result_shapes((1,))
    assert compiled(np.array([3]), out=out).tolist() == [0, 0, 0]


def test_a_buffer_that_is_returned_twice_or_is_an_input_is_copied():
    text = """func.func @main(%x: tensor<?xf32>) -> (tensor<?xf32>, tensor<?xf32>, tensor<?xf32>) {
      %y = arith.negf %x : tensor<?xf32>
      return %y, %x, %y : tensor<?xf32>, tensor<?xf32>, tensor<?xf32>
    }"""
    x = np.float32([1, 2])
    results = tilestep.apply(parse(text)).compile()(x)
    assert [each.tolist() for each in results] == [[-1, -2], [1, 2], [-1, -2]]
    assert len({each.ctypes.data for each in (x, *results)}) == 4


def test_any_name_becomes_a_parameter_in_c_and_cpp(tmp_path):
    names = [
        "int",
        "a.b",
        "a/b",
        "*/ #error",
        "7",
        "名",
        "linux",
        "int64_t",
        "p0",
        "net_run",
        "class",
    ]
    inputs = ", ".join(f"uint8[N] x{i}" for i in range(len(names)))
    model = parse_model(f"g ({inputs}) => (a_b_size0) {{a_b_size0 = Identity(x0)}}")
    for each, name in zip(model.graph.input, names, strict=True):
        each.name = name
    model.graph.node[0].input[0] = names[0]
    tilestep.apply(model).save(tmp_path / "net.so")
    for language in ("c", "c++"):
        subprocess.run(
            ["cc", "-fsyntax-only", "-Werror", "-x", language, tmp_path / "net.h"], check=True
        )
    header = (tmp_path / "net.h").read_text()
    assert all(f"*{name}," in header for name in ("int_", "a_b", "a_b_", "input_7", "class_"))
