"""Convert a `Schema` to and from its stored form, which docs/formats.md specifies.

The string literals are the file format. They must not change when a Python field is renamed. Several differ
from the field names: "levels" are categories, "kinds" are column types, "spelling" is `ParseOptions` and "parsing" is
`TextFormats`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.parsing import ColumnFormat, TextFormats
from daskforest.core.schema import ColumnType, ParseOptions, Schema, TargetSchema, WeightSummary
from daskforest.store.manifest import NUMBER, ManifestSection


def encode_schema(schema: Schema) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the manifest's "schema" object, and the schema's arrays by Zarr array name."""
    values: dict[str, object] = {
        "names": schema.column_names,
        "density": schema.density,
        "levels": {str(column): names for column, names in schema.categories.items()},
        "pooled": schema.pooled_columns,
        "max_bins": schema.max_bins,
        "binning": schema.binning,
        "target": _encode_target(schema.target),
        "weights": None if schema.weights is None else _encode_weights(schema.weights),
        "spelling": _encode_parse_options(schema.parse_options),
    }
    text_formats = _encode_text_formats(schema.text_formats)
    if text_formats:  # without this key, the schema can be saved in an earlier format version
        values["parsing"] = text_formats
    arrays = {
        "kinds": schema.column_types,
        "columns": schema.feature_columns,
        "edges": schema.bin_edges,
        "edge_starts": schema.edge_offsets,
        "edge_residuals": schema.edge_residuals,
    }
    return values, arrays


def decode_schema(section: ManifestSection, read_array: Callable[[str], Array]) -> Schema:
    """Decode and validate the manifest's "schema" object. `read_array` returns a Zarr array by name."""

    def read_typed_array(name: str, dtype: type[np.generic]) -> Array:
        array = read_array(name)
        if not np.can_cast(array.dtype, dtype, "equiv"):
            raise ValueError(f"array {name!r} has dtype {array.dtype}; expected {np.dtype(dtype)}")
        return array.astype(dtype, copy=False)

    categories = section.get_section("levels")
    has_weights = section.get_value("weights", dict | None) is not None
    schema = Schema(
        column_names=section.get_tuple("names", str, nullable=True),
        column_types=read_typed_array("kinds", np.uint8),
        feature_columns=read_typed_array("columns", np.int64),
        bin_edges=read_typed_array("edges", np.float64),
        edge_offsets=read_typed_array("edge_starts", np.int64),
        edge_residuals=read_typed_array("edge_residuals", np.float64),
        density=section.get_value("density", NUMBER),
        categories={int(column): categories.get_tuple(column, str) for column in categories.list_keys()},
        pooled_columns=section.get_tuple("pooled", int),
        max_bins=section.get_value("max_bins", int),
        binning=section.get_value("binning", str),
        target=_decode_target(section.get_section("target")),
        weights=_decode_weights(section.get_section("weights")) if has_weights else None,
        parse_options=_decode_parse_options(section.get_section("spelling")),
        text_formats=_decode_text_formats(section.get_section("parsing", required=False)),
    )
    section.reject_unknown_keys()
    _validate_schema(schema)
    return schema


def _validate_schema(schema: Schema) -> None:
    """Raise `ValueError` if the arrays and the manifest values are inconsistent."""
    offsets = schema.edge_offsets
    columns = schema.feature_columns
    n_edges = len(schema.bin_edges)
    is_ascending = offsets[0] == 0 and offsets[-1] == n_edges and np.diff(offsets).min() >= 0
    if not is_ascending or len(offsets) != len(columns) + 1:
        raise ValueError(
            "its bin edges do not match its columns: "
            f"expected array 'edge_starts' to have {len(columns) + 1} offsets that ascend from 0 to {n_edges}"
        )
    if columns.min() < 0 or columns.max() >= schema.n_columns:
        raise ValueError(
            f"its bin edges do not match its columns: array 'columns' ranges from {columns.min()} to {columns.max()}; "
            f"expected 0 to {schema.n_columns - 1}"
        )
    categorical_columns = columns[schema.column_types[columns] == ColumnType.CATEGORY].tolist()
    if sorted(schema.categories) != categorical_columns:
        raise ValueError(
            f"key 'schema.levels' has columns {sorted(schema.categories)}; "
            f"expected the categorical columns {categorical_columns}"
        )
    if not schema.text_formats.is_valid(schema.n_columns):
        raise ValueError(f"key 'schema.parsing' has text formats that are invalid for {schema.n_columns} columns")


def _encode_target(target: TargetSchema) -> dict[str, object]:
    return {
        "names": target.names,
        "classes": None if target.classes is None else target.classes.tolist(),
        "centers": target.centers,
        "deviation_bits": target.deviation_bits,
        "is_swamped": target.exceeds_dynamic_range,
        "class_weights": target.class_weights,
        "class_dtype": None if target.classes is None else target.classes.dtype.name,
    }


def _decode_target(section: ManifestSection) -> TargetSchema:
    class_dtype = section.get_value("class_dtype", str | None)
    class_labels = section.get_value("classes", list | None if class_dtype is None else list)
    target = TargetSchema(
        names=section.get_tuple("names", str, nullable=True),
        classes=None if class_dtype is None else np.array(class_labels, class_dtype),
        centers=section.get_tuple("centers", NUMBER, nullable=True),
        deviation_bits=section.get_value("deviation_bits", int),
        exceeds_dynamic_range=section.get_value("is_swamped", bool),
        class_weights=section.get_tuple("class_weights", NUMBER),
    )
    section.reject_unknown_keys()
    return target


def _encode_weights(weights: WeightSummary) -> dict[str, object]:
    return {
        "name": weights.name,
        "lowest": weights.min_weight,
        "highest": weights.max_weight,
        "are_whole": weights.is_integer,
        "total": weights.total_weight,
    }


def _decode_weights(section: ManifestSection) -> WeightSummary:
    weights = WeightSummary(
        name=section.get_value("name", str | None),
        min_weight=section.get_value("lowest", NUMBER),
        max_weight=section.get_value("highest", NUMBER),
        is_integer=section.get_value("are_whole", bool),
        total_weight=section.get_value("total", NUMBER),
    )
    section.reject_unknown_keys()
    return weights


def _encode_parse_options(parse_options: ParseOptions) -> dict[str, object]:
    return {
        "na": parse_options.na_values,
        "has_decimal_commas": parse_options.has_decimal_commas,
        "first_index": parse_options.first_index,
    }


def _decode_parse_options(section: ManifestSection) -> ParseOptions:
    parse_options = ParseOptions(
        na_values=section.get_tuple("na", str),
        has_decimal_commas=section.get_value("has_decimal_commas", bool),
        first_index=section.get_value("first_index", int | None),
    )
    section.reject_unknown_keys()
    return parse_options


def _omit_defaults(values: dict[str, object]) -> dict[str, object]:
    """Drop the keys whose value is None, False or an empty object, which are the defaults of the format."""
    return {key: value for key, value in values.items() if value not in (None, {}) and value is not False}


def _encode_text_formats(text_formats: TextFormats) -> dict[str, object]:
    return _omit_defaults(
        {
            "column_formats": _encode_column_formats(text_formats.column_formats),
            "target_formats": _encode_column_formats(text_formats.target_formats),
            "level_aliases": {str(column): dict(aliases) for column, aliases in text_formats.category_aliases.items()},
            "column_labels": text_formats.column_labels,
            "decimal_mark": text_formats.decimal_mark,
            "headerless_column_count": text_formats.headerless_column_count,
            "applies_na_everywhere": bool(text_formats.applies_na_everywhere),
        }
    )


def _decode_text_formats(section: ManifestSection) -> TextFormats:
    aliases = section.get_section("level_aliases", required=False)
    text_formats = TextFormats(
        column_formats=_decode_column_formats(section.get_section("column_formats", required=False)),
        target_formats=_decode_column_formats(section.get_section("target_formats", required=False)),
        category_aliases={int(column): aliases.get_value(column, dict) for column in aliases.list_keys()},
        column_labels=section.get_tuple("column_labels", str, default=None),
        decimal_mark=section.get_value("decimal_mark", str, default=None),
        headerless_column_count=section.get_value("headerless_column_count", int, default=None),
        applies_na_everywhere=section.get_value("applies_na_everywhere", bool, default=False),
    )
    section.reject_unknown_keys()
    return text_formats


def _encode_column_formats(formats: Mapping[int, ColumnFormat]) -> dict[str, object]:
    return {str(index): _encode_column_format(column_format) for index, column_format in formats.items()}


def _decode_column_formats(section: ManifestSection) -> dict[int, ColumnFormat]:
    return {int(index): _decode_column_format(section.get_section(index)) for index in section.list_keys()}


def _encode_column_format(column_format: ColumnFormat) -> dict[str, object]:
    return _omit_defaults(
        {
            "value_type": column_format.value_type,
            "unit": column_format.unit,
            "decimal_mark": column_format.decimal_mark,
            "is_integer": bool(column_format.is_integer),
            "is_empty": bool(column_format.is_empty),
            "time_type": column_format.time_type,
            "date_format": column_format.date_format,
            "field_order": column_format.field_order,
            "century_start": column_format.century_start,
        }
    )


def _decode_column_format(section: ManifestSection) -> ColumnFormat:
    column_format = ColumnFormat(
        value_type=section.get_value("value_type", str),
        unit=section.get_value("unit", str, default=None),
        decimal_mark=section.get_value("decimal_mark", str, default=None),
        is_integer=section.get_value("is_integer", bool, default=False),
        is_empty=section.get_value("is_empty", bool, default=False),
        time_type=section.get_value("time_type", str, default=None),
        date_format=section.get_value("date_format", str, default=None),
        field_order=section.get_value("field_order", str, default=None),
        century_start=section.get_value("century_start", int, default=None),
    )
    section.reject_unknown_keys()
    return column_format
