"""The C interface of a library: its names, its header, and the functions behind them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from string import Template

import msgspec

from tilestep.passes.loader import signature
from tilestep.passes.loader.entries import ALLOCATE, RECORD_HEAD
from tilestep.passes.loader.signature import Function, Manifest, Parameter
from tilestep.passes.mlir.kernels.recipe import RECIPE
from tilestep.passes.mlir.library.c_names import Names, identifier
from tilestep.passes.mlir.library.entry import entry_names
from tilestep.passes.mlir.library.program import Program
from tilestep.schedules.cpu.target import InstructionSet
from tilestep.schedules.elements import size_of

_C_TYPES = {"f64": "double", "f32": "float", "f16": "uint16_t", "bf16": "uint16_t"}
_C_TYPES |= {"i1": "uint8_t", "index": "int64_t"} | {f"i{n}": f"int{n}_t" for n in (8, 16, 32, 64)}
_STATUSES = (
    *("UNSUPPORTED_CPU", "OUT_OF_MEMORY", "BAD_SHAPE"),
    *("SHAPE_NEEDS_DATA", "RESULT_TOO_LARGE", "BAD_THREAD_COUNT", "BAD_WEIGHTS"),
)
_RANDOM_WEIGHTS = """
 *
 * THE WEIGHTS ARE RANDOM: the input gave only the layers' sizes. Use this library for timing, or
 * build it with `--weights argument` and pass your own."""
_READY = "static int have_weights(void) { return TILESTEP_OK; }\n"
_LOAD_WEIGHTS = """
/* Loads the weights from a safetensors file. A null pointer names the one beside the library, which
 * the first call otherwise loads. Calls that are running finish with the old weights. Returns
 * TILESTEP_OK, or an error and changes nothing. */
int {}(const char *path);
"""
_Declared = list[tuple[str, str]]  # the type and the name of each C parameter


@dataclass(frozen=True)
class _CFunction:
    symbol: str
    comment: str
    parameters: _Declared
    body: str  # in which the parameters are p0, p1 and so on, so that no name of a user's is code

    @property
    def declaration(self) -> str:
        return f"\n/* {self.comment} */\nint {self.symbol}({_listed(self.parameters)});\n"

    @property
    def definition(self) -> str:
        numbered = [(kind, f"p{i}") for i, (kind, _) in enumerate(self.parameters)]
        return f"\nint {self.symbol}({_listed(numbered)}) {{\n{self.body}}}\n"


def variant_symbol(name: str, isa: InstructionSet) -> str:
    return f"{name}_{identifier(isa.variant)}"


class Interface:
    """For a program, with code for each of `sets`, of which the widest comes first."""

    def __init__(self, stem: str, program: Program, sets: Sequence[InstructionSet]) -> None:
        self._sets, self._program, functions = sets, program, program.functions
        self._prefix = prefix = _prefix(stem.removeprefix("lib") or stem)
        # Names are handed out in the order of their release, so that none ever changes.
        names = Names()
        own = {word: names.new(f"{prefix}_{word}") for word in ("is_supported", "trim")}
        words = ["run"] if len(functions) == 1 else [_prefix(each.name) for each in functions]
        symbols = [names.new(f"{prefix}_{word}") for word in words]
        later = "set_threads", "get_threads", "instruction_set"
        self._own = own | {word: names.new(f"{prefix}_{word}") for word in later}
        self._functions: list[_CFunction] = []
        self._overloads = ""
        for number, (function, symbol) in enumerate(zip(functions, symbols, strict=True)):
            self._functions.append(_run(number, function, symbol))
            self._overloads += _signed_overload(function, symbol)
            if function.dynamic_results:
                self._functions += [
                    _shapes(number, function, names.new(f"{symbol}_shapes")),
                    _run(number, function, names.new(f"{symbol}_into"), lends=True),
                ]
        self._own |= {word: names.new(f"{prefix}_{word}") for word in ("set_seed", "last_error")}
        if program.external:
            self._own["load_weights"] = names.new(f"{prefix}_load_weights")
        least = sets[-1].name, sets[-1].features
        self._manifest = Manifest(
            signature.FORMAT_VERSION,
            prefix,
            *least,
            functions,
            symbols,
            program.threads,
            list(program.ops),
            sorted(program.external.replaceable) if program.external else None,
            dict(program.metadata),
        )

    @property
    def symbols(self) -> list[str]:
        """All that the header declares."""
        return [*self._own.values(), *(function.symbol for function in self._functions)]

    @property
    def header(self) -> str:
        statuses = "".join(
            f"#ifndef TILESTEP_{name}\n#define TILESTEP_{name} {value}\n#endif\n"
            for name, value in {"OK": 0, **{n: getattr(signature, n) for n in _STATUSES}}.items()
        )
        loading = _LOAD_WEIGHTS.format(self._own["load_weights"]) if self._program.external else ""
        return self._filled(
            "header.h",
            version=signature.FORMAT_VERSION,
            sets=" and ".join(isa.variant for isa in self._sets),
            weights=_RANDOM_WEIGHTS * self._program.has_random_weights,
            guard=f"TILESTEP_{self._prefix}_H",
            statuses=statuses,
            functions=loading + "".join(function.declaration for function in self._functions),
            overloads=self._overloads,
        )

    @property
    def source(self) -> str:
        entries, tables, choice = entry_names(len(self._manifest.functions)), "", ""
        external = self._program.external
        for isa in self._sets:
            recipe = variant_symbol(RECIPE, isa) if external else "0"
            tables += f"extern const int64_t {recipe}[];\n" * bool(external)
            names = ", ".join(variant_symbol(name, isa) for name in entries)
            table = variant_symbol("for", isa)
            tables += f"Entry {names};\nstatic Entry *const {table}[] = {{{names}}};\n"
            condition = " && ".join(f'tilestep_cpu_has("{each}")' for each in isa.features) or "1"
            choice += f'  if ({condition}) return choose({table}, "{isa.name}", {recipe});\n'
        manifest = msgspec.json.encode(self._manifest)
        return self._filled(
            "interface.c",
            manifest=",".join(f"'\\{byte:o}'" for byte in manifest),
            tables=tables,
            choice=choice,
            weights=self._filled("external.c", why_bytes=signature.WHY_BYTES)
            if external
            else _READY,
            functions="".join(function.definition for function in self._functions),
        )

    def _filled(self, template: str, **values: object) -> str:
        return Template((files(__package__) / template).read_text()).substitute(
            self._own | values, threads=self._program.threads, most_threads=signature.MOST_THREADS
        )


def _prefix(text: str) -> str:
    name = identifier(text)
    is_fit = re.match("[A-Za-z]", name) and name != "tilestep"
    return name if is_fit else f"model_{name}".rstrip("_")


def _listed(parameters: _Declared) -> str:
    return ", ".join(kind + name for kind, name in parameters) or "void"


class _Parameters:
    """Those of one C function, named after the model's inputs and results."""

    def __init__(self, function: Function, symbol: str) -> None:
        self.declared: _Declared = []
        self._names = Names([symbol])
        self.inputs, self.results = (
            [(p, self._names.new_parameter(p.name, stem)) for p in side]
            for side, stem in ((function.inputs, "input"), (function.results, "result"))
        )

    def add(self, kind: str, name: str, suffix: str = "") -> str:
        """Returns what the function's body calls it."""
        self.declared.append((kind, self._names.new(name.rstrip("_") + suffix) if suffix else name))
        return f"p{len(self.declared) - 1}"

    def add_dynamic(self, name: str, label: str, numbers: Iterable[int | None]) -> list[str]:
        axes = (axis for axis, number in enumerate(numbers) if number is None)
        return [self.add("int64_t ", name, f"_{label}{axis}") for axis in axes]


def _element(parameter: Parameter) -> str:
    return "u" * parameter.unsigned + _C_TYPES[parameter.type]


def _call(entry: int, words: list[str]) -> str:
    cast = ", ".join(f"(int64_t)({word})" for word in words) or "0"
    return f"  int64_t words[] = {{{cast}}};\n  int status = enter({entry}, words);\n"


def _run(number: int, function: Function, symbol: str, *, lends: bool = False) -> _CFunction:
    """If the caller `lends`, the results of dynamic shape go to its memory."""
    own, words, before, after = _Parameters(function, symbol), [], "", ""
    for p, name in own.inputs:
        words.append(own.add("const " * (p.kind != "memref") + f"{_element(p)} *", name))
        words += own.add_dynamic(name, "size", p.shape)
        words += own.add_dynamic(name, "stride", p.strides or ())
    for place, (p, name) in enumerate(own.results):
        if p.is_static:
            words.append(own.add(f"{_element(p)} *", name))
            continue
        record, memory = f"record{place}", own.add(f"{_element(p)} *" + "*" * (not lends), name)
        if lends:
            capacity = own.add("int64_t ", name, "_capacity")
            head = f"(int64_t){memory}, bytes_of({capacity}, {size_of(p.type)})"
        else:
            head = f"0, {ALLOCATE}"
            after += f"  *{memory} = (void *){record}[0];\n"
        shape, rank = own.add("int64_t *", name, "_shape"), len(p.shape)
        before += f"  int64_t {record}[{RECORD_HEAD + rank}] = {{{head}}};\n"
        after += f"  __builtin_memcpy({shape}, {record} + {RECORD_HEAD}, {8 * rank});\n"
        words.append(record)
    comment = (
        "As above, but into the caller's memory, whose capacity is in elements. If that is too\n"
        " * small it returns TILESTEP_RESULT_TOO_LARGE, with the shapes written."
        if lends
        else "Returns TILESTEP_OK, or an error, after which the results are undefined."
    )
    shapes = "".join(f"\n *   {name}: {_describe(p)}" for p, name in own.inputs + own.results)
    for p, name in own.results:
        pasts = (past for given, past in own.inputs if given.name == p.updates)
        shapes += "".join(f"\n * {name} may be given the memory of {past}." for past in pasts)
    body = f"{before}{_call(2 * number, words)}{after}  return status;\n"
    return _CFunction(symbol, comment + shapes * (not lends), own.declared, body)


def _shapes(number: int, function: Function, symbol: str) -> _CFunction:
    own = _Parameters(function, symbol)
    words = [size for p, name in own.inputs for size in own.add_dynamic(name, "size", p.shape)]
    words += [own.add("int64_t *", name, "_shape") for p, name in own.results if not p.is_static]
    comment = (
        "Writes all sizes of each result of dynamic shape, without running the model. Returns\n"
        " * TILESTEP_SHAPE_NEEDS_DATA if one depends on the values of the inputs."
    )
    body = f"{_call(2 * number + 1, words)}  return status;\n"
    return _CFunction(symbol, comment, own.declared, body)


def _signed_overload(function: Function, symbol: str) -> str:
    """Headers once declared unsigned arrays as signed, and C++ does not convert between the two."""
    inputs, results = (
        tuple(replace(p, unsigned=False) for p in side)
        for side in (function.inputs, function.results)
    )
    if (signed := Function(function.name, inputs, results)) == function:
        return ""
    listed = _listed(_run(0, signed, symbol).parameters)
    passed = ", ".join(f"({kind}){name}" for kind, name in _run(0, function, symbol).parameters)
    return f"static inline int {symbol}({listed}) {{\n  return {symbol}({passed});\n}}\n"


def _describe(parameter: Parameter) -> str:
    strides = "" if parameter.strides is None else f", strides {parameter.strides}"
    return f"{parameter}{strides.replace('None', '?')}"
