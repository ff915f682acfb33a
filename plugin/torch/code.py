"""Builds a graph's library, or takes it from the cache if nothing that it rests on has changed."""

import hashlib
import json
import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tilestep.passes.loader.model import SeenFile
from tilestep.passes.mlir.cache import cached_code
from tilestep.passes.onnx.external import external_weights
from tilestep.passes.onnx.file import OnnxFile
from tilestep.passes.torch.export import write_with
from tilestep.plugin.options import Options
from tilestep.plugin.sample_files import Sample
from tilestep.plugin.targets import for_each_target, target_for
from tilestep.plugin.torch.request import tunes
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import TilestepError

NamedArrays = Mapping[str, Array]


class CodeFile:
    """A library as a file in memory, and the names of the weights that it loads."""

    def __init__(self, built: bytes) -> None:
        names, _, data = built.partition(b"\n")
        self.replaced: list[str] = json.loads(names)
        descriptor = os.memfd_create("tilestep")
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.path = Path(f"/proc/self/fd/{descriptor}")
        self.path.write_bytes(data)


def code_for(
    exported: Any,
    weights: NamedArrays,
    samples: Sequence[NamedArrays],
    first_call: NamedArrays,
    options: Options,
) -> CodeFile:
    fixed = [*samples] if options.weights == "external" else [weights, *samples]
    recipe = (
        hashlib.sha256(exported.SerializeToString()).hexdigest(),
        [*weights, *(_hash_of(x) for arrays in fixed for x in arrays.values())],
        _conditions(options),
    )
    named = [Sample(f"its call {i + 1} on the samples", x) for i, x in enumerate(samples)]
    inputs = named or [Sample("its first call", first_call)]
    try:
        built = cached_code("torch", recipe, partial(_build, exported, weights, inputs, options))
    except Exception as error:  # no failure of ours may end the user's program
        raise TilestepError(str(error) or repr(error)) from error
    return CodeFile(built)


def _build(
    exported: Any, weights: NamedArrays, samples: Sequence[Sample], options: Options
) -> bytes:
    """A line with the names of the weights that it loads, and then the library."""
    from tilestep.plugin.api import results_for

    with tempfile.TemporaryDirectory() as folder:
        write_with(exported, held := weights, path := Path(folder, "graph.onnx"))
        names: frozenset[str] = frozenset()
        while options.weights == "external":  # what cannot be replaced is not built in either
            file = OnnxFile(path.name, path.read_bytes(), path.parent)
            if held.keys() <= (names := external_weights(file).replaceable):
                break
            held = {name: x for name, x in held.items() if name in names}
            write_with(exported, held, path)
        passed = {name: x for name, x in weights.items() if name not in held}
        inputs = (replace(each, arrays={**each.arrays, **passed}) for each in samples)
        options = replace(options, inputs=tuple(inputs))
        try:
            (result,) = results_for([path], options, is_whole=True, measure=tunes(options))
            if result.interrupted:
                raise KeyboardInterrupt
            result.save(output := path.with_suffix(".tsgpu" if options.api else ".so"))
        except TilestepError as error:
            raise TilestepError(str(error).removeprefix(f"{path}: ")) from error
        return json.dumps(sorted(names)).encode() + b"\n" + output.read_bytes()


def _hash_of(array: Array) -> object:
    return array.shape, hashlib.sha256(np.ascontiguousarray(array).reshape(-1).data).hexdigest()


def _conditions(options: Options) -> object:
    """All but the graph that a build depends on. A search would change the records itself."""
    searches = tunes(options) or options.tolerance
    records = () if searches else [SeenFile.of(each) for each in options.files]
    targets = [target_for(each) for each in for_each_target(options)]
    return replace(options, typed=frozenset()), targets, records, _own_code()


@cache
def _own_code() -> list[SeenFile]:
    root = Path(__file__).resolve().parents[2]
    folders = [root / name for name in ("passes", "plugin", "schedules", "search")]
    found = (each for folder in folders for each in folder.rglob("*.*") if each.suffix != ".pyc")
    return [SeenFile.of(each) for each in sorted(found)]
