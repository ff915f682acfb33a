"""Times on a machine that need not exist, from llvm-mca, the cache model and a correction."""
