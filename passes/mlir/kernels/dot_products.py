"""Emits one dot-product instruction, on vectors of 32-bit words."""

from mlir import ir
from mlir.dialects import llvm

from tilestep.passes.mlir.kernels.arithmetic import add, fma, intrinsic, lanes_of, like
from tilestep.passes.mlir.kernels.builder import Value, constant, current_frame, op, type_of
from tilestep.passes.mlir.kernels.view import shuffle
from tilestep.schedules.cpu.dots import PMADDWD, Instruction

LEAST_LANES = 4
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
# As an intrinsic for vectors of so many bits, and in assembly.
_SPELLINGS = {
    "vpdpbusd": ("x86.avx512.vpdpbusd.{}", "vpdpbusd $2, $1, $0"),
    "vpdpwssd": ("x86.avx512.vpdpwssd.{}", "vpdpwssd $2, $1, $0"),
    "vdpbf16ps": ("x86.avx512bf16.dpbf16ps.{}", "vdpbf16ps $2, $1, $0"),
    "sdot": ("aarch64.neon.sdot", "sdot $0.4s, $1.16b, $2.16b"),
    "bfdot": ("aarch64.neon.bfdot", "bfdot $0.4s, $1.8h, $2.8h"),
}
# For each instruction set: a prefix for the assembler, and the class of its vector registers.
_REGISTERS = {"avx512": ("", "v"), "avx2": ("{vex} ", "x"), "neon": ("", "w")}


def dot(instruction: Instruction, pixels: Value, weights: Value, total: Value) -> Value:
    lanes = total.type.shape[0]
    if lanes < LEAST_LANES:
        wide = (
            shuffle(x, x, [i % lanes for i in range(LEAST_LANES)]) for x in (pixels, weights, total)
        )
        result = dot(instruction, *wide)
        return shuffle(result, result, list(range(lanes)))
    if instruction.saturates:
        return add_halves(in_halves(pixels, weights), total)
    if instruction.is_float and not instruction.extensions:
        return _in_f32(pixels, weights, total)
    if not current_frame().pipeline.has_intrinsics:
        _require(instruction.extensions)
        return _in_a_module(instruction, pixels, weights, total)
    # Without the second, LLVM splits the instruction in two, which halves its speed.
    _require((*instruction.extensions, *["fast-dpwssd"] * (instruction.name == "vpdpwssd")))
    element = "bf16" if instruction.is_float else f"i{32 // instruction.channels}"
    narrow = type_of(element, lanes * instruction.channels)
    factors = [op("vector.bitcast", narrow, x) for x in (pixels, weights)]
    if instruction.name == "pmaddwd":
        return add(total, intrinsic(f"x86.{_PMADDWD[lanes]}", *factors, result=total.type))
    return intrinsic(_SPELLINGS[instruction.name][0].format(32 * lanes), total, *factors)


def in_halves(unsigned: Value, signed: Value, total: Value | None = None) -> Value:
    """Each half of a word sums two products of bytes, and that half of the total."""
    lanes = lanes_of(signed)
    halves, registers = type_of("i16", 2 * lanes), _REGISTERS[current_frame().isa.name][1]
    if current_frame().pipeline.has_intrinsics:
        factors = (op("vector.bitcast", type_of("i8", 4 * lanes), x) for x in (unsigned, signed))
        sums = intrinsic(f"x86.{_PMADDUBSW[lanes]}", *factors, result=halves)
    else:
        constraints = f"={registers},{registers},{registers}"
        sums = llvm.inline_asm(halves, [unsigned, signed], "vpmaddubsw $2, $1, $0", constraints)
    if total is not None:
        sums = add(sums, op("vector.bitcast", halves, total))
    return op("vector.bitcast", signed.type, sums)


def add_halves(words: Value, total: Value) -> Value:
    return dot(PMADDWD, words, like(words, 0x10001), total)


def _in_f32(pixels: Value, weights: Value, total: Value) -> Value:
    """For a schedule that was made on a CPU with bf16."""
    lanes = total.type.shape[0]
    words = [op("arith.bitcast", type_of("i32", lanes), x) for x in (pixels, weights)]
    for name, number in (("arith.shli", 16), ("arith.andi", -1 << 16)):
        halves = (op(name, x.type, x, constant(number, "i32", lanes)) for x in words)
        pixel, weight = (op("arith.bitcast", total.type, x) for x in halves)
        total = fma(pixel, weight, total)
    return total


def _in_a_module(instruction: Instruction, pixels: Value, weights: Value, total: Value) -> Value:
    """Upstream's deallocation refuses calls of intrinsics, and their types change with LLVM."""
    if instruction.name == "pmaddwd":  # LLVM finds it in this form
        lanes, pair = total.type.shape[0], (pixels, weights)
        halves, wide = type_of("i16", 2 * lanes), type_of("i32", 2 * lanes)
        factors = (op("arith.extsi", wide, op("vector.bitcast", halves, x)) for x in pair)
        products = op("arith.muli", wide, *factors)
        parts = (shuffle(products, products, list(range(i, 2 * lanes, 2))) for i in (0, 1))
        return op("arith.addi", total.type, total, op("arith.addi", total.type, *parts))
    prefix, registers = _REGISTERS[current_frame().isa.name]
    operands, constraints = [pixels, weights, total], f"={registers},{registers},{registers},0"
    return llvm.inline_asm(
        total.type, operands, prefix + _SPELLINGS[instruction.name][1], constraints
    )


def _require(extensions: tuple[str, ...]) -> None:
    """Only this function is compiled with them."""
    function = current_frame().block.owner
    if extensions and "target_features" not in function.attributes:
        names = ", ".join(f'"+{name}"' for name in extensions)
        features = ir.Attribute.parse(f"#llvm.target_features<[{names}]>")
        function.attributes["target_features"] = features
