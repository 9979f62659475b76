"""Rebuild the built-in, NumPy and pandas values in a pickle, without calling the functions that it names.

NumPy's own unpickling functions accept dtype flags and buffers that would be read as object pointers. The builders here
use only constructors that validate their arguments. Each takes an object's pickled arguments and state, and allocates
memory in proportion to their expanded size (see legacy_budget.py).
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from daskforest.core.dtypes import Array

JOBLIB_ARRAY = "joblib.numpy_pickle.NumpyArrayWrapper"


def _build_dtype(arguments: tuple[Any, ...], state: tuple[Any, ...]) -> np.dtype:
    byte_order, subarray, names, fields, itemsize = state[1:6]
    if names is not None:
        formats = [fields[name][0] for name in names]
        offsets = [fields[name][1] for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})
    dtype = np.dtype(str(arguments[0]))
    if subarray is not None or dtype.kind not in "biufcOSU":
        raise ValueError(f"the dtype {dtype} is not supported")
    return dtype.newbyteorder(byte_order)


def decode_array(content: Any, dtype: np.dtype, shape: tuple[int, ...], order: Any = "C") -> Array:
    """Return a writable array in native byte order. `frombuffer` rejects any dtype that contains objects."""
    return np.frombuffer(content, dtype).reshape(shape, order=order).astype(dtype.newbyteorder("="))


def _build_array(_arguments: tuple[Any, ...], state: tuple[Any, ...]) -> Array:
    _version, shape, dtype, is_fortran_order, content = state
    if dtype.kind == "O":
        return np.fromiter(list.copy(content), object).reshape(shape)
    return decode_array(content, dtype, shape, "F" if is_fortran_order else "C")


def _build_protocol_5_array(arguments: tuple[Any, ...], _state: None) -> Array:
    content, dtype, shape, order = arguments[:4]
    if order == "K":  # the last argument is a permutation of the axes
        return decode_array(content, dtype, shape).transpose(arguments[4])
    return decode_array(content, dtype, shape, order)


def _build_masked_array(_arguments: tuple[Any, ...], state: tuple[Any, ...]) -> Array:
    *array_state, mask_content, fill_value = state
    _version, shape, _dtype, is_fortran_order, _content = array_state
    mask = decode_array(mask_content, np.dtype(bool), shape, "F" if is_fortran_order else "C")
    return np.ma.MaskedArray(_build_array((), tuple(array_state)), mask, fill_value=fill_value)


def _build_arrow_strings(arguments: tuple[Any, ...], _state: None) -> list[str | None]:
    """Return the values of an Arrow array, which holds the column names in an `Index` of pandas 3."""
    type_name, length, null_count, offset, contents = arguments[0][:5]
    if type_name not in ("string", "large_string"):
        raise ValueError(f"the Arrow type {type_name} is not supported")
    buffers = [None if content is None else pa.py_buffer(content) for content in contents]
    array = pa.Array.from_buffers(pa.type_for_alias(type_name), length, buffers, null_count, offset)
    array.validate(full=True)
    return list(array.to_pylist())


def _build_index(arguments: tuple[Any, ...], _state: None) -> pd.Index:
    values = arguments[1]["data"]
    return pd.Index(values, dtype=values.dtype, name=arguments[1]["name"])


def _build_random_state(_arguments: tuple[Any, ...], state: Any) -> np.random.RandomState:
    random_state = np.random.RandomState()
    random_state.set_state(state)
    return random_state


RANDOM_STATE = "numpy.random._pickle.__randomstate_ctor"

BUILDERS: dict[str, Callable[[Any, Any], object]] = {
    "_codecs.encode": lambda arguments, _: str.encode(arguments[0], "latin-1"),  # bytes in protocol 2
    "builtins.bytes": lambda _arguments, _state: b"",  # likewise, if they are empty
    "builtins.bytearray": lambda arguments, _: bytearray().join(arguments),
    "builtins.frozenset": lambda arguments, _: frozenset(list.copy(arguments[0])),
    "builtins.range": lambda arguments, _: range(*arguments),
    "builtins.set": lambda arguments, _: set(list.copy(arguments[0])),
    "builtins.slice": lambda arguments, _: slice(*arguments),
    "numpy._core.multiarray._reconstruct": _build_array,
    "numpy._core.multiarray.scalar": lambda arguments, _: decode_array(arguments[1], arguments[0], ())[()],
    "numpy._core.numeric._frombuffer": _build_protocol_5_array,
    "numpy.dtype": _build_dtype,
    "numpy.ma.core._mareconstruct": _build_masked_array,
    "pandas.StringDtype": lambda arguments, _: pd.StringDtype(*arguments),
    "pandas.arrays.ArrowStringArray": lambda _, state: pd.array(state["_pa_array"], state["_dtype"]),
    "pandas.core.indexes.base._new_Index": _build_index,
    "pyarrow.lib._restore_array": _build_arrow_strings,
    "pyarrow.lib.py_buffer": lambda arguments, _: arguments[0],
    "pyarrow.lib.type_for_alias": lambda arguments, _: arguments[0],
    **{
        f"{module}.{name}": lambda arguments, _: Path(*arguments)
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    },
    JOBLIB_ARRAY: lambda _, array: array,
    RANDOM_STATE: _build_random_state,
}
