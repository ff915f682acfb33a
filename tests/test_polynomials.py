"""The one algebra of sizes, against Python's integers."""

from math import prod
from random import Random

import pytest

from tilestep.passes.onnx.language.elements import I64
from tilestep.passes.onnx.language.scalars import Scalar
from tilestep.schedules.polynomials import exactly_over, plus, times
from tilestep.schedules.sizes import exact_quotient, unknown


def drawn(random):
    products = (tuple(sorted(random.choices("abc", k=random.randrange(4)))) for _ in range(4))
    return {product: random.choice((-3, -1, 1, 2, 6)) for product in products}


def test_sums_products_and_quotients_have_the_values_that_integers_give():
    random = Random(0)
    for _ in range(300):
        a, b, at = drawn(random), drawn(random), {name: random.randrange(99) for name in "abc"}

        def value(terms, at=at):
            return sum(n * prod(map(at.get, product)) for product, n in terms.items())

        assert value(plus(a, b, -1)) == value(a) - value(b)
        assert value(both := times(a, b, str)) == value(a) * value(b)
        assert exactly_over(both, b, str) == a
        assert exactly_over(plus(both, {("d",): 1}), times(b, {("a",): 1}, str), str) is None
    assert exactly_over(a, {}, str) is None


@pytest.mark.parametrize(
    ("size", "over"),
    [
        (lambda name: unknown(name, 8), exact_quotient),
        (lambda name: Scalar("dim", I64, literal=name, bounds=(0, 999)), lambda a, b: a // b),
    ],
    ids=["reader", "importer"],
)
def test_the_importer_and_the_reader_prove_the_same(size, over):
    n, m = size("n"), size("m")
    assert (2 * n + 1) - n == n + 1
    assert over(6 * n * m, 3 * m) == 2 * n
    assert over(n * m + 2 * n, m + 2) == n
    assert over(n * m + 1, m + 2) != n
