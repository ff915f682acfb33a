"""What tilestep refuses at once. Each is far above what real models bring."""

from tilestep.schedules.errors import InputError

MOST_FILE_BYTES = 4 << 30
MOST_TABLE_BYTES = 8 << 20
MOST_TABLE_LAYERS = 10_000
MOST_TENSOR_BYTES = 64 << 30
MOST_LIBRARY_TENSOR_BYTES = 4 << 30  # its check runs the module
MOST_WEIGHT_BYTES = 8 << 30  # of one input, together
MOST_NESTING = 200  # of brackets in MLIR text, which upstream parses by recursion
MOST_GRAPH_NESTING = 32  # of an ONNX model's subgraphs and functions
MOST_ONNX_NODES = 200_000  # with its functions expanded
MOST_PARSE_SECONDS = 300
MOST_COMPILE_SECONDS = 1800
MOST_LINE_BYTES = 1 << 20  # of an export


def in_words(size: int) -> str:
    return f"{size / 2**30:.3g} GiB" if size >= 1 << 30 else f"{size / 2**20:.3g} MiB"


def check_weight_bytes(name: str, size: int) -> None:
    if size > MOST_WEIGHT_BYTES:
        limit = in_words(MOST_WEIGHT_BYTES)
        raise InputError(f"{name}: its weights take {in_words(size)}, over the limit of {limit}")
