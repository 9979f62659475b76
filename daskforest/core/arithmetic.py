"""Integer arithmetic that Python has no operator for."""

from typing import TypeVar

from daskforest.core.dtypes import Array

Dividend = TypeVar("Dividend", int, Array)


def divide_rounding_up(dividend: Dividend, divisor: int) -> Dividend:
    """Return the ceiling of `dividend / divisor`, exactly. An array must have a signed integer dtype."""
    return -(-dividend // divisor)
