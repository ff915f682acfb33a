"""Random operators draw afresh, have their distributions, and repeat after a seed."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_support import assert_same, parse_model, session_of
from scipy import stats
from support import parse, run_c, run_stock

import tilestep
from tilestep.passes.onnx.noise import with_our_generator

COUNT = 100_000
EACH = """g (float[N] x, float[2,4] logits, float ratio, bool training)
    => (normal, uniform, coin, classes, dropped, mask) {
  normal = RandomNormalLike<mean=1.0, scale=2.0>(x)
  uniform = RandomUniformLike<low=3.0, high=5.0, dtype=11>(x)
  coin = Bernoulli(x)
  classes = Multinomial<sample_size=20000>(logits)
  dropped, mask = Dropout(x, ratio, training)
}"""
NESTED = """<ir_version: 10, opset_import: ["" : 21, "own" : 1]>
g (float[3,2] x) => (looped, scanned, first, second, seeded) <int64 trips = {3}, bool yes = {1}> {
  looped = Loop(trips, yes) <body = outer (int64 i, bool c) => (bool d, float[3,2] rows) {
    d = Identity(c)
    rows = Loop(trips, yes) <body = inner (int64 j, bool e) => (bool f, float[2] row) {
      f = Identity(e)
      row = RandomUniform<shape=[2]>()
    }>
  }>
  scanned = Scan<num_scan_inputs=1, body = step (float[2] part) => (float[2] row) {
    row = own.Draw(part)
  }>(x)
  first = own.Draw(x)
  second = own.Draw(x)
  seeded = RandomUniform<shape=[4], seed=7.0>()
}
<domain: "own", opset_import: ["" : 21]>
Draw (like) => (row) { row = RandomUniformLike(like) }"""
PLAIN = "g (float[8] x) => (float[8] y) {y = RandomUniformLike(x)}"
ZEROS = np.zeros((3, 2), "f")


def flat(results):
    return np.concatenate([each.ravel() for each in results])


def test_each_operator_has_its_distribution():
    model, chances = tilestep.apply(parse_model(EACH)).compile(), np.float32([0.1, 0.2, 0.7])
    logits = np.float32([[*np.log(chances), -np.inf], [-np.inf, *np.log(chances) + 100]])
    x, ratio = np.full(COUNT, 0.3, "f"), np.array(0.25, "f")
    model.seed(1)
    normal, uniform, coin, classes, dropped, mask = model(x, logits, ratio, np.array(True))
    assert (uniform.dtype, coin.dtype, classes.dtype) == (np.float64, np.float32, np.int32)
    tests = [
        stats.kstest(normal, stats.norm(1, 2).cdf),
        stats.kstest(uniform, stats.uniform(3, 2).cdf),
        stats.binomtest(int(coin.sum()), COUNT, 0.3),
        stats.binomtest(int(mask.sum()), COUNT, 0.75),
        stats.chisquare(np.bincount(classes[0]), [2000, 4000, 14000]),
        stats.chisquare(np.bincount(classes[1] - 1), [2000, 4000, 14000]),
    ]
    assert min(test.pvalue for test in tests) > 1e-3
    np.testing.assert_allclose(dropped, np.where(mask, 0.4, 0), rtol=1e-6)

    later, *_, kept, everywhere = model(x, logits, ratio, np.array(False))
    assert np.array_equal(kept, x) and everywhere.all()
    streams = [normal[1:], normal[:-1], uniform[1:], coin[1:], mask[1:], later[1:], later[:-1]]
    assert np.abs(np.corrcoef(streams) - np.eye(len(streams))).max() < 0.015
    assert model(x[:0], logits, ratio, np.array(True))[0].shape == (0,)


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    return tilestep.apply(parse_model(NESTED), db=tmp_path_factory.mktemp("nested") / "none")


def test_every_call_trip_and_use_of_a_function_draws_afresh(nested):
    model = nested.compile()
    model.seed(0)
    calls = [model(ZEROS) for _ in range(3)]
    numbers = np.concatenate(list(map(flat, calls)))
    assert len(set(numbers)) == len(numbers) == 120
    peer = session_of(with_our_generator(parse_model(NESTED)))
    assert_same(calls[0], peer.run(None, {"x": ZEROS}), bound=0)


def test_a_seed_repeats_the_calls_of_its_own_model_alone(nested):
    one, other = nested.compile(), nested.compile()
    (*fresh, seeded), (*others, same) = one(ZEROS), other(ZEROS)
    assert not np.array_equal(flat(fresh), flat(others))
    assert np.array_equal(seeded, same), "a node with a seed starts alike in every model"
    one.seed(2**64 - 1)
    first = [flat(one(ZEROS)) for _ in range(2)]
    one.seed(2**64 - 1)
    other.seed(3)
    assert not np.isin(flat(other(ZEROS)), first).any()
    assert np.array_equal([flat(one(ZEROS)) for _ in range(2)], first)
    for bad in (-1, 2**64, 0.5, "1"):
        with pytest.raises(tilestep.InputError, match="a seed is"):
            one.seed(bad)


def test_threads_share_out_the_draws_of_a_seed_and_a_fork_has_its_own(nested):
    model = nested.compile()
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.write(writing, model(ZEROS)[0].tobytes())
        os._exit(0)
    os.waitpid(child, 0)
    assert os.read(reading, 1000) not in (b"", model(ZEROS)[0].tobytes())

    def draws(threads):
        model.seed(5)
        with ThreadPoolExecutor(threads) as pool:
            return set(pool.map(lambda _: model(ZEROS)[0].tobytes(), range(400)))

    assert len(alone := draws(1)) == 400 and draws(4) == alone


def test_a_library_takes_a_seed_from_c_as_from_python(tmp_path):
    tilestep.apply(parse_model(PLAIN)).save(tmp_path / "net.so")
    source = """#include "net.h"
    int main(void) {
      float x[8] = {0}, y[8], z[8];
      CHECK(!net_run(x, y) && !net_run(x, z) && memcmp(y, z, sizeof y));
      net_set_seed(42);
      CHECK(!net_run(x, y) && !net_run(x, z));
      printf("%a %a", y[0], z[0]);
    }"""
    model = tilestep.load(tmp_path / "net.so")
    model.seed(42)
    expected = [model(np.zeros(8, "f"))[0] for _ in range(2)]
    assert list(map(float.fromhex, run_c(source, tmp_path, "net.so").split())) == expected


def test_a_module_draws_afresh_under_the_stock_lowering_and_takes_a_seed_as_a_library():
    text, x = tilestep.apply(parse_model(PLAIN)).ir, np.zeros(8, "f")
    twice = """func.func @main(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
      %a = func.call @once(%x) : (tensor<8xf32>) -> tensor<8xf32>
      %b = func.call @once(%x) : (tensor<8xf32>) -> tensor<8xf32>
      return %a, %b : tensor<8xf32>, tensor<8xf32>
    }"""
    first, second = run_stock(text.replace("func.func @main", f"{twice}\nfunc.func @once"), x)
    assert len({*first, *second}) == 16
    model = tilestep.apply(parse(text)).compile()
    model.seed(0)
    assert np.array_equal(model(x), first)


def test_an_old_opset_is_checked_with_the_type_of_its_input():
    text = '<ir_version: 4, opset_import: ["" : 9]> g (double[50] x) => (double[50] y) {y = RandomNormalLike(x)}'
    result = tilestep.apply(parse_model(text))
    assert result.compile()(np.zeros(50)).dtype == np.float64
    assert result.proof.error < 1e-4


def test_a_dropout_that_is_turned_off_draws_nothing():
    text = "g (float[4] x) => (y) <bool off = {0}> {y = Dropout(x, , off)}"
    assert "key" not in tilestep.apply(parse_model(text)).ir


def test_a_gpu_model_refuses_to_draw(api):
    with pytest.raises(tilestep.InputError, match="random numbers cannot run on a GPU"):
        tilestep.apply(parse_model(PLAIN), device=api).compile()
