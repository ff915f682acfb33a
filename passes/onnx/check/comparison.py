"""How far our results are from a peer's, for a whole model and for each node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np

from tilestep.passes.built import Built
from tilestep.passes.loader.model import Model
from tilestep.passes.measure.timing import alternate, timer_of
from tilestep.passes.onnx.check.cases import Case
from tilestep.passes.onnx.check.peers import (
    INTEGER_PRODUCTS,
    PEERS,
    comparable_model,
    fed_model,
    unsigned_result,
)
from tilestep.passes.onnx.file import OnnxFile, needed_in_order, node_name
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError

# Errors add up from layer to layer, and the peer has its own.
_BOUNDS = {"float16": 4e-3, "bfloat16": 3e-2}
_USUAL_BOUND = 1e-3
_F32_STEP = float(np.finfo(np.float32).eps)
# Sums that may cancel are judged by the size of their terms, and a norm enlarges that noise.
_CANCELLING = {"Reduce": 16, "Pool": 16, "CumSum": 16, "DFT": 16, "STFT": 16, "Normalization": 1000}
# Peers compute these to within a step of 1, however small the result.
_SATURATING = (
    "Sigmoid",
    "Tanh",
    "Erf",
    "Softplus",
    "Elu",
    "Selu",
    "Celu",
    "Gelu",
    "Mish",
    "Swish",
    "Softmax",
    "LogSoftmax",
    "LSTM",
    "GRU",
    "RNN",
)
_STEPPED = ("Floor", "Ceil", "Round", "Sign", "Hardmax", "Mod", "ThresholdedRelu", "QuantizeMatMul")
_ROUNDING = ("Quantize", "QLinear", "QGemm", "Resize", "Upsample", "GridSample")  # to integers


@dataclass(frozen=True)
class Difference:
    """Infinite where the shapes or types differ, or where we refused the inputs."""

    worst: float = 0  # as a share of the largest output
    typical: float = 0  # the same for root mean squares, or the share of the integers that differ
    is_negligible: bool = True
    is_refusal: bool = False

    def __or__(self, other: "Difference") -> "Difference":
        worst, typical = max(self.worst, other.worst), max(self.typical, other.typical)
        return Difference(worst, typical, self.is_negligible and other.is_negligible)


def difference(ours: Array, theirs: Array, noise: float = 0) -> Difference:
    """`noise` is an absolute difference that does not count."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return Difference(inf, inf, False)
    is_exact = ours.dtype.kind in "iub"
    with np.errstate(all="ignore"):
        a, b = ours.astype(np.float64), theirs.astype(np.float64)
        differs = ours != theirs if is_exact else (a != b) & ~(np.isnan(a) & np.isnan(b))
        gaps = np.nan_to_num(np.abs(a - b)[differs], nan=inf, posinf=inf)
        if not gaps.size:
            return Difference()
        sizes = np.abs(b[np.isfinite(b)])
        largest = max(float(sizes.max(initial=0)), 1e-300)
        bound = 0 if is_exact else _BOUNDS.get(ours.dtype.name, _USUAL_BOUND)
        typical = np.linalg.norm(gaps / largest) / (np.linalg.norm(sizes / largest) + 1e-300)
    is_negligible = bool(0 < gaps.max() <= bound * largest + noise)
    share = float(differs.mean()) if is_exact else inf
    return Difference(float(gaps.max()) / largest, min(float(typical), share), is_negligible)


def _outputs(model: Model, inputs: Mapping[str, Array]) -> list[Array]:
    results = model(*inputs.values())
    return list(results) if isinstance(results, tuple) else [results]


def _over_outputs(ours: Sequence[Array], case: Case) -> Difference:
    total = Difference()
    for own, theirs in zip(ours, case.outputs, strict=True):
        total |= difference(own, theirs)
    return total


def compare(
    program: Built, cases: Sequence[Case], timed: bool
) -> tuple[list[Difference], float | None]:
    """Each case's difference, and if `timed` the seconds of a call with the first."""
    model, found = program.load(), []
    for case in cases:
        try:
            found.append(_over_outputs(_outputs(model, case.inputs), case))
        except InputError:
            found.append(Difference(inf, inf, False, is_refusal=True))
    if not timed or found[0].is_refusal:
        return found, None
    inputs = list(cases[0].inputs.values())
    return found, alternate([timer_of(lambda: model(*inputs))], 0.2)[0]


@dataclass(frozen=True)
class Diagnosis:
    wrong_node: str | None  # the first, and how it differs
    whole: Difference  # of the outputs, when every node's result is kept
    has_steps: bool  # whether a float is rounded to an integer or to 16 bits on the way


def diagnose(file: OnnxFile, program: Built, case: Case, peer: int) -> Diagnosis:
    """Give each node of the peer our own inputs to it, so that no difference is handed on.

    `program` returns every value of the model.
    """
    names = [result.name for result in program.functions[0].results]
    values = dict(zip(names, _outputs(program.load(), case.inputs), strict=True))
    model, graph = comparable_model(file), file.model.graph
    made = {name for node in graph.node for name in node.output}
    ours = {name: array for name, array in values.items() if name in made}
    known = {**case.inputs, **values}
    fed = fed_model(model, ours, case.inputs)
    feeds = {**case.inputs, **ours}
    outputs = [value.name for value in graph.output]
    whole = _over_outputs(
        [known.get(n, a) for n, a in zip(outputs, case.outputs, strict=True)], case
    )

    has_steps = any(_makes_steps(node, known) for node in graph.node)
    theirs = dict(zip(ours, PEERS[peer].open(fed, file)(feeds), strict=True))
    for number, node in needed_in_order(graph.node, outputs):
        for name in filter(ours.__contains__, node.output):
            noise = _noise(node, ours[name], known.get([*node.input, ""][0]))
            found = difference(ours[name], np.asarray(theirs[name]), noise)
            may_saturate = not (found.is_negligible or peer) and node.op_type in INTEGER_PRODUCTS
            if may_saturate and (exact := unsigned_result(node, known, file)) is not None:
                found = difference(ours[name], exact, noise)
            if not found.is_negligible:
                how = _how(ours[name], np.asarray(theirs[name]), found)
                return Diagnosis(
                    f"{node_name(number, node)!r} ({node.op_type}), {how}", whole, has_steps
                )
    return Diagnosis(None, whole, has_steps)


def _makes_steps(node: Any, values: Mapping[str, Array]) -> bool:
    read, made = (
        [values[n].dtype for n in names if n in values] for names in (node.input, node.output)
    )
    decides = any(t.kind == "f" for t in read) and any(t.kind in "iub" for t in made)
    is_coarse = any(t.name in _BOUNDS for t in made) or node.op_type.endswith(_STEPPED)
    return is_coarse or (decides and node.op_type not in ("Shape", "Size"))


def _noise(node: Any, result: Array, first_input: Array | None) -> float:
    """The absolute difference that two right results of this node may have."""
    kind = node.op_type
    if result.dtype.kind in "iub":
        return float(any(part in kind for part in _ROUNDING))
    noise = 4 * _F32_STEP * kind.endswith(_SATURATING)
    if first_input is not None and first_input.size:
        sizes = np.abs(first_input.astype(np.float64))
        factor = max((n for part, n in _CANCELLING.items() if part in kind), default=0)
        noise += factor * _F32_STEP * float(sizes[np.isfinite(sizes)].max(initial=0))
    return float(noise + 2.0**-24 * (result.dtype == np.float16))  # its smallest step


def _how(ours: Array, theirs: Array, found: Difference) -> str:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"which gives {ours.dtype}{list(ours.shape)} for {theirs.dtype}{list(theirs.shape)}"
    return f"by {found.worst:.2g} of its largest value"
