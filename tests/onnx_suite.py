"""Long test: python tests/onnx_suite.py [--only REGEX] [--jobs N] [--device API] [--page FILE]

Runs the node tests of the installed onnx package through `apply` and `compile`. Every input but
the first becomes a constant, unless --variable is given.
"""

import argparse
import os
import re
import sys
import tempfile
import textwrap
import warnings
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.reference.ops  # so that no case spends its time on loading them
from onnx import numpy_helper
from onnx_support import with_constants

import tilestep
from tilestep.passes.measure.isolation import Isolated

ORDINARY = ("bool", "float16", "bfloat16", "float32", "float64")
# Their expected values are one draw of NumPy's generator.
RANDOM = (
    "Bernoulli",
    "Multinomial",
    "RandomUniformLike",
    "RandomNormalLike",
    "RandomUniform",
    "RandomNormal",
)
PATIENCE = 300


def all_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def arrays_of(case):
    def array(value):
        is_tensor = isinstance(value, np.ndarray | np.generic | int | float)
        return (
            numpy_helper.to_array(value)
            if isinstance(value, onnx.TensorProto)
            else np.asarray(value)
            if is_tensor
            else None
        )

    return [list(map(array, side)) for side in case.data_sets[0]]


def is_ordinary(case):
    """Whether it passes only tensors of booleans, and of integers and floats of 8 bits or more."""
    values = (*case.model.graph.input, *case.model.graph.output)
    arrays = [array for side in arrays_of(case) for array in side]
    return all(value.type.HasField("tensor_type") for value in values) and all(
        a is not None and (a.dtype.kind in "iu" or a.dtype.name in ORDINARY) for a in arrays
    )


def outcome(case, *, variable=False, device="cpu"):
    """`passed`, `refused` or `wrong`, and why."""
    (inputs, expected), model = arrays_of(case), case.model
    if not variable and is_ordinary(case):
        names = [value.name for value in model.graph.input]
        model, inputs = (
            with_constants(model, **dict(zip(names[1:], inputs[1:], strict=False))),
            inputs[:1],
        )
    try:
        compiled = tilestep.apply(model, device=device).compile()
    except tilestep.TilestepError as error:
        return "crashed" if re.search(
            r"SIG[A-Z]+|invalid MLIR|malformed", str(error)
        ) else "refused", str(error)
    results = compiled(*inputs)
    is_random = any(node.op_type in RANDOM for node in model.graph.node)
    is_random |= "training_dropout" in case.name and "zero_ratio" not in case.name
    try:
        for ours, theirs in zip(
            results if isinstance(results, tuple) else [results], expected, strict=True
        ):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), "its shape or type"
            if not is_random:
                _assert_close(ours, theirs, case)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())
    return "passed", ""


def _assert_close(ours, theirs, case):
    """The suite's own bounds, but a sum that cancels may be off by some steps of the largest."""
    if theirs.dtype.kind in "iub":
        np.testing.assert_array_equal(ours, theirs)
        return
    wide = theirs.astype(np.float64)
    step = {"float16": 2e-3, "bfloat16": 2e-2}.get(theirs.dtype.name, 1e-6)
    atol = case.atol + step * np.abs(wide[np.isfinite(wide)]).max(initial=0)
    np.testing.assert_allclose(ours.astype(np.float64), wide, case.rtol, atol)


def outcomes(cases, jobs, **options):
    """Each case runs in a process of its own, so that a crash or a hang is counted."""
    for start in range(0, len(cases), jobs):
        batch = cases[start : start + jobs]
        running = [Isolated(partial(outcome, c, **options), c.name, PATIENCE) for c in batch]
        for case, job in zip(batch, running, strict=True):
            with job:
                try:
                    yield case, *job.result()
                except Exception as error:
                    yield case, "crashed", repr(error)


def operator_of(case, by_name):
    """An expanded case spells an operator by its definition."""
    nodes = by_name.get(case.name.split("_expanded")[0], case).model.graph.node
    return [node for node in nodes if node.op_type != "Constant" or len(nodes) == 1][-1].op_type


def page(results, by_name):
    rows = defaultdict(Counter)
    for case, verdict, _ in results:
        rows[operator_of(case, by_name)][verdict, is_ordinary(case)] += 1
    covered = {name: n for name, n in sorted(rows.items()) if n["passed", True]}
    passed, refused = (sum(n[v, True] for n in covered.values()) for v in ("passed", "refused"))
    whole = [name for name, n in covered.items() if not n["refused", True]]
    partly = [
        f"{name} ({n['refused', True]} of {n['passed', True] + n['refused', True]})"
        for name, n in covered.items()
        if name not in whole
    ]
    paragraphs = [
        "# ONNX operators",
        f"`python tests/onnx_suite.py --page docs/onnx-operators.md` writes this page from the {len(results):,} "
        f"node tests of onnx {onnx.__version__}, with every input but the first made a constant. None "
        "gives a wrong result, crashes or hangs. For random operators, only shapes and types are compared.",
        "## Supported",
        f"Of these operators' tests on [supported types](onnx.md), {passed:,} pass and {refused} are refused.",
        f"{', '.join(whole)}.",
        f"Some tests of these are refused: {', '.join(partly)}.",
        "The suite has no test of Multinomial and the Random operators, which are supported too.",
        "## Refused",
        f"Every test of these is refused: {', '.join(sorted(set(rows) - set(covered)))}.",
    ]
    filled = (textwrap.fill(text, 120, break_on_hyphens=False) for text in paragraphs)
    return "\n\n".join(filled) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--variable", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--page", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    by_name = {case.name: case for case in all_cases()}
    cases = [case for name, case in by_name.items() if re.search(arguments.only, name)]
    results = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILESTEP_DB"] = str(Path(folder, "records.db"))
        outcome(by_name["test_basic_conv_with_padding"])  # so that the copies import nothing
        options = {"variable": arguments.variable, "device": arguments.device}
        tilestep.apply(by_name["test_basic_conv_with_padding"].model, device=arguments.device)
        for case, verdict, cause in outcomes(cases, arguments.jobs, **options):
            results.append((case, verdict, cause))
            if verdict != "passed" and (verdict != "refused" or is_ordinary(case)):
                print(f"{verdict}: {case.name}: {cause[:300]}", flush=True)
    counts = Counter(verdict for _, verdict, _ in results)
    print(", ".join(f"{counts[v]} {v}" for v in ("passed", "refused", "wrong", "crashed")))
    is_faulty = bool(counts["wrong"] or counts["crashed"])
    if arguments.page and not is_faulty:
        arguments.page.write_text(page(results, by_name))
    return is_faulty


if __name__ == "__main__":
    sys.exit(main())
