"""Runs of a source in ONNX Runtime, which show its inner values and what it must give.

A session may crash or start threads, so all of this is for a copy of the process.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from tilestep.passes.check.calls import Case, CheckedCall
from tilestep.passes.mlir.reader.typical import USUAL_SIDES
from tilestep.passes.onnx.check.cases import Peer
from tilestep.passes.onnx.check.peers import open_runtime, runtime_session
from tilestep.passes.onnx.check.samples import Shapes, Sizes
from tilestep.passes.onnx.file import Declared, OnnxFile, declared
from tilestep.passes.onnx.language.elements import Refusal
from tilestep.passes.onnx.module import named_sizes
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError

# Those that both a library and ONNX Runtime's Python interface can pass, by its names for them.
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NUMBERS = {f"tensor({x})": np.dtype(x) for x in ("bool", "float16", "double", *_INTEGERS)}
_NUMBERS["tensor(float)"] = np.dtype(np.float32)
_ELEMENTS = {int(helper.np_dtype_to_tensor_dtype(each)) for each in _NUMBERS.values()}


@dataclass
class Baseline:
    """What the source gives."""

    outputs: list[str] = field(default_factory=list)  # those that are numbers, as the cases hold
    cases: list[Case] = field(default_factory=list)
    typical: list[CheckedCall] = field(default_factory=list)  # at the sizes to tune for
    gaps: list[str] = field(default_factory=list)


def baseline_of(file: OnnxFile, shapes: Sequence[str], samples: Sequence[CheckedCall]) -> Baseline:
    model = onnx.load_model_from_string(file.data)
    outputs = [each for each in model.graph.output if _is_numbers(each.type)]
    model.graph.ClearField("output")
    model.graph.output.extend(outputs)
    found = Baseline([each.name for each in outputs])
    if not outputs:
        return replace(found, typical=[*samples[:1]], gaps=["not checked, as it gives no numbers"])
    file = replace(file, data=model.SerializeToString())
    peer, usual = Peer(file), []
    real = peer.on_samples(samples)
    try:
        general = [each.shape for each in file.inputs]
    except InputError:
        noise, advice = [], ["not checked, as random inputs cannot be drawn for it"]
    else:
        named = [*named_sizes(file, shapes).values()] or [general] * (not samples)
        usual = [_usual(file.inputs, sizes) for sizes in named]
        drawn = peer.on_noise(general, [sizes for sizes in usual if sizes != general])
        noise, advice = drawn.cases, [gap for gap in drawn.gaps if shapes or "--shape" not in gap]
    found.cases = real.cases + noise
    found.gaps = real.gaps + [f"{gap}; give --inputs" for gap in advice if not real.cases]
    typical = [case.call for case in noise if case.call.shapes in usual]
    found.typical = typical or [*samples[:1]] or [case.call for case in noise[:1]]
    return found


def _is_numbers(kind: onnx.TypeProto) -> bool:
    return kind.tensor_type.elem_type in _ELEMENTS


def _usual(inputs: Sequence[Declared], sizes: Sequence[Sizes]) -> Shapes:
    """With the open sizes filled in, and equal labels given equal sizes."""
    labelled: dict[str, int] = {}

    def filled(each: Declared, shape: Sizes) -> Iterator[int]:
        side = USUAL_SIDES[min(2, max(0, len(shape) - 3))]
        for axis, (label, size) in enumerate(zip(each.labels, shape, strict=True)):
            guess = side if axis else 1
            if size is None and label.isidentifier():
                size = labelled.setdefault(label, guess)
            yield guess if size is None else size

    return [tuple(filled(*pair)) for pair in zip(inputs, sizes, strict=True)]


def require_runs(file: OnnxFile, samples: Sequence[CheckedCall]) -> None:
    try:
        run = open_runtime(file.model, file)
    except Exception as error:  # its errors have no common class
        raise InputError(f"ONNX Runtime cannot open it either: {cause_of(error)}") from None
    for call in samples:
        try:
            run(call.inputs)
        except Exception as error:
            raise InputError(f"it cannot run on {call.sample}: {cause_of(error)}") from None


def cause_of(error: Exception) -> str:
    return " ".join(str(error).split())[-300:]


def kinds_of(file: OnnxFile, calls: Sequence[CheckedCall]) -> dict[str, Declared]:
    """Of each value that could pass between a library and ONNX Runtime.

    A size is static only if inference finds it so and no run denies that.
    """
    graph = file.model.graph
    names = [name for node in graph.node for name in node.output if name]
    model = _giving(file, ())
    with suppress(onnx.shape_inference.InferenceError):  # it also follows shape arithmetic
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    inferred = {each.name: each for each in model.graph.value_info}
    model.graph.output.extend(inferred.get(x, onnx.ValueInfoProto(name=x)) for x in names)
    model.graph.ClearField("value_info")
    session, _buffers = runtime_session(model, file)
    described = [x for x in (*session.get_inputs(), *session.get_outputs()) if x.type in _NUMBERS]
    made = [each.name for each in session.get_outputs() if each.type in _NUMBERS]
    seen: dict[str, set[tuple[int, ...]]] = {each.name: set() for each in described}
    for call in calls if made else ():
        with suppress(Exception):  # a node that no output needs may fail
            values = dict(zip(made, session.run(made, call.inputs), strict=True))
            for name, value in (call.inputs | values).items():
                seen.get(name, set()).add(value.shape)
    kinds = {}
    for each in described:
        shapes, stated = seen[each.name], each.shape  # which is empty for an unknown rank too
        if len(ranks := {*map(len, shapes)} | ({len(stated)} - {0})) == 1:
            sizes = tuple(
                size if isinstance(size, int) and all(x[axis] == size for x in shapes) else None
                for axis, size in enumerate(stated or [None] * ranks.pop())
            )
            kinds[each.name] = Declared(each.name, _NUMBERS[each.type], sizes, ())
    for value in graph.input:
        kinds.pop(value.name, None)
        with suppress(Refusal):
            kinds |= {value.name: declared(value)} if _is_numbers(value.type) else {}
    return kinds


def inner_values(
    file: OnnxFile, names: Collection[str], calls: Sequence[CheckedCall]
) -> list[dict[str, Array]]:
    """For each call, these values and the inputs."""
    made = [name for name in names if all(name != x.name for x in file.model.graph.input)]
    run = open_runtime(_giving(file, made), file) if made and calls else lambda _: []
    return [call.inputs | dict(zip(made, run(call.inputs), strict=True)) for call in calls]


def _giving(file: OnnxFile, names: Collection[str]) -> onnx.ModelProto:
    """With other outputs, and without its notes on shapes, which may be stale."""
    model = onnx.load_model_from_string(file.data)
    model.graph.ClearField("value_info")
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model


def open_written(model: Path, library: Path, threads: int, *, is_optimised: bool) -> Any:
    """A session as a user opens it. Its optimiser may round otherwise than the source's run."""
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library.absolute()))
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # while a rival runs
    if not is_optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = False
    return onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])


def results_of(session: Any, names: Sequence[str], inputs: Mapping[str, Array]) -> list[Array]:
    return [np.asarray(each) for each in session.run(list(names), dict(inputs))]
