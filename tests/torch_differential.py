"""Long test: python tests/torch_differential.py [OPERATOR ...]

It needs the package expecttest, without which PyTorch's database of operators does not import.
Each sample is exported once, and the export is compared with PyTorch on other values. It fails if
the backend takes a wrong export, or if `proven.py` lists an operator that no right export has.
"""

import gc
import logging
import multiprocessing
import operator
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import islice
from math import inf, nan
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.onnx._internal.torchscript_exporter.registration import registry
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as tree

from tilestep.passes.check.rule import Bits
from tilestep.passes.onnx.check.referee import Referee, _Manner
from tilestep.passes.onnx.file import OnnxFile
from tilestep.passes.torch import export as exporting
from tilestep.passes.torch.capture import Capture
from tilestep.passes.torch.proven import PROVEN, operators_in

F = nn.functional
SAMPLES = {torch.float32: 8, torch.int64: 3, torch.bool: 2}  # for each operator
UNSWEPT = "empty", "new_empty", "rand"  # their results are undefined
FLOATS = {
    "mixed": lambda x: torch.randn(x.shape) * 2,
    "negative": lambda x: -x.abs(),
    "zero": torch.zeros_like,
    "tied": lambda x: torch.randint(-4, 5, x.shape) / 2,
    "small": lambda x: torch.randn(x.shape) / 1e6,
    "large": lambda x: torch.randn(x.shape) * 200,
    "infinite": lambda x: sprinkled(x, inf, -inf),
    "hidden": lambda x: torch.full_like(x, -inf),
    "nan": lambda x: sprinkled(x, nan),
}
INTEGERS = {
    "mixed": lambda x: torch.randint_like(x, -9, 10),
    "negative": lambda x: -1 - x,
    "zero": torch.zeros_like,
    "tied": lambda x: torch.randint_like(x, 2),
    "small": lambda x: torch.randint_like(x, 2) * 2 - 1,
    "large": lambda x: (torch.randint(-(2**26), 2**26, x.shape) | 1).to(x.dtype),
    "hidden": lambda x: x.flatten()[torch.randperm(x.numel())].view(x.shape),
}
# The manual names these differences, which need a tie, an infinity or a NaN among the inputs.
ANY_PLACE_OF_A_TIE = {"topk", "sort", "argsort"}
OWN_ORDER_OF_NAN = {"max", "min", "argmax", "argmin", *ANY_PLACE_OF_A_TIE}
OWN_ORDER_OF_NAN |= {f"max_pool{n}d_with_indices" for n in (1, 2, 3)}
OWN_ORDER_OF_NAN |= {f"adaptive_max_pool{n}d" for n in (1, 2, 3)}
OTHER_NANS = {"scaled_dot_product_attention", "upsample_linear1d", "sign", "atan"}
OTHER_NANS |= {
    "_convolution",
    "_convolution_mode",
    "clamp_min",
    "clamp_max",
}  # in weights or bounds
OTHER_NANS |= {"lstm", "gru", "rnn_tanh", "rnn_relu"}  # which ONNX Runtime's gates drop
NOT_FINITE = "infinite", "hidden", "nan"
BOOLEANS = {"zero": torch.zeros_like, "large": torch.ones_like}


def sprinkled(x, *values):
    for value in values:
        x = x.masked_fill(torch.rand(x.shape) < 0.15, value)
    return x


def other(x, manner):
    if x.dtype == torch.bool:
        return BOOLEANS.get(manner, lambda x: torch.rand(x.shape) < 0.5)(x)
    ways = FLOATS if x.is_floating_point() else INTEGERS
    return ways.get(manner, torch.clone)(x).to(x.dtype)


def variations(tensors):
    """Of all, and of the first or the others alone, as the rest may be invalid when changed."""
    yield "first", tensors
    count = len(tensors)
    for manner in FLOATS:
        for places in dict.fromkeys((range(count), range(1), range(1, count))):
            if places:
                yield (
                    manner,
                    [other(x, manner) if i in places else x for i, x in enumerate(tensors)],
                )


def assigned(x, index, value):
    y = x.clone()
    y[index] = value
    return y


def own_cases(dtype):
    """Python's operators, indexing, and the layers that the database lacks."""
    x, y = (torch.testing.make_tensor(3, 4, dtype=dtype, device="cpu", low=1) for _ in "xy")
    i, mask, real = torch.tensor([0, 2, 1]), torch.rand(3, 4) < 0.5, torch.rand(3, 4) + 1
    binary = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift"
    for name in binary.split():
        plain, in_place = getattr(operator, name), getattr(operator, "i" + name.rstrip("_"))
        for pair in ((x, y), (x, 3), (x, -2), (3, x), (x, real), (x, 1.5)):
            yield name, plain, pair
        for second in (y, 3):
            yield name, lambda a, b, f=in_place: f(a.clone(), b), (x, second)
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        for second in (1, 0.5, real):
            yield name, getattr(operator, name), (x, second)
    yield "invert", operator.invert, (x,)
    for index in (i, (i, i), (..., i), (i[:, None], i), (i[1], i), i[1], mask, (1, slice(1, 3))):
        yield "getitem", operator.getitem, (x, index)
        for value in (1, y[0, 0]):
            yield "setitem", assigned, (x, index, value)
    yield "setitem", assigned, (x, slice(1, None), y[1:])
    yield "setitem", assigned, (x, i, y)
    yield "copy", lambda a, b: a.clone().copy_(b), (x, y)
    for like in (real, i, mask):
        yield "type_as", torch.Tensor.type_as, (x, like)
        yield "where", torch.where, (mask, x, like.flatten()[0])
    yield (
        "dropout",
        lambda a: F.dropout(a, 0.5, False) + F.dropout2d(a[None, None], 0.5, False),
        (x,),
    )
    yield "embedding", F.embedding, (i, x)
    yield "embedding", partial(F.embedding, padding_idx=1), (i, x)
    for alone in (
        lambda a: a.t().contiguous(),
        lambda a: a.data,
        lambda a: a[...],
        lambda a: a.T,
        lambda a: a.clone().zero_(),
        lambda a: torch.concat([a, torch.concatenate([a, a])]),
        lambda a: torch.multiply(a, torch.true_divide(a, 2)),
    ):
        yield "alias", alone, (x,)
    yield "pad", lambda a: F.pad(a, (1, 2)), (x,)
    if dtype != torch.float32:
        return
    yield "softplus", F.softplus, (x,)
    yield "weight_norm", torch._weight_norm, (x, y[:, :1], 0)
    steps, heads = torch.randn(3, 2, 4), torch.randn(3, 1, 2, 4, 4)
    for named in ({}, {"is_causal": True}, {"attn_mask": mask[:1]}, {"attn_mask": y[:1]}):
        yield "attention", lambda a, b: F.scaled_dot_product_attention(*a, **b), ([*heads], named)
    deep = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    for kind in (nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu")):
        for named in ({}, {"bias": False}, deep):
            yield "recurrent", kind(4, 3, **named).eval(), (steps,)
    for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell):
        yield "recurrent", kind(4, 3), (x,)


def database_cases(info, dtype):
    if dtype not in info.supported_dtypes("cpu"):
        return
    name = info.name.removeprefix("nn.functional.")
    function = getattr(F, name, info.op) if name != info.name else info.op
    groups = {}  # of samples that differ only in their tensors
    for each in islice(info.sample_inputs("cpu", dtype), 300):
        given = (each.input, *each.args), each.kwargs
        sizes = [x.numel() for x in tree.tree_leaves(given) if torch.is_tensor(x)]
        if sizes and min(sizes) > 0 and max(sizes) < 20000:
            key = repr(tree.tree_map_only(torch.Tensor, lambda x: x.dim() > 0, given))
            groups.setdefault(key, []).append((-sizes[0], given))
    samples = [min(group, key=lambda x: x[0]) for group in groups.values()]
    samples = [samples[i] for i in torch.randperm(len(samples))]
    samples = [given for _, given in sorted(samples, key=lambda x: x[0] == -1)]
    for given in samples[: SAMPLES[dtype]]:
        yield name, lambda a, named: function(*a, **named), given
    if samples and (write := info.inplace_variant) and dtype == torch.float32:
        yield name, lambda a, named: write(a[0].clone(), *a[1:], **named), samples[0]


def exported(function, given):
    """The model, its operators, and the graph of Dynamo's with its arguments."""

    def backend(module, _):
        capture = Capture(module)
        return lambda *a: found.append((module, capture, a)) or module(*a)

    found, used = [], set()
    torch.compiler.reset()
    given = tree.tree_map_only(torch.Tensor, lambda x: x.detach().contiguous().clone(), given)
    # A result that is a view of an argument would not be exported.
    copied = lambda *a: tree.tree_map_only(torch.Tensor, torch.clone, function(*a))  # noqa: E731
    torch.compile(copied, backend=backend, fullgraph=True, dynamic=False)(*given)
    [(module, capture, arguments)] = found
    noted = lambda *a, **named: used.update(operators_in(*a, **named))  # noqa: E731
    with patch.object(exporting, "require_proven", noted):
        return exporting.export(capture, arguments), used, module, capture, arguments


def difference(ours, theirs, manner, operators):
    if not torch.is_tensor(theirs) or (manner == "nan" and operators & OWN_ORDER_OF_NAN):
        return None
    if operators & ANY_PLACE_OF_A_TIE and theirs.dtype == torch.int64 and manner != "large":
        return None
    if "grid_sampler" in operators and manner in NOT_FINITE:  # such a place is nowhere
        return None
    a, b = ours.numpy(force=True), theirs.numpy(force=True)
    same = a == b
    if b.dtype.kind == "f":
        scale = np.abs(b[np.isfinite(b)]).max(initial=0.01)
        same = np.isclose(a, b, 1e-3, 2e-4 * scale, equal_nan=True)
        if manner in NOT_FINITE:  # ONNX Runtime, unlike us, has the largest float for an infinity
            same |= ~(abs(a) < np.finfo("f").max) & ~np.isfinite(b) & ~(a * b < 0)
            same |= ~np.isfinite(a * b) & bool(operators & OTHER_NANS)
    return None if same.all() else f"{a[~same][0]} for {b[~same][0]}"


def faults_of(model, operators, module, capture, arguments):
    """By the manner of the values. None if the first call would already refuse the export."""
    referee, faults = Referee(OnnxFile("model", model.SerializeToString(), Path()), Bits()), {}
    places, names = list(capture.tensors), [each.name for each in model.graph.output]
    for manner, tensors in variations([arguments[i] for i in places]):
        given = [dict(zip(places, tensors, strict=True)).get(i, x) for i, x in enumerate(arguments)]
        try:
            expected = module.forward(*given)
        except (RuntimeError, IndexError, ValueError):
            continue
        feeds = {x.name: x.as_array(given[i]) for i, x in capture.tensors.items()}
        try:
            arrays = referee._graph(model.graph, feeds, names, _Manner(is_wide=False))
            found = capture.outputs(given, dict(zip(names, map(np.array, arrays), strict=True)))
        except Exception:  # after an error of the library's, PyTorch runs the call
            if manner == "first":
                return None
            continue
        for ours, theirs in zip(found, expected, strict=True):
            if torch.is_tensor(ours) and (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                if manner == "first":
                    return None
                faults[manner] = "another shape"
            elif fault := difference(ours, theirs, manner, operators):
                faults.setdefault(manner, fault)
    return faults


@torch.no_grad()
@torch._dynamo.config.patch(allow_rnn=True)
def outcomes_of(number):
    """Of an entry of the database, or of our own cases for a type."""
    torch.manual_seed(0)
    outcomes, refusals = [], 0
    if number < 0:
        cases = own_cases(list(SAMPLES)[number])
    else:
        cases = (case for dtype in SAMPLES for case in database_cases(op_db[number], dtype))
    for name, function, given in cases:
        try:
            model, used, *graph = exported(function, given)
        except Exception as error:  # the errors of Dynamo and the exporter have no common class
            refusals += 1
            is_lacking = "UnsupportedOperator" in type(error).__name__ or refusals > 5
            if number >= 0 and is_lacking and not outcomes:
                break
            continue
        if (faults := faults_of(model, {x for x, _ in used}, *graph)) is not None:
            text = tree.tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{[*x.shape]}"[6:], given)
            outcomes.append((name, str(text), sorted(used), faults))
    return outcomes


def apart(number):
    """In a process of its own, as invalid values crash some operators."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        try:
            return process.submit(outcomes_of, number).result()
        except Exception as error:
            print(f"{op_db[number].name if number >= 0 else 'own'} did not finish: {error!r:.200}")
            return []


def main(*names):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    exported(torch.add, (torch.ones(2), 1))  # which imports much, once for all processes
    gc.freeze()
    logging.disable()
    known = {name.partition("::")[2] for name in registry.all_functions()}
    numbers = [-1, -2, -3] if "own" in names or not names else []
    for number, info in enumerate(op_db):
        name = info.name.removeprefix("nn.functional.")
        is_known = name != info.name or {name, info.aten_name, name.replace(".", "_")} & known
        is_swept = is_known and not name.startswith(UNSWEPT)
        if name in names if names else is_swept:
            numbers.append(number)
    shown, failures, count = set(), 0, 0
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as threads:
        for outcomes in threads.map(apart, numbers):
            for name, text, used, faults in outcomes:
                count += 1
                if not faults:
                    shown.update(used)
                elif PROVEN.issuperset(used):
                    failures += 1
                    print(f"{name}{text}: {faults}", flush=True)
    unshown = [] if names else sorted(PROVEN - shown)
    print(f"{count} exports, of which {failures} are wrong and taken; without evidence: {unshown}")
    return bool(failures or unshown)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
