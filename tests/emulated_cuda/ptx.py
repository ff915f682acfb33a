"""Runs PTX in NumPy, all threads at once. It faults on a stray or misaligned access."""

import operator
import re
from functools import reduce

import numpy as np

_BASE, _WORDS, _GAP = 7 << 40, 1 << 28, 64  # an address cut to 32 bits points nowhere
_POISON = 0x7FC00BAD
_THREADS_AT_ONCE = 1 << 15
_RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_PLAIN = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"min": np.fmin, "max": np.fmax, "sqrt": np.sqrt, "ex2": np.exp2, "lg2": np.log2},
    **{"rcp": np.reciprocal, "mov": np.copy, "cvta": np.copy, "rem": np.fmod},
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(float) * b + c,
    "copysign": lambda a, b: np.copysign(b, a),
}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


class Memory:
    def __init__(self):
        self.words, self._is_allocated = np.zeros(_WORDS, "u4"), np.zeros(_WORDS, bool)
        self._end, self._blocks = 0, {}

    def allocate(self, size):
        block = slice(self._end, self._end + -(-size // 4))
        assert size and block.stop <= _WORDS
        self._end = (block.stop // _GAP + 2) * _GAP
        self.words[block], self._is_allocated[block] = _POISON, True
        self._blocks[address := _BASE + 4 * block.start] = block
        return address

    def free(self, address):
        self._is_allocated[self._blocks.pop(address)] = False

    def on_host(self, address, size):
        block = self._blocks[address]
        assert size <= 4 * (block.stop - block.start)
        return self.words[block].ctypes.data

    def places(self, addresses, width):
        places = (addresses - _BASE) // 4
        assert places.min() >= 0 and self._is_allocated[[places, places + width - 1]].all()
        return places


class Kernel:
    def __init__(self, text):
        self.name = re.search(r"\.entry (\w+)", text)[1]
        self.parameters = len(re.findall(r"^\s*\.param ", text, re.MULTILINE))
        self.most_threads = int(re.search(r"\.maxntid (\d+)", text)[1])
        self.symbols, self.shared_bytes = {}, 0
        for name, size in re.findall(r"\.shared \.align \d+ \.b8 (\w+)\[(\d+)\]", text):
            self.symbols[name] = self.shared_bytes
            self.shared_bytes += -(-int(size) // 16) * 16
        self.code, self.labels = [], {}
        for line in (line.split("//")[0].strip() for line in text.splitlines()):
            if line.endswith(":"):
                self.labels[line[:-1]] = len(self.code)
            elif found := re.fullmatch(r"(?:@(\S+)\s+)?([a-z][\w.]*)\s*(.*);", line):
                operands = re.findall(r"\{.*?\}|[^,\s]+", found[3])
                self.code.append((found[1], found[2].split("."), operands))

    def run(self, memory, grid, block, values):
        assert block[0] <= self.most_threads and grid[2] == block[1] == block[2] == 1
        groups, together = np.arange(grid[0] * grid[1]), _THREADS_AT_ONCE // block[0]
        with np.errstate(all="ignore"):
            for start in groups[::together]:
                _Wave(self, memory, groups[start:][:together], grid[0], block[0], values).run()


class _Wave:
    """Some workgroups. The threads that are furthest behind go next, until all wait or end."""

    def __init__(self, kernel, memory, groups, grid_width, threads, values):
        self.kernel, self.memory = kernel, memory
        self.group, thread = np.divmod(np.arange(len(groups) * threads), threads)
        y, x = np.divmod(groups[self.group], grid_width)
        ids = {"%tid.x": thread, "%ctaid.x": x, "%ctaid.y": y}
        self.registers = {name: each.astype("u4") for name, each in ids.items()}
        self.constants = kernel.symbols | {
            f"[{kernel.name}_param_{i}]": value for i, value in enumerate(values)
        }
        self.shared = np.full(len(groups) * kernel.shared_bytes // 4, _POISON, "u4")

    def run(self):
        code, entries = self.kernel.code, set(self.kernel.labels.values())
        counters, waits = np.zeros(len(self.group), int), np.zeros(len(self.group), bool)
        while counters.min() < len(code):
            if (at := np.where(waits, len(code), counters).min()) == len(code):
                by_group = counters.reshape(self.group[-1] + 1, -1)
                assert (by_group == by_group[:, :1]).all(), "not all threads reach a barrier"
                waits[:] = False
                continue
            self.active = is_here = (counters == at) & ~waits
            self.are_all = is_here.all()
            while True:
                guard, (name, *flags), operands = code[at]
                at += 1
                if name in ("bra", "ret", "bar"):
                    break
                assert not guard
                self._execute(name, flags, operands)
                if at in entries:
                    break
            counters[is_here] = at
            waits |= is_here & (name == "bar")
            if name in ("bra", "ret"):
                taken = self._read(guard.lstrip("!"), "pred") ^ ("!" in guard) if guard else True
                counters[is_here & taken] = (
                    self.kernel.labels[operands[0]] if operands else len(code)
                )

    def _execute(self, name, flags, operands):
        (target, *sources), kind = operands, flags[-1]
        if name == "ld" and "param" in flags:
            name = "mov"
        elif name in ("ld", "st"):
            return self._access(name == "st", flags, *operands[:: 1 if name == "st" else -1])
        kinds = {
            "selp": (kind, kind, "pred"),
            "mad": (kind, kind, _doubled(kind) if "wide" in flags else kind),
            **dict.fromkeys(("shl", "shr", "bfe"), (kind, "u32", "u32")),
        }
        values = list(map(self._read, sources, kinds.get(name, [kind] * 3)))
        result = _computed(name, flags, values)
        if name in ("setp", "cvt") or "wide" in flags:
            kind = {"setp": "pred", "cvt": flags[-2]}.get(name) or _doubled(kind)
        self._write(target, result.astype(_dtype(kind), copy=False))

    def _access(self, is_store, flags, address, names):
        base, _, offset = address.strip("[]").partition("+")
        names, is_active = re.findall(r"[^{},\s]+", names), self.active
        addresses = self._read(base, "s64")[is_active] + int(offset or 0)
        assert flags[-1][1:] == "32" and not (addresses % (4 * len(names))).any()
        if "shared" in flags:
            assert 0 <= addresses.min() <= addresses.max() < self.kernel.shared_bytes
            words = self.shared
            places = (self.group[is_active] * self.kernel.shared_bytes + addresses) // 4
        else:
            words, places = self.memory.words, self.memory.places(addresses, len(names))
        for lane, name in enumerate(names):
            if is_store:
                words[places + lane] = self._read(name, "b32")[is_active]
            else:
                loaded = np.zeros(len(is_active), "u4")
                loaded[is_active] = words[places + lane]
                self._write(name, loaded)

    def _read(self, operand, kind):
        dtype = _dtype(kind)
        if operand.startswith("%"):
            value = self.registers.get(operand, np.zeros(len(self.group), dtype))  # LLVM's undef
        else:
            number = self.constants.get(operand)
            number = int(re.sub("^0f", "0x", operand), 0) if number is None else number
            value = np.full(len(self.group), number % (1 << 64), "u8")
        return value.astype(bool if kind == "pred" else f"u{dtype.itemsize}", copy=False).view(
            dtype
        )

    def _write(self, name, value):
        value = value if value.dtype == bool else value.view(f"u{value.itemsize}")
        is_whole = self.are_all or name not in self.registers
        self.registers[name] = (
            value if is_whole else np.where(self.active, value, self.registers[name])
        )


def _computed(name, flags, values):
    a, b, *_ = *values, None
    if name == "setp":
        is_nan = (a != a) | (b != b)
        if flags[0] in ("nan", "num"):
            return is_nan ^ (flags[0] == "num")
        return np.where(is_nan, flags[0].endswith("u"), _RELATIONS[flags[0][:2]](a, b))
    if name == "selp":
        return np.where(values[2], a, b)
    if name == "cvt":
        return _ROUNDINGS.get(flags[0], np.copy)(a)
    if name in ("shl", "shr"):
        return (np.left_shift if name == "shl" else np.right_shift)(a, b.astype(a.dtype))
    if name == "bfe":
        spare = (8 * a.itemsize - values[2]).astype(a.dtype)
        return a << (spare - b.astype(a.dtype)) >> spare
    if "wide" in flags or "hi" in flags:
        product = a.astype(_dtype(_doubled(flags[-1]))) * b
        return reduce(np.add, values[2:], product >> 8 * a.itemsize * ("hi" in flags))
    return (getattr(np, f"{name}imum") if "NaN" in flags else _PLAIN[name])(*values)


def _dtype(kind):
    letter = {"b": "u", "s": "i"}.get(kind[0], kind[0])
    return np.dtype(bool if kind == "pred" else f"{letter}{int(kind[1:]) // 8}")


def _doubled(kind):
    return f"{kind[0]}{2 * int(kind[1:])}"
