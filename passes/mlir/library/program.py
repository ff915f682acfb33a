"""Lowers a module to objects, with its constants as data beside them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from mlir import ir
from mlir.dialects import func
from mlir.dialects import llvm as llvm_dialect

from tilestep.passes.graph.late import ExternalWeights
from tilestep.passes.launch.packers import Packer, tight
from tilestep.passes.loader.aligned import is_aligned
from tilestep.passes.loader.entries import Entries, WeightLoader
from tilestep.passes.loader.model import Model, picklable
from tilestep.passes.loader.profile import Profiler
from tilestep.passes.loader.signature import Function, Op, Parameter
from tilestep.passes.measure.cores import usable_count
from tilestep.passes.measure.isolation import Isolated, isolated
from tilestep.passes.measure.sharing import first_come
from tilestep.passes.mlir import llvm, objects
from tilestep.passes.mlir.kernels.frames import lower_forks
from tilestep.passes.mlir.kernels.recipe import RECIPE
from tilestep.passes.mlir.kernels.routine import Routine
from tilestep.passes.mlir.library import memory, runtime
from tilestep.passes.mlir.library.booleans import pass_booleans_as_bytes, widen_booleans
from tilestep.passes.mlir.library.entry import (
    body_name,
    entry_names,
    parameter_of,
    runtime_ir,
    sizes_name,
)
from tilestep.passes.mlir.library.failures import Failures
from tilestep.passes.mlir.library.gathering import gathered
from tilestep.passes.mlir.library.generator import use_runtime_generator
from tilestep.passes.mlir.library.shapes import add_shape_functions
from tilestep.passes.mlir.library.sharing import SharedLoops, keeps_buffers_apart, sink_integers
from tilestep.passes.mlir.library.stretches import find_stretches
from tilestep.passes.mlir.library.tail_calls import with_tail_callees
from tilestep.passes.mlir.library.wide_sums import widen_long_sums
from tilestep.passes.mlir.reader.access import operations_in
from tilestep.passes.mlir.reader.constants import Constants, resource_name
from tilestep.passes.mlir.reader.outline import outline_all
from tilestep.passes.mlir.reader.rewrite import MANUAL
from tilestep.passes.mlir.reader.shapes import public_functions
from tilestep.passes.mlir.source import Source
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.elements import ELEMENTS, Array
from tilestep.schedules.errors import InputError
from tilestep.schedules.limits import MOST_COMPILE_SECONDS

_BUFFERISE = (
    "symbol-dce,convert-elementwise-to-linalg,one-shot-bufferize{bufferize-function-boundaries "
    "function-boundary-type-conversion=identity-layout-map allow-return-allocs-from-loops}"
)
_DEALLOCATE = (
    "buffer-deallocation-pipeline,convert-bufferization-to-memref,"
    "func.func(optimize-allocation-liveness)"
)
_TO_LOOPS = "scf-forall-to-for,convert-linalg-to-loops,convert-vector-to-scf,lower-affine"
_TO_LLVM = (
    "expand-strided-metadata,"
    "func.func(math-expand-ops{ops=fpowi,round,roundeven}),arith-expand,lower-affine,"
    f"{objects.EXPAND_BF16},convert-scf-to-cf,convert-vector-to-llvm,"
    "finalize-memref-to-llvm{use-aligned-alloc use-generic-functions},"
    "convert-math-to-llvm,convert-math-to-libm,"
    "convert-to-llvm,reconcile-unrealized-casts"
)
_LINKED_ELEMENTS = 64
_MOST_COMPILERS = 8
_OWN_CAST = "tilestep.own"  # marks a cast of the source, whose author vouches for its strides

_Result = TypeVar("_Result")
_Data = dict[str, Array | str]  # a string names a resource of the source, which need not be sent
_Part = tuple[dict[str, bytes], _Data]  # objects and data, by name


@dataclass(frozen=True)
class Program:
    functions: list[Function]
    objects: list[bytes]
    data: dict[str, Array]  # gathered, so that code can read it in place
    target: Target
    threads: int = 1  # that it was tuned for
    ops: Sequence[Op] = ()  # what its marks stand for
    has_random_weights: bool = False
    external: ExternalWeights | None = None  # then `data` has the recipe that loads them
    metadata: Mapping[str, str] = field(default_factory=dict)

    def load(self, weights: str | None = None) -> Model:
        """Link it into this process. External weights are its source's, unless a file is named."""
        data = self.data
        if not all(map(is_aligned, data.values())):  # it came from another process
            data = gathered(data.items())
        loaded = objects.load_objects(self.objects, {n: a.ctypes.data for n, a in data.items()})
        addresses = [loaded.address(name) for name in entry_names(len(self.functions))]
        profiler = Profiler(self.ops, runtime.tally_address())
        owner, failure = (loaded, data), runtime.failure_address()
        loader = None
        if self.external:
            names, recipe = sorted(self.external.replaceable), data[RECIPE].ctypes.data
            loader = WeightLoader(names, recipe, *runtime.loader_addresses())
        entries = Entries(addresses, self.threads, runtime.trim, owner, profiler, failure, loader)
        model = Model(self.functions, entries, self.metadata)
        if self.external:
            model.load_weights(weights or self.external.tensors)
        return picklable(model, replace(self, data=data).load, has_own=not weights)

    def apart(self, job: Callable[[], _Result], subject: str, limit: float) -> _Result:
        return isolated([job], subject, limit)[0]


def signatures(module: ir.Operation, source: Source) -> list[Function]:
    """Of a copy of the source's module."""
    functions, names = [], (source.input_names, source.result_names)

    def parameter(kind: ir.Type, name: str, function: str) -> Parameter:
        plain = parameter_of(kind, name, function)
        plain = replace(plain, updates=source.updates.get(name))
        return replace(plain, unsigned=name in source.unsigned, signless=not source.is_onnx)

    for function in public_functions(module):
        name = function.name.value
        inputs, results = (
            tuple(
                parameter(kind, given[i] if given else f"{stem}{i}", name)
                for i, kind in enumerate(kinds)
            )
            for kinds, given, stem in zip(
                (function.type.inputs, function.type.results), names, ("arg", "result"), strict=True
            )
        )
        if any(result.strides is not None for result in results):
            raise InputError(
                f"@{name}: a library cannot return a strided view; write .mlir instead"
            )
        functions.append(Function(name, inputs, results))
    if not functions:
        raise InputError("the module has no public function, so a library would be empty")
    return functions


class Kernels(NamedTuple):
    """What a module declares without defining, and how the buffers between its calls are placed."""

    routines: Iterable[Routine] = ()
    recipes: Mapping[str, Callable[[], Array]] = {}  # of its data, by name
    pack: Packer = tight


def compile_program(
    module: ir.Operation,
    functions: list[Function],
    kernels: Kernels,
    source: Source,
    target: Target,
    stock_passes: str | None = None,
) -> Program:
    """With `stock_passes` for LLVM, loops stay as upstream lowers them."""

    def compile_share() -> _Part:
        share = objects.compile_routines(roots, target, claim)
        return {routine.name: code for routine, code in share.items()}, {}

    roots, shares = list(kernels.routines), min(usable_count(), _MOST_COMPILERS)
    jobs: list[Callable[[], _Part]]
    jobs = [partial(_compile_bodies, module, functions, source, target, stock_passes, kernels.pack)]
    jobs += [compile_share] * min(shares, len(roots))
    code: dict[str, bytes] = {}
    with first_come() as claim, objects.without_threads(module.context), ExitStack() as stack:
        subject = f"{source.name}: the compiler"
        copies = [stack.enter_context(Isolated(job, subject, MOST_COMPILE_SECONDS)) for job in jobs]
        # While they compile.
        data = gathered((name, make()) for name, make in kernels.recipes.items())
        for own_code, own_data in map(Isolated.result, copies):
            own = {n: source.resources[x] if isinstance(x, str) else x for n, x in own_data.items()}
            code, data = code | own_code, data | gathered((n, x.ravel()) for n, x in own.items())
    ordered = [code[name] for name in sorted(code)]
    program = Program(functions, ordered, data, target, metadata=source.metadata)
    return replace(program, has_random_weights=source.has_random_weights, external=source.external)


def _compile_bodies(
    module: ir.Operation,
    functions: list[Function],
    source: Source,
    target: Target,
    stock_passes: str | None,
    pack: Packer,
) -> _Part:
    with module.context, ir.Location.unknown():
        shares_loops = stock_passes is None and keeps_buffers_apart(source)
        if source.is_onnx:
            pass_booleans_as_bytes(module)
        widen_long_sums(module)
        _name_bodies(module)
        use_runtime_generator(module)
        for op in operations_in(module):
            if op.name == "memref.cast":
                op.attributes[_OWN_CAST] = ir.UnitAttr.get()
        objects.run_passes(module, _BUFFERISE)
        for op in list(operations_in(module)):
            if op.name == "memref.cast" and _OWN_CAST not in op.attributes:
                memory.close_gaps(op)
        data, failures = _take_constants(module, source.resources), Failures(module, source.name)
        dynamic = (number for number, each in enumerate(functions) if each.dynamic_results)
        sized = add_shape_functions(module, {body_name(n): sizes_name(n) for n in dynamic})
        for body in _bodies(module, functions):
            memory.pass_results_in(body)
        memory.check_dynamic_sizes(module, failures)
        for function in _defined_functions(module):
            memory.plan_arena(function, pack)
        if not any(
            op.name == "memref.dealloc" and MANUAL not in op.attributes
            for op in operations_in(module)
        ):
            objects.run_passes(module, _DEALLOCATE)
        find_stretches(module)
        memory.place_dynamic_results(module, with_tail_callees(module, _bodies(module, functions)))
        for op in [op for op in operations_in(module) if op.name == "memref.copy"]:
            memory.expand_copies(op)
        objects.run_passes(module, "lower-affine")  # which may divide
        failures.complete_assertions()
        sink_integers(module)
        own = len(_defined_functions(module))
        outline_all(module)
        objects.run_passes(module, _TO_LOOPS)
        shared = SharedLoops(module, _defined_functions(module)[own:] if shares_loops else ())
        widen_booleans(module)
        failures.replace_assertions()
        lower_forks(module)
        objects.run_passes(module, _TO_LLVM)
        shared.finish()
        text = llvm_dialect.translate_module_to_llvmir(module.operation)
    entries = llvm.compile_ir(runtime_ir(functions, sized), target, "default<O1>", is_glue=True)
    bodies = llvm.compile_ir(text, target, stock_passes or "default<O2>", is_glue=True)
    return {"bodies": bodies, "entries": entries}, data


def _bodies(module: ir.Operation, functions: list[Function]) -> list[func.FuncOp]:
    table = ir.SymbolTable(module)
    return [table[body_name(number)] for number in range(len(functions))]


def _defined_functions(module: ir.Operation) -> list[func.FuncOp]:
    ops = module.regions[0].blocks[0].operations
    return [op for op in ops if isinstance(op, func.FuncOp) and not op.is_external]


def _name_bodies(module: ir.Operation) -> None:
    """Each public function gets a copy for the library's entry, and itself becomes private."""
    table = ir.SymbolTable(module)
    for number, function in enumerate(public_functions(module)):
        body = function.clone(ir.InsertionPoint(function))
        body.attributes["sym_name"] = ir.StringAttr.get(body_name(number))
        fixed = ir.DictAttr.get({"bufferization.writable": ir.BoolAttr.get(False)})
        body.attributes["arg_attrs"] = ir.ArrayAttr.get(
            [
                fixed if isinstance(kind, ir.RankedTensorType) else ir.DictAttr.get({})
                for kind in body.type.inputs
            ]
        )
        table.insert(body)
        function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    for function in _defined_functions(module):
        if "llvm.emit_c_interface" in function.attributes:
            del function.attributes["llvm.emit_c_interface"]
        if "sym_visibility" in function.attributes:
            function.attributes["llvm.linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")


def _take_constants(module: ir.Operation, resources: dict[str, Array]) -> _Data:
    """LLVM is slow on large constants, so they become symbols that the linker supplies."""
    data: _Data = {}
    renamed: dict[str, str] = {}
    constants = Constants(module, dict(resources))
    for op in module.regions[0].blocks[0].operations:
        attributes = op.operation.attributes
        if op.operation.name != "memref.global" or not {"constant", "initial_value"} <= set(
            attributes
        ):
            continue
        kind = attributes["type"].value
        element, shape = str(kind.element_type), tuple(kind.shape)
        is_resource = (key := resource_name(attributes["initial_value"])) is not None
        if (
            element not in ELEMENTS
            or element == "i1"
            or (np.prod(shape) < _LINKED_ELEMENTS and not is_resource)
        ):
            continue
        values = constants.read_attribute(op.operation, "initial_value", element, shape)
        if values is None and is_resource:
            raise InputError(f"the data of {attributes['initial_value']} is not in the file")
        if values is not None:
            name = f"tilestep_constant_{len(data)}"
            renamed[attributes["sym_name"].value] = name
            data[name] = key if key and key in resources else values.ravel()
            attributes["sym_name"], attributes["sym_visibility"] = map(
                ir.StringAttr.get, (name, "public")
            )
            del attributes["initial_value"]
    for op in operations_in(module):
        if op.name == "memref.get_global" and (
            name := renamed.get(op.attributes["name"].value, "")
        ):
            op.attributes["name"] = ir.FlatSymbolRefAttr.get(name)
    return data
