"""Mobile networks with their large layers whole, in bands by the rule, and in small bands."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from models import noise
from racing import race
from runtimes import kept

from tilestep.passes.launch.bands import SMALL_BANDS, WHOLE
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import network_of, recorded_choices
from tilestep.schedules.arrangement import Way


def built(path, options, way):
    """Every result that can lie that way does. None leaves it to the rule."""
    network = network_of(read_input(path, options), options, True)
    choices = recorded_choices([site.task for site in network.sites], options)
    ways = tuple(Way(bands=way if Way(bands=way) in own else None) for own in network.outline.ways)
    return network.compile(lambda site: choices[site.task].schedule, ways).load()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mobilenetv3_640", "efficientnet_640"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--time", type=float, default=4, help="seconds of each race")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for name in given.models:
            path, options = (
                kept(name, given.keep or Path(temporary)),
                Options(threads=given.threads),
            )
            models = {way: built(path, options, way) for way in (WHOLE, None, SMALL_BANDS)}
            image = noise(*models[WHOLE].inputs[0].shape)
            runners = {way or "by rule": partial(model, *image) for way, model in models.items()}
            whole = (times := race(runners, given.threads, given.time)).pop(WHOLE)
            gains = ", ".join(f"{way} {whole / own:.3f}" for way, own in times.items())
            print(f"{name}: whole {whole * 1e3:.1f} ms, over {gains}", flush=True)


if __name__ == "__main__":
    main()
