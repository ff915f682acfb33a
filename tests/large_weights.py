"""Long test: python tests/large_weights.py [GIB]

Builds a model with that many GiB of weights, and runs it in process and as a saved library.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import tilestep

ROWS, COLUMNS = 1 << 16, 1 << 10  # a quarter of a GiB


def write_model(folder, count):
    """Row r of table t holds r + t / 64. The result has the named rows of each table."""
    tables = []
    for number in range(count):
        column = np.arange(ROWS, dtype="f")[:, None] + np.float32(number / 64)
        np.repeat(column, COLUMNS, axis=1).tofile(folder / f"t{number}")
        table = TensorProto(name=f"t{number}", data_type=TensorProto.FLOAT, dims=[ROWS, COLUMNS])
        table.data_location = TensorProto.EXTERNAL
        table.external_data.add(key="location", value=table.name)
        tables.append(table)
    nodes = [helper.make_node("Gather", [t.name, "rows"], [f"{t.name}_rows"]) for t in tables]
    nodes.append(helper.make_node("Concat", [node.output[0] for node in nodes], ["y"], axis=0))
    rows = helper.make_tensor_value_info("rows", TensorProto.INT64, [2])
    result = helper.make_tensor_value_info("y", TensorProto.FLOAT, [2 * count, COLUMNS])
    graph = helper.make_graph(nodes, "large", [rows], [result], tables)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    onnx.save(model, folder / "large.onnx")


def main(gibibytes):
    count, rows = round(4 * gibibytes), np.int64([0, ROWS - 1])
    expected = np.float32([row + number / 64 for number in range(count) for row in rows])[:, None]
    with tempfile.TemporaryDirectory() as name:
        write_model(folder := Path(name), count)
        result = tilestep.apply(folder / "large.onnx", db=folder / "none")
        assert (result.compile()(rows) == expected).all()
        result.save(folder / "large.so")
        assert (tilestep.load(folder / "large.so")(rows) == expected).all()
        print(f"a library of {(folder / 'large.so').stat().st_size / 2**30:.2f} GiB is right")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 2.5)
