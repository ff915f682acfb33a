"""Whole models, built by a commit and by this tree from the same records, and raced side by side.

A ratio above 1 means that this tree is faster. Without --time or --db there are no records, and
each side takes its prior's choices.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
from checkouts import ROOT, checkout, run_from
from models import ALL_MODELS, feeds_of, shape_options
from racing import race

import tilestep
from tilestep.passes.measure.backend import LocalBackend
from tilestep.passes.measure.isolation import isolated
from tilestep.passes.mlir.build import MLIR
from tilestep.passes.mlir.host import host_target
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import network_of, recorded_choices

RELEASE = "ec16a47"
USUAL = ["resnet18", "resnet50", "mobilenetv2", "whisper"]
_PATIENCE = 900


def model_file(name, folder):
    """Exported in a process of its own, so that PyTorch's threads stay out of the race."""
    if name not in ALL_MODELS:
        return Path(name).resolve()
    if not (kept := folder / f"{name}.onnx").exists():
        with tempfile.TemporaryDirectory() as own:
            (made,) = isolated([partial(ALL_MODELS[name][0], Path(own))], name, _PATIENCE)
            shutil.copy(made, kept)
    return kept


def build(root, words, records, library, seconds, own=()):
    """On a copy of the records, which a later format would migrate. Returns its layers."""
    store = library.with_suffix(".db")
    if records.exists():
        shutil.copy(records, store)
    command = ["tune", "--time", seconds, *own] if seconds else ["apply"]
    with library.with_suffix(".json").open("w+") as printed:
        run_from(root, [*command, *words, "--db", store, "-o", library, "--json"], printed)
        printed.seek(0)
        return json.load(printed)["inputs"][0]["layers"]


def one_race(libraries, feeds, threads, seconds):
    """Each race loads new copies, because where the weights lie in memory changes the time."""
    with tempfile.TemporaryDirectory(dir=libraries[0].parent) as folder:
        models = [tilestep.load(shutil.copy(library, folder)) for library in libraries]
    runners = [partial(model.run, **feeds) for model in models]
    old, new = (runner() for runner in runners)
    difference = max(np.abs(old[n] - new[n]).max() / np.abs(old[n]).max() for n in old)
    return *race(dict(enumerate(runners)), threads, seconds).values(), difference


def compare(path, feeds, roots, threads, arguments, folder):
    """For each set of our own options: the ratio of the times, and the cells of its row."""
    words = [path, "--threads", threads, *shape_options(path, feeds)]
    records, seconds = arguments.db or folder / "records.db", arguments.time
    if seconds and not arguments.each:
        tuning = ["tune", *words, "--time", seconds, "--db", records]
        run_from(roots[0], tuning, subprocess.DEVNULL)
    theirs = folder / "commit.so"
    old = build(roots[0], words, records, theirs, seconds * arguments.each)
    for number, own in enumerate(arguments.own):
        ours, os.environ["XDG_CACHE_HOME"] = folder / f"{number}.so", str(folder / str(number))
        new = build(roots[1], words, records, ours, seconds * arguments.each, own.split())
        ratio, cells = raced([theirs, ours], old, new, feeds, threads, arguments)
        worst = worst_layer(path, words[3:], threads, [theirs, ours]) if arguments.each else None
        yield own, ratio, [*cells, f"{worst:.2f}" if worst else ""]


def worst_layer(path, shape_words, threads, libraries):
    """The least speed of one of our layers alone, against that of the commit's schedule for it."""
    options = Options(threads=threads, shapes=tuple(shape_words[1:]))
    tasks = [site.task for site in network_of(read_input(path, options), options, True).sites]
    sides = [recorded_choices(tasks, replace(options, db=x.with_suffix(".db"))) for x in libraries]
    ratios = []
    with closing(LocalBackend(MLIR, threads)) as backend:
        for task in (t for t in sides[0] if sides[0][t].schedule != sides[1][t].schedule):
            schedules = [side[task].schedule for side in sides]
            before, after = backend.race([task], {task: schedules}, 0.15)[task]
            ratios.append(before / after)
    return min(ratios, default=1)


def raced(libraries, old, new, feeds, threads, arguments):
    turn = arguments.race / arguments.copies
    races = [one_race(libraries, feeds, threads, turn) for _ in range(arguments.copies)]
    ratios = [before / after for before, after, _ in races]
    theirs = {(place, layer["schedule"]) for layer in old for place in layer["locations"]}
    ours = [(place, layer["schedule"]) for layer in new for place in layer["locations"]]
    measured = sum(len(layer["locations"]) for layer in new if layer["origin"] == "measured")
    return median(ratios), [
        *(f"{median(each[side] for each in races) * 1e3:.2f}" for side in (0, 1)),
        f"{median(ratios):.3f}",
        f"{min(ratios):.3f} to {max(ratios):.3f}",
        f"{len(ours)}, {measured}, {sum(each in theirs for each in ours)}",
        f"{races[0][2]:.0e}",
    ]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=USUAL, help=f"{', '.join(ALL_MODELS)}, or ONNX files")
    add("--revision", default=RELEASE, help="the commit to race; by default the last release")
    add("--threads", type=int, nargs="+", default=[2])
    add("--time", type=float, default=0, help="seconds in which the commit first tunes a model")
    add("--each", action="store_true", help="each side tunes for --time, to compare the searches")
    add("--own", nargs="+", default=[""], help="with --each, sets of further options for this tree")
    add("--db", type=lambda text: Path(text).resolve(), help="records that the commit can read")
    add("--race", type=float, default=12, help="seconds of racing a model")
    add("--copies", type=int, default=3, help="of each library, among which that time is divided")
    add("--keep", type=Path, metavar="FOLDER", help="keeps the exported models for the next run")
    return parser.parse_args()


def main():
    arguments, ratios = parse_arguments(), []
    print(f"{host_target().key}, against {arguments.revision}\n")
    headings = ["model", "threads", "commit ms", "this tree ms", "ratio", "over the copies"]
    headings += ["layers: all, measured, same schedule", "difference of the results", "worst layer"]
    print(f"| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        roots = checkout(arguments.revision, Path(temporary, "commit")), ROOT
        (kept := (arguments.keep or Path(temporary)).resolve()).mkdir(parents=True, exist_ok=True)
        # All exports come first: a copy of a process whose libraries have threads may hang.
        paths = {name: model_file(name, kept) for name in arguments.models}
        os.environ["XDG_CACHE_HOME"] = str(Path(temporary, "cache"))
        for name, path in paths.items():
            feeds = feeds_of(path, ALL_MODELS[name][1] if name in ALL_MODELS else None)
            for threads in arguments.threads:
                with tempfile.TemporaryDirectory() as folder:
                    rows = list(compare(path, feeds, roots, threads, arguments, Path(folder)))
                for own, ratio, cells in rows:
                    ratios.append(ratio)
                    print(f"| {path.stem} {own} | {threads} | {' | '.join(cells)} |", flush=True)
    print(f"\ngeomean {geometric_mean(ratios):.3f}, lowest {min(ratios):.3f}")


if __name__ == "__main__":
    main()
