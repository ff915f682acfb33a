"""Each form that other pipelines write, against the same layer in its plain form, on one thread.

Both are built twice: as a library, and by `tilestep-apply` and then the manual's stock lowering.
For softmax, norms and attention, which have one form, the pass is set against the library.
"""

import argparse
import ctypes
import re
from functools import partial
from pathlib import Path

import numpy as np
from mlir import ir, runtime
from mlir.execution_engine import ExecutionEngine
from racing import race
from spellings import Function

import tilestep

MANUAL = (Path(__file__).parents[1] / "docs" / "passes.md").read_text()
STOCK = " ".join(re.search(r"builtin\.module\(canonicalize,\n[^`]*", MANUAL)[0].split())
BUFFERIZE = "one-shot-bufferize{bufferize-function-boundaries%s}"
FREE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))
NHWC = "n h+r w+s c, r s c k -> n h w k"
NCHWC = "n C h+r w+s i, K C r s i j -> n K h w j"


def after(pipeline, text):
    module = ir.Module.parse(text, ir.Context())
    tilestep.pass_manager(pipeline, module.context).run(module.operation)
    return module


def convolution(form, side, channels, window, block=16):
    blocks = {"C": channels // block, "K": channels // block, "i": block, "j": block}
    f = Function(n=1, h=side, w=side, r=window, s=window, c=channels, k=channels, **blocks)
    edge = window // 2
    if form == "blocks":
        x = f.pad(f.argument(f.shape("n C h w i")), [0, 0, edge, edge, 0])
        y = f.product(NCHWC, x, f.constant(f.shape("K C r s i j")))
        return f.returning(f.bias_and_relu(y, "n K h w j", "K j"))
    x, w = f.pad(f.argument(f.shape("n h w c")), [0, edge, edge, 0]), f.constant(f.shape("r s c k"))
    if form == "plain":
        return f.returning(f.bias_and_relu(f.product(NHWC, x, w), "n h w k", "k"))
    x, w = f.pack(x, {3: block}, [0, 3, 1, 2]), f.pack(w, {2: block, 3: block}, [3, 2, 0, 1])
    y = f.bias_and_relu(f.product(NCHWC, x, w), "n K h w j", "K j")
    return f.returning(f.unpack(y, {3: block}, f.shape("n h w k"), [0, 3, 1, 2]))


def on_memrefs(form):
    f = Function(n=1, h=28, w=28, r=3, s=3, c=128, k=128)
    x, w = f.argument(f.shape("n h+r w+s c")), f.argument(f.shape("r s c k"))
    option = " function-boundary-type-conversion=identity-layout-map" * (form == "plain")
    return str(after(f"builtin.module({BUFFERIZE % option})", f.returning(f.product(NHWC, x, w))))


def projection(form, result):
    f = Function(b=2, s=128, d=384, h=12, e=32, m=256, n=384)
    if form == "plain":
        y = f.named("matmul", f.argument([256, 384]), f.constant([384, 384]), [256, 384])
        return f.returning(f.bias_and_relu(y, "m n", "n"))
    x, w = f.argument(f.shape("b s d")), f.constant(f.shape("d h e"))
    return f.returning(f.bias_and_relu(f.product(f"b s d, d h e -> {result}", x, w), result, "h e"))


def product(form, sizes, is_constant=True):
    *lead, m, k, n = sizes
    f, name = Function(), "batch_" * len(lead)
    weights, at = f.constant if is_constant else f.argument, len(lead)
    tiled = [*lead, -(-m // 8), -(-n // 16), 8, 16]
    if form == "blocks":
        x, w = f.argument([*lead, m // 8, k, 8, 1]), weights([*lead, n // 16, k, 16, 1])
        return f.returning(f.named(f"{name}mmt4d", x, w, tiled))
    x, w = f.argument([*lead, m, k]), weights([*lead, k, n])
    if form == "plain":
        return f.returning(f.named(f"{name}matmul", x, w, [*lead, m, n]))
    x, w = f.pack(x, {at: 8, at + 1: 1}), f.pack(w, {at + 1: 16, at: 1}, [*range(at), at + 1, at])
    y = f.named(f"{name}mmt4d", x, w, tiled)
    return f.returning(f.unpack(y, {at: 8, at + 1: 16}, [*lead, m, n]))


def rows(kind):
    f = Function(m=512, n=768, b=2, h=12, q=128, k=128, d=64)
    if kind != "attention":
        return f.returning(getattr(f, kind)(f.argument([512, 768])))
    q, k, v = (f.argument(f.shape("b h q d")) for _ in "qkv")
    weights = f.softmax(f.product("b h q d, b h k d -> b h q k", q, k))
    return f.returning(f.product("b h q k, b h k d -> b h q d", weights, v))


CONV_3X3 = partial(convolution, side=28, channels=128, window=3)
BATCHED = partial(product, sizes=(8, 128, 256, 128), is_constant=False)
# Each with what writes it, and its form.
LAYERS = {
    "Dynamic strides, 3×3": (on_memrefs, "strides"),
    "Einsum bsd,dhe->bshe": (partial(projection, result="b s h e"), "einsum"),
    "Einsum bsd,dhe->bhse": (partial(projection, result="b h s e"), "einsum"),
    "NCHW16c with its packs, 3×3": (CONV_3X3, "packs"),
    "NCHW16c, 3×3": (CONV_3X3, "blocks"),
    "NCHW16c, 1×1": (partial(convolution, side=28, channels=256, window=1), "blocks"),
    "mmt4d with its packs": (partial(product, sizes=(197, 384, 1000)), "packs"),
    "mmt4d": (partial(product, sizes=(256, 512, 512)), "blocks"),
    "mmt4d of two arguments": (partial(product, sizes=(384,) * 3, is_constant=False), "blocks"),
    "batch_mmt4d with its packs": (BATCHED, "packs"),
    "batch_mmt4d": (BATCHED, "blocks"),
}
ROWS = {"linalg.softmax": "softmax", "Layer norm": "layer_norm", "Attention": "attention"}


def runners(text, trials):
    """The library, which `compile` has checked, and the pass's output, checked against that."""
    module, rng = ir.Module.parse(text, ir.Context()), np.random.default_rng(0)
    signature = ir.SymbolTable(module.operation)["main"].type
    arrays = [rng.standard_normal(kind.shape, np.float32) for kind in signature.inputs]
    model = (tilestep.tune(module, trials=trials) if trials else tilestep.apply(module)).compile()

    lowered = after("builtin.module(tilestep-apply,func.func(llvm-request-c-wrappers))", text)
    tilestep.pass_manager(STOCK, lowered.context).run(lowered.operation)
    engine = ExecutionEngine(lowered, 2)
    result = runtime.get_ranked_memref_descriptor(expected := model(*arrays))
    described = [result, *map(runtime.get_ranked_memref_descriptor, arrays)]
    pointers = [ctypes.pointer(ctypes.pointer(each)) for each in described]
    words = (ctypes.c_void_p * len(pointers))(*(ctypes.cast(p, ctypes.c_void_p) for p in pointers))
    main = engine.lookup("main")

    def through_pass(_alive=(engine, pointers)):
        main(words)
        FREE(result.allocated)

    main(words)
    actual = runtime.ranked_memref_to_numpy(pointers[0][0])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    return partial(model, *arrays), through_pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="forms, such as mmt4d")
    parser.add_argument("--seconds", type=float, default=1, help="of each race")
    parser.add_argument("--trials", type=int, default=0, help="to tune each layer for")
    arguments = parser.parse_args()
    print(
        "| Form | Plain library, ms | Speed as a library | Speed by the pass |\n|---|--:|--:|--:|"
    )
    for name in (name for name in LAYERS | ROWS if name.startswith(tuple(arguments.names))):
        if name in ROWS:
            texts = [rows(ROWS[name])]
        else:
            write, form = LAYERS[name]
            texts = [write("plain"), write(form)]
        built = [run for text in texts for run in runners(text, arguments.trials)]
        times = race(dict(enumerate(built)), 1, arguments.seconds)
        if name in ROWS:
            speeds = f" | {times[0] / times[1]:.2f}"
        else:
            speeds = f"{times[0] / times[2]:.2f} | {times[1] / times[3]:.2f}"
        print(f"| {name} | {1e3 * times[0]:.3f} | {speeds} |", flush=True)


if __name__ == "__main__":
    main()
