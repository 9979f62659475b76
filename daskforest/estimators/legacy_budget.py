"""The memory budget of a migration.

A small pickle can describe a huge value, because it may refer to one object many times, and because a range or an empty
array takes no space for its length. The *expanded size* of a value counts an object once for each reference to it, and
counts each element of a range. It estimates the memory that a recursive copy of the value takes.
"""

import math
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np

from daskforest.core.errors import ResourceError
from daskforest.estimators.pickling import PicklingMixin

_OBJECT_BYTES = 64  # a small object, and the reference to it
_JSON_VALUE_BYTES = 160  # a Python object, and its text
_JSON_CHARACTER_BYTES = 12  # the longest escape sequence


class MigrationBudget:
    """Counts the bytes that a migration allocates. Nothing is ever credited back."""

    def __init__(self, budget_bytes: int) -> None:
        self._remaining_bytes = budget_bytes
        self._measured_by_id: dict[int, tuple[object, int]] = {}  # holds each object, so that its id is not reused

    def check_available(self, n_bytes: int) -> None:
        """Raise ResourceError if `n_bytes` exceeds the remaining budget."""
        if n_bytes > self._remaining_bytes:
            raise ResourceError("it has too many objects, or too large ones, for the available memory; raise --memory")

    def charge_bytes(self, n_bytes: int) -> None:
        """Subtract `n_bytes` from the budget. Call this before allocating them."""
        self.check_available(n_bytes)
        self._remaining_bytes -= n_bytes

    def charge_json_value(self, value: object) -> None:
        """Charge for `to_json_value(value)` and its text, which take far more than an array's expanded size."""
        self.charge_bytes(_JSON_VALUE_BYTES)
        if isinstance(value, str):
            self.charge_bytes(len(value) * _JSON_CHARACTER_BYTES)
        elif isinstance(value, Iterable):
            for item in chain(value, value.values()) if isinstance(value, Mapping) else value:
                self.charge_json_value(item)

    def measure_expanded_size(self, value: Any) -> int:
        """Return the expanded size in bytes. Each container is traversed once, however often it is referred to."""
        if isinstance(value, str | bytes | bytearray):
            return _OBJECT_BYTES + len(value)
        if isinstance(value, int):
            return _OBJECT_BYTES + value.bit_length() // 8
        if isinstance(value, range):
            return _OBJECT_BYTES * (1 + abs((value.stop - value.start) // value.step))
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return _OBJECT_BYTES + math.prod(max(length, 1) for length in value.shape) * value.itemsize
        children = _get_children(value)
        if children is None:
            return _OBJECT_BYTES
        if id(value) not in self._measured_by_id:
            self._measured_by_id[id(value)] = (value, _OBJECT_BYTES + sum(map(self.measure_expanded_size, children)))
        return self._measured_by_id[id(value)][1]


def _get_children(value: object) -> Iterable[object] | None:
    """Return the objects that `value` refers to, or None if it has none that count toward its expanded size."""
    if isinstance(value, dict):
        return chain(value, value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, np.ndarray):
        return np.asarray(value).flat
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if callable(value) or isinstance(value, PicklingMixin):  # an estimator was charged when it was converted
        return None
    return vars(value).values() if hasattr(value, "__dict__") else None
