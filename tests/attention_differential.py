"""Random attention operators against ONNX Runtime: `python tests/attention_differential.py 200`."""

import argparse
import sys
import warnings

from attention_models import Drawn
from onnx_support import assert_same, results_of, session_of

import tilestep


def check(seed, **options):
    """Returns the kinds of the kernels that ran."""
    drawn = Drawn(seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*checked")  # random lengths seldom fit a cache
        compiled = tilestep.apply(drawn.model, **options).compile()
    session = session_of(drawn.model)
    for feeds in drawn.calls:
        expected = session.run(None, feeds)
        for compiled.threads in (1, 3):
            assert_same(results_of(compiled, feeds), expected, 2e-5)
    return [op.kernel.split()[0] for op in compiled.profile(*feeds.values(), seconds=0)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--step", type=int, default=1, help="4 keeps to one operator")
    parser.add_argument("--target")
    arguments, failed = parser.parse_args(), 0
    for seed in range(arguments.first, sys.maxsize, arguments.step)[: arguments.count]:
        try:
            kinds = check(seed, target=arguments.target)
            assert "softmax" not in kinds, kinds
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:400]}")
    print(f"{failed} of {arguments.count} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
