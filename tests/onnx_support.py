"""Ways to write ONNX models, and to run them without tilestep."""

import math
from fractions import Fraction

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tilestep

HALF = Fraction(1, 2)
ROUNDINGS = {
    "round_prefer_floor": lambda place: math.ceil(place - HALF),
    "round_prefer_ceil": lambda place: math.floor(place + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}
TRANSFORMS = {
    "half_pixel": lambda i, old, new, scale: (i + HALF) / scale - HALF,
    "half_pixel_symmetric": lambda i, old, new, scale: (old - 1 + (2 * i + 1 - new) / scale) / 2,
    "pytorch_half_pixel": lambda i, old, new, scale: (i + HALF) / scale - HALF if new > 1 else 0,
    "align_corners": lambda i, old, new, scale: Fraction(i * (old - 1), max(1, new - 1)),
    "asymmetric": lambda i, old, new, scale: i / scale,
}


def nearest_places(transform, rounding, olds, news, scales=None):
    """Where each result of a nearest Resize lies in its flattened input, in exact fractions."""
    scales = map(Fraction, map(str, scales)) if scales else map(Fraction, news, olds)
    lines = [
        [ROUNDINGS[rounding](TRANSFORMS[transform](i, old, new, scale)) for i in range(new)]
        for old, new, scale in zip(olds, news, scales, strict=True)
    ]
    return np.ravel_multi_index(np.ix_(*lines), olds, "clip")


def parse_model(text):
    """A graph without a header is of opset 21, with ONNX Runtime's operators."""
    header = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>\n'
    return onnx.parser.parse_model(text if "opset_import" in text else header + text)


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_mem_reuse = False
    given = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(given, options)


def random_array(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    if dtype.itemsize == 1 and dtype.kind != "b":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)
    return rng.integers(0, 2, shape).astype(dtype)


def random_feeds(model, shapes=(), seed=1):
    """`shapes` are those of the first inputs; the others' dynamic sizes are 3."""
    rng, constants = np.random.default_rng(seed), {each.name for each in model.graph.initializer}
    feeds = {}
    for number, value in enumerate(v for v in model.graph.input if v.name not in constants):
        kind = value.type.tensor_type
        declared = [dim.dim_value if dim.dim_value > 0 else 3 for dim in kind.shape.dim]
        shape = shapes[number] if number < len(shapes) else declared
        feeds[value.name] = random_array(
            rng, shape, helper.tensor_dtype_to_np_dtype(kind.elem_type)
        )
    return feeds


def results_of(compiled, feeds):
    results = compiled(*feeds.values())
    return list(results) if isinstance(results, tuple) else [results]


def assert_same(ours, theirs, bound=1e-4, steps=0):
    """Floats within a share of the largest value, and integers within some steps."""
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        wide = expected.astype(np.float64)
        share = bound if expected.itemsize > 2 else 4e-3
        is_exact = expected.dtype.kind in "iub"
        allowed = (
            steps if is_exact else share * np.abs(wide[np.isfinite(wide)]).max(initial=0) + 1e-6
        )
        np.testing.assert_allclose(actual.astype(np.float64), wide, rtol=0, atol=allowed)


def check_model(model, *shapes, steps=0, **options):
    """Each of `shapes` lists the shapes of the first inputs for one run."""
    compiled, session = tilestep.apply(model, **options).compile(), session_of(model)
    for each in shapes or [()]:
        feeds = random_feeds(model, each)
        assert_same(results_of(compiled, feeds), session.run(None, feeds), steps=steps)
    return compiled


def with_constants(model, **arrays):
    """Those inputs become initialisers."""
    kept = [value for value in model.graph.input if value.name not in arrays]
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    del copy.graph.input[:]
    copy.graph.input.extend(kept)
    copy.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(a), n) for n, a in arrays.items()
    )
    return copy
