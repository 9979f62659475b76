"""Kernels that traverse finished trees."""
