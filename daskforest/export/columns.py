"""Describe the inputs of an exported model: column names, category spellings and missing-value markers.

Other runtimes match text exactly. So an export lists the *aliases* of each category: its name, and the other spellings
that daskforest's own prediction would map to it.
"""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from daskforest.core.schema import Schema
from daskforest.model.encoder import BinEncoder
from daskforest.model.metadata import ModelMetadata
from daskforest.readers.columns import MISSING_TEXT

_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
_INTEGER_PATTERN = re.compile(r"-?[0-9]+")
_FLOAT_PATTERN = re.compile(r"-?[0-9]+\.[0-9]*[1-9]|-?[0-9](\.[0-9]+)?e[-+][0-9]+")
_MAX_FLOAT32_MAGNITUDE = 1e38
_MAX_FLOAT32_CHARACTERS = 15  # a longer number cannot have been a float32


def get_export_column_names(schema: Schema) -> list[str]:
    """Return the column names. No runtime accepts an empty one, so that is replaced by x and the column's index."""
    names = [schema.get_column_name(column) for column in range(schema.n_columns)]
    return [name or reserve_unique_name(f"x{column}", set(names)) for column, name in enumerate(names)]


def reserve_unique_name(name: str, used_names: set[str]) -> str:
    """Append underscores to `name` until it is not in `used_names`, add it to them, and return it."""
    while name in used_names:
        name += "_"
    used_names.add(name)
    return name


def map_category_aliases(categories: Sequence[str]) -> dict[str, int]:
    """Map each category, and Python's other representations of its value, to the category's index."""
    indices = {category: index for index, category in enumerate(categories)}
    alias_indices = {alias: index for category, index in indices.items() for alias in _list_representations(category)}
    return alias_indices | indices  # a category's own name has priority


def map_column_category_aliases(schema: Schema, column: int) -> dict[str, int]:
    """Extend `map_category_aliases` by the merged spellings, letter cases and Unicode forms that prediction accepts."""
    categories = schema.categories[column]
    names = [*categories, *schema.text_formats.category_aliases.get(column, {})]
    case_variants = {variant for name in names for variant in (name, name.lower(), name.upper(), name.title())}
    candidates = sorted(case_variants - set(list_missing_value_strings(schema, categories)))
    indices = BinEncoder(schema).find_category_indices(column, pa.array(candidates, pa.large_string())).to_pylist()
    alias_indices = {
        unicodedata.normalize(form, candidate): index
        for candidate, index in zip(candidates, indices, strict=True)
        if index is not None
        for form in ("NFC", "NFD")
    }
    return alias_indices | map_category_aliases(categories)


def list_missing_value_strings(schema: Schema, categories: Sequence[str] = ()) -> list[str]:
    """Return the missing-value markers of a categorical column, except any, such as NA, that are among `categories`."""
    markers = dict.fromkeys([*MISSING_TEXT.to_pylist(), *schema.na_strings])
    return [marker for marker in markers if marker not in categories]


def _list_representations(category: str) -> list[str]:
    """Return what else `str` may give for a category that is a boolean, a date or a number."""
    if category in ("true", "false"):
        return [category.title(), category.upper()]
    if _DATE_PATTERN.fullmatch(category):
        return [f"{category} 00:00:00"]
    if _INTEGER_PATTERN.fullmatch(category):
        return [f"{category}.0"]
    if not _FLOAT_PATTERN.fullmatch(category) or abs(float(category)) >= _MAX_FLOAT32_MAGNITUDE:
        return []
    value = float(category)
    if len(category) > _MAX_FLOAT32_CHARACTERS:
        return [repr(value)]
    return [repr(value), repr(float(np.float32(value)))]


def build_export_metadata(metadata: ModelMetadata) -> dict[str, object]:
    """Return the JSON values that ONNX and Treelite files carry. docs/serving.md lists the keys."""
    schema = metadata.schema
    names = get_export_column_names(schema)
    column_formats = schema.text_formats.column_formats
    return {
        "columns": names,
        "levels": {names[column]: map_column_category_aliases(schema, column) for column in schema.categories},
        "missing": list_missing_value_strings(schema),
        "missing_numbers": schema.na_numbers,
        "units": {
            names[column]: text_format.unit for column, text_format in column_formats.items() if text_format.unit
        },
        "classes": metadata.classes.tolist(),
    }
