"""Kernels that choose bin edges, bin values, and transform binned tables."""
