"""Zarr on disk: the atomic container that stores and models share, and the binned table."""
