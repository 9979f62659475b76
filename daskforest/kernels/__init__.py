"""Numba kernels: compiled functions over arrays and scalars, independent of Dask, Zarr and the estimators.

Kernels release the GIL and allocate no memory, so the caller passes every output and scratch buffer. They do not check
array bounds. `core/jit.py` has the decorators, and `core/dtypes.py` defines the shared data layouts.

For speed, hot loops cast indices with `unsigned`, add booleans to integers instead of branching, and disable a loop
by giving it zero iterations. The order of floating-point operations is part of the result: do not rearrange it.
"""
