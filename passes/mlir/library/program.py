"""Lowers a module to objects, with its constants as data beside them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import func
from mlir.dialects import llvm as llvm_dialect

from tilestep.passes.loader.model import Model, aligned_copy
from tilestep.passes.loader.signature import Function
from tilestep.passes.mlir import llvm, objects
from tilestep.passes.mlir.graph.constants import Constants, resource_name
from tilestep.passes.mlir.graph.outline import outline_all
from tilestep.passes.mlir.graph.rewrite import MANUAL, reinterpret
from tilestep.passes.mlir.graph.shapes import public_functions
from tilestep.passes.mlir.graph.structured import operations_in
from tilestep.passes.mlir.kernels.routine import Routine
from tilestep.passes.mlir.kernels.view import buffer_type
from tilestep.passes.mlir.library import memory
from tilestep.passes.mlir.library.entry import parameter_of, runtime_ir
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.elements import ELEMENTS, Array
from tilestep.schedules.errors import InputError

_BUFFERISE = (
    "symbol-dce,convert-elementwise-to-linalg,one-shot-bufferize{bufferize-function-boundaries "
    "function-boundary-type-conversion=identity-layout-map allow-return-allocs-from-loops}"
)
_DEALLOCATE = (
    "buffer-deallocation-pipeline,convert-bufferization-to-memref,"
    "func.func(optimize-allocation-liveness)"
)
_TO_LLVM = (
    "scf-forall-to-for,convert-linalg-to-loops,convert-vector-to-scf,expand-strided-metadata,"
    "func.func(math-expand-ops{ops=fpowi,round,roundeven}),arith-expand,lower-affine,"
    f"{objects.EXPAND_BF16},convert-scf-to-cf,convert-vector-to-llvm,"
    "finalize-memref-to-llvm{use-aligned-alloc},convert-math-to-llvm,convert-math-to-libm,"
    "convert-to-llvm,reconcile-unrealized-casts"
)
_LINKED_ELEMENTS = 64


@dataclass(frozen=True)
class Program:
    functions: list[Function]
    objects: list[bytes]
    data: dict[str, Array]
    target: Target

    def load(self) -> Model:
        """Link it into this process. No C compiler is needed."""
        data = dict(zip(self.data, aligned_copy(list(self.data.values())), strict=True))
        loaded = objects.load_objects(self.objects, {n: a.ctypes.data for n, a in data.items()})
        entries = [loaded.address(f"tilestep_entry_{i}") for i in range(len(self.functions))]
        return Model(self.functions, entries, loaded.address("tilestep_trim"), (loaded, data))


def signatures(module: Any, names: tuple[Sequence[str], Sequence[str]]) -> list[Function]:
    """`names` are those of the inputs and the results, where an importer knows them."""
    functions = []
    for function in public_functions(module):
        name = function.name.value
        inputs, results = (
            tuple(
                parameter_of(kind, given[i] if given else f"{stem}{i}", name)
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


def compile_program(
    module: Any,
    functions: list[Function],
    routines: Iterable[Routine],
    data: dict[str, Array],
    resources: dict[str, Array],
    target: Target,
    passes: str = "default<O2>",
) -> Program:
    """Consumes the module. `routines` and `data` are what it declares without defining."""
    with module.context, ir.Location.unknown():
        _name_bodies(module)
        objects.run_passes(module, _BUFFERISE)
        data = data | _take_constants(module, resources)
        arena = 0
        for function in _defined_functions(module):
            if function.name.value.startswith("tilestep_body_"):
                memory.pass_results_in(function)
            arena = max(arena, memory.plan_arena(function))
        if not any(
            op.name == "memref.dealloc" and MANUAL not in op.attributes
            for op in operations_in(module)
        ):
            objects.run_passes(module, _DEALLOCATE)
        _call_runtime(module)
        outline_all(module)
        objects.run_passes(module, _TO_LLVM)
        text = llvm_dialect.translate_module_to_llvmir(module.operation)
    compiled = [
        llvm.compile_ir(text, target, passes),
        llvm.compile_ir(runtime_ir(functions, arena), target, "default<O1>"),
        *objects.compile_routines(routines, target).values(),
    ]
    return Program(functions, compiled, data, target)


def _defined_functions(module: Any) -> list[Any]:
    ops = module.regions[0].blocks[0].operations
    return [op for op in ops if isinstance(op, func.FuncOp) and not op.is_external]


def _name_bodies(module: Any) -> None:
    """Each public function gets a copy for the library's entry, and itself becomes private."""
    table = ir.SymbolTable(module)
    for number, function in enumerate(public_functions(module)):
        body = function.clone(ir.InsertionPoint(function))
        body.attributes["sym_name"] = ir.StringAttr.get(f"tilestep_body_{number}")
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


def _take_constants(module: Any, resources: dict[str, Array]) -> dict[str, Array]:
    """LLVM is slow on large constants, so they become symbols that the linker supplies."""
    data: dict[str, Array] = {}
    constants = Constants(module, resources)
    for op in module.regions[0].blocks[0].operations:
        attributes = op.operation.attributes
        if op.operation.name != "memref.global" or not {"constant", "initial_value"} <= set(
            attributes
        ):
            continue
        kind = attributes["type"].value
        element, shape = str(kind.element_type), tuple(kind.shape)
        is_resource = resource_name(attributes["initial_value"]) is not None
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
            ir.SymbolTable.replace_all_symbol_uses(attributes["sym_name"].value, name, module)
            data[name] = np.ascontiguousarray(values).reshape(-1)
            attributes["sym_name"], attributes["sym_visibility"] = map(
                ir.StringAttr.get, (name, "public")
            )
            del attributes["initial_value"]
    return data


def _call_runtime(module: Any) -> None:
    """Arenas come from the library's free list, and copies need no runtime."""
    arena = buffer_type("i8", native=True)
    with ir.InsertionPoint(module.regions[0].blocks[0]):
        acquire = func.FuncOp("tilestep_acquire", ([], [arena]), visibility="private")
        release = func.FuncOp("tilestep_release", ([arena], []), visibility="private")
    for function in (acquire, release):
        function.attributes["llvm.bareptr"] = ir.UnitAttr.get()
    for op in list(operations_in(module)):
        if op.name == "memref.copy":
            memory.expand_copies(op)
        elif memory.ARENA in op.attributes:
            with ir.InsertionPoint(op):
                if op.results:
                    kind = op.result.type
                    op.result.replace_all_uses_with(
                        reinterpret(func.CallOp(acquire, []).result, kind, kind.shape)
                    )
                else:
                    func.CallOp(release, [reinterpret(op.operands[0], arena, arena.shape)])
            op.erase()
