"""Checks a compiled ONNX model against another program's run of the user's own file."""

import warnings
from collections.abc import Callable
from functools import cache, partial

from tilestep.passes.built import Built
from tilestep.passes.measure.isolation import Isolated
from tilestep.passes.mlir.source import Source
from tilestep.passes.onnx.check import cases, comparison
from tilestep.passes.onnx.check.cases import Case, Expectations
from tilestep.passes.onnx.check.comparison import Diagnosis, Difference
from tilestep.passes.onnx.module import OnnxSource, import_every_value, named_sizes
from tilestep.plugin.options import Options
from tilestep.plugin.proof.finding import MOST_BF16_ERROR, PATIENCE, Proof
from tilestep.plugin.tuning import network_of, precision_for, recorded_choices
from tilestep.schedules.errors import TilestepError

# Between the fused and the unfused build of one model, rounding grows about alike.
_SAME_GROWTH = 4
# Where values are rounded to steps, one step that falls the other way spreads this far at most.
_COARSE_BOUND = 0.2

_Sizes = tuple[tuple[int | None, ...], ...]  # of all inputs


def build_beside_peer(
    source: Source, build: Callable[[], Built], options: Options, *, timed: bool
) -> tuple[Built, Proof | None]:
    assert isinstance(source, OnnxSource)
    check = _Check(source, options)
    with check.ask_peer(seed=0) as peer:  # it runs while we compile
        program = build()
        expected = _answer_of(peer)
    return program, check.prove(program, expected, timed=timed)


def _answer_of(peer: Isolated[Expectations]) -> Expectations:
    try:
        return peer.result()
    except TilestepError as error:
        return Expectations(complaints=[str(error)])


class _Check:
    def __init__(self, source: OnnxSource, options: Options) -> None:
        self._source, self._options = source, options
        self._named = list(named_sizes(source.file, options.shapes).values())
        self._unfused = cache(self._build_unfused)

    def ask_peer(self, seed: int) -> Isolated[Expectations]:
        source = self._source
        job = partial(cases.expect, source.file, source.implied_sizes, self._named, seed)
        return Isolated(job, "the peer", PATIENCE)

    def prove(self, program: Built, expected: Expectations, *, timed: bool) -> Proof | None:
        if not expected.cases:
            self._warn(f"not checked, as nothing could run it ({'; '.join(expected.complaints)})")
            return None
        found, seconds = self._compare(program, expected, timed)
        if not found:
            self._warn("not checked, as random inputs do not give the shapes that it declares")
            return None
        in_bf16 = precision_for(self._options) == "bf16"
        for case, difference in found:
            if in_bf16 and min(difference.worst, difference.typical) > MOST_BF16_ERROR:
                raise self._refusal(
                    f"at {case}, multiplying in bf16 changes the result by {difference.worst:.2g} "
                    "of the largest output; leave --precision out"
                )
            if not (difference.is_negligible or in_bf16):
                self._explain(program, expected, case, difference)
        self._warn_of_gaps([case for case, _ in found])
        return Proof(
            max(difference.worst for _, difference in found),
            seconds,
            expected.name,
            tuple(str(case) for case, _ in found),
            by_node=not (in_bf16 or all(difference.is_negligible for _, difference in found)),
            in_bf16=in_bf16,
        )

    def _compare(
        self, program: Built, expected: Expectations, timed: bool
    ) -> tuple[list[tuple[Case, Difference]], float | None]:
        job = partial(comparison.compare, program, expected.cases, timed)
        answer = program.apart(job, f"{self._source.name}: the compiled model", PATIENCE)
        found = [
            (case, difference)
            for case, difference in zip(expected.cases, answer[0], strict=True)
            if not (difference.is_refusal and cases.contradicts_file(self._source.file, case))
        ]
        return found, answer[1]

    def _explain(
        self, program: Built, expected: Expectations, case: Case, found: Difference
    ) -> None:
        """Raises unless the difference is rounding that has grown from node to node."""
        subject = f"at {case} the result differs from {expected.name}'s"
        if found.is_refusal:
            raise self._refusal(f"the compiled model refuses {case}, which {expected.name} takes")
        diagnose = partial(self._diagnose, expected, case, subject, found)
        diagnosis = diagnose(tuple(array.shape for array in case.inputs.values()))
        if found.typical <= _SAME_GROWTH * diagnosis.whole.typical:
            return
        if diagnosis.has_steps and (found.typical <= _COARSE_BOUND or self._was_chance(program)):
            return
        # Only now with open sizes, as a large model that returns every value is then slow to build.
        diagnose(tuple(each.shape for each in self._source.file.inputs))
        raise self._refusal(
            f"{subject} by {found.worst:.2g} of the largest output, though each node agrees by "
            "itself; --algorithms direct rounds least"
        )

    def _diagnose(
        self, expected: Expectations, case: Case, subject: str, found: Difference, sizes: _Sizes
    ) -> Diagnosis:
        """Raises if a node differs by itself, in a build for these sizes."""
        unfused = self._unfused(sizes)
        job = partial(comparison.diagnose, self._source.file, unfused, case, expected.peer)
        try:
            diagnosis = unfused.apart(job, "the run", PATIENCE)
        except Exception as error:  # the peers' errors have no common class
            raise self._refusal(
                f"{subject} by {found.worst:.2g} of the largest output, and the nodes could not "
                f"be compared ({str(error)[-200:]})"
            ) from None
        if diagnosis.wrong_node:
            raise self._refusal(f"{subject}; the first node that differs is {diagnosis.wrong_node}")
        return diagnosis

    def _was_chance(self, program: Built) -> bool:
        """A value that lay on a threshold will not do so in other data. A fault shows again."""
        with self.ask_peer(seed=1) as peer:
            again = _answer_of(peer)
        found = self._compare(program, again, False)[0] if again.cases else []
        return bool(found) and all(each.typical <= _COARSE_BOUND for _, each in found)

    def _build_unfused(self, sizes: _Sizes) -> Built:
        network = network_of(import_every_value(self._source.file, sizes), self._options, True)
        choices = recorded_choices([site.task for site in network.sites], self._options)
        return network.compile(lambda site: choices[site.task].schedule)

    def _warn_of_gaps(self, compared: list[Case]) -> None:
        is_dynamic = any(None in shape for shape in self._source.implied_sizes)
        if any(sizes not in [case.sizes for case in compared] for sizes in self._named):
            self._warn("not checked at each --shape, as the model itself does not run there")
        if is_dynamic and len(compared) < 2:
            self._warn(f"checked at {compared[0]} alone, as no other sizes tried would run")
        if not all(case.shows_values for case in compared):
            self._warn("random data gives no finite result, so the check shows little")

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self._source.name}: {message}", stacklevel=1)

    def _refusal(self, message: str) -> TilestepError:
        return TilestepError(f"{self._source.name}: {message}; nothing was written")
