"""Random attention operators against ONNX Runtime: `python tests/attention_differential.py 200`."""

import argparse
import sys
import warnings

import numpy as np
from attention_models import Drawn
from onnx_support import assert_same, results_of, session_of

import tilestep


def spoiled(feeds):
    """With NaN in the rows of its caches that hold no token."""
    starts = feeds["lasts"] + 1 - feeds["q"].shape[1]
    is_used = np.arange(feeds["pk"].shape[2])[:, None] < starts[:, None, None, None]
    return feeds | {name: np.where(is_used, feeds[name], np.nan) for name in ("pk", "pv")}


def in_place(compiled, feeds, expected):
    """Each new cache is written over its old one, in memory with room for both."""
    feeds, out = dict(feeds), {}
    for result, right in zip(compiled.outputs, expected, strict=True):
        if past := result.updates:
            room, old = np.zeros(feeds[past].size + right.size, right.dtype), feeds[past]
            feeds[past], out[result.name] = (room[: x.size].reshape(x.shape) for x in (old, right))
            feeds[past][...] = old
    return list(compiled.run(**feeds, out=out).values())


def check(seed, **options):
    """Returns the kinds of the kernels that ran."""
    drawn = Drawn(seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*checked")  # random lengths seldom fit a cache
        compiled = tilestep.apply(drawn.model, **options).compile()
    session = session_of(drawn.model)
    bound = 3e-3 if options.get("precision") else 2e-5
    for feeds in drawn.calls:
        expected = session.run(None, feeds)
        for compiled.threads in (1, 3):
            assert_same(results_of(compiled, feeds), expected, bound)
        given = spoiled(feeds) if {"lasts", "pk"} <= feeds.keys() else feeds
        assert_same(in_place(compiled, given, expected)[:1], expected[:1], bound)
    return [op.kernel.split()[0] for op in compiled.profile(*feeds.values(), seconds=0)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--step", type=int, default=1, help="4 keeps to one operator")
    parser.add_argument("--target")
    parser.add_argument("--precision", help="int16 or int16-paired")
    arguments, failed = parser.parse_args(), 0
    for seed in range(arguments.first, sys.maxsize, arguments.step)[: arguments.count]:
        try:
            kinds = check(seed, target=arguments.target, precision=arguments.precision)
            assert "softmax" not in kinds, kinds
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:400]}")
    print(f"{failed} of {arguments.count} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
