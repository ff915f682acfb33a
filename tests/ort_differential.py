"""Long test: python tests/ort_differential.py COUNT [FIRST_SEED]

Random graphs, of which the importer is made to refuse some nodes, are written for ONNX Runtime.
"""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import onnx_differential
from onnx_graphs import Graph
from onnx_support import assert_same

from tilestep.passes.onnx.graphs import Lowerer
from tilestep.passes.onnx.language.elements import Refusal
from tilestep.passes.ort import regions
from tilestep.passes.ort.runs import open_written
from tilestep.plugin.api import results_for
from tilestep.plugin.options import Options


def check_graph(seed):
    def refusing(lowerer, proto, scope):
        if not scope.depth and proto.output[0] in foreign:
            raise Refusal("it was drawn")
        return lower(lowerer, proto, scope)

    graph, lower = Graph(seed), Lowerer._node
    model = graph.model()
    foreign = {node.output[0] for node in model.graph.node if graph.rng.random() < 0.15}
    options = Options.of(inputs=graph.feeds[: seed % 2], threads=1 + (seed % 4 == 0))
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Lowerer, "_node", refusing),
        patch.object(regions, "has_layer", lambda nodes: len([*nodes]) > seed % 3),
    ):
        (result,) = results_for([model], options, is_whole=True, measure=False, divides=True)
        result.save(path := Path(folder, "fast.onnx"))
        session = open_written(path, path.with_suffix(".so"), 2, is_optimised=False)
    for number, feeds in enumerate(graph.feeds):
        expected = [graph.values[name][number] for name in graph.outputs]
        assert_same(session.run(None, feeds), expected)


if __name__ == "__main__":
    onnx_differential.check_graph = check_graph
    sys.exit(onnx_differential.main(*map(int, sys.argv[1:])))
