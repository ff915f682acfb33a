"""Long test: python tests/onnx_differential.py COUNT [FIRST_SEED]"""

import os
import sys
import tempfile
import warnings
from pathlib import Path

from onnx_graphs import Graph
from onnx_support import assert_same, results_of

import tilestep


def check_graph(seed):
    """Against ONNX Runtime, at two sizes of which a third of the dynamic graphs name one."""
    graph = Graph(seed)
    shapes = [graph.feeds[0]["x"].shape] if graph.dynamic and seed % 3 == 0 else ()
    result = tilestep.apply(graph.model(), shapes=shapes, threads=1 + (seed % 4 == 0))
    compiled = result.compile()
    if result.proof is None and graph.dynamic and not shapes:
        # Its constants may fit so few sizes that the check finds none until one is named.
        result = tilestep.apply(graph.model(), shapes=[graph.feeds[0]["x"].shape])
        result.compile()
    assert result.proof is not None or not graph.nodes, "it was not checked"
    for number, feeds in enumerate(graph.feeds):
        assert_same(
            results_of(compiled, feeds), [graph.values[name][number] for name in graph.outputs]
        )


def main(count, first=0):
    warnings.simplefilter("ignore")
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILESTEP_DB"] = str(Path(folder, "records.db"))
        for seed in range(first, first + count):
            try:
                check_graph(seed)
            except Exception as error:
                failures += 1
                print(
                    f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:400]}",
                    flush=True,
                )
    print(f"{count - failures} passed, {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
