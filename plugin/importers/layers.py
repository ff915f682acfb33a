"""Layers that are given by their sizes alone, written out as MLIR functions."""

from dataclasses import dataclass
from math import prod, sqrt
from typing import TypeVar
from unicodedata import normalize

import numpy as np

from tilestep.passes.measure.buffers import random_values
from tilestep.passes.mlir.reader.shapes import public_functions
from tilestep.passes.mlir.source import Source, bind_arguments, parse_mlir
from tilestep.plugin.options import Options
from tilestep.schedules.conv.problem import MOST_ELEMENTS, Window
from tilestep.schedules.elements import Array
from tilestep.schedules.limits import check_weight_bytes

_T = TypeVar("_T")


@dataclass(frozen=True)
class StatedLayer:
    """Raises ValueError if the sizes make no convolution."""

    name: str
    batch: int
    groups: int
    in_channels: int
    out_channels: int
    windows: tuple[Window, ...]  # one for each spatial dimension
    count: int = 1

    def __post_init__(self) -> None:
        for field in ("batch", "groups", "in_channels", "out_channels", "count"):
            if getattr(self, field) < 1:
                raise ValueError(f"{field} must be at least 1")
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(f"{self.groups} groups do not divide the channels")
        if any(w.out < 1 for w in self.windows):
            raise ValueError("the kernel is larger than the padded input")
        padded = self.batch * self.in_channels * prod(w.reach for w in self.windows)
        if max(padded, *map(prod, self.shapes("nchw"))) > MOST_ELEMENTS:
            raise ValueError(f"a tensor would have more than {MOST_ELEMENTS:,} elements")

    def shapes(self, layout: str) -> list[list[int]]:
        """Of the image, the weights and the output."""
        return [
            _arranged(layout, first, [channels], [getattr(w, field) for w in self.windows])
            for first, channels, field in (
                (self.batch, self.in_channels, "size"),
                (self.out_channels, self.in_channels // self.groups, "kernel"),
                (self.batch, self.out_channels, "out"),
            )
        ]

    def random_weights(self, layout: str) -> Array:
        shape = self.shapes(layout)[1]
        weights = random_values(np.random.default_rng(0), tuple(shape), "f32")
        weights *= sqrt(3 / prod(shape[1:]))
        return weights


def window_of(
    size: int, kernel: int, stride: int, pad: int, dilation: int = 1, after: int | None = None
) -> Window:
    """The padding `after` the input is `pad` too, unless it is given."""
    if min(size, kernel, stride, dilation) < 1:
        raise ValueError("size, kernel, stride and dilation must be at least 1")
    padded = pad + size + (pad if after is None else after)
    out = (padded - (kernel - 1) * dilation - 1) // stride + 1
    return Window(size, out, kernel, stride, dilation, pad)


def layers_as_source(layers: list[StatedLayer], name: str, options: Options) -> Source:
    weight_bytes = 4 * sum(prod(layer.shapes(options.layout)[1]) for layer in layers)
    if options.weights == "constant":
        check_weight_bytes(name, weight_bytes)
    names: dict[str, None] = {}
    for layer in layers:
        symbol = "".join(c if c.isprintable() else "_" for c in normalize("NFC", layer.name))
        while symbol in names:
            symbol += f"_{len(names)}"
        names[symbol] = None
    text = "".join(
        _function(layer, n, options.layout) for layer, n in zip(layers, names, strict=True)
    )
    source = parse_mlir(f"module {{\n{text}}}".encode(), name)
    source.counts = {symbol: layer.count for symbol, layer in zip(names, layers, strict=True)}
    source.has_random_weights = options.weights == "constant"
    if source.has_random_weights:
        for layer, function in zip(layers, public_functions(source.module), strict=True):
            bind_arguments(source, function, [layer.random_weights(options.layout)])
    return source


def _arranged(layout: str, first: _T, channels: list[_T], spatial: list[_T]) -> list[_T]:
    return [first, *spatial, *channels] if layout == "nhwc" else [first, *channels, *spatial]


def _tensor(shape: list[int]) -> str:
    return f"tensor<{'x'.join(map(str, shape))}xf32>"


def _function(layer: StatedLayer, name: str, layout: str) -> str:
    """One linalg.generic for every rank, on operands whose channels are split into groups."""
    name = "".join(f"\\{byte:02X}" for byte in name.encode())  # so that any name stays text
    windows, groups, rank = layer.windows, layer.groups, len(layer.windows)
    image, weights, output = layer.shapes(layout)
    after = [max(0, w.reach - w.pad - w.size) for w in windows]
    sizes = [w.pad + w.size + extra for w, extra in zip(windows, after, strict=True)]
    channels, filters = layer.in_channels // groups, layer.out_channels // groups
    padded = _arranged(layout, layer.batch, [layer.in_channels], sizes)
    split_image = _arranged(layout, layer.batch, [groups, channels], sizes)
    split_weights = [groups, filters, *weights[1:]]
    split_output = _arranged(layout, layer.batch, [groups, filters], [w.out for w in windows])

    def pairing(split: int) -> str:
        return str(
            [[i] if i < split else [i, i + 1] if i == split else [i + 1] for i in range(rank + 2)]
        )

    positions, taps = [f"p{i}" for i in range(rank)], [f"t{i}" for i in range(rank)]
    inputs = [f"p{i} * {w.stride} + t{i} * {w.dilation}" for i, w in enumerate(windows)]
    loops = ", ".join(["n", "g", "k", *positions, "c", *taps])
    maps = ", ".join(
        f"affine_map<({loops}) -> ({', '.join(indices)})>"
        for indices in (
            _arranged(layout, "n", ["g", "c"], inputs),
            ["g", *_arranged(layout, "k", ["c"], taps)],
            _arranged(layout, "n", ["g", "k"], positions),
        )
    )
    kinds = ", ".join(['"parallel"'] * (3 + rank) + ['"reduction"'] * (1 + rank))
    by_channel = pairing(rank + 1 if layout == "nhwc" else 1)
    low, high = (_arranged(layout, 0, [0], pads) for pads in ([w.pad for w in windows], after))
    return f"""
func.func @"{name}"(%image: {_tensor(image)}, %weights: {_tensor(weights)}) -> {_tensor(output)} {{
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %image low{low} high{high} {{
  ^bb0({", ".join(f"%i{i}: index" for i in range(rank + 2))}):
    tensor.yield %zero : f32
  }} : {_tensor(image)} to {_tensor(padded)}
  %x = tensor.expand_shape %padded {by_channel} output_shape {split_image}
    : {_tensor(padded)} into {_tensor(split_image)}
  %w = tensor.expand_shape %weights {pairing(0)} output_shape {split_weights}
    : {_tensor(weights)} into {_tensor(split_weights)}
  %empty = tensor.empty() : {_tensor(split_output)}
  %init = linalg.fill ins(%zero : f32)
    outs(%empty : {_tensor(split_output)}) -> {_tensor(split_output)}
  %y = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
    ins(%x, %w : {_tensor(split_image)}, {_tensor(split_weights)})
    outs(%init : {_tensor(split_output)}) {{
  ^bb0(%pixel: f32, %weight: f32, %sum: f32):
    %product = arith.mulf %pixel, %weight : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  }} -> {_tensor(split_output)} loc("{name}")
  %result = tensor.collapse_shape %y {by_channel} : {_tensor(split_output)} into {_tensor(output)}
  return %result : {_tensor(output)}
}}
"""
