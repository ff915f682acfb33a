"""Long test: python tests/onnx_differential.py COUNT [FIRST_SEED]"""

import os
import sys
import tempfile
import warnings
from pathlib import Path

from onnx_graphs import Graph
from onnx_support import assert_same, results_of

import tilestep

# The constants of these graphs fit so few sizes that the check finds none unless one is named.
FEW_SIZES_FIT = {781}


def check_graph(seed):
    """Against ONNX Runtime, at two sizes of which a third of the dynamic graphs name one."""
    graph = Graph(seed)
    is_named = graph.dynamic and (seed % 3 == 0 or seed in FEW_SIZES_FIT)
    shapes = [graph.feeds[0]["x"].shape] if is_named else ()
    result = tilestep.apply(graph.model(), shapes=shapes, threads=1 + (seed % 4 == 0))
    compiled = result.compile()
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
