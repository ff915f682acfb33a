"""Draws ONNX graphs from a seed. Each node is kept only if ONNX Runtime runs it at both sizes."""

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper
from onnx_support import nearest_places, random_array, session_of

F = np.float32
DRAWS = []


def draw(weight=1, since=0):
    """Tests name some seeds, so a new draw leaves those before `since` as they were."""
    return lambda function: DRAWS.extend([(function, since)] * weight) or function


class Graph:
    """`values` holds each f32 tensor as ONNX Runtime computes it, for each of the `feeds`."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.draws = [function for function, since in DRAWS if seed >= since]
        self.opset = self.pick(11, 13, 17, 18, 19, 21, 22)
        sizes = [self.int(3, 11) for _ in range(self.pick(1, 2, 2, 2, 3))]
        shape = [self.int(1, 3), self.pick(1, 3, 4, 8, 12, 18), *sizes]
        self.dynamic = self.pick((), (), (0,), tuple(range(2, len(shape))), (0, len(shape) - 1))
        other = [size + self.int(1, 3) * (axis in self.dynamic) for axis, size in enumerate(shape)]
        self.declared = [f"d{a}" if a in self.dynamic else size for a, size in enumerate(shape)]
        self.feeds = [{"x": rng.standard_normal(each).astype(F)} for each in (shape, other)]
        self.nodes, self.constants, self.values = [], [], {"x": [f["x"] for f in self.feeds]}
        self.picks = {}  # for a nearest Resize and each feed, where in its input each result lies
        wanted = self.int(3, 9)
        for _ in range(40):
            if len(self.values) <= wanted:
                self._grow()
        names = list(self.values)
        self.outputs = list(dict.fromkeys([names[-1], self.pick(*names[1:] or names)]))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def ints(self, low, high, count):
        return [self.int(low, high) for _ in range(count)]

    def weights(self, *shape):
        return (self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(F)

    def axis(self, shape):
        return self.int(-len(shape), len(shape) - 1)

    def __call__(self, kind, *inputs, outputs=1, **attributes):
        names = []
        for given in inputs:
            if not isinstance(given, str):
                self.constants.append(
                    numpy_helper.from_array(np.asarray(given), f"c{len(self.constants)}")
                )
            names.append(given if isinstance(given, str) else self.constants[-1].name)
        made = [f"{kind}{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(kind, names, made, **attributes))
        return made[0] if outputs == 1 else made

    def along(self, kind, x, axes, since, **attributes):
        """The axes are an attribute before an opset, and an input from it on."""
        if self.opset < since:
            return self(kind, x, axes=axes, **attributes)
        return self(kind, x, axes, **attributes)

    def model(self, outputs=None):
        x = helper.make_tensor_value_info("x", 1, self.declared)
        results = [ValueInfoProto(name=name) for name in outputs or self.outputs]
        graph = helper.make_graph(self.nodes, "random", [x], results, self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def _run(self, name, number):
        """ONNX Runtime misses some ties of a nearest Resize, so a Gather takes its place."""
        model = self.model([name])
        for node in list(model.graph.node):
            if (made := node.output[0]) in self.picks:
                given = {f"{made}_all": np.int64([-1]), f"{made}_at": self.picks[made][number]}
                model.graph.initializer.extend(map(numpy_helper.from_array, given.values(), given))
                flat = helper.make_node("Reshape", [node.input[0], f"{made}_all"], [f"{made}_flat"])
                node.CopyFrom(helper.make_node("Gather", [f"{made}_flat", f"{made}_at"], [made]))
                model.graph.node.append(flat)
        return session_of(model).run(None, self.feeds[number])[0]

    def _grow(self):
        marks = len(self.nodes), len(self.constants)
        x = self.pick(*list(self.values)[-2:])
        try:
            name = self.pick(*self.draws)(self, x, self.values[x][0].shape)
            arrays = [self._run(name, number) for number in range(len(self.feeds))]
            # Constant or huge values would only test rounding.
            assert all(a.dtype == F and 1 < a.size < 30_000 and a.std() > 0.01 for a in arrays)
            assert all(a.ndim and np.abs(a).max() < 100 for a in arrays)
            self.values[name] = arrays
        except Exception:
            del self.nodes[marks[0] :], self.constants[marks[1] :]
            self.picks = {name: at for name, at in self.picks.items() if name in self.values}


def window(g, rank, *, dilates=True):
    kernel = g.ints(1, 4, rank)
    attributes = {"kernel_shape": kernel, "strides": g.ints(1, g.pick(1, 3), rank)}
    if g.pick(0, 0, 1):
        # ONNX Runtime leaves dilations out of automatic padding, and lets that go negative.
        strides = list(map(min, kernel, attributes["strides"]))
        return attributes | {
            "strides": strides,
            "auto_pad": g.pick("VALID", "SAME_UPPER", "SAME_LOWER"),
        }
    attributes["pads"] = [g.int(0, k - 1) for k in kernel * 2]
    return attributes | ({"dilations": g.ints(1, 2, rank)} if dilates and g.pick(0, 1) else {})


def groups_of(g, channels):
    return g.pick(1, *(n for n in (1, 2, 3, channels) if channels % n == 0))


@draw(6)
def convolution(g, x, shape):
    attributes, groups = window(g, len(shape) - 2), groups_of(g, shape[1])
    filters = groups * g.pick(1, 2, 5, 16)
    weights = g.weights(filters, shape[1] // groups, *attributes["kernel_shape"])
    return g("Conv", x, weights, *[g.weights(filters)] * g.int(0, 1), group=groups, **attributes)


@draw(3)
def transposed_convolution(g, x, shape):
    attributes, groups, filters = window(g, len(shape) - 2), groups_of(g, shape[1]), g.pick(1, 2, 5)
    attributes["output_padding"] = [g.int(0, stride - 1) for stride in attributes["strides"]]
    weights = g.weights(shape[1], filters, *attributes["kernel_shape"])
    bias = [g.weights(filters * groups)] * g.int(0, 1)
    return g("ConvTranspose", x, weights, *bias, group=groups, **attributes)


@draw(4)
def pool(g, x, shape):
    kind = g.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool")
    attributes = window(g, len(shape) - 2, dilates=kind == "MaxPool") | {"ceil_mode": g.int(0, 1)}
    if kind == "AveragePool":
        attributes["count_include_pad"] = g.int(0, 1)
    if kind == "MaxPool" and g.pick(0, 0, 1):
        return g("Cast", g(kind, x, outputs=2, storage_order=g.int(0, 1), **attributes)[1], to=1)
    return g(kind, x, **attributes)


@draw()
def global_pool(g, x, shape):
    return g("Mul", x, g(g.pick("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"), x))


@draw(4)
def resize(g, x, shape):
    mode = g.pick("nearest", "linear", "cubic")
    transform = g.pick(
        "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"
    )
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    if mode == "nearest":
        attributes["nearest_mode"] = g.pick(
            "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        )
    elif mode == "cubic":
        attributes |= {"cubic_coeff_a": g.pick(-0.5, -0.75), "exclude_outside": g.int(0, 1)}
    if mode != "nearest" and g.pick(0, 0, 1):
        attributes["antialias"] = 1
    blank = np.zeros(0, F)
    if g.pick(0, 1):
        scales = [1, 1, *(g.pick(0.5, 0.7, 1, 1.5, 2, 2, 3) for _ in shape[2:])]
        y = g("Resize", x, blank, F(scales), **attributes)
    else:
        scales, leading = None, g("Slice", g("Shape", x), [0], [2])
        sizes = g("Concat", leading, g.ints(1, 14, len(shape) - 2), axis=0)
        y = g("Resize", x, blank, blank if g.opset < 13 else "", sizes, **attributes)
    if mode == "nearest":
        session = session_of(g.model([y]))
        pairs = zip(g.values[x], (session.run(None, feeds)[0] for feeds in g.feeds), strict=True)
        rule = transform, attributes["nearest_mode"]
        g.picks[y] = [nearest_places(*rule, old.shape, new.shape, scales) for old, new in pairs]
    return y


@draw(2)
def pad(g, x, shape):
    mode = g.pick("constant", "reflect", "edge", "wrap")
    amounts = [g.pick(0, 0, 1, 2, -1) * (axis % len(shape) > 0) for axis in range(2 * len(shape))]
    return g("Pad", x, amounts, *[F(1.5)] * (mode == "constant"), mode=mode)


@draw()
def grid_sample(g, x, shape):
    grid = g.rng.uniform(-1.6, 1.6, (1, *g.ints(2, 5, len(shape) - 2), len(shape) - 2)).astype(F)
    batch = g("Concat", g("Slice", g("Shape", x), [0], [1]), [1] * (len(shape) - 1), axis=0)
    mode = g.pick("nearest", *(("linear", "cubic") if g.opset >= 20 else ("bilinear", "bicubic")))
    padding = g.pick("zeros", "border", "reflection")
    return g(
        "GridSample",
        x,
        g("Expand", grid, batch),
        mode=mode,
        padding_mode=padding,
        align_corners=g.int(0, 1),
    )


@draw(4)
def norm(g, x, shape):
    scale, bias, axis = g.weights(shape[1]), g.weights(shape[1]), g.axis(shape)
    return g.pick(
        lambda: g("BatchNormalization", x, scale, bias, bias, scale**2 + F(0.5), epsilon=0.01),
        lambda: g("InstanceNormalization", x, scale, bias, epsilon=0.01),
        lambda: g(
            "GroupNormalization", x, scale, bias, num_groups=groups_of(g, shape[1]), epsilon=0.01
        ),
        lambda: g(
            "LayerNormalization",
            x,
            *(g.weights(*shape[axis:]) for _ in "ab"),
            axis=axis,
            epsilon=0.01,
        ),
        lambda: g("LRN", x, size=g.pick(1, 3, 5), alpha=0.1),
        lambda: g("LpNormalization", g("Exp", x), axis=axis, p=g.int(1, 2)),
        lambda: g(g.pick("Softmax", "LogSoftmax"), x, axis=axis),
    )()


@draw(4)
def activation(g, x, shape):
    plain = "Relu Sigmoid Tanh HardSwish Softplus Softsign Mish Gelu Selu Erf Sin Cos Atan Abs Neg"
    sloped = "LeakyRelu", "Elu", "Celu", "HardSigmoid"
    return g.pick(
        lambda: g(g.pick(*plain.split()), x),
        lambda: g(g.pick(*plain.split()), x),
        lambda: g(g.pick(*sloped), x, alpha=g.pick(0.1, 0.5, 2.0)),
        lambda: g("PRelu", x, g.weights(shape[1], *[1] * (len(shape) - 2))),
        lambda: g("Clip", x, g.pick(F(-0.5), ""), F(0.7)),
        lambda: g("Pow", g("Add", g("Abs", x), F(0.5)), F(g.pick(2, 3, 0.5, -1))),
    )()


def partner(g, shape):
    """Another value, or a constant that broadcasts."""
    sizes = [g.pick(1, size) for size in shape[g.int(0, len(shape)) :]]
    return g.pick(g.pick(*g.values), random_array(g.rng, sizes, F))


@draw(4)
def arithmetic(g, x, shape):
    return g(
        g.pick("Add", "Sub", "Mul", "Max", "Min", "Sum", "Mean"),
        *[x, partner(g, shape)][:: g.pick(1, -1)],
    )


@draw(2)
def mask(g, x, shape):
    test = g(g.pick("Less", "Greater", "LessOrEqual"), x, random_array(g.rng, shape[-1:], F))
    test = g.pick(
        lambda: test,
        lambda: g("Not", test),
        lambda: g(
            g.pick("And", "Or", "Xor"),
            test,
            random_array(g.rng, [shape[1], *[1] * (len(shape) - 2)], bool),
        ),
    )()
    return (
        g("Where", test, x, partner(g, shape))
        if g.pick(0, 1)
        else g("Mul", x, g("Cast", test, to=1))
    )


@draw(3)
def reduction(g, x, shape):
    kind = g.pick("Sum", "Mean", "Max", "Min", "L1", "L2", "LogSumExp", "SumSquare")
    axes = [int(axis) for axis in g.rng.permutation(len(shape))[: g.int(1, 2)]]
    return g.along(f"Reduce{kind}", x, axes, 13 if kind == "Sum" else 18, keepdims=g.pick(0, 1, 1))


@draw(2)
def ordering(g, x, shape):
    axis = g.axis(shape)
    return g.pick(
        lambda: g("TopK", x, [g.int(1, 3)], outputs=2, axis=axis, largest=g.int(0, 1))[0],
        lambda: g("CumSum", x, axis, exclusive=g.int(0, 1), reverse=g.int(0, 1)),
        lambda: g("Cast", g(g.pick("ArgMax", "ArgMin"), "x", axis=g.pick(1, -1)), to=1),
        lambda: g("Trilu", x, g.int(-2, 2), upper=g.int(0, 1)),
        lambda: g("GatherND", "x", g("Transpose", g("NonZero", g("Greater", "x", F(0.3))))),
    )()


@draw(6)
def rearrangement(g, x, shape):
    axis, step = g.axis(shape), g.pick(1, 1, 2, -1, -2)
    ends = g.pick((0, 2**62), (1, -1), (-3, 99), (0, 2))[:: 1 if step > 0 else -1]
    return g.pick(
        lambda: g("Transpose", x, perm=[int(a) for a in g.rng.permutation(len(shape))]),
        lambda: g(
            "Reshape",
            x,
            g.pick([0, -1, shape[-1]], [0, 0, -1], [0, 2, -1, 0], [-1, shape[1], 1, 2]),
        ),
        lambda: g("Reshape", g("Flatten", x, axis=g.int(0, len(shape))), g("Shape", x)),
        lambda: g("Slice", x, [ends[0]], [ends[1]], [axis], [step]),
        lambda: g("Concat", x, g.pick(*g.values), *[g("Neg", x)] * g.int(0, 1), axis=axis),
        lambda: g.pick(
            *g("Split", x, outputs=2, axis=axis, **{"num_outputs": 2} if g.opset >= 18 else {})
        ),
        lambda: g("Tile", x, g.ints(1, 2, len(shape))),
        lambda: g.along("Unsqueeze", x, [axis], 13),
        lambda: g("DepthToSpace", x, blocksize=g.int(2, 3), mode=g.pick("DCR", "CRD")),
        lambda: g("SpaceToDepth", x, blocksize=2),
    )()


@draw(3)
def indexing(g, x, shape):
    axis = g.axis(shape)
    size, small = shape[axis], [g.int(1, n) for n in shape]
    places = np.argsort(
        g.rng.random([size if a == axis % len(shape) else n for a, n in enumerate(small)]), axis
    )
    reduction = {"reduction": g.pick("add", "mul", "max")} if g.pick(0, 1) else {}
    return g.pick(
        lambda: g("Gather", x, g.rng.integers(-size, size, g.pick((), (3,), (2, 2))), axis=axis),
        lambda: g("GatherElements", x, g.rng.integers(-size, size, small), axis=axis),
        lambda: g("GatherND", x, g.rng.integers(0, shape[:2], (3, 2, 2))),
        lambda: g(
            "ScatterElements",
            x,
            places,
            random_array(g.rng, places.shape, F),
            axis=axis,
            **reduction,
        ),
        lambda: g(
            "ScatterND",
            x,
            [[0, shape[1] - 1]],
            random_array(g.rng, (1, *shape[2:]), F),
            **reduction,
        ),
    )()


@draw(3)
def matrix_product(g, x, shape):
    turned = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    return g.pick(
        lambda: g("MatMul", x, g.weights(g.pick(3, 17), shape[-1]).T),
        lambda: g("MatMul", g.weights(5, shape[-2]), x),
        lambda: g("MatMul", x, g("Transpose", x, perm=turned)),
        lambda: g(
            "Gemm",
            g("Flatten", x),
            g.weights(7, np.prod(shape[1:])),
            g.weights(7),
            transB=1,
            alpha=0.5,
        ),
        lambda: g("Einsum", x, g.weights(6, shape[1]), equation="nc...,kc->nk..."),
        lambda: g("Einsum", x, x, equation="...ij,...kj->...ki"),
    )()


@draw(2)
def recurrence(g, x, shape):
    (kind, gates), hidden = g.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4)), g.pick(3, 16)
    direction = g.pick("forward", "reverse", "bidirectional")
    count = 1 + (direction == "bidirectional")
    sizes = (
        (count, gates * hidden, shape[1]),
        (count, gates * hidden, hidden),
        (count, 2 * gates * hidden),
    )
    options = {"linear_before_reset": g.int(0, 1)} if kind == "GRU" else {}
    steps = g("Transpose", g("Reshape", x, [0, 0, -1]), perm=[2, 0, 1])
    weights = (3 * g.weights(*size) for size in sizes)
    return g.pick(
        *g(kind, steps, *weights, outputs=2, hidden_size=hidden, direction=direction, **options)
    )


@draw(4, since=300)
def attention(g, x, shape):
    """Each of the last axis's positions is a token, and the others make its channels."""
    (shared, group), ms = g.pick((1, 1), (1, 3), (2, 2)), {"domain": "com.microsoft"}
    tokens = g("Transpose", g("Reshape", x, [0, 0, -1]), perm=[0, 2, 1])
    q, k, v = (
        g("MatMul", tokens, g.weights(8 * n, shape[1]).T) for n in (shared * group, shared, shared)
    )
    if group == 1:
        return g("MultiHeadAttention", q, k, v, num_heads=1, unidirectional=g.int(0, 1), **ms)
    batch, length = (g("Gather", g("Shape", q), [axis]) for axis in range(2))
    lasts, total = (g("Cast", n, to=6) for n in (g("Expand", g("Sub", length, [1]), batch), length))
    options = g.pick({}, {"softcap": 2.0}, {"local_window_size": 5})
    heads = {"num_heads": shared * group, "kv_num_heads": shared}
    return g(
        "GroupQueryAttention", q, k, v, "", "", lasts, total, outputs=3, **heads, **options, **ms
    )[0]


@draw()
def branch(g, x, shape):
    def side(kind):
        name = f"{kind}{len(g.nodes)}_inside"
        result = helper.make_tensor_value_info(name, 1, None)
        return helper.make_graph([helper.make_node(kind, [x], [name])], kind, [], [result])

    test = g("Greater", g("ReduceMean", "x", keepdims=0), F(0))
    return g("If", test, then_branch=side("Softplus"), else_branch=side(g.pick("Identity", "Neg")))


@draw(2)
def quantised(g, x, shape):
    """From the input, whose steps do not depend on anyone's rounding, and by powers of two."""
    shape, dtype = g.values["x"][0].shape, g.pick(np.uint8, np.int8)
    scale, zero = F(1 / 32), dtype(g.int(100, 127) if dtype == np.uint8 else g.int(-9, 9))
    q, ms = g("QuantizeLinear", "x", scale, zero), {"domain": "com.microsoft"}
    attributes = window(g, len(shape) - 2)
    # Below 64, so that ONNX Runtime's sums of two products cannot saturate.
    weights = g.rng.integers(-63, 64, (5, shape[1], *attributes["kernel_shape"])).astype(np.int8)
    scales = F(2.0 ** g.rng.integers(-10, -7, 5))
    bias = g.rng.integers(-900, 900, 5).astype(np.int32)
    y = g.pick(
        lambda: q,
        lambda: g(
            "QLinearConv",
            q,
            scale,
            zero,
            weights,
            scales,
            np.zeros(5, np.int8),
            scale,
            zero,
            bias,
            **attributes,
        ),
        lambda: g(
            "QLinearMatMul",
            q,
            scale,
            zero,
            random_array(g.rng, (shape[-1], 4), np.int8) // 2,
            F(1 / 128),
            np.int8(0),
            scale,
            zero,
        ),
        lambda: g(
            "QLinearAdd",
            q,
            scale,
            zero,
            random_array(g.rng, shape[-1:], dtype),
            scale,
            zero,
            scale,
            zero,
            **ms,
        ),
        lambda: g("MaxPool", q, **attributes),
    )()
    return g("DequantizeLinear", y, scale, zero)
