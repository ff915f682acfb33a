"""Long test: python tests/torch_differential.py [--dynamic] [OPERATOR ...]

It needs the package expecttest, without which PyTorch's database of operators does not import.
Each sample is exported and built once, and then compared with PyTorch on other values, or at other
sizes. It fails if the backend takes a wrong one, or if `proven.py` lists an operator that no right
one has. Every NaN and infinity must be in its place.
"""

import gc
import logging
import multiprocessing
import operator
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from math import inf, nan
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import onnx
import torch
from torch import nn
from torch.onnx._internal.torchscript_exporter.registration import registry
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as tree

from tilestep.passes.torch import export as exporting
from tilestep.passes.torch.capture import Capture
from tilestep.passes.torch.proven import PROVEN, operators_in
from tilestep.passes.torch.specials import is_trusted
from tilestep.plugin.api import results_for
from tilestep.plugin.options import Options
from tilestep.schedules.errors import TilestepError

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
    "all nan": lambda x: torch.full_like(x, nan),
    "one nan": lambda x: with_one(x, nan),
    "one inf": lambda x: with_one(x, inf),
    "one -inf": lambda x: with_one(x, -inf),
    "odd": lambda x: torch.tensor([nan, inf, -inf, 0, -0.0, 1, -1])[torch.randint(7, x.shape)],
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
SORTS = "argsort", "sort", "topk"
RESIZINGS = lambda n: n + 1, lambda n: 2 * n, lambda n: 3 * n + 5, lambda n: max(2, n - 1)
IS_DYNAMIC = "--dynamic" in sys.argv
BOOLEANS = {"zero": torch.zeros_like, "large": torch.ones_like}


def sprinkled(x, *values):
    for value in values:
        x = x.masked_fill(torch.rand(x.shape) < 0.15, value)
    return x


def with_one(x, value):
    return x.flatten().index_fill(0, torch.randint(x.numel() or 1, (1,)), value).view(x.shape)


def other(x, manner):
    if x.dtype == torch.bool:
        return BOOLEANS.get(manner, lambda x: torch.rand(x.shape) < 0.5)(x)
    ways = FLOATS if x.is_floating_point() else INTEGERS
    return ways.get(manner, torch.clone)(x).to(x.dtype)


def variations(tensors):
    """Of all, and of some alone, as the rest may be invalid when changed."""
    count = len(tensors)
    alone = [range(i, i + 1) for i in range(min(count, 4))]
    for manner in FLOATS:
        for places in dict.fromkeys((range(count), range(1, count), *alone)):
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
        lambda a: (F.dropout(a, 0.5, False), F.dropout2d(a[None, None], 0.5, False)),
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
    for drop in (F.dropout, F.dropout1d, F.alpha_dropout, F.feature_alpha_dropout):
        for rate in (0.0, 1.0):
            yield "dropout", partial(drop, p=rate, training=True), (x,)
    yield "dropout", partial(F.dropout, p=1.0, training=False), (x,)
    for bounds in ((y[0, 0], None), (None, y[0, 0]), (y[0, 0], y[0, 1]), (y, None), (y, real)):
        yield "clamp", torch.clamp, (x, *bounds)
    for named in ({}, {"stable": True}, {"stable": True, "descending": True}, {"descending": True}):
        yield "sort", partial(torch.sort, **named), (torch.randn(2, 100),)
        yield "sort", partial(torch.argsort, **named), (torch.randn(2, 20),)
    yield "softplus", F.softplus, (x,)
    yield "weight_norm", torch._weight_norm, (x, y[:, :1], 0)
    steps, heads = torch.randn(3, 2, 4), torch.randn(3, 1, 2, 4, 4)
    masks = {"is_causal": True}, {"attn_mask": mask[:1]}, {"attn_mask": y[:1]}
    for named in ({}, {"dropout_p": 1.0}, *masks):
        yield "attention", lambda a, b: F.scaled_dot_product_attention(*a, **b), ([*heads], named)
    long, seen = torch.randn(3, 1, 2, 40, 8), torch.ones(40, 40).tril(-1).bool()
    for named in ({"is_causal": True}, {"attn_mask": seen}, {"attn_mask": seen.float().log()}):
        yield "attention", lambda a, b: F.scaled_dot_product_attention(*a, **b), ([*long], named)
    by_hand = lambda q, k, v, m: (q @ k.transpose(2, 3) + m).softmax(-1) @ v  # noqa: E731
    yield "attention", by_hand, (*long, torch.ones(40, 40).tril().log())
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


class Export(NamedTuple):
    model: onnx.ModelProto
    operators: set[tuple[str, str]]
    module: torch.fx.GraphModule
    capture: Capture
    calls: list[Any]  # the graph's arguments: the first, and then those of other sizes


def resized(x, change):
    """Its own values repeat, so that most indices stay valid."""
    for axis, size in enumerate(x.shape):
        x = x.index_select(axis, torch.arange(change(size) if size > 1 else size) % size)
    return x + torch.rand(x.shape) / 9 if x.is_floating_point() else x


def exported(function, given):
    def backend(module, _):
        graphs.append((module, Capture(module), calls := []))
        return lambda *a: calls.append(a) or module.forward(*a)

    graphs, used = [], set()
    torch.compiler.reset()
    given = tree.tree_map_only(torch.Tensor, lambda x: x.detach().contiguous().clone(), given)
    # A result that is a view of an argument would not be exported.
    copied = lambda *a: tree.tree_map_only(torch.Tensor, torch.clone, function(*a))  # noqa: E731
    compiled = torch.compile(copied, backend=backend, fullgraph=True, dynamic=IS_DYNAMIC)
    compiled(*given)
    [(module, capture, calls)] = graphs
    for change in RESIZINGS if IS_DYNAMIC else ():
        with suppress(Exception), torch.compiler.set_stance("eager_on_recompile"):
            compiled(*tree.tree_map_only(torch.Tensor, partial(resized, change=change), given))
    noted = lambda *a, **named: used.update(operators_in(*a, **named))  # noqa: E731
    capture.finite_weights = lambda _: []  # so that they vary too
    with patch.object(exporting, "require_proven", noted):
        return Export(
            exporting.export(capture, calls[0], is_for_gpu=False), used, module, capture, calls
        )


def feeds_of(export, arguments):
    arrays = {x.name: x.as_array(arguments[i]) for i, x in export.capture.tensors.items()}
    return {each.name: arrays[each.name] for each in export.model.graph.input}


def runners(exports):
    """None for each that we refuse. They share a library, since a build takes long."""
    whole, firsts = onnx.ModelProto(), {}
    for i, each in enumerate(exports):
        model = onnx.compose.add_prefix(each.model, f"m{i}_")
        for value in (*model.graph.input, *model.graph.output):
            for size in (x for x in value.type.tensor_type.shape.dim if x.dim_param):
                size.dim_param = f"m{i}_{size.dim_param}"
        (whole.graph if i else whole).MergeFrom(model.graph if i else model)
        firsts |= {f"m{i}_{name}": x for name, x in feeds_of(each, each.calls[0]).items()}

    def run(prefix, feeds):
        found = library.run(*(firsts | {prefix + name: x for name, x in feeds.items()}).values())
        return {name.removeprefix(prefix): x for name, x in found.items()}

    try:
        with patch("tilestep.plugin.result.build_and_prove", lambda _, f, *a, **k: (f(), None)):
            library = results_for([whole], Options.of(threads=1), is_whole=True, measure=False)
            library = library[0].compile()
        run("", {})
    except TilestepError:
        half = len(exports) // 2
        return runners(exports[:half]) + runners(exports[half:]) if half else [None]
    return [partial(run, f"m{i}_") for i in range(len(exports))]


def difference(ours, theirs, may_tie):
    if not torch.is_tensor(theirs) or (may_tie and theirs.dtype == torch.int64):
        return None
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return "another shape"
    a, b = ours.numpy(force=True), theirs.numpy(force=True)
    same = a == b
    if b.dtype.kind == "f":
        scale = np.abs(b[np.isfinite(b)]).max(initial=0.01)
        same = np.isclose(a, b, 1e-3, 2e-4 * scale, equal_nan=True)
    return None if same.all() else f"{a[~same][0]} for {b[~same][0]}"


def calls_of(export):
    first, places = export.calls[0], list(export.capture.tensors)
    yield "first", first
    for arguments in export.calls[1:]:
        yield f"sizes {export.capture.sizes_in(arguments)}", arguments
    for manner, tensors in () if IS_DYNAMIC else variations([first[i] for i in places]):
        changed = dict(zip(places, tensors, strict=True))
        yield manner, [changed.get(i, x) for i, x in enumerate(first)]


def faults_of(export, run):
    """By the manner of the values. None if the backend's own checks would refuse the export."""
    faults, rights = {}, set()
    for manner, given in calls_of(export):
        try:
            expected = export.module.forward(*given)
            arrays = run(feeds := feeds_of(export, given))
        except (RuntimeError, IndexError, ValueError, TilestepError):  # then PyTorch runs the call
            continue
        if not is_trusted(arrays):
            if manner == "mixed" and all(np.isfinite(x).all() for x in feeds.values()):
                faults[manner] = "it gives up on plain values"
            continue
        # PyTorch promises the order of equal elements only in a stable sort.
        may_tie = manner != "large" and any(name in SORTS for name, _ in export.operators)
        may_tie &= "stable = True" not in export.module.code
        found = zip(export.capture.outputs(given, arrays), expected, strict=True)
        if fault := next(filter(None, (difference(*pair, may_tie) for pair in found)), None):
            faults.setdefault(manner, fault)
        else:
            rights.add(manner)
    is_never_right = IS_DYNAMIC and not rights - {"first"}
    return None if faults.get("first") == "another shape" or is_never_right else faults


@torch.no_grad()
@torch._dynamo.config.patch(allow_rnn=True)
def outcomes_of(number):
    """Of an entry of the database, or of our own cases for a type."""
    torch.manual_seed(0)
    titles, exports, refusals = [], [], 0
    if number < 0:
        cases = own_cases(list(SAMPLES)[number])
    else:
        cases = (case for dtype in SAMPLES for case in database_cases(op_db[number], dtype))
    for name, function, given in cases:
        try:
            exports.append(exported(function, given))
        except Exception as error:  # the errors of Dynamo and the exporter have no common class
            refusals += 1
            is_lacking = "UnsupportedOperator" in type(error).__name__ or refusals > 5
            if number >= 0 and is_lacking and not exports:
                break
            continue
        text = tree.tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{[*x.shape]}"[6:], given)
        titles.append(f"{name}{text}")
    return [
        (title, sorted(export.operators), faults)
        for title, export, run in zip(titles, exports, exports and runners(exports), strict=True)
        if run and (faults := faults_of(export, run)) is not None
    ]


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
    runners([exported(torch.mm, (torch.eye(2), torch.eye(2)))])  # imports once for all processes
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
            for title, used, faults in outcomes:
                count += 1
                if not faults:
                    shown.update(used)
                elif PROVEN.issuperset(used):
                    failures += 1
                    print(f"{title}: {faults}", flush=True)
    unshown = [] if names or IS_DYNAMIC else sorted(PROVEN - shown)
    print(f"{count} exports, of which {failures} are wrong and taken; without evidence: {unshown}")
    return bool(failures or unshown)


if __name__ == "__main__":
    sys.exit(main(*(x for x in sys.argv[1:] if x != "--dynamic")))
