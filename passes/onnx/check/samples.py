"""Sizes and random inputs to check a model on."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from tilestep.passes.onnx.file import Declared, OnnxFile
from tilestep.schedules.elements import Array

Sizes = tuple[int | None, ...]
Shapes = list[tuple[int, ...]]
# A batch, and the sizes for the other open axes. Odd ones show the most; many networks take only
# multiples of their stride, some only the size that they were trained at, and audio must be long.
_LADDER = (
    (2, (37, 45)),
    (1, (21, 18)),
    (2, (64, 96)),
    (1, (96, 32)),
    (3, (8, 12)),
    (1, (6, 4)),
    (1, (56, 84)),
    (16, (16, 16)),
    (50, (2, 2)),
    (2, (28, 28)),
    (1, (1201, 1201)),
    (2, (4000, 4000)),
    *((batch, (size, size)) for size in (128, 224, 256, 384, 512, 640) for batch in (1, 2)),
    (2, (2, 2)),
    (1, (1, 1)),
)
_MOST_ELEMENTS = 1 << 22  # that a guess may add to the inputs
STYLES = "varied", "binary", "ones"  # of integers, from the most telling to the safest


def fillings(inputs: Sequence[Declared], partial: Sequence[Sizes]) -> Iterator[Shapes]:
    """Ways to give the open sizes values, the most telling first. Equal labels get equal sizes."""
    seen: list[Shapes] = []
    least = sum(prod(size or 1 for size in shape) for shape in partial)
    for batch, others in _LADDER:
        labelled = {
            label: size
            for each, shape in zip(inputs, partial, strict=True)
            for label, stated, size in zip(each.labels, each.shape, shape, strict=True)
            if stated is None and size is not None and label.isidentifier()
        }
        shapes = []
        for each, shape in zip(inputs, partial, strict=True):
            sizes = []
            for axis, (label, size) in enumerate(zip(each.labels, shape, strict=True)):
                is_batch = axis == 0 and (len(shape) > 1 or (len(inputs) > 1 and batch > 1))
                guess = batch if is_batch else others[(len(shape) - axis) % 2]
                if size is None and label.isidentifier():
                    size = labelled.setdefault(label, guess)
                sizes.append(guess if size is None else size)
            shapes.append(tuple(sizes))
        if shapes not in seen and sum(map(prod, shapes)) <= max(3 * least, _MOST_ELEMENTS):
            seen.append(shapes)
            yield shapes


def random_inputs(file: OnnxFile, shapes: Shapes, style: str) -> dict[str, Array]:
    rng, rows, inputs = np.random.default_rng(0), _table_rows(file), {}
    longest = max((shape[-1] for shape in shapes if len(shape) > 1), default=2)
    values: Array
    for position, (each, shape) in enumerate(zip(file.inputs, shapes, strict=True)):
        if each.dtype.kind == "b":
            values = rng.random(shape) < (0.75 if style != "ones" else 1)
        elif each.dtype.kind not in "iu":
            values = _floats(rng, shape, is_first=not position, is_positive=style != "varied")
        elif each.dtype.itemsize < 4:
            values = rng.integers(np.iinfo(each.dtype).min, np.iinfo(each.dtype).max + 1, shape)
        elif style == "ones":
            values = np.ones(shape)
        elif style == "varied" and each.name in rows:
            values = rng.integers(0, rows[each.name], shape)
        elif style == "varied" and "len" in each.name.lower():
            values = longest - np.arange(prod(shape)).reshape(shape) % longest
        else:
            values = rng.random(shape) < 0.75  # as a mask has them
        inputs[each.name] = np.asarray(values).astype(each.dtype)
    return inputs


def _floats(
    rng: np.random.Generator, shape: tuple[int, ...], *, is_first: bool, is_positive: bool
) -> Array:
    """Later inputs may be weights, scales or variances, and must keep a network finite."""
    values = rng.uniform(0 if is_positive else -1, 1, shape)
    if is_first:
        return np.asarray(values)
    if len(shape) < 2:
        return np.asarray(0.75 + values / 4)
    return np.asarray(values * (np.sqrt(3 / max(1, prod(shape[1:]))) if shape[0] > 3 else 1))


def _table_rows(file: OnnxFile) -> dict[str, int]:
    """For each value that picks rows of a constant table, how many there are."""
    graph = file.model.graph
    tables = {tensor.name: tensor.dims[0] for tensor in graph.initializer if any(tensor.dims[:1])}
    rows: dict[str, int] = {}
    for node in graph.node:
        picks_rows = node.op_type == "Gather" and not any(a.i for a in node.attribute)
        if picks_rows and node.input[0] in tables:
            rows[node.input[1]] = min(tables[node.input[0]], rows.get(node.input[1], 1 << 30))
    return rows
