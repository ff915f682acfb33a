"""Emits one dot-product instruction, on vectors of 32-bit words."""

from mlir import ir
from mlir.dialects import llvm

from tilestep.passes.mlir.kernels.builder import Value, current_frame, op, type_of
from tilestep.passes.mlir.kernels.view import shuffle
from tilestep.schedules.cpu.dots import Instruction

_LEAST_LANES = 4
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
# For each instruction set: how an instruction is written, and the class of its registers.
_ASSEMBLY = {
    "avx512": ("%s $2, $1, $0", "v"),
    "avx2": ("{vex} %s $2, $1, $0", "x"),
    "neon": ("%s $0.4s, $1.16b, $2.16b", "w"),
}


def dot(instruction: Instruction, pixels: Value, weights: Value, total: Value) -> Value:
    lanes = total.type.shape[0]
    if lanes < _LEAST_LANES:
        wide = (
            shuffle(x, x, [i % lanes for i in range(_LEAST_LANES)])
            for x in (pixels, weights, total)
        )
        result = dot(instruction, *wide)
        return shuffle(result, result, list(range(lanes)))
    _require(instruction.extensions)
    if not current_frame().native:
        return _in_a_module(instruction, pixels, weights, total)
    narrow = type_of(f"i{32 // instruction.channels}", lanes * instruction.channels)
    factors = [op("vector.bitcast", narrow, x) for x in (pixels, weights)]
    if instruction.name == "pmaddwd":
        return op("arith.addi", total.type, total, _call(f"x86.{_PMADDWD[lanes]}", total, *factors))
    if instruction.name == "sdot":
        return _call("aarch64.neon.sdot", total, total, *factors)
    return _call(f"x86.avx512.{instruction.name}.{32 * lanes}", total, total, *factors)


def _in_a_module(instruction: Instruction, pixels: Value, weights: Value, total: Value) -> Value:
    """Upstream's deallocation refuses calls of intrinsics, and their types change with LLVM."""
    if instruction.name == "pmaddwd":  # LLVM finds it in this form
        lanes, pair = total.type.shape[0], (pixels, weights)
        halves, wide = type_of("i16", 2 * lanes), type_of("i32", 2 * lanes)
        factors = (op("arith.extsi", wide, op("vector.bitcast", halves, x)) for x in pair)
        products = op("arith.muli", wide, *factors)
        parts = (shuffle(products, products, list(range(i, 2 * lanes, 2))) for i in (0, 1))
        return op("arith.addi", total.type, total, op("arith.addi", total.type, *parts))
    text, registers = _ASSEMBLY[current_frame().isa.name]
    operands, constraints = [pixels, weights, total], f"={registers},{registers},{registers},0"
    return llvm.inline_asm(total.type, operands, text % instruction.name, constraints)


def _call(name: str, like: Value, *operands: Value) -> Value:
    bundles = ir.DenseI32ArrayAttr.get([])
    return llvm.call_intrinsic(like.type, f"llvm.{name}", list(operands), [], bundles)


def _require(extensions: tuple[str, ...]) -> None:
    """Only this function is compiled with them."""
    function = current_frame().block.owner
    if extensions and "target_features" not in function.attributes:
        names = ", ".join(f'"+{name}"' for name in extensions)
        features = ir.Attribute.parse(f"#llvm.target_features<[{names}]>")
        function.attributes["target_features"] = features
