"""The program of the bundle that cudnn.py writes. All times come from the device's own clock."""

import argparse
import pickle
import sys
import zipfile
from collections import defaultdict
from functools import cache
from statistics import geometric_mean

from tilestep.passes.gpu.hosts import devices_of
from tilestep.passes.gpu.hosts.base import Unavailable
from tilestep.passes.gpu.measuring import load_kernel
from tilestep.passes.gpu.session import misfit_of
from tilestep.passes.measure.bench import Bench
from tilestep.passes.measure.timing import alternate
from tilestep.schedules.measurement import Failed


def fastest_right(task, candidates, seconds):
    """Its timer and its schedule. Wrong ones are named."""
    gpu, bench = devices_of(task.target.api)[0][0], Bench(task)
    kernels = {s: load_kernel(task, s, code) for s, code in candidates if not misfit_of(code, gpu)}
    timers = {schedule: bench.timer(kernel) for schedule, kernel in kernels.items()}
    times = dict(zip(timers, alternate([*timers.values()], seconds), strict=True))
    for schedule in sorted(times, key=times.get):
        if not isinstance(outcome := bench.check(kernels[schedule]), Failed):
            return timers[schedule], schedule
        print(f"WRONG on {task.target.api}: {task.problem}, {schedule}: {outcome.detail}")
    sys.exit(f"{task.problem}: no candidate is right")


def cudnn_timer(problem, layout):
    """cuDNN picks its own fastest algorithm, and is replayed as a graph, as our CUDA code is."""
    import torch

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    windows, form = problem.windows[1:], getattr(torch, layout)
    shapes = (
        (problem.batch, problem.groups * problem.channels, *(w.size for w in windows)),
        (problem.groups * problem.filters, problem.channels, *(w.kernel for w in windows)),
    )
    tensors = [torch.randn(shape, device="cuda").contiguous(memory_format=form) for shape in shapes]
    steps = [[getattr(w, name) for w in windows] for name in ("stride", "pad", "dilation")]

    def convolve():
        torch.nn.functional.conv2d(*tensors, None, *steps, problem.groups)

    @cache
    def graph_of(calls):
        convolve()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(calls):
                convolve()
        graph.replay()
        return graph

    def timer(calls):
        graph, (start, end) = graph_of(calls), (torch.cuda.Event(enable_timing=True) for _ in "ab")
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return 1e-3 * start.elapsed_time(end) / calls

    return timer


def is_usable(api):
    try:
        print(f"{api}: {devices_of(api)[0][0].model}")
    except Unavailable as reason:
        print(f"{api} is left out: {reason}")
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", type=float, default=1, help="seconds of each race")
    parser.add_argument("--alone", action="store_true", help="leave cuDNN out")
    arguments = parser.parse_args()
    apis = list(filter(is_usable, ("cuda", "vulkan")))
    layouts = () if arguments.alone else ("channels_last", "contiguous_format")
    ratios = defaultdict(list)
    for task, candidates in pickle.loads(zipfile.ZipFile(sys.argv[0]).read("candidates")):
        if (api := task.target.api) in apis:
            timer, schedule = fastest_right(task, candidates, arguments.time)
            peers = [cudnn_timer(task.problem, layout) for layout in layouts]
            ours, *theirs = alternate([timer, *peers], arguments.time)
            row = f"{api:<7}{task.problem!s:<48}{1e6 * ours:10.1f} us"
            if theirs:
                ratios[api, task.problem.batch].append(ratio := min(theirs) / ours)
                row += f", cuDNN {1e6 * min(theirs):8.1f} us, {ratio:.2f}"
            print(f"{row}  {schedule}", flush=True)
    for (api, batch), each in ratios.items():
        print(f"{api} at batch {batch}: {geometric_mean(each):.2f} times cuDNN's speed")


if __name__ == "__main__":
    main()
