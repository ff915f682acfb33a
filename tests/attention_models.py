"""Draws ONNX Runtime's attention operators with all their options, and inputs that suit them."""

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

F = np.float32


def model_of(kind, feeds, outputs, dynamic, constants=(), **attributes):
    """`feeds` are the node's inputs in order, None where absent. `dynamic` labels their axes."""
    given = {name: x for name, x in feeds.items() if x is not None}
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [dynamic.get(name, {}).get(axis, size) for axis, size in enumerate(x.shape)],
        )
        for name, x in given.items()
        if name not in constants
    ]
    names = [name * (name in given) for name in feeds]
    node = helper.make_node(kind, names, outputs, domain="com.microsoft", **attributes)
    weights = [numpy_helper.from_array(given[name], name) for name in constants if name in given]
    results = [ValueInfoProto(name=name) for name in outputs]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "attention", inputs, results, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


class Drawn:
    """`model`, and in `calls` some inputs for it: one set, or several if its sizes are dynamic."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.is_dynamic = self.pick(False, True, True)
        self.kind, draw = list(KINDS.items())[seed % len(KINDS)]
        feeds_for, outputs, dynamic, constants, attributes = draw(self)
        calls = [feeds_for() for _ in range(1 + 5 * self.is_dynamic)]
        dynamic = dynamic if self.is_dynamic else {}
        self.model = model_of(self.kind, calls[0], outputs, dynamic, constants, **attributes)
        self.calls = [{x.name: each[x.name] for x in self.model.graph.input} for each in calls]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def maybe(self, **attributes):
        return attributes if self.pick(False, False, True) else {}

    def normal(self, *shape):
        return self.rng.standard_normal(shape, F)

    def length(self):
        return self.pick(1, 1, 1, 2, 5, 8, 9, 17, 33, 70, 131)

    def mask(self, rank, batch, length, keys):
        if rank < 2:
            return self.rng.integers(1, keys + 1, batch, np.int32) if rank else None
        flags = np.int32(self.rng.random((batch, length, keys)[:: 4 - rank]) < 0.7)
        flags[..., 0] = 1  # beside -10,000, the scores of a row that sees nothing would round
        return flags


def grouped(g):
    shared, group, depth = g.pick(1, 2, 3), g.pick(1, 2, 3, 7, 12), g.pick(8, 16, 24, 48, 64, 80)
    attributes = {"num_heads": shared * group, "kv_num_heads": shared}
    attributes |= g.maybe(softcap=g.pick(1.5, 30.0)) | g.maybe(scale=0.2)
    attributes |= g.maybe(local_window_size=g.pick(1, 3, 20, 100)) or g.maybe(causal=0)
    half = g.pick(0, depth // 2, 8) * (depth % 16 == 0)
    attributes |= {"do_rotary": 1, "rotary_interleaved": g.pick(0, 1)} if half else {}
    is_packed, has_past = g.pick(False, False, True), g.pick(False, True, True, True)
    bias_heads, has_places = g.pick(0, 0, 0, 1, shared * group), half and g.pick(0, 0, 1)
    angles = g.rng.uniform(0, 7, (500, half)).astype(F)

    def feeds():
        length, past = g.length(), g.pick(0, 1, 15, 64, 290) * has_past
        batch = g.pick(1, 2, 3) if length == 1 or not past else 1
        total, held = past + length, past + g.pick(0, 0, length, length + 21)
        lasts = g.rng.integers(0, total, batch, np.int32)
        lasts[0] = total - 1
        q, k, v = (g.normal(batch, length, n * depth) for n in (shared * group, shared, shared))
        places = np.arange(length) + g.rng.integers(0, 1 + past, (batch, 1))
        new = [np.concatenate([q, k, v], 2), None, None] if is_packed else [q, k, v]
        return dict(zip("qkv", new, strict=True)) | {
            "pk": g.normal(batch, shared, held, depth) if has_past else None,
            "pv": g.normal(batch, shared, held, depth) if has_past else None,
            "lasts": lasts,
            "total": np.array(total, np.int32),
            "cos": np.cos(angles) if half else None,
            "sin": np.sin(angles) if half else None,
            "places": places if has_places else None,
            "bias": g.normal(batch, bias_heads, length, total) if bias_heads else None,
        }

    dynamic = {name: {0: "B", 1: "S"} for name in ("q", "k", "v", "places")}
    dynamic |= {name: {0: "B", 2: "P"} for name in ("pk", "pv")}
    dynamic |= {"lasts": {0: "B"}, "bias": {0: "B", 2: "S", 3: "T"}}
    return feeds, ["y", "nk", "nv"], dynamic, ("cos", "sin"), attributes


def multi_head(g):
    heads, depth, form = g.pick(1, 2, 5), g.pick(4, 15, 64), g.pick("plain", "past", "by head")
    features = g.pick(depth, 20) if form == "plain" else depth
    attributes = {"num_heads": heads} | g.maybe(unidirectional=1) | g.maybe(scale=0.3)
    bias = g.pick(None, g.normal(heads * (2 * depth + features)))
    rank, has_bias = g.pick(0, 0, 1, 2, 3), g.pick(False, False, True)
    has_room = form == "past" and g.pick(False, True)

    def feeds():
        batch, length, past = g.pick(1, 2), g.length(), g.pick(1, 30, 200) * (form == "past")
        new = length if form == "past" else g.pick(length, g.length())
        rows = past + length + g.pick(0, 1, 40) if has_room else past

        def of(channels):
            by_head = batch, heads, new, channels
            return g.normal(*by_head if form == "by head" else (batch, new, heads * channels))

        return {
            "q": g.normal(batch, length, heads * depth),
            "k": of(depth),
            "v": of(features),
            "b": bias,
            "mask": g.mask(rank, batch, length, past + new),
            "bias": g.normal(1, heads, length, past + new) if has_bias else None,
            "pk": g.normal(batch, heads, rows, depth) if past else None,
            "pv": g.normal(batch, heads, rows, depth) if past else None,
            "held": np.int32([past]) if has_room else None,
        }

    dynamic = {name: {0: "B", 1 + (form == "by head"): "L"} for name in "kv"}
    dynamic |= {name: {0: "B", 2: "P"} for name in ("pk", "pv")}
    dynamic |= {"q": {0: "B", 1: "S"}, "bias": {2: "S", 3: "T"}, "mask": _mask_labels(rank)}
    outputs = ["y", "nk", "nv"] if form == "past" or (features == depth and g.pick(0, 1)) else ["y"]
    return feeds, outputs, dynamic, ("b",), attributes


def _mask_labels(rank):
    return dict(enumerate(["", "B", "BT", "BST"][rank]))


def projected(g, *, is_quantised=False):
    heads, depth, width = g.pick(1, 3), g.pick(4, 32), g.pick(5, 32)
    attributes = {"num_heads": heads} | g.maybe(unidirectional=1)
    columns, rank, has_past = 3 * heads * depth, g.pick(0, 1, 2), g.pick(False, True)
    weights = {"w": g.normal(width, columns) / 4, "b": g.normal(columns)}
    zeros = {}
    if is_quantised:
        # Without VNNI, ONNX Runtime's sums of larger signed weights saturate.
        kind, shape = g.pick(np.int8, np.uint8), g.pick((), (columns,))
        steps = g.rng.integers(0, 60, (width, columns)).astype(kind)
        scale = np.asarray(g.rng.uniform(0.005, 0.01, shape), F)
        weights |= {"w": steps, "xs": np.array(0.01, F), "ws": scale}
        zeros = {
            "xz": np.array(120, np.uint8),
            "wz": np.asarray(g.rng.integers(25, 35, shape), kind),
        }

    def feeds():
        batch, length, past = g.pick(1, 2), g.length(), g.pick(1, 30, 200) * has_past
        shape = batch, length, width
        x = g.rng.integers(0, 256, shape, np.uint8) if is_quantised else g.normal(*shape)
        cache = g.normal(2, batch, heads, past, depth) if past else None
        return {"x": x, **weights, "mask": g.mask(rank, batch, length, past + length)} | {
            **zeros,
            "past": cache,
        }

    dynamic = {"x": {0: "B", 1: "S"}, "past": {1: "B", 3: "P"}, "mask": _mask_labels(rank)}
    outputs = ["y", "present"][: 1 + (has_past or g.pick(0, 1))]
    return feeds, outputs, dynamic, (*weights, *zeros), attributes


KINDS = {
    "GroupQueryAttention": grouped,
    "MultiHeadAttention": multi_head,
    "Attention": projected,
    "QAttention": lambda g: projected(g, is_quantised=True),
}
