"""Writes the steps of a usual call out for one signature, as Python's loops would double its cost.

A call is usual if its arrays can be used as they are, and `out` has none or all of the results,
apart from each other and from the inputs. The text holds only numbers, and none of a model's names.
"""

from array import array as word_array
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from tilestep.passes.loader.aligned import LINE, PEEKED_ADDRESS, WORDS
from tilestep.passes.loader.entries import ALLOCATE, RECORD_HEAD, EntryPoint
from tilestep.passes.loader.foreign import adopted
from tilestep.passes.loader.signature import Function, Parameter

IN_ROWS_AND_ALIGNED, WRITABLE = 0x101, 0x400  # among an array's flags
_MOST_PARAMETERS = 12  # with more, a model is not so small that this would count

# From the entry, the threads, the inputs and `out`. It gives None if the call is not usual, the
# results if all went well, and otherwise a status, and the results with a record for each dynamic.
UsualCall = Callable[[EntryPoint, int, Sequence[Any], Sequence[Any]], Any]


def usual_call(function: Function, *, is_lent: bool) -> UsualCall:
    parameters = *function.inputs, *function.results
    is_plain = all(p.kind == "tensor" for p in parameters) and len(parameters) <= _MOST_PARAMETERS
    if not (is_plain and PEEKED_ADDRESS):
        return lambda *_: None
    names: dict[str, Any] = {f"type{i}": p.dtype for i, p in enumerate(parameters)}
    names |= {"ndarray": np.ndarray, "empty": np.empty, "BYTE": np.dtype("u1"), "WORDS": WORDS}
    names |= {"word_array": word_array, "adopted": adopted}
    body = "".join(f"\n    {line}" for line in _steps(parameters, len(function.inputs), is_lent))
    exec(f"def call(run, threads, inputs, out):{body}", names)
    call: UsualCall = names["call"]
    return call


def _steps(parameters: Sequence[Parameter], inputs: int, is_lent: bool) -> list[str]:
    """Parameter i is the array `a{i}` at the address `p{i}`."""
    given = len(parameters) if is_lent else inputs
    lines = [
        f"[{_each('a', range(inputs))}] = inputs",
        f"[{_each('a', range(inputs, given))}] = out",
    ]
    words, results, answers, faults = [], [], [], ["status"]
    for i, p in enumerate(parameters):
        sizes = [None if n is None else int(n) for n in p.shape]
        if i < given:
            lines += _taken(i, sizes, is_written=i >= inputs)
        elif p.is_static:
            lines += [f"raw = empty({prod(n or 0 for n in sizes) * p.dtype.itemsize + LINE}, BYTE)"]
            lines += [f"start = {PEEKED_ADDRESS.format('raw')}", f"p{i} = start + -start % {LINE}"]
            lines += [f"a{i} = ndarray({tuple(sizes)}, type{i}, raw, p{i} - start)"]
        if i < inputs or p.is_static:
            words += [f"p{i}", *(f"s{i}[{axis}]" for axis, n in enumerate(sizes) if n is None)]
            results.append(f"a{i}")
            answers.append(f"a{i}")
            continue
        head, shape = f"p{i}, a{i}.nbytes" if is_lent else f"0, {ALLOCATE}", f"r{i}[{RECORD_HEAD}:]"
        lines.append(f"r{i} = word_array('q', ({head}{', 0' * len(sizes)}))")
        words.append(f"r{i}.buffer_info()[0]")
        results.append(f"r{i}")
        answers.append(f"a{i}" if is_lent else f"adopted(r{i}[0], {shape}.tolist(), type{i})")
        faults += [f"tuple({shape}) != s{i}"] * is_lent
    return [
        *lines,
        f"status = run([{', '.join(words)}], threads)",
        f"if {' or '.join(faults)}: return status, [{', '.join(results[inputs:])}]",
        f"return [{', '.join(answers[inputs:])}]",
    ]


def _taken(i: int, sizes: list[int | None], *, is_written: bool) -> list[str]:
    flags = IN_ROWS_AND_ALIGNED | WRITABLE * is_written
    faults = [f"type(a{i}) is not ndarray", f"a{i}.dtype != type{i}"]
    faults += [f"a{i}.flags.num & {flags} != {flags}", f"len(s{i} := a{i}.shape) != {len(sizes)}"]
    faults += [f"s{i}[{axis}] != {n}" for axis, n in enumerate(sizes) if n is not None]
    lines = [f"if {' or '.join(faults)}: return", f"p{i} = {PEEKED_ADDRESS.format(f'a{i}')}"]
    overlaps = (f"p{j} < p{i} + a{i}.nbytes and p{i} < p{j} + a{j}.nbytes" for j in range(i))
    return lines + [f"if {test}: return" for test in overlaps if is_written]


def _each(stem: str, numbers: range) -> str:
    return ", ".join(f"{stem}{i}" for i in numbers)
