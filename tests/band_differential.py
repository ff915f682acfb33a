"""Random chains in bands, under random schedules, against ONNX Runtime. `COUNT [FIRST_SEED]`."""

import sys
from random import Random

from generators import random_schedule
from onnx_support import assert_same, random_feeds, results_of, session_of
from small_networks import with_weights
from test_row_bands import on_small_caches

from tilestep.passes.launch.bands import BAND_NAMES, BandLaunch
from tilestep.schedules.arrangement import Way


def random_chain(random):
    batch, channels = random.choice([1, 1, 2, 5]), random.choice([3, 8])
    sides = [random.randint(30, 90), random.randint(3, 9)]
    head, lines, shapes = f"float[{batch},{channels},{sides[0]},{sides[1]}] x0", [], {}
    for i in range(count := random.randint(2, 5)):
        is_depthwise = i % 2 or random.random() < 0.2
        filters = channels if is_depthwise else random.choice([4, 6, 8])
        kernel = random.choice([1, 2, 3, 5] if is_depthwise else [1, 1, 1, 3])
        stride, dilation = random.choice([1, 1, 1, 2, 3]), random.choice([1, 1, 2])
        reach = (kernel - 1) * dilation
        top, bottom = (random.randint(0, reach + (random.random() < 0.2)) for _ in "tb")
        bottom = max(bottom, reach + 1 - top - sides[0])
        sides[0] = (sides[0] + top + bottom - reach - 1) // stride + 1
        window = f"pads = [{top}, 0, {bottom}, 0], strides = [{stride}, 1]"
        window += f", dilations = [{dilation}, 1], group = {channels if is_depthwise else 1}"
        shapes[f"w{i}"] = filters, 1 if is_depthwise else channels, kernel, 1
        shapes[f"b{i}"] = random.choice([(filters, 1, 1), (sides[0], 1), (batch, filters, *sides)])
        lines += [f"c{i} = Conv <{window}> (x{i}, w{i})", f"x{i + 1} = Add(c{i}, b{i})"]
        channels = filters
    return with_weights(f"chain ({head}) => (x{count}) {{ {' '.join(lines)} }}", **shapes)


def check(seed):
    """Returns whether it had bands."""
    model = random_chain(random := Random(seed))
    network, feeds = on_small_caches(model, random.choice([1, 1, 2])), random_feeds(model)
    names = random.choices(BAND_NAMES, [1, 2, 6], k=len(network.graph.nodes))
    ways = tuple(Way(bands=name) for name in names)
    schedules = {site.node: random_schedule(random, site.task) for site in network.sites}
    plan = network.banded_plan(lambda site: schedules[site.node], ways)
    if not any(isinstance(x, BandLaunch) for group in plan.groups for x in group.launches):
        return False
    compiled = network.compile(lambda site: schedules[site.node], ways).load()
    assert_same(results_of(compiled, feeds), session_of(model).run(None, feeds))
    return True


def main(count, first=0):
    banded = failures = 0
    for seed in range(first, first + count):
        try:
            banded += check(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {error!s:.400}", flush=True)
    print(f"{banded} of {count} ran in bands and passed, {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
