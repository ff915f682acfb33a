"""Attention as a workload: what it computes, and how it is scheduled."""
