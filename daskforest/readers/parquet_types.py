"""Convert the Parquet types that only their writers understand: text stored as binary, and pandas periods."""

import json

import pyarrow as pa

_PERIOD_EXTENSION = "pandas.period"
_PERIOD_TYPE = pa.timestamp("us")


def is_binary(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is one of Arrow's variable-length binary types."""
    return bool(pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype) or pa.types.is_binary_view(dtype))


def get_logical_type(field: pa.Field) -> pa.DataType:
    """Return the type that a column has after `convert_column`."""
    if _get_period_frequency(field):
        return _PERIOD_TYPE
    if pa.types.is_dictionary(field.type) and is_binary(field.type.value_type):
        return pa.dictionary(field.type.index_type, pa.string())
    return pa.string() if is_binary(field.type) else field.type


def convert_column(column: pa.Array, field: pa.Field) -> pa.Array:
    """Decode binary values as UTF-8, and replace each period by its start time."""
    if frequency := _get_period_frequency(field):
        import pandas as pd

        ordinals = column.storage if isinstance(column, pa.ExtensionArray) else column
        periods = pd.PeriodIndex.from_ordinals(ordinals.fill_null(pd.NaT.value).to_numpy(), freq=frequency)
        return pa.array(periods.start_time).cast(_PERIOD_TYPE, safe=False)
    logical_type = get_logical_type(field)
    return column if logical_type == column.type else column.cast(logical_type)


def _get_period_frequency(field: pa.Field) -> str | None:
    """Return the frequency of a column of pandas periods, or None for any other column.

    Until pandas registers its extension type in this process, Arrow leaves the type's description in the metadata.
    """
    if getattr(field.type, "extension_name", None) == _PERIOD_EXTENSION:
        return str(field.type.freq)
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == _PERIOD_EXTENSION.encode():
        return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return None
