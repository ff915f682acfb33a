"""What a compiled ONNX model is checked against: other programs' runs of the user's own file."""

from collections.abc import Iterable, Sequence
from functools import partial

from tilestep.passes.check.calls import Case, CheckedCall, Expectations, make_calls
from tilestep.passes.check.rule import Bits, Verdict, judge
from tilestep.passes.measure.isolation import isolated
from tilestep.passes.onnx.check.cases import Peer, random_calls
from tilestep.passes.onnx.check.referee import Referee
from tilestep.passes.onnx.file import needed_in_order, node_name
from tilestep.passes.onnx.module import OnnxSource, import_every_value, named_sizes
from tilestep.plugin.options import Options
from tilestep.plugin.proof.finding import PATIENCE
from tilestep.plugin.tuning import network_of, recorded_choices
from tilestep.schedules.elements import Array


class OnnxReference:
    def __init__(self, source: OnnxSource, options: Options, bits: Bits) -> None:
        self._source, self._file, self._options = source, source.file, options
        self._bits = bits

    def on_noise(self) -> Expectations:
        named = list(named_sizes(self._file, self._options.shapes).values())
        return Peer(self._file).on_noise(self._source.implied_sizes, named)

    def on_samples(self, calls: Sequence[CheckedCall]) -> Expectations:
        return Peer(self._file).on_samples(calls)

    def random_calls(self, function: str, shapes: list[tuple[int, ...]]) -> Iterable[CheckedCall]:
        return random_calls(self._file, shapes)

    def judge(self, case: Case, ours: Sequence[Array]) -> tuple[Sequence[Verdict], str]:
        referee = Referee(self._file, self._bits)
        if self._file.squeezes_without_axes:
            # A library's results have fixed ranks, so they keep a dynamic size that is 1.
            ours = [
                a.reshape(b.shape) if a.squeeze().shape == b.squeeze().shape else a
                for a, b in zip(ours, case.outputs, strict=True)
            ]
        return judge(ours, case.outputs, referee.runs(case.call.inputs)), referee.name

    def locate(self, call: CheckedCall) -> str:
        """Open sizes come last, as a large model that returns every value is then slow to build."""
        declared = tuple(each.shape for each in self._file.inputs)
        for sizes in dict.fromkeys((tuple(call.shapes), declared)):
            network = network_of(import_every_value(self._file, sizes), self._options, True)
            choices = recorded_choices([site.task for site in network.sites], self._options)
            program = network.compile(lambda site: choices[site.task].schedule)  # noqa: B023
            (found,), _ = program.apart(partial(make_calls, program, [call]), "its run", PATIENCE)
            if isinstance(found, str):
                return found
            values = dict(zip((p.name for p in program.functions[0].results), found, strict=True))
            job = partial(self._first_wrong_node, call.inputs | values)
            if node := isolated([job], "the referee", PATIENCE)[0]:
                return f"the first node that differs is {node}"
        return "it is wrong though each node agrees by itself, so the fault is in their fusion"

    def _first_wrong_node(self, values: dict[str, Array]) -> str | None:
        """Each node gets our own inputs to it, so that no difference is handed on."""
        graph, referee = self._file.model.graph, Referee(self._file, self._bits)
        for number, node in needed_in_order(graph.node, [value.name for value in graph.output]):
            if names := [name for name in node.output if name in values]:
                others = {name: x for name, x in values.items() if name not in names}
                for verdict in judge([values[n] for n in names], None, referee.runs(others, names)):
                    if verdict.fault:
                        return (
                            f"{node_name(number, node)!r} ({node.op_type}), which {verdict.fault}"
                        )
        return None
