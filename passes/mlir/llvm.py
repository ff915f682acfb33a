"""LLVM's C interface: object code for any CPU, and the loading of it without a linker.

MLIR's ExecutionEngine compiles for the host only, with a fixed optimiser whose unroller
disturbs kernels that are already scheduled, and cannot load an object that it made earlier.
"""

import ctypes
import weakref
from collections.abc import Iterable, Iterator, Mapping
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from importlib.resources import files
from typing import Any

from tilestep.schedules.cpu.target import Target
from tilestep.schedules.errors import TilestepError

_POINTER = c_void_p
_RESULTS = {
    "ContextCreate CreateMemoryBufferWithMemoryRangeCopy CreateTargetMachine RunPasses "
    "CreatePassBuilderOptions GetBufferStart GetFirstFunction GetNextFunction "
    "GetFirstBasicBlock GetNextBasicBlock GetFirstInstruction GetNextInstruction "
    "CreateEnumAttribute "
    "CreateTargetDataLayout OrcCreateLLJIT OrcLLJITGetMainJITDylib OrcLLJITAddObjectFile "
    "OrcLLJITLookup OrcDisposeLLJIT OrcLLJITMangleAndIntern OrcAbsoluteSymbols "
    "OrcJITDylibDefine": _POINTER,
    "GetHostCPUName GetHostCPUFeatures GetErrorMessage GetDefaultTargetTriple": c_char_p,
    "GetBufferSize": c_size_t,
}
_BACKENDS = {"x86_64": "X86", "aarch64": "AArch64"}
_DEFAULT_LEVEL, _POSITION_INDEPENDENT, _DEFAULT_CODE_MODEL, _ASSEMBLY, _OBJECT = 2, 2, 0, 0, 1
_OF_FUNCTION = -1  # in place of an argument's number
# Between kernels, only passing thousands of results makes a block of this many instructions. It
# runs once a call, and LLVM would optimise it for many minutes.
_HUGE_BLOCK = 20_000


class CompileError(TilestepError):
    """MLIR or LLVM could not compile or link the code."""


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(files("llvm") / "lib" / "libLLVM.so"))
    # Loaded code finds f16 conversions here, on a CPU without instructions for them.
    ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)
    for names, result in _RESULTS.items():
        for name in names.split():
            getattr(library, f"LLVM{name}").restype = result
    for backend in _BACKENDS.values():
        for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser"):
            getattr(library, f"LLVMInitialize{backend}{part}")()
    return library


def _call(name: str, *arguments: object) -> Any:
    function = getattr(_library(), f"LLVM{name}")
    result = function(*(a.encode() if isinstance(a, str) else a for a in arguments))
    return _POINTER(result) if function.restype is _POINTER else result


def _check(error: c_void_p) -> None:
    if error:
        raise CompileError(_call("GetErrorMessage", error).decode())


def _buffer(data: bytes) -> Any:
    return _call("CreateMemoryBufferWithMemoryRangeCopy", data, c_size_t(len(data)), "tilestep")


def host_cpu() -> tuple[str, str, set[str]]:
    """The architecture, the core's name and the features that it has."""
    features = _call("GetHostCPUFeatures").decode().split(",")
    architecture = _call("GetDefaultTargetTriple").decode().split("-")[0]
    enabled = {feature[1:] for feature in features if feature.startswith("+")}
    return architecture, _call("GetHostCPUName").decode(), enabled


def _triple(target: Target) -> str:
    return f"{target.isa.architecture}-unknown-linux-gnu"


@cache
def _machine(target: Target) -> Any:
    backend, message = _POINTER(), c_char_p()
    if _call("GetTargetFromTriple", _triple(target), byref(backend), byref(message)):
        raise CompileError((message.value or b"").decode())
    options = map(c_int, (_DEFAULT_LEVEL, _POSITION_INDEPENDENT, _DEFAULT_CODE_MODEL))
    return _call("CreateTargetMachine", backend, _triple(target), target.isa.baseline, "", *options)


# LLVM moves a bf16 that passes a branch through f32, by a helper that a C library may lack. Such a
# value is exact, since `objects.EXPAND_BF16` has replaced all rounding.
_NARROW_TO_BF16 = """
@llvm.compiler.used = appending global [1 x ptr] [ptr @__truncsfbf2], section "llvm.metadata"
define internal bfloat @__truncsfbf2(float %wide) {
  %halves = bitcast float %wide to <2 x i16>
  %upper = extractelement <2 x i16> %halves, i32 1
  %narrow = bitcast i16 %upper to bfloat
  ret bfloat %narrow
}
"""


def _chain(kind: str, parent: ctypes.c_void_p) -> Iterator[ctypes.c_void_p]:
    member = _call(f"GetFirst{kind}", parent)
    while member:
        yield member
        member = _call(f"GetNext{kind}", member)


def _has_huge_block(function: ctypes.c_void_p) -> bool:
    blocks = _chain("BasicBlock", function)
    return any(sum(1 for _ in _chain("Instruction", block)) > _HUGE_BLOCK for block in blocks)


def _leave_unoptimised(function: ctypes.c_void_p, context: ctypes.c_void_p) -> None:
    for name in ("noinline", "optnone"):
        kind = _call("GetEnumAttributeKindForName", name, c_size_t(len(name)))
        attribute = _call("CreateEnumAttribute", context, kind, c_uint64(0))
        _call("AddAttributeAtIndex", function, c_int(_OF_FUNCTION), attribute)


def compile_ir(
    text: str, target: Target, passes: str, *, assembly: bool = False, is_glue: bool = False
) -> bytes:
    """Only the instruction set's own features are used, so the code runs on any CPU with them.

    Glue is the code between kernels.
    """
    may_be_huge = is_glue and text.count("\n") > _HUGE_BLOCK
    text += _NARROW_TO_BF16 * ("bfloat" in text)
    machine, context = _machine(target), _call("ContextCreate")
    options = _call("CreatePassBuilderOptions")
    module, message, output = _POINTER(), c_char_p(), _POINTER()
    layout = _call("CreateTargetDataLayout", machine)
    try:
        if _call(
            "ParseIRInContext", context, _buffer(text.encode()), byref(module), byref(message)
        ):
            raise CompileError((message.value or b"").decode())
        _call("SetTarget", module, _triple(target))
        _call("SetModuleDataLayout", module, layout)
        for function in _chain("Function", module):
            _call("AddTargetDependentFunctionAttr", function, "tune-cpu", target.cpu)
            # Else LLVM spills vectors unaligned, and each spill straddles two cache lines.
            _call("AddTargetDependentFunctionAttr", function, "stackrealign", "")
            if may_be_huge and _has_huge_block(function):
                _leave_unoptimised(function, context)
        _check(_call("RunPasses", module, passes, machine, options))
        kind = c_int(_ASSEMBLY if assembly else _OBJECT)
        arguments = machine, module, kind, byref(message), byref(output)
        if _call("TargetMachineEmitToMemoryBuffer", *arguments):
            raise CompileError((message.value or b"").decode())
        return ctypes.string_at(_call("GetBufferStart", output), _call("GetBufferSize", output))
    finally:
        _call("DisposeMemoryBuffer", output)
        _call("DisposeTargetData", layout)
        _call("DisposePassBuilderOptions", options)
        _call("ContextDispose", context)


class _Symbol(ctypes.Structure):
    _fields_ = (("name", _POINTER), ("address", c_uint64), ("flags", ctypes.c_uint8 * 2))


class LoadedObjects:
    """Objects linked into this process, for as long as this lives."""

    def __init__(self, objects: Iterable[bytes], symbols: Mapping[str, int]) -> None:
        self._jit = _POINTER()
        _check(_call("OrcCreateLLJIT", byref(self._jit), None))
        self.unload = weakref.finalize(self, _call, "OrcDisposeLLJIT", self._jit)
        self.unload.atexit = False
        library = _call("OrcLLJITGetMainJITDylib", self._jit)
        table = (_Symbol * len(symbols))()
        for entry, (name, address) in zip(table, symbols.items(), strict=True):
            entry.name = _call("OrcLLJITMangleAndIntern", self._jit, name)
            entry.address, entry.flags[0] = address, 1  # exported
        if symbols:
            definitions = _call("OrcAbsoluteSymbols", table, c_size_t(len(table)))
            _check(_call("OrcJITDylibDefine", library, definitions))
        for code in objects:
            _check(_call("OrcLLJITAddObjectFile", self._jit, library, _buffer(code)))

    def address(self, name: str) -> int:
        found = c_uint64()
        _check(_call("OrcLLJITLookup", self._jit, byref(found), name))
        return found.value
