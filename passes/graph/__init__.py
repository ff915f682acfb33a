"""A network as immutable plain data. Nothing here knows of MLIR."""
