"""Attention alone against ONNX Runtime: one token with a long past, and a long causal prompt."""

import argparse
from functools import partial

import numpy as np
import onnx
import onnxruntime
from racing import race

import tilestep

RNG = np.random.default_rng(0)
# Heads of queries, heads of keys and values, and their depth.
HEADS = {"SmolLM2-135M": (9, 3, 64), "Llama-3-8B": (32, 8, 128), "GPT-2": (12, 12, 64)}


def model_of(heads, shared, depth):
    cache = f"float[1, {shared}, P, {depth}]"
    text = f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        main (float[1, S, {heads * depth}] q, float[1, S, {shared * depth}] k,
              float[1, S, {shared * depth}] v, {cache} past_k, {cache} past_v,
              int64[1, T] mask) => (y, next_k, next_v) <int64[1] one = {{1}}> {{
        count = ReduceSum<keepdims = 0>(mask, one)  last = Sub(count, one)
        lasts = Cast<to = 6>(last)  length = Shape<start = 1>(mask)  total = Cast<to = 6>(length)
        y, next_k, next_v = com.microsoft.GroupQueryAttention
            <num_heads = {heads}, kv_num_heads = {shared}>
            (q, k, v, past_k, past_v, lasts, total)}}"""
    return onnx.parser.parse_model(text)


def feeds_for(sizes, new, past, room):
    heads, shared, depth = sizes
    shapes = dict.fromkeys("qkv", (1, new, shared * depth)) | {"q": (1, new, heads * depth)}
    shapes |= dict.fromkeys(("past_k", "past_v"), (1, shared, room, depth))
    feeds = {name: RNG.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return feeds | {"mask": np.ones((1, new + past), np.int64)}


def in_place(session, feeds):
    """ONNX Runtime at its best: every buffer is bound once, and the caches to themselves."""
    binding, held = session.io_binding(), {name: x.copy() for name, x in feeds.items()}
    held["y"] = np.empty_like(feeds["q"])
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in held.items()}
    for name in feeds:
        binding.bind_ortvalue_input(name, values[name])
    for name, given in (("y", "y"), ("next_k", "past_k"), ("next_v", "past_v")):
        binding.bind_ortvalue_output(name, values[given])
    return lambda: session.run_with_iobinding(binding) or held["y"]


def measure(sizes, new, past, arguments):
    """Yields the seconds of both, with a cache that is updated in place and with one that grows."""
    model, threads = model_of(*sizes), arguments.threads
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    kept = feeds_for(sizes, new, past, new + past)
    build = partial(tilestep.tune, time=arguments.time) if arguments.time else tilestep.apply
    shape = ",".join(f"{name}={'x'.join(map(str, x.shape))}" for name, x in kept.items())
    ours = build(model, threads=threads, shapes=[shape]).compile()
    out = np.empty_like(kept["q"]), kept["past_k"], kept["past_v"]
    ways = {"in place": (partial(ours, *kept.values(), out=out), in_place(session, kept))}
    np.testing.assert_allclose(ways["in place"][0]()[0], ways["in place"][1](), atol=2e-5)
    if past:
        grown = feeds_for(sizes, new, past, past)
        ways["copied"] = partial(ours, *grown.values()), partial(session.run, None, grown)
    for name, runners in ways.items():
        times = race(
            dict(zip(("ours", "theirs"), runners, strict=True)), threads, arguments.seconds
        )
        yield name, times["ours"], times["theirs"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(HEADS), help="whose heads to take")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=2048, help="of the past, and of the prompt")
    parser.add_argument("--time", type=float, default=0, help="seconds of tuning for each case")
    parser.add_argument("--seconds", type=float, default=1, help="of each race")
    arguments = parser.parse_args()
    print("| Heads | New | Past | Cache | tilestep, ms | ONNX Runtime, ms | Theirs ÷ ours |")
    print("|---|--:|--:|---|--:|--:|--:|")
    for name in arguments.names:
        for new, past in ((1, arguments.tokens - 1), (arguments.tokens, 0)):
            for way, ours, theirs in measure(HEADS[name], new, past, arguments):
                times = f"{1e3 * ours:.3f} | {1e3 * theirs:.3f} | {theirs / ours:.2f}"
                print(f"| {name} | {new:,} | {past:,} | {way} | {times} |", flush=True)


if __name__ == "__main__":
    main()
