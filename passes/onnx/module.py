"""An ONNX file as an MLIR module, whose function takes any sizes that the model does."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx
from mlir import ir

from tilestep.passes.graph.late import ExternalWeights, Late
from tilestep.passes.mlir.library import generator
from tilestep.passes.mlir.reader.access import operations_in
from tilestep.passes.mlir.reader.late import fold_at_load
from tilestep.passes.mlir.reader.placeholders import placeholder_text
from tilestep.passes.mlir.reader.shapes import Sizes, parse_shapes, tune_for, typical_sizes
from tilestep.passes.mlir.source import Source, parse_generated, resource_attribute
from tilestep.passes.onnx import noise
from tilestep.passes.onnx.external import external_weights, without
from tilestep.passes.onnx.file import Declared, OnnxFile, declared
from tilestep.passes.onnx.graphs import Lowerer
from tilestep.passes.onnx.language.broadcasting import astype
from tilestep.passes.onnx.language.elements import BOOL, F32, I64, Refusal, scalar_type
from tilestep.passes.onnx.language.origins import Narrowed, made_of
from tilestep.passes.onnx.language.scalars import Scalar, Size
from tilestep.passes.onnx.language.tensors import Tensor, conform, opaque, static_shape, value_as
from tilestep.passes.onnx.language.writer import WEIGHTS, Writer, tensor_type, writing
from tilestep.passes.onnx.node import Value
from tilestep.passes.onnx.updates import updated_inputs
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError


@dataclass
class OnnxSource(Source):
    is_onnx = True
    file: OnnxFile = field(kw_only=True)
    # The inputs' sizes, with the dynamic ones filled in that the model allows one value for.
    implied_sizes: Sequence[Sizes] = field(kw_only=True)


def import_onnx(
    file: OnnxFile, shapes: Sequence[str] = (), *, external: bool = False
) -> OnnxSource:
    """With `external`, the module has placeholders for the weights that a file may replace."""
    general = [each.shape for each in file.inputs]
    importer = _Importer(file, general, external_weights(file) if external else None)
    source = importer.source(importer.outputs())
    with source.module.context:
        if source.external:
            fold_at_load(source, source.external)
        main = source.module.regions[0].blocks[0].operations[0]
        tune_for(source.module, main, list(named_sizes(file, shapes).values()))
    return source


def values_at(file: OnnxFile, sizes: Sequence[Sizes]) -> dict[str, Value]:
    """What the importer knows of each value, for inputs of these sizes."""
    return _Importer(file, sizes).values


def import_every_value(file: OnnxFile, sizes: Sequence[Sizes]) -> OnnxSource:
    """For these sizes alone, with each tensor that a node computes as a result."""
    importer, inputs = _Importer(file, sizes), {each.name for each in file.inputs}
    results = [
        _as_declared(name, value)
        for name, value in importer.values.items()
        if isinstance(value, Tensor) and name and name not in inputs and _is_worth_seeing(value)
    ]
    return importer.source(results)


def _is_worth_seeing(value: Tensor) -> bool:
    """Large constants are weights, which the other runner can work out for itself."""
    with suppress(Refusal):
        scalar_type(value.dtype)
        return value.array is None or value.array.size <= 1024
    return False


def named_sizes(file: OnnxFile, shapes: Sequence[str]) -> dict[str, list[Sizes]]:
    """For each `--shape` that says something new, the sizes of all inputs."""
    general, names = [each.shape for each in file.inputs], [each.name for each in file.inputs]
    found: dict[str, list[Sizes]] = {}
    for text in shapes:
        try:
            sizes = typical_sizes(general, names, parse_shapes(text))
        except LookupError as mismatch:
            raise InputError(f"--shape {text}: {mismatch.args[0]}") from None
        if (sizes := _with_shared_labels(file.inputs, sizes)) not in (general, *found.values()):
            found[text] = sizes
    return found


def _with_shared_labels(inputs: Sequence[Declared], sizes: Sequence[Sizes]) -> list[Sizes]:
    """Naming `input_ids` also names a mask whose sizes have the same labels."""
    values: dict[str, set[int]] = {}
    for each, shape in zip(inputs, sizes, strict=True):
        for label, size in zip(each.labels, shape, strict=True):
            if label.isidentifier() and size is not None:
                values.setdefault(label, set()).add(size)
    known = {label: size for label, (size, *others) in values.items() if not others}
    return [
        tuple(
            known.get(label) if n is None else n
            for label, n in zip(each.labels, shape, strict=True)
        )
        for each, shape in zip(inputs, sizes, strict=True)
    ]


def _as_declared(name: str, value: Tensor) -> Declared:
    shape = tuple(n if isinstance(n, int) else None for n in value.shape)
    return Declared(name, value.dtype, shape, ())


class _Importer:
    """Lowers the graph for inputs of these sizes."""

    def __init__(
        self, file: OnnxFile, sizes: Sequence[Sizes], external: ExternalWeights | None = None
    ) -> None:
        self._file, self._external = file, external
        lowered = without(file, external.replaceable) if external else file
        self._weights: dict[str, Array] = {}
        self._keyed, self._writer = noise.keyed(lowered.model), Writer(self._weights)
        self._arguments: list[str] = []
        with writing(self._writer), file.blaming():
            self._inputs = list(map(self._argument, file.inputs, sizes))
            given = {each.name: x for each, x in zip(file.inputs, self._inputs, strict=True)}
            given |= _placeholders(external, self._writer) if external else {}
            given |= {noise.KEY: _call_key(self._writer)} if self._keyed else {}
            self.values = Lowerer(lowered, self._keyed or lowered.model).lower(given)

    def outputs(self) -> list[Declared]:
        """Their types. What the file declares may be stale, so ours come first."""
        results = []
        for output in self._file.model.graph.output:
            if not isinstance(value := self.values[output.name], Tensor):
                raise InputError(f"{self._file.name}: its output {output.name!r} is no tensor")
            result = _as_declared(output.name, value)
            with suppress(Refusal, ValueError):  # it declares no rank, or a wrong one
                result = replace(result, shape=self._result_shape(value, declared(output)))
            results.append(result)
        return results

    def source(self, results: Sequence[Declared]) -> OnnxSource:
        file, text = self._file, self._text(results) + generator.DEFINITIONS * bool(self._keyed)
        fixed = self._writer.fixed_sizes
        source = OnnxSource(
            file.name,
            parse_generated(text, file.name),
            input_names=[each.name for each in file.inputs],
            result_names=[each.name for each in results],
            unsigned={e.name for e in (*file.inputs, *results) if e.dtype.kind == "u"},
            external=self._external,
            metadata={each.key: each.value for each in file.model.metadata_props},
            updates=updated_inputs(file.model.graph),
            file=file,
            implied_sizes=[
                tuple(n if isinstance(n, int) else fixed.get(n) for n in x.shape)
                for x in self._inputs
            ],
        )
        bound: dict[str, ir.Attribute] = {}
        with source.module.context:
            for op in operations_in(source.module):
                if op.name == "arith.constant" and WEIGHTS in op.attributes:
                    array = self._weights[name := op.attributes[WEIGHTS].value]
                    if name not in bound:
                        bound[name] = resource_attribute(source, array, op.result.type)
                    op.attributes["value"] = bound[name]
                    del op.attributes[WEIGHTS]
        return source

    def _argument(self, value: Declared, shape: Sizes) -> Tensor:
        with self._file.blaming(f"its input {value.name!r}"):
            outside, name = _outside_type(shape, value), self._writer.new_name()
        self._arguments.append(f"{name}: {outside}")
        tensor = opaque(name, shape, value.dtype, value.labels)
        if value.dtype != BOOL:
            return tensor
        name = self._writer.emit(f"arith.extui {name} : {outside} to {tensor.type}")
        return opaque(name, shape, BOOL, value.labels)

    def _result_shape(self, value: Tensor, stated: Declared) -> Sizes:
        def size_of(size: Size, own: int | None) -> int | None:
            if isinstance(size, Scalar):
                follows_input = any(p.op == "dim" and p.tensor in self._inputs for p in size.walk())
                return None if follows_input else own
            # A caller owns a static result's memory. So that the C interface stays put, it is
            # static only where ONNX's own inference finds it so.
            may_hide = own is None and static_shape(value.shape) is not None
            return None if may_hide and stated.name in self._open_outputs else size

        return tuple(size_of(*pair) for pair in zip(value.shape, stated.shape, strict=True))

    @cached_property
    def _open_outputs(self) -> set[str]:
        with suppress(onnx.shape_inference.InferenceError, Refusal):
            model = onnx.shape_inference.infer_shapes(self._file.data, data_prop=True)
            return {each.name for each in model.graph.output if None in declared(each).shape}
        return set()

    def _text(self, results: Sequence[Declared]) -> str:
        names, kinds = [], []
        with writing(self._writer) as writer:
            for result in results:
                writer.location = result.name
                with self._file.blaming(f"its output {result.name!r}"):
                    kinds.append(_outside_type(result.shape, result))
                    names.append(_returned(self.values[result.name], result, kinds[-1], writer))
            writer.emit_many(f"return {', '.join(names)} : {', '.join(kinds)}", 0)
        signature = f"({', '.join(self._arguments)}) -> ({', '.join(kinds)})"
        return f"func.func @main{signature} {{\n{writer.text()}\n}}\n"


def _placeholders(external: ExternalWeights, writer: Writer) -> dict[str, Tensor]:
    tensors = {}
    for name in sorted(external.replaceable):
        stored, writer.location = external.tensors[name], name
        text = placeholder_text(len(external.values), tensor_type(stored.shape, F32))
        tensors[name] = wide = opaque(writer.emit(text), stored.shape, F32)
        if stored.dtype != F32:
            tensors[name] = made_of(astype(wide, stored.dtype), Narrowed(wide))
        external.values.append(Late.whole(name, stored.shape))
    return tensors


def _call_key(writer: Writer) -> Tensor:
    writer.location = "random numbers"
    key, entropy = (
        writer.emit(f"func.call @{name}() : () -> i64")
        for name in (generator.NEXT_KEY, generator.ENTROPY)
    )
    fresh = writer.emit(f"arith.addi {key}, {entropy} : i64")
    return opaque(writer.emit(f"tensor.from_elements {key}, {fresh} : tensor<2xi64>"), [2], I64)


def _outside_type(shape: Sizes, value: Declared) -> str:
    sizes = "".join(f"{'?' if size is None else size}x" for size in shape)
    return f"tensor<{sizes}{scalar_type(value.dtype)}>"


def _returned(value: Value, result: Declared, kind: str, writer: Writer) -> str:
    assert isinstance(value, Tensor)
    shape = [own if n is None else n for own, n in zip(value.shape, result.shape, strict=True)]
    inside = opaque("", result.shape, value.dtype).type
    name = value_as(conform(value, shape, "its shape is not the declared one"), inside)
    return name if kind == inside else writer.emit(f"arith.trunci {name} : {inside} to {kind}")
