"""Lists the interface. To add a release's: python tests/public_api.py > tests/stored/api_N.json"""

import dataclasses
import inspect
import json
import re
from pathlib import Path
from typing import Unpack, get_args, get_origin

import click

import tilestep
from tilestep.plugin import result, tvm
from tilestep.plugin.commands import cli
from tilestep.plugin.pipelines import opt
from tilestep.plugin.pipelines.passes import PASSES
from tilestep.schedules.transaction import Transaction

ROOT = Path(__file__).parents[1]


def parameters(function):
    """Each one's name, kind, and whether it may be left out."""
    listed = inspect.signature(function).parameters.values()
    found = [
        [p.name, p.kind.name, p.default is not p.empty or "VAR" in p.kind.name] for p in listed
    ]
    unpacked = (get_args(p.annotation)[0] for p in listed if get_origin(p.annotation) is Unpack)
    return found + [
        [key, "KEYWORD_ONLY", True] for kind in unpacked for key in kind.__annotations__
    ]


def python_interface():
    things = {name: getattr(tilestep, name) for name in tilestep.__all__}
    things |= {"tvm.pipeline": tvm.pipeline, "tvm.tune_pass": tvm.tune_pass}
    things |= {"Transaction": Transaction, "Layer": result.Layer}
    found = {}
    for name, thing in things.items():
        is_made_by_users = name not in ("Result", "Model", "Layer", "Transaction") and not (
            inspect.isclass(thing) and issubclass(thing, Exception)
        )
        found[name] = parameters(thing) if is_made_by_users else []
        for member, value in inspect.getmembers(thing) if inspect.isclass(thing) else ():
            if not member.startswith("_") and not hasattr(Exception, member):
                found[f"{name}.{member}"] = parameters(value) if inspect.isfunction(value) else []
        for field in dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ():
            found[f"{name}.{field.name}"] = []
    return found


def flags(name, command):
    found = {f"{name} {flag}": [] for p in command.params for flag in p.opts if flag[0] == "-"}
    for word, inner in command.commands.items() if isinstance(command, click.Group) else ():
        found |= flags(f"{name} {word}", inner)
    return {name: [], **found}


def interface():
    passes = {
        f"{name}{{{f.name}}}": [] for name, kind in PASSES.items() for f in dataclasses.fields(kind)
    }
    return (
        python_interface()
        | flags("tilestep", cli.tilestep)
        | flags("tilestep-opt", opt.tilestep_opt)
        | passes
    )


def manual():
    """The code in the README, the manual and the examples."""
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    prose = "".join(page.read_text() for page in pages)
    examples = [path.read_text() for path in sorted(ROOT.glob("examples/*.py"))]
    return "\n".join([*re.findall(r"```.*?```|`[^`]+`", prose, re.DOTALL), *examples])


def promised():
    """Commands, options and top-level names, and those members that the manual shows."""
    shown = set(re.findall(r"(?:\.|`|def )(\w+)", manual()))
    return {
        name: value
        for name, value in interface().items()
        if "." not in name or name.partition(".")[2] in shown
    }


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in promised().items())
    print("{\n" + ",\n".join(lines) + "\n}")
