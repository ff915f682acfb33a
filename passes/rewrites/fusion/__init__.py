"""Rewrites that give runs of plain ops to kernels. `pipeline.py` lists them."""
