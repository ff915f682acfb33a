"""What Winograd's trimmed tiles gain: the best first guesses with them, against those without."""

import argparse
from dataclasses import replace
from statistics import geometric_mean

from guards import TABLES, seconds_of, tasks_of

from tilestep import TrimmedWinograd
from tilestep.passes.mlir.build import build_kernel
from tilestep.plugin.options import Options
from tilestep.schedules.space import Space
from tilestep.search.prior.guesses import ranked_pool
from tilestep.search.prior.prior import shipped_prior


def guesses(task, is_trimmed, count):
    """The prior's best schedule for each of its first algorithms."""
    space, best = Space(task), {}
    space.algorithms = [x for x in space.algorithms if isinstance(x, TrimmedWinograd) == is_trimmed]
    for candidate in ranked_pool(space, shipped_prior().scores) if space.algorithms else ():
        best.setdefault(candidate.schedule.algorithm, candidate.schedule)
    return list(best.values())[:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["resnet18"])
    parser.add_argument("--time", type=float, default=1.5, help="seconds of each race")
    parser.add_argument("--guesses", type=int, default=3, help="on each side")
    arguments, options, ratios = parser.parse_args(), Options.of(), []
    tasks = [t for name in arguments.tables for t in tasks_of(TABLES / f"{name}.csv", options)]
    for task in dict.fromkeys(replace(task, cold=True) for task in tasks):
        if trimmed := guesses(task, True, arguments.guesses):
            schedules = trimmed + guesses(task, False, arguments.guesses)
            times = seconds_of(task, [build_kernel(task, s) for s in schedules], arguments.time)
            own = min(times[: len(trimmed)])
            ratios.append(min(times[len(trimmed) :]) / own)
            winner = schedules[times.index(own)].algorithm
            print(f"{task.problem!s:<44}{winner!s:<24}{ratios[-1]:.2f}", flush=True)
    print(f"Without them ÷ with them: {geometric_mean(ratios):.2f}, and {max(ratios):.2f} at most")


if __name__ == "__main__":
    main()
