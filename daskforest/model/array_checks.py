"""Checks of the arrays of a saved model. Kernels do not check bounds, so every array is validated when it is read.

Each check raises ValueError, which `ContainerReader.translate_read_errors` reports as damage. `name` is the array's
name in docs/formats.md.
"""

import numpy as np

from daskforest.core.dtypes import Array


def check_array_layout(name: str, array: Array | None, dtype: type, shape: tuple[int, ...]) -> None:
    """Raise unless `array` exists and has exactly this dtype and shape."""
    if array is None:
        raise ValueError(f"array {name!r} is missing; expected dtype {np.dtype(dtype)} and shape {shape}")
    if array.dtype != dtype or array.shape != shape:
        raise ValueError(
            f"array {name!r} has dtype {array.dtype} and shape {array.shape}; "
            f"expected dtype {np.dtype(dtype)} and shape {shape}"
        )


def check_index_range(name: str, indices: Array, stop: int) -> None:
    """Raise unless all `indices` are in [0, stop)."""
    if indices.size and (indices.min() < 0 or indices.max() >= stop):
        raise ValueError(f"array {name!r} ranges from {indices.min()} to {indices.max()}; expected 0 to {stop - 1}")


def check_offsets(name: str, offsets: Array, min_increment: int = 0) -> None:
    """Raise unless `offsets` delimits one or more ranges, starts at 0 and ascends along its first axis."""
    if len(offsets) < 2:
        raise ValueError(f"array {name!r} has length {len(offsets)}; expected at least 2")
    if offsets[0].any():
        raise ValueError(f"array {name!r} starts at {offsets[0].tolist()}; expected 0")
    increment = np.diff(offsets, axis=0).min()
    if increment < min_increment:
        raise ValueError(f"array {name!r} has an increment of {increment}; expected at least {min_increment}")
