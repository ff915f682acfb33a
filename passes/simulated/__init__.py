"""A device that runs nothing: its times come from llvm-mca, the cache model and a correction."""
