"""Checks a whole compiled module against an independent run, before it is handed over."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from tilestep.passes.built import Built
from tilestep.passes.check.calls import Case, CheckedCall, Expectations, make_calls
from tilestep.passes.check.rule import BITS_IN, Verdict
from tilestep.passes.measure.isolation import Isolated, isolated
from tilestep.passes.mlir.objects import without_threads
from tilestep.passes.mlir.source import Source
from tilestep.plugin.options import Options
from tilestep.plugin.progress import announce
from tilestep.plugin.proof.finding import MOST_LOSS, PATIENCE, Arbiter, Proof
from tilestep.plugin.proof.stock import StockReference
from tilestep.plugin.samples import calls_on, functions_of, settled_shapes
from tilestep.plugin.targets import target_for
from tilestep.plugin.tolerance import held_to, narrowest_of
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError, TilestepError

__all__ = ["Proof", "build_and_prove"]


def build_and_prove(
    source: Source, build: Callable[[], Built], options: Options, *, timed: bool
) -> tuple[Built, Proof | None]:
    """Raises TilestepError on a wrong result. If nothing can be compared, a warning says why."""
    check = _Check(source, options)
    with without_threads(source.module.context):
        with Isolated(check.reference.on_noise, "the peer", PATIENCE) as peer:  # while we compile
            program = build()
            announce(f"checking {source.name}")
            noise = _answer_of(peer, "random inputs")
        return program, check.prove(program, noise, timed=timed)


def _answer_of(peer: Isolated[Expectations], data: str) -> Expectations:
    try:
        return peer.result()
    except Exception as error:  # the peers' errors have no common class
        return Expectations(gaps=[f"not checked, as it does not run on {data} ({error})"])


class _Check:
    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._samples = source, calls_on(source, options.inputs)
        self._precision = narrowest_of(options, [source.precisions])
        bits = BITS_IN[self._precision]
        self.reference: Arbiter
        if source.is_onnx:
            from tilestep.passes.onnx.module import OnnxSource
            from tilestep.plugin.proof.onnx_file import OnnxReference

            assert isinstance(source, OnnxSource)
            self.reference = OnnxReference(source, options, bits)
        else:
            self.reference = StockReference(source, target_for(options), bits)

    def prove(self, program: Built, noise: Expectations, *, timed: bool) -> Proof | None:
        real = Expectations()
        if self._samples:
            ask = partial(self.reference.on_samples, self._samples)
            with Isolated(ask, "the peer", PATIENCE) as peer:
                real = _answer_of(peer, "the samples")
        cases, compared = real.cases + noise.cases, [case.call.sample for case in real.cases]
        unrun = [call for call in self._samples if call.sample not in compared]
        calls = unrun + [case.call for case in cases]
        typical = self._typical_calls(program, calls) if timed and cases else []
        try:
            job = partial(make_calls, program, calls, typical)
            outputs, seconds = program.apart(job, "its run", PATIENCE) if calls else ([], None)
        except (TilestepError, MemoryError) as error:
            raise self._refusal(f"the compiled module fails ({error})") from None
        for call, refusal in zip(unrun, outputs, strict=False):
            if isinstance(refusal, str):
                raise InputError(f"{call.sample}: {self._source.name} cannot run on it: {refusal}")
        found = [
            (case, *self._compare(case, ours))
            for case, ours in zip(cases, outputs[len(unrun) :], strict=True)
            if not (case.may_be_refused and isinstance(ours, str))
        ]
        if noise.cases and not found:
            noise.gaps.append("not checked, as random inputs do not give the shapes it declares")
        for case, verdict, _ in found:
            if verdict.loss > MOST_LOSS or not case.shows_values:
                cause = "rounding alone decides" if case.shows_values else "nothing is finite in"
                gap = f"on {case.call.sample or 'random inputs'} {cause} the result"
                (real if case.call.sample else noise).gaps.append(
                    f"{gap}, so the check shows little"
                )
        advised = [f"{gap}; give --inputs" for gap in noise.gaps if not real.cases]
        for gap in dict.fromkeys(real.gaps + advised):
            warnings.warn(f"{self._source.name}: {gap}", stacklevel=1)
        if not found:
            return None
        _, worst, against = max(found, key=lambda each: each[1].error)
        return Proof(
            worst.error,
            seconds,
            against,
            tuple(str(case.call) for case, _, _ in found if not case.call.sample),
            by_node=worst.is_refereed,
            in_bf16=self._precision == "bf16",
            precision=self._precision,
            samples=tuple(filter(None, compared)),
            timed_at=str(typical[0]) if seconds else None,
        )

    def _typical_calls(self, program: Built, calls: Sequence[CheckedCall]) -> list[CheckedCall]:
        """At the sizes that were tuned for, which need not be among those that are compared."""
        function, *others = program.functions
        if others:
            return []
        shapes = next(settled_shapes(self._source, function.name))
        known = [call for call in calls if call.shapes == shapes]
        return known or list(self.reference.random_calls(function.name, shapes))

    def _compare(self, case: Case, ours: Sequence[Array] | str) -> tuple[Verdict, str]:
        """The worst output's verdict, and whom it was compared with. Raises if one is wrong."""
        where = f"on {case.call.sample}" if case.call.sample else f"at {case.call}"
        if isinstance(ours, str):
            raise self._refusal(f"{where} {case.peer} runs, but the compiled module says: {ours}")
        budget = self._source.precisions
        budget = budget if budget and budget.narrow else None
        tolerance = budget.tolerance if budget and case.call.sample else None
        subject, referee = f"{where} the result differs from {case.peer}'s", case.peer

        def refereed() -> Sequence[Verdict]:
            nonlocal referee
            try:
                job = partial(self.reference.judge, case, ours)
                verdicts, referee = isolated([job], "it", PATIENCE)[0]
            except Exception as error:  # the peers' errors have no common class
                message = f"{subject}, and the run in f64 failed ({error!s:.200})"
                raise self._refusal(message) from None
            return verdicts

        verdicts = held_to(tolerance, ours, case.outputs, refereed)
        worst = max(verdicts, key=lambda each: each.error, default=Verdict(0))
        if tolerance and worst.fault and worst.error > tolerance:
            raise self._refusal(f"{where} it {worst.fault}")
        if not budget and self._precision != "f32" and any(x.loss > MOST_LOSS for x in verdicts):
            raise self._refusal(
                f"{where}, multiplying in {self._precision} changes a result by "
                f"{worst.error:.2g} of its largest value; leave --precision out"
            )
        for name, verdict in zip(self._output_names(case.call), verdicts, strict=True):
            if verdict.fault:
                message = f"{subject}: beside a run in f64, {name!r} {verdict.fault}"
                announce(f"{message}; looking for the cause")
                with suppress(Exception):
                    message += f"; {self.reference.locate(case.call)}"
                raise self._refusal(message)
        return worst, referee if worst.is_refereed else case.peer

    def _output_names(self, call: CheckedCall) -> list[str]:
        (own,) = (each for each in functions_of(self._source) if each.name == call.function)
        return [p.name for p in (*own.results, *(p for p in own.inputs if p.kind == "memref"))]

    def _refusal(self, message: str) -> TilestepError:
        return TilestepError(f"{self._source.name}: {message}; nothing was written")
