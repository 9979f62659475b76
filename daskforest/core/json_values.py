"""Conversion of parameter values to the types that JSON can represent."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def to_json_value(value: Any) -> Any:
    """Convert NumPy scalars to Python values and any collection to a list, recursively."""
    if isinstance(value, Mapping):
        return {name: to_json_value(item) for name, item in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    return (
        [to_json_value(item) for item in value] if isinstance(value, Iterable) and not isinstance(value, str) else value
    )
