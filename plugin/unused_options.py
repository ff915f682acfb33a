"""Warns of options that cannot apply. They are no error, since programs already pass them."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

from tilestep.plugin.options import Options

OF_SEARCH = "time", "trials", "strategy", "seed", "cluster"


def warn_ignored(name: str, reason: str) -> None:
    flag = "shape" if name == "shapes" else name.replace("_", "-")
    warnings.warn(f"--{flag} is ignored, as {reason}", stacklevel=1)


def ignoring(options: Options, names: Iterable[str], reason: str) -> Options:
    """With these back at their defaults, and a warning for each that the user chose."""
    defaults = Options()
    for name in names:
        default = getattr(defaults, name)
        if name in options.typed or getattr(options, name) != default:
            warn_ignored(name, reason)
            options = replace(options, typed=options.typed - {name}, **{name: default})
    return options if options.target else replace(options, other_targets=())
