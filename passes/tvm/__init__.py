"""TVM: as a backend for our decisions, and as a build flow that takes our kernels."""
